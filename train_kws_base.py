"""Train a base for keyword spotters: a DFSMN that spells transcribed speech, heard in rooms and noise."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minispeech import checkpoint, flags
from minispeech.data.kws.batches import LONG_SCENE, STAGES, SentenceBatches
from minispeech.data.kws.frontend import FEATURES, N_FEATURES
from minispeech.data.kws.recordings import Sounds, add_noise, divide, load_sentences, plain
from minispeech.data.reading import Listener
from minispeech.errors import InputError, clean_exit
from minispeech.models.dfsmn import DFSMN, PRESETS, frame_loss
from minispeech.script import Run
from minispeech.text import Tokenizer
from minispeech.text.phonemes import STRESSES
from minispeech.text.pronounce import MARKS
from minispeech.trainer import Trainer

# Each preset's defaults for the flags. Its model's sizes are in models/dfsmn.py.
RECIPES: flags.Recipes = {
    "small": {
        "steps": 100_000, "workers": 1, "optimizer": "soap", "beta2": 0.98, "lr": 3e-3, "weight_decay": 0.05,
        "validate_every": 5000,
    },
    "paper": {"steps": 300_000, "lr": 1e-3, "validate_every": 5000},
}  # fmt: skip
HELD_OUT_SHARE = 0.05
PLACES = ("here", "before", "after")  # the phonemes of a frame's label
FRAME_WEIGHT = 3.0
EPOCH_BATCHES = 300  # scenes are made afresh, so an epoch is only a count


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="loss")
    add = parser.add_argument
    add("--language", metavar="CODE", help="such as en-us: learn espeak-ng's phonemes (default: letters)")
    add(
        "--align",
        **flags.SWITCH,
        default=True,
        help="in English, also learn each frame's phoneme from the shipped base",
    )
    add("--noise", type=Path, nargs="+", default=[], metavar="CORPUS", help="recordings of noise (default: made up)")
    add("--augment", type=flags.SHARE, default=0.5, metavar="SHARE", help="of scenes warped, muffled or hurried")
    add("--batch-size", type=flags.COUNT, default=4, help="scenes of 16 s in a batch")
    add("--valid-batches", type=flags.COUNT, default=20, help="of held-out scenes")
    parser.set_defaults(out=Path("runs/kws-base"))
    return flags.parse(parser, argv, "kws", RECIPES, fixed=("language", "align"))


def spell(text: str, language: str | None) -> list[str]:
    """The letters of a text, or in a `language` its phonemes. Spaces and marks are left out: they have no sound."""
    symbols = Tokenizer(language=language).split(text) if language else plain(text)
    return [symbol.lstrip(STRESSES) for symbol in symbols if symbol not in (" ", *MARKS)]


def prepare(
    args: argparse.Namespace, run: Run, aligner: Listener | None
) -> tuple[SentenceBatches, SentenceBatches, list[str]]:
    """The training and the validation batches, and CTC's classes: the blank, then each symbol that occurs."""
    corpus, valid = run.corpora()
    train, held = Sounds(), Sounds()
    given = load_sentences(valid, LONG_SCENE, args.cache) if valid else None
    divide(load_sentences(corpus, LONG_SCENE, args.cache), train.speech, held.speech, HELD_OUT_SHARE, given)
    spellings = {u.text: spell(u.text, args.language) for clips in train.speech + held.speech for u in clips.utterances}
    classes = ["<blank>", *sorted(set().union(*spellings.values()))]
    add_noise(train, held, corpus, args.noise, args.cache)

    train_set = SentenceBatches(
        sounds=train,
        targets={text: [classes.index(symbol) for symbol in symbols] for text, symbols in spellings.items()},
        alignments={u: aligner.alignment(u) for u in train.speech[0].utterances} if aligner else {},
        n_batches=EPOCH_BATCHES,
        batch_size=args.batch_size,
        stages=STAGES,
        augment=args.augment,
        device=run.data_device,
    )
    return train_set, replace(train_set, sounds=held, n_batches=args.valid_batches, training=False), classes


def ctc_loss(logits: Tensor, targets: Tensor, target_lengths: Tensor) -> Tensor:
    """Connectionist temporal classification (Graves et al. 2006), in nats a symbol. Class 0 is the blank.

    It runs on the CPU: torch has no CTC for MPS, and on CUDA its gradient is not deterministic. The tensors are small.
    """
    n_scenes, n_frames, _ = logits.shape
    lengths = torch.full((n_scenes,), n_frames)
    log_posteriors = logits.cpu().log_softmax(2, torch.float32).transpose(0, 1)  # (T, B, classes)
    # Very quick speech can have more symbols than frames. Such a scene has no alignment, and counts for nothing.
    loss = F.ctc_loss(log_posteriors, targets.cpu(), lengths, target_lengths.cpu(), zero_infinity=True)
    return loss.to(logits.device)


def validate(trainer: Trainer, model: DFSMN, valid_set: SentenceBatches, n_symbols: int) -> dict[str, Any]:
    losses = [
        ctc_loss(model(features)[..., :n_symbols], targets, target_lengths)
        for features, targets, target_lengths, _ in trainer.held_out(valid_set)
    ]
    return trainer.mean([(1, {"loss": loss}) for loss in losses])


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args, fixed_shapes=True)

    # Data: whole sentences, in the rooms and noise that keywords will be heard in. CTC alone must find where
    # each sound lies in that noise, and learns slowly. So the shipped base finds it in the clean recording.
    is_aligned = args.align and str(args.language).startswith("en")
    aligner = Listener(Tokenizer(language=args.language)) if is_aligned else None
    train_set, valid_set, symbols = prepare(args, run, aligner)
    triphones = [f"{place} {phoneme}" for place in PLACES for phoneme in aligner.symbols] if aligner else []
    classes = symbols + triphones

    # Model: the keyword spotter's network, with a class for each letter or phoneme. It standardises its own inputs.
    model_config = run.model_config(DFSMN, PRESETS, n_features=N_FEATURES, n_classes=len(classes))
    model = DFSMN(**model_config)
    model.standardize(train_set.typical_frames())

    # Trainer: the last layer's rows are named, so a keyword run that starts from this one replaces just those.
    data = [clips.fingerprint() for clips in train_set.sounds.own() + valid_set.sounds.own()]
    config = {"model": model_config, "features": asdict(FEATURES), "symbols": symbols, "data": data}
    rows = {"decision.weight": classes, "decision.bias": classes}
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config, rows=rows)

    # A run replaces only a base.pt of its own, which has the same input statistics: those never change in a run.
    best, base = args.out / "best.pt", args.out / "base.pt"
    if base.exists() and not (run.resuming and checkpoint.load(base)["model"]["mean"].equal(model.mean.cpu())):
        raise InputError(f"{base} is not this run's; move it, or give another --out")

    # A short validation comes first, so that a mistake in it shows at once.
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, len(symbols)))

    for _epoch in trainer.epochs():
        for features, targets, target_lengths, labels in trainer.batches(train_set):
            # Forward: features (B, T, C, F) -> logits (B, T, classes).
            with trainer.autocast():
                logits = model(features)

            # Loss: the first classes spell the scene, and any others name each frame's phonemes (B, T, 3).
            ctc_logits, frame_logits = logits.tensor_split([len(symbols)], 2)
            loss = ctc_loss(ctc_logits, targets, target_lengths)
            if aligner:
                by_place = frame_logits.reshape(len(logits), -1, len(aligner.symbols))  # (B, 3·T, phonemes)
                loss = loss + FRAME_WEIGHT * frame_loss(by_place, labels)

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(loss=loss)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set, len(symbols)))

    if trainer.is_writer and best.exists():  # the base is the best checkpoint without its training state
        state = checkpoint.load(best)
        del state["optimizer"], state["trainer"]
        checkpoint.save(state, base)
        trainer.say(f"use it: give train_kws.py --init {base}")


if __name__ == "__main__":
    main()
