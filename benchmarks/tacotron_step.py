"""Time Tacotron 2's training step at the paper's sizes against the plain loop: python -m benchmarks.tacotron_step"""

import argparse
import functools
import json
import time

import torch

from benchmarks.plain import plain_decoder
from minispeech.flags import keep_freed_memory
from minispeech.models.tacotron import LocationDecoder, Tacotron2, collate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="timed steps of each; the quickest counts (default: 3)")
    args = parser.parse_args()
    keep_freed_memory()
    model = Tacotron2()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batch = collate([(torch.randint(1, 52, (60,)), torch.randn(240, 80), 0) for _ in range(8)], model.r)
    decoder = model.decoder
    assert isinstance(decoder, LocationDecoder)
    forwards = {"ours": decoder.forward, "plain": functools.partial(plain_decoder, decoder)}
    seconds: dict[str, list[float]] = {name: [] for name in forwards}
    for _ in range(args.repeats + 1):  # the first round warms up
        for name, forward in forwards.items():
            vars(decoder)["forward"] = forward
            started = time.perf_counter()
            optimizer.zero_grad()
            torch.stack(list(model.losses(*batch)[0].values())).sum().backward()
            optimizer.step()
            seconds[name].append(time.perf_counter() - started)
    ours, plain = (min(seconds[name][1:]) for name in forwards)
    print(json.dumps(dict(ours_s=round(ours, 2), plain_s=round(plain, 2), speed_up=round(plain / ours, 2))))


if __name__ == "__main__":
    main()
