"""Train a far-field keyword spotter (DFSMN) from the text of each word, from recordings of it, or from both."""

import argparse
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from minispeech import checkpoint, flags, pretrained
from minispeech.data.corpus import read_corpora
from minispeech.data.kws.alignment import align, hidden_layers
from minispeech.data.kws.batches import SCENE_HOURS, KeywordBatches, curriculum
from minispeech.data.kws.frontend import FEATURES, N_FEATURES
from minispeech.data.kws.recordings import add_bundled_negatives, load_sounds, measured_rooms, preview, signature
from minispeech.data.kws.thresholds import aimed_rate, calibrate, lowest_threshold, report
from minispeech.errors import InputError, clean_exit, warn
from minispeech.models.dfsmn import DFSMN, PRESETS, class_names, detection_loss, frame_loss, keyword_scores, spoken
from minispeech.pictures import save_picture
from minispeech.script import Run
from minispeech.spoken_keywords import add_spoken
from minispeech.text.lexicon import read_lexicon
from minispeech.trainer import Trainer

# Each preset's defaults for the flags. Its model's sizes are in models/dfsmn.py.
RECIPES = {
    "small": {
        "steps": 4000, "batch_size": 32, "states": 6, "detection_weight": 0.05, "augment": 0.5, "workers": 1,
        "optimizer": "soap", "beta2": 0.98, "lr": 2e-3, "weight_decay": 0.1, "validate_every": 3000,
    },
    "paper": {
        "steps": 150_000, "batch_size": 20, "lr": 5e-4, "decay": "constant", "warmup_steps": 0, "clip_norm": 0.0,
        "validate_every": 3000,
    },
}  # fmt: skip
DEPARTURES = {
    "small": "skips, a short memory, an early merge of microphones, a detection loss, SOAP, and a pretrained base",
    "paper": "ModelScope's V2, with no skips between memory blocks; our own scenes and decoder",
}
# Of a base's units, by whether recordings are few. Few or synthetic voices would wear away what it knows of real ones.
FROZEN_SHARES = {True: 0.7, False: 0.4}
DROPOUT = 0.25  # with few recordings, so that the layers which still learn do not go by the quirks of those voices


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.parser(__doc__, monitor="loss")
    corpora: dict[str, Any] = {"type": Path, "nargs": "+", "metavar": "CORPUS", "default": []}
    add = parser.add_argument
    add("--keywords", nargs="+", metavar="WORD", help="as text; in --data, folders of these names hold them")
    add("--language", default="en-us", metavar="CODE", help="espeak-ng's, in which to read the keywords")
    add("--lexicon", type=Path, metavar="FILE", help="words, each with its respelling or /IPA/")
    add("--negatives", **corpora, help="speech without the keywords; under an hour is topped up (default: bundled)")
    add("--noise", **corpora, help="recordings of noise (default: bundled)")
    add("--false-alarms", type=flags.number(float, 1e-9, 1e6), default=1.0, help="an hour; sets the thresholds")

    add = parser.add_argument_group("keyword spotting").add_argument
    stages = "such as hard.snr_db=-10,5 (default: STAGES in minispeech/data/kws/batches.py)"
    add("--hard-negatives", **corpora, help="false alarms from spot --save, for a tenth of the scenes (default: none)")
    add("--synthetic", **flags.SWITCH, default=True, help="with a base, the shipped voices say the keywords too")
    add("--from-scratch", action="store_true", help="start from random weights, not from the shipped base")
    add("--freeze", type=flags.WHOLE, metavar="UNITS", help="the first ones (default: a share of a base's)")
    add("--states", type=flags.number(int, 2), default=4, help="ordered states in each keyword")
    add("--detection-weight", type=flags.SIZE, default=0.0, help="of the loss on each scene's best score")
    add("--batch-size", type=flags.COUNT, help="scenes of 3 s in a batch")
    add("--epoch-batches", type=flags.COUNT, default=300, help="batches in an epoch")
    add("--valid-batches", type=flags.COUNT, help="of held-out scenes (default: to suit --false-alarms and the audio)")
    add(
        "--augment",
        type=flags.SHARE,
        default=0.0,
        metavar="CHANCE",
        help="of each further change of voice, tempo, stress or treble; rooms, noise and speed vary even at 0",
    )
    add("--stage", **flags.SETTINGS, default=[], metavar="STAGE.RANGE=LOW,HIGH", help=stages)
    add("--rooms", type=Path, metavar="DIR", help="impulse responses, a channel a microphone (default: simulated)")
    add("--mics", type=flags.COUNT, default=2, help="microphones in a multi-channel scene")
    add("--mic-spacing", type=flags.SIZE, default=0.1, help="metres between microphones")
    add("--single-rate", type=flags.SHARE, default=0.5, help="the share of batches with one channel")

    # A flag is as typed, else as in the resumed run, else as in RECIPES, else its `default` above.
    # --false-alarms is fixed because best.pt keeps its thresholds.
    fixed = "keywords", "states", "freeze", "from_scratch", "synthetic", "language", "lexicon", "false_alarms"
    args = flags.parse(parser, argv, "kws", RECIPES, fixed=fixed)
    if args.data and not args.keywords:
        parser.error("--data needs --keywords: the names of the folders that hold your words")
    if args.from_scratch and args.init:
        parser.error("give --init or --from-scratch, not both")
    args.from_text = bool(args.keywords and args.synthetic and not args.data)
    args.keywords = args.keywords or ["minami"]  # the demo corpus's
    if not (args.start or args.from_scratch) and PRESETS[args.preset] | dict(args.set) == PRESETS["small"]:
        args.start = pretrained.load("shipped", "kws")  # a new run of these sizes starts from the shipped base
    return args


def find_base(start: dict[str, Any] | None) -> dict[str, Any] | None:
    """The base behind the checkpoint that a run starts from: that one itself, or the copy that it carries."""
    if not start:
        return None
    base = start if "symbols" in start["config"] else start["extra"]["base"]  # only a base has symbols
    if base == "shipped":
        base = pretrained.load(base, "kws")
    return base and {"config": base["config"], "model": base["model"]}


def prepare(args: argparse.Namespace, run: Run, base: dict[str, Any] | None) -> tuple[KeywordBatches, KeywordBatches]:
    """The training and the validation batches."""
    stages = curriculum(args.stage)
    data, valid = (None, args.valid and read_corpora(args.valid)) if args.from_text else run.corpora()
    train, held = load_sounds(
        data,
        valid,
        args.keywords,
        negatives=args.negatives,
        noise=args.noise,
        hard_negatives=args.hard_negatives,
        cache=args.cache,
    )
    if base:
        if args.synthetic:
            lexicon = read_lexicon(args.lexicon) if args.lexicon else {}
            add_spoken(train, held, args.keywords, args.language, lexicon, args.cache)
        add_bundled_negatives(train, held, args.keywords, args.cache)
        train.marks = held.marks = align(train, held, hidden_layers(base))
    elif args.from_text:
        raise InputError("a keyword from text alone needs a base; keep the small preset's sizes, or give --data")
    elif not (args.negatives and args.noise):
        warn("this run gets no bundled negatives; without both --negatives and --noise, expect false alarms")

    train_set = KeywordBatches(
        sounds=train,
        n_batches=args.epoch_batches,
        batch_size=args.batch_size,
        n_states=args.states,
        augment=args.augment,
        stages=stages,
        rooms=measured_rooms(args.rooms) if args.rooms else (),
        n_mics=args.mics,
        spacing_m=args.mic_spacing,
        single_rate=args.single_rate,
        device=run.data_device,
    )
    # The thresholds come from validation. So it is long enough to expect 4 false alarms, or to hear its speech 6 times.
    hours = min(4 / args.false_alarms, 6 * held.speech_hours)
    n_batches = args.valid_batches or max(math.ceil(hours / SCENE_HOURS / args.batch_size), 8)
    return train_set, replace(train_set, sounds=held, n_batches=n_batches, training=False)


def validate(
    trainer: Trainer, model: DFSMN, valid_set: KeywordBatches, keywords: list[str], false_alarms: float, lowest: float
) -> dict[str, Any]:
    """Score the held-out scenes, and set each keyword's threshold from those without a keyword, `lowest` at least."""
    n_states = valid_set.n_states
    losses = []
    scenes: list[tuple[list[bool], list[float]]] = []
    for features, labels in trainer.held_out(valid_set):
        logits = model(features)
        losses.append((1, {"loss": frame_loss(logits, labels)}))  # this alone picks best.pt
        said = spoken(labels, logits.shape[2], n_states)  # (B, K)
        scores, _ = keyword_scores(logits.log_softmax(2), n_states)  # (B, T, K)
        scenes += zip(said.tolist(), scores.amax(1).tolist(), strict=True)

    if trainer.is_writer:  # three scenes of the last batch, with keywords if any has one
        shown = said.sum(1).argsort(descending=True)[:3]
        panels = features[:, :, 0, : FEATURES.n_mels], F.one_hot(labels, logits.shape[2]), logits.softmax(2)
        with trainer.samples() as folder:
            save_picture(folder / "posteriors.png", *(panel[shown].flatten(0, 1) for panel in panels))

    # The keywords share the allowed false alarms equally. The hours are those of all the scenes, as in a stream where
    # some of the time goes to keywords. The thresholds are saved with the weights.
    said, best = map(torch.tensor, zip(*trainer.gather(scenes), strict=True))  # each (scenes, K), of all ranks
    allowed = false_alarms * SCENE_HOURS * len(said) / len(keywords)
    is_negative = ~said.any(1)
    thresholds = [calibrate(scores, allowed, lowest) for scores in best[is_negative].T]
    trainer.extra["thresholds"] = dict(zip(keywords, thresholds, strict=True))

    fires = best >= torch.tensor(thresholds)
    miss_percent = 100 - 100 * fires[said].float().mean()
    n_false = fires[is_negative].any(1).sum()
    return trainer.mean(losses) | {"miss_percent": miss_percent, "false_alarms": n_false, "thresholds": thresholds}


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    run = Run(args, fixed_shapes=True)

    # Data: scenes made on the fly, in which each frame is filler or one of the parts (states) of a keyword.
    # The demo corpus starts from the base's weights too, but is not speech that the base could align.
    base = find_base(run.start) if args.data or args.from_text else None
    train_set, valid_set = prepare(args, run, base)
    train, held = train_set.sounds, valid_set.sounds
    classes = class_names(args.keywords, args.states)

    # Model: it standardises its own inputs, by a few batches. Loaded weights bring their own statistics.
    model_config = run.model_config(DFSMN, PRESETS, n_features=N_FEATURES, n_classes=len(classes))
    model = DFSMN(**model_config)
    model.standardize(train_set.typical_frames())
    if run.start:  # a random last layer would begin by undoing what the base knows
        nn.init.zeros_(model.decision.weight)
    n_frozen = args.freeze
    if n_frozen is None and base:
        n_frozen = round(FROZEN_SHARES[train.has_few_positives] * len(model.units))
    if n_frozen:
        model.input.requires_grad_(False)
        model.units[:n_frozen].requires_grad_(False)
        if base and train.has_few_positives:
            for layer in (*model.units[n_frozen:], model.decision):
                layer.register_forward_pre_hook(lambda layer, inputs: F.dropout(inputs[0], DROPOUT, layer.training))

    # Trainer: it resumes, or loads the base or --init. The last layer's rows are named, so known words are kept.
    own = train.own() + held.own()
    config = {"model": model_config, "features": asdict(FEATURES), "keywords": args.keywords, "n_states": args.states}
    config["data"] = [clips.fingerprint() for clips in own]
    rows = {"decision.weight": classes, "decision.bias": classes}
    trainer = run.trainer(model, run.optimizer(model), run.schedule(), config=config, rows=rows)
    trainer.say(f"the {args.preset} preset departs from the paper: {DEPARTURES[args.preset]}")
    trainer.extra["base"] = base  # so that the run resumes alike, whatever becomes of the base's file

    # Let the user check what was taken for the words, and let `evaluate` know these recordings again.
    if trainer.is_writer:
        with trainer.samples() as folder:
            trainer.say(preview(folder, args.keywords, train, held))
        trainer.extra["recordings"] = list(map(signature, train.utterances() + held.utterances()))

    # A short validation comes first, so that a mistake in it shows at once.
    lowest, false_alarms = lowest_threshold(train, held), aimed_rate(args.false_alarms, held)
    if trainer.validation_due:
        trainer.checkpoint(validate(trainer, model, valid_set, args.keywords, false_alarms, lowest))

    for _epoch in trainer.epochs():
        for features, labels in trainer.batches(train_set):  # from `KeywordBatches.batch`: (B, T, C, F), (B, T)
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
                trainer.checkpoint(validate(trainer, model, valid_set, args.keywords, false_alarms, lowest))

    best = args.out / "best.pt"
    if trainer.is_writer and best.exists():
        scene_hours = SCENE_HOURS * args.batch_size * len(valid_set)
        trainer.say(report(checkpoint.load(best), train, held, scene_hours, args.false_alarms))
    trainer.say(run.how_to_use("evaluate", "--data", "YOUR_RECORDINGS", lead="test it on your own voice:"))
    example = held.positives[0].first.path if held.positives[0] else args.out / "samples/spoken-1.wav"
    trainer.say(run.how_to_use("spot", "-", lead="on a microphone: arecord -q -f S16_LE -r 16000 |"))
    trainer.say(run.how_to_use("spot", example))


if __name__ == "__main__":
    main()
