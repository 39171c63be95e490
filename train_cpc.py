"""Train VQ-CPC: discrete speech units from audio alone."""

import argparse
from typing import Any

import torch
from torch import nn

from minispeech import flags, upstream
from minispeech.data import crops
from minispeech.data.clips import hold_out
from minispeech.data.corpus import read_corpus
from minispeech.errors import clean_exit
from minispeech.models.cpc import PRESETS, CPCLoss, Encoder, perplexity
from minispeech.pictures import save_picture
from minispeech.trainer import Trainer

RECIPES = {
    "small": dict(
        steps=12_000,
        features="normalised",
        batch_speakers=16,
        batch_crops=1,
        crop_frames=128,
        predict_steps=3,
        spare_steps=4,
        negatives=0,
        optimizer="soap",
        beta2=0.98,
        lr=3e-3,
        validate_every=1000,
    ),
    "paper": dict(
        steps=264_000,
        features="upstream",
        batch_speakers=8,
        batch_crops=8,
        crop_frames=140,
        predict_steps=6,
        negatives=17,
        lr=4e-4,
        warmup_steps=1800,
        decay="milestones",
        milestones=[0.909],
        decay_factor=0.25,
        clip_norm=0.0,
        validate_every=6000,
    ),
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="cpc_loss")
    add = parser.add_argument_group("units").add_argument
    add("--features", choices=crops.FEATURES, help="mels standardised by recording, or upstream's; --init overrides")
    add("--batch-speakers", type=flags.COUNT, help="speakers in a batch")
    add("--batch-crops", type=flags.COUNT, help="crops of each speaker")
    add("--crop-frames", type=flags.number(int, crops.MIN_FRAMES), help="10 ms frames in a crop")
    add("--predict-steps", type=flags.number(int, 1, 16), help="how many 20 ms steps ahead to predict")
    add("--negatives", type=flags.WHOLE, help="for each prediction; 0 takes all the speaker's frames in the batch")
    add("--spare-steps", type=flags.WHOLE, default=0, help="20 ms steps round a target that are never negatives")
    return flags.parse(parser, argv, "cpc", RECIPES)


def prepare(args: argparse.Namespace, kind: str) -> tuple[crops.Crops, crops.Crops]:
    clips = crops.load(flags.corpus(args), kind, args.cache)
    if args.valid:
        train, valid = (clips.trainable(), crops.load(read_corpus(args.valid), kind, args.cache))
    else:
        train, valid = hold_out(clips, 0.04, at_most=500)
    shape = args.batch_speakers, args.batch_crops, args.crop_frames
    return crops.Crops(train, *shape), crops.Crops(valid, *shape, max_batches=30)


def validate(trainer: Trainer, encoder: Encoder, criterion: CPCLoss, valid_set: crops.Crops) -> dict[str, Any]:
    rows, counts, n_codes = [], [], len(encoder.quantizer.embedding)
    for mels in trainer.held_out(valid_set):
        z, c, vq_loss, _ = encoder(mels)
        cpc_loss, accuracy = criterion(z, c, valid_set.n_speakers)
        scores = dict(cpc_loss=cpc_loss, vq_loss=vq_loss, accuracy=accuracy.mean(), step_accuracy=accuracy)
        rows.append((len(mels), scores))
        units = encoder.quantizer.nearest(z).cpu()
        counts.append(units.flatten().bincount(minlength=n_codes).tolist())
        if len(rows) == 1 and trainer.is_writer:
            codes = z[:3].flatten(0, 1)
            with trainer.samples() as folder:  # each unit takes its colour from its code
                save_picture(folder / "units.png", mels[:3].mT.flatten(0, 1), codes[:, None, :3].tanh(), codes)
    used = torch.tensor(trainer.gather(counts)).sum(0)
    scores = trainer.mean(rows) | dict(perplexity=float(perplexity(used)), codes_in_use=float(used.count_nonzero()))
    if trainer.progress > 0.1 and scores["perplexity"] < 0.1 * min(n_codes, int(used.sum()) / 10):
        trainer.say(
            f"warning: the codebook is collapsing (perplexity {scores['perplexity']:.0f} of {n_codes}); "
            "lower --lr, or check the audio"
        )
    return scores


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    init = upstream.load(args.init, "cpc") if args.init else None
    kind = init["config"]["features"] if init else args.features
    train_set, valid_set = prepare(args, kind)
    sizes = flags.sizes(args, Encoder, PRESETS, init and init["config"]["model"], n_mels=crops.FEATURES[kind].n_mels)
    loss_sizes = dict(z_dim=sizes["z_dim"], c_dim=sizes["c_dim"], n_steps=args.predict_steps)
    loss_sizes |= dict(n_negatives=args.negatives, spare=args.spare_steps)
    data = dict(train=train_set.clips.fingerprint(), valid=valid_set.clips.fingerprint())
    config = dict(model=sizes, loss=loss_sizes, features=kind, data=data)
    encoder, criterion = Encoder(**sizes), CPCLoss(**loss_sizes)
    model = nn.ModuleDict(dict(encoder=encoder, criterion=criterion))
    if args.compile:
        flags.compile_parts([encoder.layers, criterion])

    trainer = Trainer(model, *flags.optimization(args, model), config=config, init=init, **flags.trainer_options(args))
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, encoder, criterion, valid_set))
    for _epoch in trainer.epochs():
        for mels in trainer.batches(train_set):
            with trainer.autocast():
                z, c, vq_loss, batch_perplexity = encoder(mels)
                cpc_loss, accuracy = criterion(z, c, train_set.n_speakers)
            trainer.backward(cpc_loss + vq_loss)
            trainer.step()
            trainer.log(cpc_loss=cpc_loss, vq_loss=vq_loss, accuracy=accuracy.mean(), step_accuracy=accuracy)
            trainer.log(perplexity=batch_perplexity, codes_in_use=encoder.quantizer.in_use())
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, encoder, criterion, valid_set))
    trainer.say(flags.how_to_use("encode", args, valid_set.clips.utterances[0].path, "--out", "units"))


if __name__ == "__main__":
    main()
