"""Train a far-field keyword spotter (DFSMN) from a folder of recordings of each word."""

import argparse
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from minispeech import flags
from minispeech.data import demo
from minispeech.data.kws import keywords, scenes
from minispeech.errors import InputError, clean_exit
from minispeech.models.dfsmn import DFSMN, PRESETS, detection_loss, frame_loss, keyword_scores, spoken
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.spot import calibrate
from minispeech.trainer import Trainer

RECIPES = {
    "small": dict(
        steps=6000,
        batch_size=32,
        detection_weight=0.2,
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
RANGES = ", ".join(asdict(scenes.STAGES["easy"]))
SCENE_HOURS = scenes.SAMPLES / keywords.RATE / 3600


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="loss")
    add = parser.add_argument_group("keyword spotting").add_argument
    add("--keywords", nargs="+", metavar="WORD", help="folders in --data; the rest are negatives (default: the demo's)")
    add("--negatives", type=Path, nargs="+", metavar="CORPUS", help="speech without the keywords (default: none)")
    add("--noise", type=Path, nargs="+", metavar="DIR", help="recordings of noise (default: synthetic hiss)")
    add("--rooms", type=Path, metavar="DIR", help="impulse responses, a channel a microphone (default: simulated)")
    add("--false-alarms", type=flags.POSITIVE, default=1.0, help="an hour, over all keywords; sets the thresholds")
    add("--states", type=flags.number(int, 2, 16), default=4, help="ordered states in each keyword")
    add("--detection-weight", type=flags.SIZE, default=0.0, help="of the loss on each scene's best score")
    add("--mics", type=flags.number(int, 1, 16), default=2, help="microphones in a multi-channel scene")
    add("--mic-spacing", type=flags.number(float, 0, 1), default=0.1, help="metres between microphones")
    add("--single-rate", type=flags.SHARE, default=0.5, help="the share of batches with one channel")
    add("--batch-size", type=flags.COUNT, help="scenes of 3 s in a batch")
    add("--epoch-batches", type=flags.COUNT, default=300, help="batches in an epoch")
    add("--valid-batches", type=flags.COUNT, help="of held-out scenes (default: to suit --false-alarms and the audio)")
    ranges = f"such as hard.snr_db=-10,5; the ranges are {RANGES} (default: see docs/kws.md)"
    add("--stage", **flags.SETTINGS, metavar="STAGE.RANGE=LOW,HIGH", help=ranges)
    args = flags.parse(parser, argv, "kws", RECIPES)
    if args.data and not args.keywords:
        parser.error("--data needs --keywords: the names of the folders that hold your words")
    args.keywords = args.keywords or [demo.KEYWORD]
    return args


def stages(args: argparse.Namespace) -> dict[str, scenes.Stage]:
    chosen = dict(scenes.STAGES)
    for name, limits in args.stage or []:
        stage, _, quantity = name.partition(".")
        if stage not in chosen or quantity not in asdict(chosen[stage]):
            raise InputError(f"--stage {name}: give one of {', '.join(chosen)}, a dot, and one of {RANGES}")
        pair = isinstance(limits, tuple) and len(limits) == 2 and all(isinstance(x, int | float) for x in limits)
        if not pair or limits[0] > limits[1] or (limits[0] <= 0 and not quantity.endswith("_db")):
            raise InputError(f"--stage {name}={limits}: give LOW,HIGH in that order, above 0 unless in dB")
        chosen[stage] = replace(chosen[stage], **{quantity: limits})
    return chosen


def prepare(args: argparse.Namespace, run: Run) -> tuple[scenes.Scenes, scenes.Scenes]:
    chosen_stages, given = stages(args), run.valid_corpus()
    negatives, noise = args.negatives or [], args.noise or []
    train, valid = keywords.load(run.corpus(), given, negatives, noise, args.keywords, args.cache)
    if not args.negatives:
        run.warn("no --negatives: the model hears little other speech, so expect false alarms in conversation")
    if not train.noise:
        run.warn("no --noise: the model hears only hiss, so expect misses and false alarms in real noise")
    hours = sum(int(clips.lengths.sum()) for clips in valid.speech) / keywords.RATE / 3600
    wanted_hours = min(2 / args.false_alarms, 3 * hours)  # each recording in up to three scenes
    n_batches = args.valid_batches or max(math.ceil(wanted_hours / SCENE_HOURS / args.batch_size), 8)
    heard_hours = min(hours, n_batches * args.batch_size * SCENE_HOURS)
    if args.false_alarms * heard_hours < 1:
        run.warn(
            f"{60 * heard_hours:.1f} minutes of held-out speech are too little to calibrate {args.false_alarms:g} "
            "false alarms an hour; expect more, or add --negatives"
        )
    rooms = keywords.measured_rooms(args.rooms) if args.rooms else []
    shape, array = (args.epoch_batches, args.batch_size, args.states), (args.single_rate, args.mics, args.mic_spacing)
    train_set = scenes.Scenes(train, *shape, chosen_stages, *array, rooms, device=run.data_device)
    return train_set, replace(train_set, sounds=valid, n_batches=n_batches, training=False)


def validate(trainer: Trainer, model: DFSMN, valid_set: scenes.Scenes, args: argparse.Namespace) -> dict[str, Any]:
    """Score the held-out scenes, and set each keyword's threshold from the scenes without a keyword."""
    rows, peaks = [], list[tuple[list[bool], list[float]]]()
    for features, labels in trainer.held_out(valid_set):
        logits = model(features)
        said = spoken(labels, logits.shape[2], args.states)
        scores, _ = keyword_scores(logits.log_softmax(2), args.states)
        rows.append((labels.numel(), dict(loss=frame_loss(logits, labels))))
        peaks += zip(said.tolist(), scores.amax(1).tolist(), strict=True)
        if len(rows) == 1 and trainer.is_writer:
            shown = said.sum(1).argsort(descending=True)[:3]
            panels = features[:, :, 0, : scenes.FEATURES.n_mels], F.one_hot(labels, logits.shape[2]), logits.softmax(2)
            with trainer.samples() as folder:
                save_picture(folder / "posteriors.png", *(panel[shown].flatten(0, 1) for panel in panels))
    truth, best = map(np.array, zip(*trainer.gather(peaks), strict=True))  # both (scenes, keywords)
    allowed = args.false_alarms / len(args.keywords) * len(truth) * SCENE_HOURS
    thresholds = np.array([calibrate(scores, allowed) for scores in best[~truth.any(1)].T])
    trainer.extra["thresholds"] = dict(zip(args.keywords, thresholds.tolist(), strict=True))
    missed = (best < thresholds)[truth]
    miss_percent = 100 * float(missed.mean()) if len(missed) else math.nan
    return trainer.mean(rows) | dict(miss_percent=miss_percent, thresholds=thresholds.tolist())


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args)
    train_set, valid_set = prepare(args, run)
    classes = ["filler", *(f"{word} {n + 1}/{args.states}" for word in args.keywords for n in range(args.states))]
    fixed = dict(n_features=scenes.SPLICE * scenes.FEATURES.n_mels, n_classes=len(classes))
    sizes = run.sizes(DFSMN, PRESETS, **fixed)
    config = dict[str, Any](model=sizes, features=asdict(scenes.FEATURES), keywords=args.keywords, n_states=args.states)
    config["data"] = dict(train=train_set.sounds.fingerprint(), valid=valid_set.sounds.fingerprint())
    config["data"]["measured_rooms"] = len(train_set.measured)
    model = DFSMN(**sizes)
    sample = torch.cat([train_set.batch(0, 0, 0.5, np.random.default_rng(seed))[0].flatten(0, 2) for seed in range(4)])
    model.mean[:], model.std[:] = sample.mean(0), sample.std(0).clamp(min=0.1)
    run.compile(model.units)

    rows = {"decision.weight": classes, "decision.bias": classes}
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config, rows=rows)
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, args))
    for _epoch in trainer.epochs():
        for features, labels in trainer.batches(train_set):
            with trainer.autocast():
                logits = model(features)
            loss = frame_loss(logits, labels) + args.detection_weight * detection_loss(logits, labels, args.states)
            trainer.backward(loss)
            trainer.step()
            trainer.log(loss=loss)
            if trainer.validation_due:
                trainer.checkpoint(validate(trainer, model, valid_set, args))
    trainer.say(run.how_to_use("spot", valid_set.sounds.keywords[0].utterances[0].path))


if __name__ == "__main__":
    main()
