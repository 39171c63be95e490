"""The one table of tasks.

Each module is the command that puts the task's checkpoints to work. It also has `evaluate(args)`, which gives their
scores, and `EVALUATE_FLAGS`, the flags that this reads.
"""

from types import ModuleType

from . import convert, encode, separate, spot, synthesize, vocode

TASKS: dict[str, ModuleType] = {
    "cpc": encode,
    "dcnet": separate,
    "tts": synthesize,
    "kws": spot,
    "vocoder": vocode,
    "vc": convert,
}
