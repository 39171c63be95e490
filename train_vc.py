"""Train voice conversion: a decoder from VQ-CPC's units to the voices of a corpus. It needs no transcripts."""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minispeech import audio, checkpoint, flags
from minispeech.data import cpc as crops
from minispeech.data import vocoder as excerpts
from minispeech.data.clips import hold_out, split_within_voices
from minispeech.data.vc import DisguisedBatch, Disguises, content
from minispeech.errors import InputError, clean_exit
from minispeech.features import MELS, MelSettings
from minispeech.models import cpc
from minispeech.models.vc import PRESETS, Decoder
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.trainer import Trainer
from minispeech.vocode import choose_vocoder

# Each preset's defaults for the flags. Its model's sizes are in models/vc.py.
SHARED = dict(optimizer="soap", beta2=0.98, weight_decay=0.05)
RECIPES = {
    "small": dict(SHARED, steps=3000, batch_size=8, lr=4e-3, validate_every=1000),
    "paper": dict(SHARED, steps=100_000, batch_size=64, lr=1e-3, validate_every=5000),
}
VALID_SHARE = 0.02  # of the recordings
MAX_VALID_CLIPS = 200
MAX_VALID_BATCHES = 8


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="loss")
    add = parser.add_argument_group("voice conversion").add_argument
    add("--units", type=Path, metavar="CHECKPOINT", help="of train_cpc.py (default: that of --init, or the demo's)")
    add("--input", choices=("vectors", "units"), default="vectors", help="the encoder's, before or after quantising")
    add("--features", choices=MELS, default="16k", help="mel settings; the shipped vocoder serves 16k")
    add("--batch-size", type=flags.number(int, 1, 4096), help="excerpts in a batch")
    add("--crop-frames", type=flags.number(int, 32, 4096), default=128, help="mel frames in an excerpt")
    add("--speed-range", type=flags.number(float, 0, 0.5), default=0.2, help="of the disguise, as a log; 0 is none")
    return flags.parse(parser, argv, "vc", RECIPES)


def find_encoder(args: argparse.Namespace, run: Run) -> tuple[cpc.Encoder, dict[str, Any]]:
    """The encoder, and its config. A decoder knows only its own encoder's units, so inherited weights keep theirs."""
    if run.inherited:
        if args.units and not run.resuming:
            run.warn(f"--units is not used, since {args.init} holds the encoder that its decoder learnt from")
        config = run.inherited["encoder"]
        return cpc.Encoder(**config["model"]), config  # the Trainer loads its weights
    if args.units:
        state = checkpoint.load(args.units, "cpc")
        config = {key: state["config"][key] for key in ("model", "features")}
        return checkpoint.build_model(cpc.Encoder, state, args.units, prefix="encoder."), config
    if args.data or args.input == "units":
        raise InputError("no encoder: train one with train_cpc.py, and give its best.pt after --units")
    run.warn("no --units: the encoder is untrained, so its vectors keep much of the source's voice")
    sizes: dict[str, Any] = dict(cpc.PRESETS["small"], n_mels=crops.FEATURES["normalised"].n_mels)
    return cpc.Encoder(**sizes), dict(model=sizes, features="normalised")


def prepare(
    args: argparse.Namespace, run: Run, settings: MelSettings, feature_kind: str
) -> tuple[Disguises, Disguises, list[str]]:
    """The training and the validation batches, and the names of the speakers."""
    clips = excerpts.load(run.corpus(), settings.rate, args.cache)
    valid_corpus = run.valid_corpus()
    valid = excerpts.load(valid_corpus, settings.rate, args.cache) if valid_corpus else None
    train, valid = split_within_voices(clips, valid, partial(hold_out, share=VALID_SHARE, at_most=MAX_VALID_CLIPS))
    speakers = sorted(train.groups(lambda u: u.speaker))

    shared = dict(batch_size=args.batch_size, frames=args.crop_frames, speed_range=args.speed_range)
    train_set = Disguises(train, settings, feature_kind, speakers, **shared)
    valid_set = Disguises(valid, settings, feature_kind, speakers, **shared, max_batches=MAX_VALID_BATCHES)
    return train_set, valid_set, speakers


def save_sample(
    trainer: Trainer, decoder: Decoder, batch: DisguisedBatch, units: Tensor, settings: MelSettings
) -> None:
    """One excerpt as recorded, rebuilt in its own voice, and converted to the next speaker's."""
    own = int(batch.speakers[0])
    other = (own + 1) % len(decoder.pitch_centre)
    f0_hz = torch.stack([batch.f0_hz[0], decoder.move_pitch(batch.f0_hz[0], other)])  # (2, T)
    speakers = torch.tensor([own, other], device=trainer.device)
    rebuilt, converted = decoder(units[:1].expand(2, -1, -1), batch.positions, f0_hz, speakers).nan_to_num()
    to_wave = choose_vocoder(None, settings)
    with trainer.samples() as folder:
        save_picture(folder / "mels.png", batch.mels[0], rebuilt, converted)
        audio.write(folder / "source.wav", to_wave(batch.mels[0]), settings.rate)
        audio.write(folder / "converted.wav", to_wave(converted, f0_hz=f0_hz[1]), settings.rate)


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)

    # Encoder: it is frozen, and it stays in the checkpoint, which is then all that `convert` needs.
    encoder, encoder_config = find_encoder(args, run)
    encoder.requires_grad_(False)
    input_kind = run.inherit("input", args.input, flag="--input")

    # Data: excerpts of the target voices. The encoder hears each in disguise (at another speed, in a room and in
    # noise), so that the decoder must take the voice from its speaker embedding.
    settings = MelSettings(**run.inherit("features", asdict(MELS[args.features]), flag="--features"))
    train_set, valid_set, speakers = prepare(args, run, settings, encoder_config["features"])

    # Decoder: its buffers hold the corpus's mel_mean and mel_std, and each speaker's pitch_centre and pitch_spread.
    unit_dim = encoder.quantizer.embedding.shape[1] + 1  # with the level
    sizes = run.sizes(Decoder, PRESETS, n_speakers=len(speakers), unit_dim=unit_dim, n_mels=settings.n_mels)
    decoder = Decoder(**sizes)
    decoder.load_state_dict(train_set.statistics(), strict=False)
    run.compile([decoder.content, decoder.voice])

    # Trainer: it resumes or loads --init here, which matches the speakers' rows by name.
    model = nn.ModuleDict(dict(encoder=encoder, decoder=decoder))
    rows = {f"decoder.{name}": speakers for name in ("speakers.weight", "pitch_centre", "pitch_spread")}
    config = dict(model=sizes, encoder=encoder_config, input=input_kind, features=asdict(settings), speakers=speakers)
    config["data"] = dict(train=train_set.clips.fingerprint(), valid=valid_set.clips.fingerprint())
    trainer = run.trainer(model, run.optimizer(decoder), run.schedule(), config=config, rows=rows)

    def validate() -> dict[str, Any]:
        scores = []
        for index, batch in enumerate(trainer.held_out(valid_set)):
            units = content(encoder, batch.features, input_kind)
            mels = decoder(units, batch.positions, batch.f0_hz, batch.speakers)
            scores.append((len(mels), dict(loss=decoder.loss(mels, batch.mels))))
            if index == 0 and trainer.is_writer:
                save_sample(trainer, decoder, batch, units, settings)
        return trainer.mean(scores)

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate())

    for _epoch in trainer.epochs():
        for batch in trainer.batches(train_set):
            # Forward: from the units (B, U, D) of the disguised speech to the mels (B, T, mels) of the plain speech.
            units = content(encoder, batch.features, input_kind)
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
    trainer.say(run.how_to_use("convert", valid_set.clips.utterances[0].path, *voice, "--out", "converted"))


if __name__ == "__main__":
    main()
