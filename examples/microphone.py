"""Listen for a wake word with only numpy and onnxruntime.

    minispeech export runs/kws/best.pt --audio --out wake.onnx
    arecord -q -t raw -f S16_LE -r 16000 | python microphone.py wake.onnx

Standard input is signed 16-bit little-endian samples at 16 kHz. Each keyword is printed as a line of JSON.
"""

import argparse
import json
import sys
from typing import NamedTuple

import numpy as np
import onnxruntime


class Event(NamedTuple):
    keyword: str
    start: float  # seconds
    end: float
    score: float


def open_graph(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the graph is too small to share out, and idle threads would spin
    graph = onnxruntime.InferenceSession(path, options)
    if graph.get_inputs()[0].name != "samples":
        sys.exit(f"error: {path}: does not take samples; export it with --audio")
    return graph


class Listener:
    """One stream of audio through a graph from `minispeech export --audio`."""

    def __init__(self, graph: onnxruntime.InferenceSession, threshold: float | None = None) -> None:
        if threshold is not None and not 0 < threshold <= 1:
            raise SystemExit(f"error: --threshold {threshold}: give a score above 0 and at most 1")
        self.graph = graph
        settings = json.loads(graph.get_modelmeta().custom_metadata_map["minispeech"])
        self.keywords = settings["keywords"]
        self.rate = settings["features"]["rate"]
        self.delay_blocks = settings["delay_blocks"]
        self.thresholds = np.array([threshold or settings["thresholds"][word] for word in self.keywords], np.float32)
        samples, _, _, *cache = graph.get_inputs()
        self.block_samples, self.channels = samples.shape
        self.cache = {part.name: np.zeros(part.shape, np.float32) for part in cache}
        self.waiting = b""  # less than a block
        self.sent_samples = 0  # with the padding at the end
        self.heard_samples = 0

    def push(self, pcm: bytes) -> list[Event]:
        """The events that these bytes complete."""
        self.waiting += pcm
        block_bytes = 2 * self.channels * self.block_samples
        events = []
        while len(self.waiting) >= block_bytes:
            events += self._step(self.waiting[:block_bytes])
            self.waiting = self.waiting[block_bytes:]
        return events

    def flush(self) -> list[Event]:
        """End the stream, and give the events that were still held back."""
        events = self._step(self.waiting)
        for _ in range(self.delay_blocks):
            events += self._step(b"")
        return events

    def _step(self, pcm: bytes) -> list[Event]:
        length = len(pcm) // (2 * self.channels)
        block = np.zeros((self.block_samples, self.channels), np.float32)
        block[:length] = np.frombuffer(pcm, "<i2", length * self.channels).reshape(length, self.channels) / 32768
        self.sent_samples += self.block_samples
        self.heard_samples += length

        inputs = dict(samples=block, length=np.array([length], np.float32), thresholds=self.thresholds)
        scores, (keyword,), seconds_ago, *cache = self.graph.run(None, inputs | self.cache)
        self.cache = dict(zip(self.cache, cache, strict=True))
        if keyword < 0:
            return []
        times = self.sent_samples / self.rate - seconds_ago.astype(float)
        start, end = times.clip(0, self.heard_samples / self.rate).round(3).tolist()
        return [Event(self.keywords[keyword], start, end, round(float(scores[keyword]), 4))]


def show(events: list[Event]) -> None:
    for event in events:
        print(json.dumps(event._asdict()), flush=True)  # or switch on the light


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graph", help="from minispeech export --audio")
    parser.add_argument("--threshold", type=float, help="0 to 1 (default: the checkpoint's)")
    args = parser.parse_args()

    listener = Listener(open_graph(args.graph), args.threshold)
    pcm = sys.stdin.buffer.read(4)
    if pcm == b"RIFF":
        sys.exit("error: standard input is a WAV file; send raw samples, as arecord -t raw does")
    while pcm:
        show(listener.push(pcm))
        pcm = sys.stdin.buffer.read(2 * listener.block_samples)
    show(listener.flush())


if __name__ == "__main__":
    main()
