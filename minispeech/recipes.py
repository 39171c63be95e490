"""Which defaults a training command gets: its preset's, or those that the run it resumes began with.

A run records its recipe in its checkpoints, so a preset may change without changing a run that is under way.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import checkpoint
from .training import folder

Recipes = Mapping[str, Mapping[str, Any]]  # "PRESET" or "MODEL PRESET" -> defaults of flags, by their argparse names

# Version 0.1.0 recorded no recipe. These were its defaults, so they must never change.
_SOAP = dict(optimizer="soap", beta2=0.98, lr=3e-3)
_CONSTANT = dict(decay="constant", warmup_steps=0)
_KWS = dict(states=4, mics=2, mic_spacing=0.1, single_rate=0.5, epoch_batches=300, validate_every=3000)
_TTS_SMALL = dict(_SOAP, features="16k", steps=6000, batch_frames=1800, weight_decay=0.1, validate_every=500)
_TTS_PAPER = dict(lr=5e-4, decay="step", validate_every=2000)
UNRECORDED: dict[str, Recipes] = {
    "cpc": {
        "small": dict(_SOAP, steps=12_000, features="normalised", validate_every=1000)
        | dict(batch_speakers=16, batch_crops=1, crop_frames=128, predict_steps=3, spare_steps=4, negatives=0),
        "paper": dict(steps=264_000, features="upstream", validate_every=6000)
        | dict(batch_speakers=8, batch_crops=8, crop_frames=140, predict_steps=6, spare_steps=0, negatives=17)
        | dict(lr=4e-4, warmup_steps=1800, decay="milestones", milestones=[0.909], decay_factor=0.25, clip_norm=0.0),
    },
    "dcnet": {
        "small": dict(_SOAP, steps=6000, lr=5e-3, weight_decay=0.05, validate_every=1000)
        | dict(loss="kmeans", batch_size=6, seconds=2.31, speed_range=0.2),
        "paper": dict(_CONSTANT, steps=500_000, optimizer="rmsprop", lr=1e-5, clip_norm=200.0, validate_every=20_000)
        | dict(loss="classic", batch_size=1, seconds=6.0, speed_range=0.0),
    },
    "kws": {
        "small": dict(_KWS, **_SOAP, steps=6000, batch_size=32, detection_weight=0.2, workers=1, weight_decay=0.1),
        "paper": dict(_KWS, **_CONSTANT, steps=150_000, batch_size=20, detection_weight=0.0, lr=5e-4, clip_norm=0.0),
    },
    "tts": {
        "tacotron small": _TTS_SMALL,
        "diffspeech small": dict(_TTS_SMALL, diffusion_share=0.2),
        "tacotron paper": dict(_TTS_PAPER, features="ttslearn", steps=100_000, batch_frames=16_000)
        | dict(eps=1e-6, warmup_steps=0),
        "diffspeech paper": dict(_TTS_PAPER, features="natspeech", steps=260_000, batch_frames=40_000)
        | dict(optimizer="adamw", beta2=0.98, warmup_steps=4000, decay_every=150_000, diffusion_share=0.6),
    },
}


def find_resumed(args: argparse.Namespace) -> dict[str, Any] | None:
    """The config of the run that this command goes on with, with its "recipe"; None if it begins a new one."""
    if not args.validate_only:
        folder.refuse_foreign_files(args.out)
    state = checkpoint.load(args.resume) if args.resume else folder.newest(args.out, quiet=True)
    if state is None:
        return None
    folder.check_resumable(state, args.resume or args.out, args.task)
    if "recipe" in state["config"]:
        return dict(state["config"])
    preset = _noted_preset(args.resume.parent if args.resume else args.out) or args.preset or "small"
    defaults = UNRECORDED.get(args.task, {}).get(_name(state["config"].get("architecture"), preset))
    if defaults is None:
        return dict(state["config"])
    return dict(state["config"], recipe=dict(preset=preset, defaults=defaults, unrecorded=True))


def choose_recipe(args: argparse.Namespace, recipes: Recipes) -> dict[str, Any]:
    """The "preset" of this command, and the "defaults" of its flags."""
    if not args.resumed or "recipe" not in args.resumed:
        preset = args.preset or "small"
        return dict(preset=preset, defaults=dict(recipes[_name(getattr(args, "model", None), preset)]))
    with checkpoint.opening(args.resume or args.out):
        recipe = dict(preset=args.resumed["recipe"]["preset"], defaults=dict(args.resumed["recipe"]["defaults"]))
    if args.preset and args.preset != recipe["preset"]:
        raise folder.cannot_resume(args.resume or args.out, [f"--preset was {recipe['preset']}, is now {args.preset}"])
    return recipe


def _name(model: str | None, preset: str) -> str:
    return f"{model} {preset}" if model else preset


def _noted_preset(run: Path) -> str | None:
    flags = (folder.read_config(run) or {}).get("flags")
    if isinstance(flags, dict) and "preset" in flags:
        return flags["preset"] or "small"
    return None
