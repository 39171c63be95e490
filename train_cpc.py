"""Train VQ-CPC: discrete speech units from audio alone."""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minispeech import flags
from minispeech.data.clips import hold_out
from minispeech.data.corpus import read_corpora
from minispeech.data.cpc import FEATURES, MIN_FRAMES, CPCBatches, load
from minispeech.errors import clean_exit
from minispeech.models.cpc import PRESETS, CPCLoss, Encoder, perplexity
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.trainer import Trainer

# Each preset's defaults for the flags. Its model's sizes are in models/cpc.py.
RECIPES = {
    "small": {
        "steps": 12_000,
        "features": "normalised",
        "batch_speakers": 16,
        "batch_crops": 1,
        "crop_frames": 128,
        "predict_steps": 3,
        "spare_steps": 4,
        "negatives": 0,
        "optimizer": "soap",
        "beta2": 0.98,
        "lr": 3e-3,
        "validate_every": 1000,
    },
    "paper": {
        "steps": 264_000,
        "features": "upstream",
        "batch_speakers": 8,
        "batch_crops": 8,
        "crop_frames": 140,
        "predict_steps": 6,
        "negatives": 17,
        "lr": 4e-4,
        "warmup_steps": 1800,
        "initial_lr": 1e-5,
        "decay": "milestones",
        "milestones": [0.909],
        "decay_factor": 0.25,
        "clip_norm": 0.0,
        "validate_every": 6000,
    },
}
DEPARTURES = {
    "small": "a smaller encoder on a sphere, standardised and perturbed mels, every frame a negative, and SOAP",
    "paper": "dead codes are revived",
}
VALID_SHARE = 0.04  # of the recordings, when the corpus has no validation split
MAX_VALID_CLIPS = 500
MAX_VALID_BATCHES = 30
COLLAPSED_SHARE = 0.1  # of the codes: a lower perplexity than this gets a warning


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="cpc_loss")
    add = parser.add_argument_group("units").add_argument
    add("--features", choices=FEATURES, help="mels standardised by file, or upstream's; --init keeps its own")
    add("--noise", type=Path, nargs="+", metavar="DIR", help="recordings of noise, which the units learn to ignore")
    add("--batch-speakers", type=flags.COUNT, help="speakers in a batch")
    add("--batch-crops", type=flags.COUNT, help="crops of each speaker")
    add("--crop-frames", type=flags.number(int, MIN_FRAMES), help="10 ms frames in a crop")
    add("--predict-steps", type=flags.number(int, 1, 16), help="how many 20 ms steps ahead to predict")
    add("--negatives", type=flags.WHOLE, help="for each prediction; 0 takes all the speaker's frames")
    add("--spare-steps", type=flags.WHOLE, default=0, help="20 ms steps round a target that are never negatives")
    return flags.parse(parser, argv, "cpc", RECIPES, inherited=["features"])


def draw_units(trainer: Trainer, mels: Tensor, z: Tensor) -> None:
    """Three crops end to end: their mels, a colour for each unit, and the units' codes."""
    frames = mels[:3].mT.flatten(0, 1)  # (frames, mels)
    codes = z[:3].flatten(0, 1)  # (T, D)
    colours = codes[:, None, :3].tanh()  # (T, 1, RGB), from the first three dimensions of each code
    with trainer.samples() as folder:
        save_picture(folder / "units.png", frames, colours, codes)


def validate(trainer: Trainer, encoder: Encoder, criterion: CPCLoss, valid_set: CPCBatches) -> dict[str, Any]:
    """The losses and accuracy on the held-out crops, and how much of the codebook they use."""
    rows = []
    units = []
    for batch in trainer.held_out(valid_set):
        mels = batch[:, : encoder.conv.in_channels]
        z, c, vq_loss, _ = encoder(mels)
        cpc_loss, accuracy = criterion(z, c, n_speakers=valid_set.n_speakers)
        scores = {"cpc_loss": cpc_loss, "vq_loss": vq_loss, "accuracy": accuracy.mean(), "step_accuracy": accuracy}
        rows.append((len(mels), scores))
        units += encoder.quantizer.nearest(z).flatten().tolist()
    if trainer.is_writer:
        draw_units(trainer, mels, z)

    # The codebook's use is counted over all batches, of all ranks.
    _, uses = torch.tensor(trainer.gather(units)).unique(return_counts=True)  # of each code that occurs
    used = perplexity(uses).item()
    n_codes = len(encoder.quantizer.embedding)
    reachable = min(n_codes, uses.sum().item() / 10)  # a small validation set cannot use them all
    if trainer.progress > 0.1 and used < COLLAPSED_SHARE * reachable:
        remedy = "lower --lr, or check the audio; a short run of the paper preset needs --set decay=0.98"
        trainer.say(f"warning: the codebook is collapsing (perplexity {used:.0f} of {n_codes}); {remedy}")
    return {**trainer.mean(rows), "perplexity": used, "codes_in_use": float(len(uses))}


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args, fixed_shapes=True)

    # Data: crops of log mels, grouped by speaker.
    corpus, valid_corpus = run.corpora()
    clips = load(corpus, args.features, args.cache, args.noise and read_corpora(args.noise))
    given = load(valid_corpus, args.features, args.cache) if valid_corpus else None
    train, valid = hold_out(clips, VALID_SHARE, at_most=MAX_VALID_CLIPS, given=given)
    shape = {"n_speakers": args.batch_speakers, "n_crops": args.batch_crops, "frames": args.crop_frames}
    train_set = CPCBatches(train, **shape)
    valid_set = CPCBatches(valid, **shape, max_batches=MAX_VALID_BATCHES)

    # Model: the encoder, and the loss, which has weights of its own to predict each step ahead.
    model_config = run.model_config(Encoder, PRESETS, n_mels=FEATURES[args.features].n_mels)
    loss_config = {
        "z_dim": model_config["z_dim"],
        "c_dim": model_config["c_dim"],
        "n_steps": args.predict_steps,
        "n_negatives": args.negatives,
        "spare": args.spare_steps,
    }
    encoder = Encoder(**model_config)
    criterion = CPCLoss(**loss_config)
    model = nn.ModuleDict({"encoder": encoder, "criterion": criterion})

    # Trainer: it resumes or loads --init here. The config goes into each checkpoint, and may not change in a run.
    data = {"train": train.fingerprint(), "valid": valid.fingerprint()}
    config = {"model": model_config, "loss": loss_config, "features": args.features, "data": data}
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config)
    trainer.say(f"the {args.preset} preset departs from the paper: {DEPARTURES[args.preset]}")

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, encoder, criterion, valid_set))

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # Each is (B, mels, 2T), where B is speakers × crops. Only with --noise is there a noisy copy.
            mels, noisy = batch.tensor_split([encoder.conv.in_channels], dim=1)

            # Forward: quantised codes z (B, T, D), and the context c (B, T, C) that must predict the coming ones.
            with trainer.autocast():
                z, c, vq_loss, batch_perplexity = encoder(mels)
                cpc_loss, accuracy = criterion(z, c, n_speakers=train_set.n_speakers)  # an accuracy for each step ahead
                loss = cpc_loss + vq_loss
                if args.noise:  # the same speech in noise should come to the same codes
                    noise_loss = F.mse_loss(encoder.unquantized(noisy), z.detach())
                    trainer.log(noise_loss=noise_loss)
                    loss = loss + noise_loss

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(cpc_loss=cpc_loss, vq_loss=vq_loss, accuracy=accuracy.mean(), step_accuracy=accuracy)
            trainer.log(perplexity=batch_perplexity, codes_in_use=encoder.quantizer.in_use())
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, encoder, criterion, valid_set))

    trainer.say(run.how_to_use("encode", valid.first.path, "--out", "units"))


if __name__ == "__main__":
    main()
