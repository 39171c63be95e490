"""Train a vocoder, which turns mels into speech, on any audio."""

import argparse
from dataclasses import asdict
from typing import Any

import torch

from minispeech import audio, flags
from minispeech.data import vocoder as excerpts
from minispeech.data.clips import hold_out
from minispeech.data.vocoder import ExcerptBatch, Excerpts
from minispeech.errors import clean_exit
from minispeech.features import MELS, MelSettings
from minispeech.models.vocoder import PRESETS, SourceFilter
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.trainer import Trainer

# Each preset's defaults for the flags. Its model's sizes are in models/vocoder.py.
SHARED = dict(optimizer="soap", beta2=0.98, weight_decay=0.01, warmup_steps=30)
RECIPES = {
    "small": dict(SHARED, steps=6000, batch_size=8, lr=3e-3, validate_every=1000),
    "paper": dict(SHARED, steps=200_000, batch_size=64, lr=1e-3, validate_every=5000),
}
VALID_SHARE = 0.02  # of the recordings, when the corpus has no validation split
MAX_VALID_CLIPS = 200
VALID_FRAMES = 180  # in an excerpt: long enough to listen to
VALID_BATCH_SIZE = 4
MAX_VALID_BATCHES = 10


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="spectral")
    add = parser.add_argument_group("vocoder").add_argument
    add("--features", choices=MELS, default="16k", help="the mel settings to serve; --init keeps its own")
    add("--batch-size", type=flags.number(int, 1, 4096), help="excerpts in a batch")
    add("--crop-frames", type=flags.number(int, 12, 4096), default=49, help="mel frames in an excerpt")
    add("--speed-spread", type=flags.number(float, 0, 0.4), default=0.15, help="the deviation of the log of the speed")
    return flags.parse(parser, argv, "vocoder", RECIPES)


def prepare(args: argparse.Namespace, run: Run, settings: MelSettings) -> tuple[Excerpts, Excerpts]:
    """Cache the wave and pitch of every recording, and give the training and the validation batches."""
    clips = excerpts.load(run.corpus(), settings.rate, args.cache)
    valid_corpus = run.valid_corpus()
    if valid_corpus:
        train = clips.trainable()
        valid = excerpts.load(valid_corpus, settings.rate, args.cache)
    else:
        train, valid = hold_out(clips, VALID_SHARE, at_most=MAX_VALID_CLIPS)
    train_set = Excerpts(
        train, settings, batch_size=args.batch_size, frames=args.crop_frames, speed_spread=args.speed_spread
    )
    valid_set = Excerpts(
        valid, settings, batch_size=VALID_BATCH_SIZE, frames=VALID_FRAMES, max_batches=MAX_VALID_BATCHES
    )
    return train_set, valid_set


def save_sample(trainer: Trainer, model: SourceFilter, batch: ExcerptBatch) -> None:
    """One excerpt as recorded and as vocoded. The picture also has the filters' own work, before any matching."""
    mel = batch.mels[:1]  # (1, T, mels)
    vocoded = model(mel).nan_to_num(0, 0, 0)  # a wild sample must not end the run
    waves = torch.cat([batch.waves[:1], model(mel, rounds=0), vocoded])  # (3, samples)
    panels = model.mel_magnitudes(waves).clamp(min=model.floor).log()
    with trainer.samples() as folder:
        audio.write(folder / "recording.wav", batch.waves[0].cpu().numpy(), model.rate)
        audio.write(folder / "vocoded.wav", vocoded[0].cpu().numpy(), model.rate)
        save_picture(folder / "mels.png", *panels)


def validate(trainer: Trainer, model: SourceFilter, valid_set: Excerpts) -> dict[str, Any]:
    """The losses on held-out excerpts, and how far the model's pitch lies from the tracker's."""
    rows = []
    for index, batch in enumerate(trainer.held_out(valid_set)):
        losses = model.losses(batch.mels, batch.waves, batch.f0_hz)
        rows.append((len(batch.mels), dict(loss=sum(losses.values()), **losses)))
        voiced = batch.f0_hz > 0
        if voiced.any():
            cents = 1200 * (model.pitch(batch.mels) / batch.f0_hz)[voiced].log2()
            rows.append((len(cents), dict(pitch_error_cents=cents.abs().mean())))
        if index == 0 and trainer.is_writer:
            save_sample(trainer, model, batch)
    return trainer.mean(rows)


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)

    # Data: excerpts with their mels, and with a pitch tracker's F0 to teach the pitch network.
    settings = MelSettings(**run.inherit("features", asdict(MELS[args.features]), flag="--features"))
    train_set, valid_set = prepare(args, run, settings)

    # Model: it takes the mels of its own output, so it must know how they are made.
    sizes = run.sizes(
        SourceFilter,
        PRESETS,
        rate=settings.rate,
        n_fft=settings.n_fft,
        window=settings.window,
        hop=settings.hop,
        n_mels=settings.n_mels,
        low_hz=settings.low_hz,
        high_hz=settings.high_hz,
        floor=settings.floor,
    )
    model = SourceFilter(**sizes)
    run.compile([model.pitch_network, model.filter_network])

    # Trainer: it resumes or loads --init here. The config goes into each checkpoint, and may not change in a run.
    data = dict(train=train_set.clips.fingerprint(), valid=valid_set.clips.fingerprint())
    config = dict(model=sizes, features=asdict(settings), data=data)
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config)

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set))

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # Forward: from mels (B, T, mels) to F0 and to waves, each compared with the recording's.
            with trainer.autocast():
                losses = model.losses(batch.mels, batch.waves, batch.f0_hz)
            loss = torch.stack(list(losses.values())).sum()

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(loss=loss, **losses)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set))

    trainer.say(run.how_to_use("vocode", valid_set.clips.utterances[0].path, "--out", "vocoded"))


if __name__ == "__main__":
    main()
