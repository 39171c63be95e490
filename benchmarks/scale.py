"""Start-up time and private memory as a corpus grows: python -m benchmarks.scale CORPUS (Linux only)"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def first_step(data: Path, out: Path, cache: Path) -> dict[str, float]:
    """The hours that were read, seconds to the first update, and memory not mapped from files after the fiftieth."""
    flags = ["--data", data, "--out", out, "--cache", cache, "--log-every", "1"]
    started, result = time.monotonic(), {}
    with subprocess.Popen([sys.executable, "train_cpc.py", *map(str, flags)], stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        for line in process.stderr:
            if summary := re.search(rb"files, ([\d.]+) h,", line):
                result["hours"] = float(summary[1])
            if line.startswith(b"train step 1 "):
                result["first_step_s"] = round(time.monotonic() - started, 1)
            if line.startswith(b"train step 50 "):
                (private_kb,) = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                result["private_mb"] = int(private_kb) // 1024
                process.kill()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    args = parser.parse_args()
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "data")
            for index in range(copies):  # not links, since a recording that is met twice is used once
                shutil.copytree(args.corpus, data / str(index))
            runs = {start: first_step(data, Path(scratch, start), Path(scratch, "cache")) for start in ("cold", "warm")}
            print(json.dumps({"copies": copies, **runs}), flush=True)


if __name__ == "__main__":
    main()
