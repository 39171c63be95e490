"""Train a base for keyword spotters: a DFSMN that spells transcribed speech, heard in rooms and noise, by CTC."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minispeech import checkpoint, flags
from minispeech.data import kws
from minispeech.data.kws import TranscribedScenes
from minispeech.errors import clean_exit
from minispeech.models.dfsmn import DFSMN, PRESETS
from minispeech.script import Run
from minispeech.trainer import Trainer

# Each preset's defaults for the flags. Its model's sizes are in models/dfsmn.py.
RECIPES: dict[str, dict[str, Any]] = {
    "small": dict(
        steps=100_000, workers=1, optimizer="soap", beta2=0.98, lr=3e-3, weight_decay=0.05, validate_every=5000
    ),
    "paper": dict(steps=300_000, lr=1e-3, validate_every=5000),
}
EPOCH_BATCHES = 300  # scenes are made afresh, so an epoch is only a count


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="loss")
    add = parser.add_argument_group("keyword base").add_argument
    add("--language", metavar="CODE", help="such as en-us: learn espeak-ng's phonemes (default: letters)")
    add("--noise", type=Path, nargs="+", metavar="DIR", help="recordings of noise (default: synthetic hiss)")
    add("--augment", type=flags.SHARE, default=0.5, metavar="SHARE", help="of scenes warped, muffled or hurried")
    add("--batch-size", type=flags.number(int, 1, 1024), default=4, help="scenes of 16 s in a batch")
    add("--valid-batches", type=flags.number(int, 1, 10**6), default=20, help="of held-out scenes")
    parser.set_defaults(out=Path("runs/kws-base"))
    return flags.parse(parser, argv, "kws", RECIPES)


def prepare(args: argparse.Namespace, run: Run) -> tuple[TranscribedScenes, TranscribedScenes, list[str]]:
    """Cache the sentences and the noise, and give the training and the validation batches, and the classes."""
    train, valid = kws.load_transcribed(run.corpus(), run.valid_corpus(), args.noise or [], args.cache)
    classes, targets = kws.spell_out([train, valid], args.language)
    train_set = TranscribedScenes(
        train,
        targets,
        n_batches=EPOCH_BATCHES,
        batch_size=args.batch_size,
        stages=kws.curriculum(),
        augment=args.augment,
        device=run.data_device,
    )
    return train_set, replace(train_set, sounds=valid, n_batches=args.valid_batches, training=False), classes


def ctc_loss(logits: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
    """Connectionist temporal classification (Graves et al. 2006), in nats a symbol. Class 0 is the blank."""
    n_scenes, n_frames, _ = logits.shape
    log_posteriors = logits.float().log_softmax(2).transpose(0, 1)  # (T, B, classes)
    frames = torch.full((n_scenes,), n_frames)
    # Very quick speech can have more symbols than frames. Such a scene has no alignment, and counts for nothing.
    return F.ctc_loss(log_posteriors, targets, frames, target_lengths, zero_infinity=True)


def validate(trainer: Trainer, model: DFSMN, valid_set: TranscribedScenes) -> dict[str, Any]:
    rows = []
    for features, targets, target_lengths in trainer.held_out(valid_set):
        rows.append((len(features), dict(loss=ctc_loss(model(features), targets, target_lengths))))
    return trainer.mean(rows)


def save_base(folder: Path, train_set: TranscribedScenes) -> Path:
    """Write `base.pt`: the best checkpoint without its training state, and with a stock of the training sounds."""
    state = checkpoint.load(folder / "best.pt")
    del state["optimizer"], state["trainer"]
    state["extra"]["stock"] = kws.pack_stock(train_set.sounds.speech, train_set.sounds.noise)
    torch.save(state, folder / "base.pt")
    return folder / "base.pt"


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)

    # Data: whole sentences, in the rooms and noise that keywords will be heard in.
    train_set, valid_set, classes = prepare(args, run)

    # Model: the keyword spotter's network, with a class for each letter or phoneme. It standardises its own inputs.
    sizes = run.sizes(DFSMN, PRESETS, n_features=kws.N_FEATURES, n_classes=len(classes))
    model = DFSMN(**sizes)
    batches = [train_set.batch(0, 0, 0.5, np.random.default_rng(seed)) for seed in range(4)]
    model.standardize(torch.cat([batch.features.flatten(0, 2) for batch in batches]))
    run.compile(model.units)

    # Trainer: the last layer's rows are named, so a keyword run that starts from this one replaces just those.
    data = dict(train=train_set.sounds.fingerprint(), valid=valid_set.sounds.fingerprint())
    config = dict(model=sizes, features=asdict(kws.FEATURES), symbols=classes, data=data)
    rows = {"decision.weight": classes, "decision.bias": classes}
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config, rows=rows)

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set))

    for _epoch in trainer.epochs():
        for features, targets, target_lengths in trainer.batches(train_set):
            # Forward: features (B, T, C, F) -> logits (B, T, classes).
            with trainer.autocast():
                logits = model(features)
            loss = ctc_loss(logits, targets, target_lengths)

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(loss=loss)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set))

    if trainer.is_writer and (args.out / "best.pt").exists():
        trainer.say(f"use it: give train_kws.py --init {save_base(args.out, train_set)}")


if __name__ == "__main__":
    main()
