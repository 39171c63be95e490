"""Train a far-field keyword spotter (DFSMN) from a folder of recordings of each word."""

import argparse
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minispeech import checkpoint, flags
from minispeech.data import kws
from minispeech.data.kws import Scenes
from minispeech.data.kws.report import report
from minispeech.data.kws.thresholds import calibrate
from minispeech.errors import clean_exit
from minispeech.models.dfsmn import DFSMN, PRESETS, class_names, detection_loss, frame_loss, keyword_scores, spoken
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.trainer import Trainer

# Each preset's defaults for the flags. Its model's sizes are in models/dfsmn.py.
RECIPES = {
    "small": dict(
        steps=6000,
        batch_size=32,
        detection_weight=0.2,
        augment=0.5,
        workers=1,
        optimizer="soap",
        beta2=0.98,
        lr=3e-3,
        weight_decay=0.1,
        validate_every=3000,
    ),
    "paper": dict(
        steps=150_000, batch_size=20, lr=5e-4, decay="constant", warmup_steps=0, clip_norm=0.0, validate_every=3000
    ),
}
DEMO_KEYWORD = "minami"
WORD_FINDER = 2  # the version of the rule that cuts words out of recordings; a run whose config lacks it uses 1
FROZEN_SHARE = 0.4  # of a base's units, if takes are few: those would wear away what it knows of other voices
VALID_FALSE_ALARMS = 2  # validation has enough scenes to expect this many,
VALID_SCENES_PER_SPEECH = 3  # but uses each stretch of held-out speech at most this often
MIN_VALID_BATCHES = 8
AMPLE_SPEECH_HOURS = 0.25  # with this much held out and many takes, the scores alone can set a threshold,
LOWEST_THRESHOLD = 0.2  # down to this;
CAUTIOUS_THRESHOLD = 0.5  # and otherwise down to this


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="loss")
    add = parser.add_argument_group("keyword spotting").add_argument
    corpora = dict[str, Any](type=Path, nargs="+", metavar="CORPUS")
    rate = flags.number(float, 1e-9, 1e6)
    batches = flags.number(int, 1, 10**7)
    ranges = "such as hard.snr_db=-10,5, or sir_db, ser_db, rt60_s, distance_m, speed, level_db (default: docs/kws.md)"
    add("--keywords", nargs="+", metavar="WORD", help="folders in --data; the rest are negatives (default: the demo's)")
    add("--negatives", **corpora, help="speech without the keywords (default: none)")
    add("--noise", type=Path, nargs="+", metavar="DIR", help="recordings of noise (default: synthetic hiss)")
    add("--rooms", type=Path, metavar="DIR", help="impulse responses, a channel a microphone (default: simulated)")
    add("--false-alarms", type=rate, default=1.0, help="an hour, over all keywords; sets the thresholds")
    add("--states", type=flags.number(int, 2, 16), default=4, help="ordered states in each keyword")
    add("--detection-weight", type=flags.SIZE, default=0.0, help="of the loss on each scene's best score")
    add("--mics", type=flags.number(int, 1, 16), default=2, help="microphones in a multi-channel scene")
    add("--mic-spacing", type=flags.number(float, 0, 1), default=0.1, help="metres between microphones")
    add("--single-rate", type=flags.SHARE, default=0.5, help="the share of batches with one channel")
    add("--batch-size", type=flags.number(int, 1, 8192), help="scenes of 3 s in a batch")
    add("--epoch-batches", type=batches, default=300, help="batches in an epoch")
    add("--valid-batches", type=batches, help="of held-out scenes (default: to suit --false-alarms and the audio)")
    add("--stage", **flags.SETTINGS, metavar="STAGE.RANGE=LOW,HIGH", help=ranges)
    add("--hard-negatives", **corpora, help="false alarms from spot --save, for a tenth of the scenes (default: none)")
    add("--augment", type=flags.SHARE, default=0.0, metavar="SHARE", help="of scenes warped, muffled or hurried")
    add("--from-scratch", action="store_true", help="start from random weights (default: from the shipped base)")
    add("--freeze", type=flags.WHOLE, metavar="UNITS", help="the first ones (default: 2 of the base's, for few takes)")
    args = flags.parse(parser, argv, "kws", RECIPES)
    if args.data and not args.keywords:
        parser.error("--data needs --keywords: the names of the folders that hold your words")
    if args.from_scratch and args.init:
        parser.error("give --init or --from-scratch, not both")
    args.keywords = args.keywords or [DEMO_KEYWORD]

    # A new run starts from the shipped base, which has the small preset's sizes.
    sizes = PRESETS[args.preset or "small"] | dict(args.set or [])
    if sizes == PRESETS["small"] and not (args.init or args.from_scratch or args.resumed):
        args.init = kws.BASE
    return args


def find_base(args: argparse.Namespace, run: Run) -> Path | None:
    """The base that this run descends from, if any. Besides the weights, it aligns the takes and adds other sounds."""
    if not args.data or not ("symbols" in run.inherited or "from_base" in run.inherited):
        return None
    init_is_base = args.init and "symbols" in checkpoint.load(args.init, "kws")["config"]
    return args.init if init_is_base else kws.BASE


def prepare(args: argparse.Namespace, run: Run, word_finder: int, base: Path | None) -> tuple[Scenes, Scenes]:
    """Cache the recordings, and give the training and the validation batches."""
    stages = kws.curriculum(args.stage or [])
    train, valid = kws.load_sounds(
        run.corpus(),
        run.valid_corpus(),
        negatives=args.negatives or [],
        noise=args.noise or [],
        keywords=args.keywords,
        folder=args.cache,
        hard_negatives=args.hard_negatives or [],
        word_finder=word_finder,
        base=base,
    )
    train_set = Scenes(
        train,
        n_batches=args.epoch_batches,
        batch_size=args.batch_size,
        n_states=args.states,
        stages=stages,
        single_rate=args.single_rate,
        n_mics=args.mics,
        spacing_m=args.mic_spacing,
        measured=kws.measured_rooms(args.rooms) if args.rooms else [],
        device=run.data_device,
        augment=args.augment,
    )

    # The thresholds come from the validation scenes, so a lower rate of false alarms needs more of them.
    wanted_hours = min(VALID_FALSE_ALARMS / args.false_alarms, VALID_SCENES_PER_SPEECH * valid.speech_hours)
    batch_hours = train_set.hours / len(train_set)
    n_batches = args.valid_batches or max(math.ceil(wanted_hours / batch_hours), MIN_VALID_BATCHES)
    valid_set = replace(train_set, sounds=valid, n_batches=n_batches, training=False)

    if not args.negatives and not base:
        run.warn("no --negatives: the model hears little other speech, so expect false alarms in conversation")
    if not train.noise:
        run.warn("no --noise: the model hears only hiss, so expect misses and false alarms in real noise")
    heard_hours = min(valid.speech_hours, valid_set.hours)
    if args.false_alarms * heard_hours < 1 and "speech" not in train.from_stock:
        run.warn(
            f"{60 * heard_hours:.1f} minutes of held-out speech are too little to calibrate {args.false_alarms:g} "
            "false alarms an hour; expect more, or add --negatives"
        )
    return train_set, valid_set


def units_to_freeze(args: argparse.Namespace, model: DFSMN, train_set: Scenes, base: Path | None) -> int:
    if args.freeze is not None:
        return args.freeze
    return round(FROZEN_SHARE * len(model.units)) if base and train_set.sounds.has_few_takes else 0


def draw_posteriors(trainer: Trainer, features: Tensor, labels: Tensor, logits: Tensor, said: Tensor) -> None:
    """Three scenes end to end, with keywords if any has one: their mels, their labels and the model's posteriors."""
    shown = said.sum(1).argsort(descending=True)[:3]
    mels = features[shown, :, 0, : kws.FEATURES.n_mels]  # of the first microphone
    truth = F.one_hot(labels[shown], logits.shape[2])
    posteriors = logits[shown].softmax(2)
    with trainer.samples() as folder:
        save_picture(folder / "posteriors.png", mels.flatten(0, 1), truth.flatten(0, 1), posteriors.flatten(0, 1))


def validate(
    trainer: Trainer, model: DFSMN, valid_set: Scenes, args: argparse.Namespace, lowest: float
) -> dict[str, Any]:
    """Score the held-out scenes, and set each keyword's threshold from those without a keyword, `lowest` at least."""
    rows = []
    said_rows = []
    best_rows = []
    for index, (features, labels) in enumerate(trainer.held_out(valid_set)):
        logits = model(features)
        # The frame loss alone picks best.pt.
        rows.append((labels.numel(), dict(loss=frame_loss(logits, labels))))
        batch_said = spoken(labels, logits.shape[2], args.states)  # (B, K)
        scores, _ = keyword_scores(logits.log_softmax(2), args.states)  # (B, T, K)
        said_rows += batch_said.tolist()
        best_rows += scores.amax(1).tolist()
        if index == 0 and trainer.is_writer:
            draw_posteriors(trainer, features, labels, logits, batch_said)
    said = np.array(trainer.gather(said_rows))  # (scenes, K), of all ranks
    best = np.array(trainer.gather(best_rows))

    # The keywords share the allowed false alarms equally. The hours are those of all the scenes, as in a stream where
    # some of the time goes to keywords. The thresholds are saved with the weights.
    hours = valid_set.hours * len(said) / (len(valid_set) * valid_set.batch_size)
    allowed = args.false_alarms * hours / len(args.keywords)
    negatives = best[~said.any(1)]
    thresholds = np.array([calibrate(column, allowed, lowest=lowest) for column in negatives.T])
    trainer.extra["thresholds"] = dict(zip(args.keywords, thresholds.tolist(), strict=True))

    missed = (best < thresholds)[said]
    errors = dict(
        miss_percent=100 * float(missed.mean()) if len(missed) else math.nan,
        false_alarms=int((negatives >= thresholds).any(1).sum()),
    )
    return trainer.mean(rows) | errors | dict(thresholds=thresholds.tolist())


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)

    # Data: scenes made on the fly, in which each frame is filler or one of the equal parts (states) of a keyword.
    word_finder = run.inherited.get("word_finder", 1) if run.resuming else WORD_FINDER
    base = find_base(args, run)
    train_set, valid_set = prepare(args, run, word_finder, base)
    classes = class_names(args.keywords, args.states)

    # Model: it standardises its own inputs, by a few batches from the middle of the curriculum.
    sizes = run.sizes(DFSMN, PRESETS, n_features=kws.N_FEATURES, n_classes=len(classes))
    model = DFSMN(**sizes)
    batches = [train_set.batch(index=0, epoch=0, progress=0.5, rng=np.random.default_rng(seed)) for seed in range(4)]
    model.standardize(torch.cat([batch.features.flatten(0, 2) for batch in batches]))
    n_frozen = units_to_freeze(args, model, train_set, base)
    if n_frozen:
        model.input.requires_grad_(False)
        model.units[:n_frozen].requires_grad_(False)
    run.compile(model.units)

    # Trainer: it resumes, or loads the base or --init. The last layer's rows are named, so known words are kept.
    config = dict[str, Any](model=sizes, features=asdict(kws.FEATURES), keywords=args.keywords, n_states=args.states)
    config["word_finder"] = word_finder
    if base:
        config["from_base"] = True
    if n_frozen:
        config["frozen_units"] = n_frozen
    config["data"] = dict(
        train=train_set.sounds.fingerprint(),
        valid=valid_set.sounds.fingerprint(),
        measured_rooms=len(train_set.measured),
    )
    rows = {"decision.weight": classes, "decision.bias": classes}
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config, rows=rows)

    # Let the user check what was taken for the words, and let `evaluate` know these recordings again.
    if trainer.is_writer:
        with trainer.samples() as folder:
            trainer.say(kws.show_kept(folder, args.keywords, train_set.sounds, valid_set.sounds))
        trainer.extra["recordings"] = sorted(train_set.sounds.signatures() | valid_set.sounds.signatures())

    # A short validation comes first, so that a mistake in it shows at once.
    is_ample = valid_set.sounds.speech_hours >= AMPLE_SPEECH_HOURS and not train_set.sounds.has_few_takes
    lowest = LOWEST_THRESHOLD if base and is_ample else CAUTIOUS_THRESHOLD
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, args, lowest))

    for _epoch in trainer.epochs():
        for features, labels in trainer.batches(train_set):  # (B, T, C, F), and classes (B, T)
            # Forward: logits (B, T, classes), judged frame by frame and by each scene's best keyword score.
            with trainer.autocast():
                logits = model(features)
            loss = frame_loss(logits, labels) + args.detection_weight * detection_loss(logits, labels, args.states)

            # Backward, and the update.
            trainer.backward(loss)
            trainer.step()

            # Log; now and then, validate and save.
            trainer.log(loss=loss)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set, args, lowest))

    best = args.out / "best.pt"
    if trainer.is_writer and best.exists():
        trainer.say(report(best, train_set, valid_set, false_alarms=args.false_alarms))
    trainer.say(run.how_to_use("spot", valid_set.sounds.keywords[0].utterances[0].path))


if __name__ == "__main__":
    main()
