"""Keyword spotting from a checkpoint: a streaming detector, its thresholds and its scores."""

from .detector import Detector, Event
from .report import report
from .scoring import evaluate
from .thresholds import calibrate

__all__ = ["Detector", "Event", "calibrate", "evaluate", "report"]
