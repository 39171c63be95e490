"""Train deep-clustering speaker separation, from single speakers or from ready mixtures."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from minispeech import audio, flags
from minispeech.data.corpus import read_corpora
from minispeech.data.dcnet import MixtureBatch, Mixtures, Spectra, load, load_sounds, split, split_noise
from minispeech.errors import InputError, clean_exit
from minispeech.metrics import si_sdr_improvement
from minispeech.models.dcnet import (
    PRESETS,
    DCNet,
    Heads,
    classic_loss,
    gain_loss,
    heard_energy,
    kmeans_loss,
    solo_loss,
    voiceprint_loss,
)
from minispeech.script import Run
from minispeech.separate import WindowSeparator
from minispeech.trainer import Trainer

# Each preset's defaults for the flags, and how it hears a wave. Its model's sizes are in models/dcnet.py.
RECIPES: flags.Recipes = {
    "small": {
        "steps": 6000,
        "loss": "kmeans",
        "batch_size": 6,
        "seconds": 2.31,
        "turns": 0.15,
        "optimizer": "soap",
        "beta2": 0.98,
        "lr": 5e-3,
        "weight_decay": 0.05,
        "validate_every": 1500,
    },
    "paper": {
        "steps": 500_000,
        "loss": "classic",
        "batch_size": 1,
        "seconds": 6.0,
        "speed_range": 0.0,
        "optimizer": "rmsprop",
        "lr": 1e-5,
        "decay": "constant",
        "warmup_steps": 0,
        "clip_norm": 200.0,
        "validate_every": 20_000,
    },
    "init": {"steps": 2000, "lr": 5e-4, "validate_every": 500},  # gentle, so that trained weights keep what they know
}
SPECTRA = {"small": Spectra(n_fft=384, hop=192, normalise=True, knee_hz=1200), "paper": Spectra()}
PASSES = {"small": 2, "paper": 1}  # that `separate` averages; frames that lie far apart gain from a second
DEPARTURES = {
    "small": "a small BLSTM amid convolutions, longer frames, a loss through k-means, turns, voiceprints, and SOAP",
    "paper": "bins are not weighted by the size of their class, and k-means gives soft masks",
}
SILENCE_DB = 40.0
GAIN_WEIGHT = 2.0
SOLO_WEIGHT = 0.4
PRINT_WEIGHT = 0.1
VALID_BATCHES = 8  # of fresh mixtures; ready ones are all used


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="si_sdri")
    add = parser.add_argument
    add("--rate", type=flags.number(int, 8000), default=8000, metavar="HZ", help="what the model hears")
    add("--noise", type=Path, nargs="+", metavar="DIR", help="recordings of noise, to remove")
    add("--reverb", type=flags.SHARE, default=0.0, metavar="SHARE", help="of mixtures that are put in a simulated room")
    add = parser.add_argument_group("separation").add_argument
    add("--speakers", type=flags.number(int, 2, 6), help="in a mixture (default: 2, or as many as ready mixtures have)")
    add("--loss", choices=("kmeans", "classic"), help="the error of the masks from k-means, or the l2 affinity loss")
    add("--silence-db", type=flags.POSITIVE, default=SILENCE_DB, help="below the peak, where --loss classic ends")
    add("--batch-size", type=flags.COUNT, help="mixtures in a batch")
    add("--seconds", type=flags.POSITIVE, help="the longest training mixture")
    add("--speed-range", type=flags.SHARE, default=0.2, help="the log of a single speaker's largest change of speed")
    add("--turns", type=flags.SHARE, default=0.0, metavar="SHARE", help="of mixtures whose speakers take turns")
    args = flags.parse(parser, argv, "dcnet", RECIPES, inherited=["rate"])
    if args.loss == "kmeans" and args.silence_db != SILENCE_DB:
        raise InputError("--silence-db is for --loss classic; the kmeans loss weighs each bin by its magnitude")
    return args


def prepare(args: argparse.Namespace, run: Run, spectra: Spectra) -> tuple[Mixtures, Mixtures]:
    """Cache the speech and the noise, and give the training and the validation batches."""
    corpus, valid_corpus = run.corpora()
    clips = load(corpus, args.rate, args.cache)
    n_speakers = args.speakers or len(clips.first.sources) or 2
    given = load(valid_corpus, args.rate, args.cache) if valid_corpus else None
    train, valid = split(clips, n_speakers, given)
    train_noise = valid_noise = None
    if args.noise:
        train_noise, valid_noise = split_noise(load_sounds(read_corpora(args.noise), args.rate, args.cache))

    train_set = Mixtures(
        train,
        spectra,
        n_speakers,
        args.batch_size,
        args.seconds,
        args.speed_range,
        turns=args.turns,
        reverb=args.reverb,
        noise=train_noise,
        vary_noise=True,
        device=run.data_device,
    )
    # Validation takes no turns: SI-SDR is not defined for a speaker who says nothing.
    valid_set = Mixtures(
        valid, spectra, n_speakers, batch_size=8, seconds=4, n_batches=VALID_BATCHES, reverb=args.reverb,
        noise=valid_noise,
    )  # fmt: skip
    return train_set, valid_set


def criterion(heads: Heads, batch: MixtureBatch, config: dict[str, Any]) -> Tensor:
    """The paper's affinity loss over the active bins, or the error of the masks that k-means makes.

    The heads for noise and for solos, if the model has them, add their own losses to either.
    """
    embeddings, gains, solo_logits = heads
    if config["loss"] == "classic":
        loss = classic_loss(embeddings, batch.mixture, batch.sources, gains=gains, silence_db=config["silence_db"])
    else:
        loss = kmeans_loss(embeddings, batch.mixture, batch.sources, gains=gains)
    if gains is not None:
        loss = loss + GAIN_WEIGHT * gain_loss(gains, batch.mixture, batch.sources)
    if solo_logits is not None:
        loss = loss + SOLO_WEIGHT * solo_loss(solo_logits, batch.sources)
    return loss


def validate(trainer: Trainer, separate: WindowSeparator, valid_set: Mixtures) -> dict[str, Any]:
    """The loss on held-out mixtures, and the SI-SDR improvement of their separated waves."""
    rows: list[tuple[float, dict[str, Any]]] = []  # (weight, scores)
    for batch in trainer.held_out(valid_set):
        heads = separate.model(batch.features, batch.lengths, all_heads=True)
        loss = criterion(heads, batch, separate.config)
        for waves in batch.waves:
            mixture, *sources = waves.numpy(force=True)
            outputs = separate(mixture).outputs
            if trainer.is_writer and not rows:  # the first mixture is kept, to hear and to see
                with trainer.samples() as folder:
                    separate.picture(folder / "masks.png", mixture, separate.spectra.rate)
                    audio.write(folder / "mixture.wav", mixture, separate.spectra.rate)
                    for number, output in enumerate(outputs, 1):
                        audio.write(folder / f"mixture_s{number}.wav", output, separate.spectra.rate)
            rows.append((1, {"loss": loss, "si_sdri": si_sdr_improvement(outputs, sources, mixture)}))
    return trainer.mean(rows)


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args, fixed_shapes=True)

    # Data: mixtures and their sources, as spectra. Weights that we go on from keep their own frames.
    spectra = Spectra(**run.inherited["features"]) if run.start else SPECTRA[args.preset].at_rate(args.rate)
    train_set, valid_set = prepare(args, run, spectra)

    # Model: with a head for noise if the mixtures hold any, and one for solos if they have turns. Weights that we go
    # on from keep the heads that they have, and a resumed run gains none.
    mean, std, is_noisy = train_set.survey()
    heads = {"denoise": is_noisy, "find_solos": args.turns > 0}
    if run.start:
        heads = {name: run.inherited["model"][name] or (new and not run.resuming) for name, new in heads.items()}
    widths = spectra.band_widths
    model_config = run.model_config(DCNet, PRESETS, n_bins=len(widths), band_widths=widths, rate=args.rate, **heads)
    model = DCNet(**model_config)
    model.mean, model.std = mean, std

    # Trainer: it resumes or loads --init here. The config goes into each checkpoint, and may not change in a run.
    config = {
        "model": model_config,
        "features": asdict(spectra),
        "n_speakers": train_set.n_speakers,
        "loss": args.loss,
        "silence_db": args.silence_db,
        "passes": run.inherited.get("passes", PASSES[args.preset]),
        "data": {
            "train": train_set.clips.fingerprint(),
            "valid": valid_set.clips.fingerprint(),
            "noise": train_set.noise and train_set.noise.fingerprint(),
            "reverb": args.reverb,
        },
    }
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config)
    trainer.say(f"the {args.preset} preset departs from the paper: {DEPARTURES[args.preset]}")

    # A short validation comes first, so that a mistake in it shows at once.
    separate = WindowSeparator(model, config)
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, separate, valid_set))

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # Forward: log magnitudes (B, T, F) -> a unit vector for each bin (B, T·F, D), and the variants' heads.
            with trainer.autocast():
                predicted = model(batch.features, batch.lengths, all_heads=True)

            # Loss: bins should lie together if they have the same loudest speaker, of the sources (B, K, T, F).
            loss = criterion(predicted, batch, config)

            # Apart from that, the voiceprints learn to know each source again, through what is left of the noise.
            if model.voiceprints:
                prints = model.voiceprints(heard_energy(batch.mixture, batch.sources, predicted.gains))
                print_loss = voiceprint_loss(prints)
                trainer.log(print_loss=print_loss)
                loss = loss + PRINT_WEIGHT * print_loss

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(loss=loss)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, separate, valid_set))

    trainer.say(run.how_to_use("separate", args.out / "samples/mixture.wav", "--out", "separated"))


if __name__ == "__main__":
    main()
