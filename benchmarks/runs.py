"""Brief runs of each model on the demo corpus, which the benchmarks share."""

import contextlib
import importlib
import io
import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from minispeech.data import demo
from minispeech.plot import read_log
from minispeech.trainer import Trainer

Places = dict[str, Path]  # what the names in braces stand for in a command
Log = list[dict[str, Any]]  # a row for each step


class Model(NamedTuple):
    """In these, {data} is a corpus, {wav} a recording, {out} a new folder and {best} the run's checkpoint."""

    script: str
    small_batches: str
    use: str


SYNTHESIZE = "synthesize {best} --text salo --speaker v1 --out {out}"
UNITS = Path(__file__).parents[1] / "tests/checkpoints/format-1/cpc.pt"
MODELS = {
    "cpc": Model("train_cpc", "--batch-speakers 4 --crop-frames 64", "encode {best} {wav} --out {out}"),
    "dcnet": Model("train_dcnet", "--batch-size 2 --seconds 1", "separate {best} {wav} --out {out}"),
    "fastspeech": Model("train_tts --model fastspeech", "--batch-frames 300", SYNTHESIZE),
    "diffspeech": Model("train_tts --model diffspeech --diffusion-share 0.5", "--batch-frames 300", SYNTHESIZE),
    "tacotron": Model("train_tts --model tacotron", "--batch-frames 300", SYNTHESIZE),
    "kws": Model("train_kws --from-scratch --keywords minami --valid-batches 1", "--batch-size 2", "spot {best} {wav}"),
    "vocoder": Model("train_vocoder", "--batch-size 2", "vocode {best} {wav} --out {out}"),
    "vc": Model("train_vc --units {units}", "--batch-size 2", "convert {best} {wav} --speaker v2 --out {out}"),
}
INTERRUPTED = (130, 143)  # the exit codes after Ctrl-C and SIGTERM


@contextlib.contextmanager
def scratch(phrases: int, keywords: int) -> Iterator[Places]:
    """A temporary {root} that holds the cache and a demo corpus, of which {voice} is one speaker's part."""
    with tempfile.TemporaryDirectory() as root, mock.patch.dict(os.environ, MINISPEECH_CACHE=f"{root}/cache"):
        data = demo.write(Path(root, "data"), phrases, keywords)
        yield dict(root=Path(root), data=data, voice=data / "v1", wav=min(data.rglob("*.wav")), units=UNITS)


def words(command: str, places: Places) -> list[str]:
    return [word.format(**places) for word in command.split()]


def run(command: str, places: Places) -> None:
    """Run a script, or else a command of minispeech, in this process. What it prints is shown only if it fails."""
    name, *flags = words(command, places)
    is_script = name.startswith("train_")
    main = importlib.import_module(name if is_script else "minispeech.cli").main
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            main(flags if is_script else [name, *flags])
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code in INTERRUPTED:
            raise
        print(printed.getvalue(), file=sys.stderr)
        raise RuntimeError(f"{name}: {error!r}") from error


def train(command: str, out: Path, places: Places) -> Log:
    """Train or resume in `out`. Validation reads one batch, since more would only take time."""
    held_out = Trainer.held_out
    with mock.patch.object(Trainer, "held_out", lambda *args: itertools.islice(held_out(*args), 1)):
        run(command + " --data {data} --out {out} --workers 0 --log-every 1 --keep 0", places | dict(out=out))
    return [row for row in read_log(out) if row["split"] == "train"]


def steps_per_second(log: Log) -> float:
    return 1 / statistics.median(row["step_seconds"] for row in log)


def report(**figures: Any) -> None:
    """Print a JSON line, with floats to three digits."""
    rounded = {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps(rounded), flush=True)
