"""Train a vocoder, which turns mels into speech, on any audio."""

import argparse
from dataclasses import asdict
from typing import Any

import torch

from minispeech import audio, flags
from minispeech.data.clips import hold_out
from minispeech.data.vocoder import VocoderBatch, VocoderBatches, load_waves
from minispeech.errors import clean_exit
from minispeech.features import MELS
from minispeech.models.vocoder import PRESETS, SourceFilter
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.trainer import Trainer
from minispeech.vocode import cents_apart

# Each preset's defaults for the flags. Its model's sizes are in models/vocoder.py.
SHARED = {"optimizer": "soap", "beta2": 0.98, "weight_decay": 0.01, "warmup_steps": 30}
RECIPES = {
    "small": {**SHARED, "steps": 6000, "batch_size": 8, "lr": 3e-3, "validate_every": 1000},
    "paper": {**SHARED, "steps": 200_000, "batch_size": 64, "lr": 1e-3, "validate_every": 5000},
}
DEPARTURES = "pitch from the mel, minimum-phase filters, matching to the mel, and no discriminator"
MEL_KEYWORDS = ("rate", "n_fft", "window", "hop", "n_mels", "low_hz", "high_hz", "floor")
VALID_SHARE = 0.02  # of the recordings, when the corpus has no validation split
VALID_FRAMES = 180  # in an excerpt: long enough to listen to


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="spectral")
    add = parser.add_argument_group("vocoder").add_argument
    add("--features", choices=MELS, default="16k", help="the mel settings to serve; --init keeps its own")
    add("--batch-size", type=flags.COUNT, help="excerpts in a batch")
    add("--crop-frames", type=flags.number(int, 12), default=49, help="mel frames in an excerpt")
    add("--speed-spread", type=flags.number(float, 0, 0.4), default=0.15, help="the deviation of the log of the speed")
    return flags.parse(parser, argv, "vocoder", RECIPES, inherited=["features"])


def save_sample(trainer: Trainer, model: SourceFilter, batch: VocoderBatch) -> None:
    """One excerpt as recorded and as vocoded. The picture also has the filters' own work, before any matching."""
    mel = batch.mels[:1]  # (1, T, mels)
    waves = torch.cat([batch.waves[:1], model(mel, rounds=0), model(mel)])  # (3, samples)
    recording, _, vocoded = waves.nan_to_num(0, 0, 0)  # a wild sample must not end the run
    with trainer.samples() as folder:
        audio.write(folder / "recording.wav", recording, model.rate)
        audio.write(folder / "vocoded.wav", vocoded, model.rate)
        save_picture(folder / "mels.png", *model.mel_magnitudes(waves).log().clamp(min=model.log_floor))


def validate(trainer: Trainer, model: SourceFilter, valid_set: VocoderBatches) -> dict[str, Any]:
    """The losses on held-out excerpts, and how far the model's pitch lies from the tracker's."""
    rows = []
    for index, batch in enumerate(trainer.held_out(valid_set)):
        losses = model.losses(*batch)
        rows.append((len(batch.mels), {"loss": sum(losses.values()), **losses}))
        f0_hz, _ = model.pitch(batch.mels)
        cents = cents_apart(f0_hz, batch.f0_hz)
        if n_voiced := len(cents):
            rows.append((n_voiced, {"pitch_error_cents": cents.mean()}))
        if index == 0 and trainer.is_writer:
            save_sample(trainer, model, batch)
    return trainer.mean(rows)


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args, fixed_shapes=True)

    # Data: excerpts with their mels, and with a pitch tracker's F0 to teach the pitch network.
    settings = MELS[args.features]
    corpus, valid_corpus = run.corpora()
    clips = load_waves(corpus, settings.rate, args.cache)
    given = load_waves(valid_corpus, settings.rate, args.cache) if valid_corpus else None
    train, valid = hold_out(clips, VALID_SHARE, at_most=200, given=given)
    train_set = VocoderBatches(
        train, settings, args.batch_size, args.crop_frames, speed_spread=args.speed_spread, device=run.data_device
    )
    valid_set = VocoderBatches(valid, settings, batch_size=4, frames=VALID_FRAMES, max_batches=10)

    # Model: it takes the mels of its own output, so it must know how they are made.
    model_config = run.model_config(SourceFilter, PRESETS, **{name: getattr(settings, name) for name in MEL_KEYWORDS})
    model = SourceFilter(**model_config)

    # Trainer: it resumes or loads --init here. The config goes into each checkpoint, and may not change in a run.
    data = {"train": train.fingerprint(), "valid": valid.fingerprint()}
    config = {"model": model_config, "features": asdict(settings), "data": data}
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config)
    trainer.say(f"this vocoder departs from its paper: {DEPARTURES}")

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set))

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # Forward: from mels (B, T, mels) to F0 and to waves, each compared with the recording's.
            with trainer.autocast():
                losses = model.losses(batch.mels, batch.waves, batch.f0_hz)
            loss = losses["spectral"] + losses["pitch"]

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(loss=loss, **losses)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set))

    trainer.say(run.how_to_use("vocode", valid.first.path, "--out", "vocoded"))


if __name__ == "__main__":
    main()
