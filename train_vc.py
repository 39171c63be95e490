"""Train voice conversion: a decoder from VQ-CPC's units to the voices of a corpus. It needs no transcripts."""

import argparse
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minispeech import audio, checkpoint, flags, pretrained
from minispeech.data.clips import hold_out, split_within_voices
from minispeech.data.vc import VCBatch, VCBatches, content, statistics
from minispeech.data.vocoder import load_waves
from minispeech.errors import InputError, clean_exit
from minispeech.features import MELS, MelSettings
from minispeech.models.cpc import Encoder
from minispeech.models.vc import PRESETS, Decoder
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.trainer import Trainer
from minispeech.vocode import choose_vocoder

# Each preset's defaults for the flags. Its model's sizes are in models/vc.py.
SHARED = {"optimizer": "soap", "beta2": 0.98, "weight_decay": 0.05}
RECIPES: flags.Recipes = {
    "small": {**SHARED, "steps": 3000, "batch_size": 8, "lr": 4e-3, "validate_every": 1000},
    "paper": {**SHARED, "steps": 100_000, "batch_size": 64, "lr": 1e-3, "validate_every": 5000},
    "init": {"steps": 1000, "lr": 1e-3, "validate_every": 200},  # for minutes of one voice
}
DEPARTURES = "a convolutional decoder of mels, which is given the pitch, and by default unquantised vectors"
VALID_SHARE = 0.02  # of the recordings


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="loss")
    parser.add_argument(
        "--units", type=Path, metavar="CHECKPOINT", help="of train_cpc.py (default: --init's, or shipped)"
    )
    add = parser.add_argument_group("voice conversion").add_argument
    add("--input", choices=("vectors", "units"), default="vectors", help="the encoder's, before or after quantising")
    add("--features", choices=MELS, default="16k", help="mel settings; the shipped vocoder serves 16k")
    add("--batch-size", type=flags.COUNT, help="excerpts in a batch")
    add("--crop-frames", type=flags.number(int, 32), default=128, help="mel frames in an excerpt")
    add("--speed-range", type=flags.number(float, 0, 0.5), default=0.2, help="as a log; 0 perturbs nothing")
    args = flags.parse(parser, argv, "vc", RECIPES, inherited=["features", "input"])
    if args.resuming and "units" not in args.typed:
        args.units = None  # the checkpoint holds the encoder, so the file that it came from may change or go
    return args


def find_encoder(units: Path | None, start: dict[str, Any] | None) -> tuple[Encoder, dict[str, Any]]:
    """The encoder, and its config. A decoder knows only its own encoder's units, so a run's `start` keeps its own."""
    if start and not units:
        state = {**start, "config": start["config"]["encoder"]}
    else:
        state = pretrained.load(units or "shipped", "cpc")
    codebook = "encoder.quantizer.embedding"
    if start and not state["model"][codebook].equal(start["model"][codebook]):
        raise InputError(f"--units {units}: the decoder learnt from another encoder; leave this out, or start afresh")
    encoder = checkpoint.build_model(Encoder, state, units or "--units", prefix="encoder.")
    return encoder, {key: state["config"][key] for key in ("model", "features")}


def save_sample(trainer: Trainer, decoder: Decoder, batch: VCBatch, units: Tensor, settings: MelSettings) -> None:
    """One excerpt as recorded, rebuilt in its own voice, and converted to the next speaker's."""
    _, positions, (own_hz, *_), (own, *_), (mel, *_) = batch
    other = (own + 1) % decoder.speakers.num_embeddings
    moved_hz = decoder.move_pitch(own_hz, int(other))
    mels = decoder(units[:1], positions, torch.stack([own_hz, moved_hz]), torch.stack([own, other]))
    rebuilt, converted = mels.nan_to_num()  # a wild sample must not end the run
    to_wave = choose_vocoder(None, settings)
    with trainer.samples() as folder:
        save_picture(folder / "mels.png", mel, rebuilt, converted)
        audio.write(folder / "source.wav", to_wave(mel), settings.rate)
        audio.write(folder / "converted.wav", to_wave(converted, f0_hz=moved_hz), settings.rate)


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args, fixed_shapes=True)

    # Encoder: it is frozen, and it stays in the checkpoint, which is then all that `convert` needs.
    encoder, encoder_config = find_encoder(args.units, run.start)
    encoder.requires_grad_(False)

    # Data: excerpts of the target voices. The encoder hears each perturbed (at another speed, in a room and in
    # noise), so that the decoder must take the voice from its speaker embedding.
    settings = MELS[args.features]
    corpus, valid_corpus = run.corpora()
    clips = load_waves(corpus, settings.rate, args.cache)
    given = load_waves(valid_corpus, settings.rate, args.cache) if valid_corpus else None
    train, valid = split_within_voices(clips, given, partial(hold_out, share=VALID_SHARE, at_most=200))
    speakers = sorted({u.speaker for u in train.utterances})
    train_set = VCBatches(
        train,
        settings,
        args.batch_size,
        args.crop_frames,
        device=run.data_device,
        kind=encoder_config["features"],
        speakers=speakers,
        speed_range=args.speed_range,
    )
    valid_set = replace(train_set, clips=valid, max_batches=8, device="cpu")

    # Decoder: its buffers hold the mean and deviation of the corpus's mels, and each speaker's range of pitch.
    unit_dim = encoder.quantizer.embedding.shape[1] + 1  # with the level
    model_config = run.model_config(
        Decoder, PRESETS, n_speakers=len(speakers), unit_dim=unit_dim, n_mels=settings.n_mels
    )
    decoder = Decoder(**model_config)
    mel_statistics, pitch_ranges = statistics(train, settings)
    decoder.load_state_dict(mel_statistics, strict=False)

    # Trainer: it resumes or loads --init here, which matches the speakers' rows by name.
    model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
    rows = {f"decoder.{name}": speakers for name in ("speakers.weight", "pitch_centre", "pitch_spread")}
    config = {
        "model": model_config,
        "encoder": encoder_config,
        "input": args.input,
        "features": asdict(settings),
        "speakers": speakers,
        "data": {"train": train.fingerprint(), "valid": valid.fingerprint()},
    }
    trainer = run.trainer(model, run.optimizer(decoder), run.schedule(), config=config, rows=rows)
    trainer.say(f"this converter departs from its paper: {DEPARTURES}")

    # The pitch is always that of these recordings: the same name may have been another voice in --init.
    decoder.load_state_dict(pitch_ranges, strict=False)

    def validate() -> dict[str, Any]:
        scores = []
        for index, batch in enumerate(trainer.held_out(valid_set)):
            units = content(encoder, batch.features, args.input)
            mels = decoder(units, batch.positions, batch.f0_hz, batch.speakers)
            scores.append((len(mels), {"loss": decoder.loss(mels, batch.mels)}))
            if index == 0 and trainer.is_writer:
                save_sample(trainer, decoder, batch, units, settings)
        return trainer.mean(scores)

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate())

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # Forward: from the units (B, U, D) of the perturbed speech to the mels (B, T, mels) of the plain speech.
            units = content(encoder, batch.features, args.input)
            with trainer.autocast():
                mels = decoder(units, batch.positions, batch.f0_hz, batch.speakers)
            loss = decoder.loss(mels, batch.mels)

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(loss=loss)
            if trainer.validation_due:
                trainer.checkpoint(validate())

    voice = ["--speaker", speakers[0]] if len(speakers) > 1 else []
    trainer.say(run.how_to_use("convert", valid.first.path, *voice, "--out", "converted"))


if __name__ == "__main__":
    main()
