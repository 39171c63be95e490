"""Train deep-clustering speaker separation, from single speakers or from ready mixtures."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from minispeech import audio, flags
from minispeech.data import dcnet as mixtures
from minispeech.data.dcnet import MixtureBatch, Mixtures
from minispeech.data.spectra import Spectra
from minispeech.errors import clean_exit
from minispeech.metrics import si_sdr_improvement
from minispeech.models.dcnet import PRESETS, DCNet, Heads, classic_loss, kmeans_loss, solo_loss
from minispeech.script import Run
from minispeech.separate import WindowSeparator
from minispeech.trainer import Trainer

# Each preset's defaults for the flags, and how it hears a wave. Its model's sizes are in models/dcnet.py.
RECIPES = {
    "small": dict(
        steps=6000,
        loss="kmeans",
        batch_size=6,
        seconds=2.31,
        turns=0.15,
        optimizer="soap",
        beta2=0.98,
        lr=5e-3,
        weight_decay=0.05,
        validate_every=1500,
    ),
    "paper": dict(
        steps=500_000,
        loss="classic",
        batch_size=1,
        seconds=6.0,
        speed_range=0.0,
        optimizer="rmsprop",
        lr=1e-5,
        decay="constant",
        warmup_steps=0,
        clip_norm=200.0,
        validate_every=20_000,
    ),
}
SPECTRA = {
    "small": Spectra(n_fft=384, hop=192, normalise=True, knee_hz=1200),
    "paper": Spectra(),
}
PASSES = {"small": 2, "paper": 1}  # that `separate` averages; frames that lie far apart gain from a second
SOLO_WEIGHT = 0.2
VALID_BATCHES = 8  # of fresh mixtures; ready ones are all used
VALID_BATCH_SIZE = 8
VALID_SECONDS = 4.0


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="si_sdri")
    add = parser.add_argument_group("separation").add_argument
    add("--speakers", type=flags.number(int, 2, 4), help="in a mixture (default: 2, or as many as ready mixtures have)")
    add("--loss", choices=("kmeans", "classic"), help="the error of the masks from k-means, or the l2 affinity loss")
    add("--batch-size", type=flags.number(int, 1, 4096), help="mixtures in a batch")
    add("--seconds", type=flags.number(float, 0.1, 600), help="the longest training mixture")
    add("--speed-range", type=flags.number(float, 0, 0.5), default=0.2, help="the natural log of the largest change")
    add("--rate", type=flags.number(int, 8000, 48000), default=8000, metavar="HZ", help="what the model hears")
    add("--noise", type=Path, nargs="+", metavar="DIR", help="recordings of noise, to remove (default: none)")
    add("--reverb", type=flags.SHARE, default=0.0, metavar="SHARE", help="of mixtures that are put in a simulated room")
    add("--turns", type=flags.SHARE, default=0.0, metavar="SHARE", help="of fresh mixtures whose speakers take turns")
    return flags.parse(parser, argv, "dcnet", RECIPES)


def prepare(args: argparse.Namespace, run: Run, spectra: Spectra) -> tuple[Mixtures, Mixtures]:
    """Cache the speech and the noise, and give the training and the validation batches."""
    clips = mixtures.load(run.corpus(), spectra.rate, args.cache)
    n_ready_sources = len(clips.utterances[0].sources)  # 0 for single speakers
    n_speakers = args.speakers or n_ready_sources or 2
    valid_corpus = run.valid_corpus()
    if valid_corpus:
        train = clips.trainable()
        valid = mixtures.load(valid_corpus, spectra.rate, args.cache)
    else:
        train, valid = mixtures.split(clips, n_speakers)
    if n_ready_sources and "turns" in args.given:
        run.warn("--turns is not used, since the mixtures are ready")

    train_noise = valid_noise = None
    if args.noise:
        train_noise, valid_noise = mixtures.split_noise(mixtures.load_noise(args.noise, spectra.rate, args.cache))

    train_set = Mixtures(
        train,
        spectra,
        n_speakers=n_speakers,
        batch_size=args.batch_size,
        seconds=args.seconds,
        speed_range=args.speed_range,
        turns=0.0 if n_ready_sources else args.turns,
        reverb=args.reverb,
        noise=train_noise,
        device=run.data_device,
    )
    # Validation takes no turns: SI-SDR is not defined for a speaker who says nothing.
    valid_set = Mixtures(
        valid,
        spectra,
        n_speakers=n_speakers,
        batch_size=VALID_BATCH_SIZE,
        seconds=VALID_SECONDS,
        n_batches=None if valid.utterances[0].sources else VALID_BATCHES,
        reverb=args.reverb,
        noise=valid_noise,
    )
    return train_set, valid_set


def criterion(name: str, heads: Heads, batch: MixtureBatch) -> Tensor:
    """The paper's affinity loss, or the error of the masks that k-means makes of the embeddings.

    Each also trains the noise head's `gains`, if the model has that head; a new loss must too. The solo head's loss is
    added here.
    """
    if name == "classic":
        loss = classic_loss(heads.embeddings, batch.mixture, batch.sources, gains=heads.gains)
    else:
        skip_solos = heads.solo_logits is not None  # finding those is then the solo layer's job
        loss = kmeans_loss(heads.embeddings, batch.mixture, batch.sources, gains=heads.gains, skip_solos=skip_solos)
    if heads.solo_logits is not None:
        loss = loss + SOLO_WEIGHT * solo_loss(heads.solo_logits, batch.sources)
    return loss


def validate(trainer: Trainer, model: DCNet, valid_set: Mixtures, config: dict[str, Any]) -> dict[str, Any]:
    """The loss on held-out mixtures, and the SI-SDR improvement of their separated waves."""
    separate = WindowSeparator(model, config)
    rows: list[tuple[float, dict[str, Any]]] = []  # (weight, scores)
    for batch in trainer.held_out(valid_set):
        heads = model(batch.features, batch.lengths, all_heads=True)
        loss = criterion(config["loss"], heads, batch)
        for waves in batch.waves:  # (1 + K, samples): a mixture, then its sources
            outputs = separate(waves[0]).outputs
            mixture = waves[0].cpu().numpy()
            sources = waves[1:].cpu().numpy()
            rows.append((1, dict(loss=loss, si_sdri=si_sdr_improvement(outputs, sources, mixture))))

            # The first mixture is kept, to hear and to see.
            if len(rows) == 1 and trainer.is_writer:
                with trainer.samples() as folder:
                    separate.picture(folder / "masks.png", waves[0])
                    audio.write(folder / "mixture.wav", mixture, valid_set.spectra.rate)
                    for number, output in enumerate(outputs, 1):
                        audio.write(folder / f"mixture_s{number}.wav", output, valid_set.spectra.rate)
    return trainer.mean(rows)


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)

    # Data: mixtures and their sources, as spectra. Weights that we go on from keep their own rate and frames.
    rate = run.inherit("features.rate", args.rate, flag="--rate")
    fresh_spectra = SPECTRA[args.preset or "small"].at_rate(rate)
    spectra = Spectra(**run.inherit("features", asdict(fresh_spectra)))
    train_set, valid_set = prepare(args, run, spectra)

    # Model: with a head for noise if the mixtures hold any, and one for solos if they have turns. A resumed run keeps
    # the layers that it has.
    denoise = run.inherit("model.denoise", False) or (train_set.is_noisy() and not run.resuming)
    find_solos = run.inherit("model.find_solos", False) or (train_set.turns > 0 and not run.resuming)
    widths = spectra.band_widths
    sizes = run.sizes(
        DCNet, PRESETS, n_bins=len(widths), band_widths=widths, rate=rate, denoise=denoise, find_solos=find_solos
    )
    model = DCNet(**sizes)
    model.mean[:], model.std[:] = train_set.statistics()
    run.compile([model])

    # Trainer: it resumes or loads --init here. The config goes into each checkpoint, and may not change in a run.
    data = dict(
        train=train_set.clips.fingerprint(),
        valid=valid_set.clips.fingerprint(),
        noise=train_set.noise.fingerprint() if train_set.noise else None,
        reverb=train_set.reverb,
        turns=train_set.turns,
    )
    # The loss's name is there because k-means weighs the bins as the loss did: see `bin_weights`.
    config = dict(model=sizes, features=asdict(spectra), n_speakers=train_set.n_speakers, loss=args.loss, data=data)
    config["passes"] = run.inherit("passes", 1 if run.resuming else PASSES[args.preset or "small"])
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config)

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, config))

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # Forward: log magnitudes (B, T, F) -> a unit vector for each bin (B, T·F, D), and the variants' heads.
            with trainer.autocast():
                heads = model(batch.features, batch.lengths, all_heads=True)

            # Loss: bins should lie together if they have the same loudest speaker, of the sources (B, K, T, F).
            loss = criterion(args.loss, heads, batch)

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(loss=loss)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set, config))

    trainer.say(run.how_to_use("separate", args.out / "samples" / "mixture.wav", "--out", "separated"))


if __name__ == "__main__":
    main()
