"""A wake-word server for Home Assistant. This file stands alone, and needs numpy, onnxruntime and wyoming.

    minispeech export runs/kws/best.pt --audio --out wake.onnx
    python wyoming_server.py wake.onnx

Then add the Wyoming Protocol integration, with this computer's address and port 10400. The protocol has no
authentication, so only this computer can connect unless --host says otherwise.
"""

import argparse
import asyncio
import collections
import contextlib
import datetime
import functools
import json
import logging
import re
import sys
import wave
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import Event
from wyoming.info import Attribution, Describe, Info, WakeModel, WakeProgram
from wyoming.server import AsyncEventHandler, AsyncTcpServer
from wyoming.wake import Detect, Detection, NotDetected

LOWEST_RATE = 8000
HIGHEST_RATE = 384_000
MAX_CHANNELS = 64
LEVEL_MEMORY_S = 10  # the time constant of a channel's level
FILTER_REACH_S = 0.002  # of the anti-aliasing filter, on each side
SAVED_BEFORE_S = 0.7  # of audio before a keyword, in its clip
SAVED_AFTER_S = 0.2
REMEMBERED_BLOCKS = 250  # 10 s: more than the longest keyword, the latency and SAVED_BEFORE_S together

log = logging.getLogger("wyoming_server")


def plain(name: str) -> str:
    """`Smart_Mirror` and `smart mirror` are one keyword."""
    return re.sub(r"[\s_-]+", " ", name).casefold()


class Model:
    """A graph from `minispeech export --audio`, and its settings. All clients share it."""

    def __init__(self, path: Path, thresholds: list[tuple[str, float]]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the graph is too small to share out, and idle threads would spin
        try:
            self.session = onnxruntime.InferenceSession(str(path), options)
        except Exception as error:  # onnxruntime's errors have no nearer base class
            raise ValueError(f"{path}: not a graph ({error}); make it with minispeech export --audio") from None
        inputs = self.session.get_inputs()
        if inputs[0].name != "samples":
            raise ValueError(f"{path}: does not take samples; export it with --audio")
        self.block_samples, self.channels = inputs[0].shape
        self.empty_cache = {part.name: np.zeros(part.shape, np.float32) for part in inputs[3:]}

        settings = json.loads(self.session.get_modelmeta().custom_metadata_map["minispeech"])
        self.keywords = settings["keywords"]
        self.rate = settings["features"]["rate"]
        self.delay_blocks = settings["delay_blocks"]
        self.thresholds = np.array([settings["thresholds"][word] for word in self.keywords], np.float32)
        for name, value in sorted(dict(thresholds).items()):  # the one for all words has no name, so it is first
            chosen = [not name or plain(name) == plain(word) for word in self.keywords]
            if not any(chosen):
                raise ValueError(f"--threshold: no keyword {name!r}; choose from {', '.join(self.keywords)}")
            self.thresholds[chosen] = value


class Resampler:
    """A streaming low-pass filter, then linear interpolation. Without the filter, hiss would fold into the speech."""

    def __init__(self, rate: int, new_rate: int, channels: int) -> None:
        self.step = rate / new_rate
        reach = round(FILTER_REACH_S * rate) if rate > new_rate else 0
        taps = np.sinc(np.arange(-reach, reach + 1) / self.step) * np.hanning(2 * reach + 1)
        self.taps = taps / taps.sum()
        self.held = np.zeros((2 * reach + 1, channels))  # enough to filter the latest sample again
        self.position = reach + 1.0  # of the next output, counted from that sample

    def push(self, wave: np.ndarray) -> np.ndarray:
        """(samples, channels) -> the same at the new rate."""
        padded = np.concatenate([self.held, wave])
        self.held = padded[len(wave) :]
        count = int((len(wave) - self.position) // self.step) + 1
        positions = self.position + self.step * np.arange(count)
        self.position += self.step * len(positions) - len(wave)
        filtered = [np.convolve(channel, self.taps, "valid") for channel in padded.T]
        return np.column_stack([np.interp(positions, np.arange(len(channel)), channel) for channel in filtered])


class Found(NamedTuple):
    keyword: str
    end_ms: int  # on the client's clock
    score: float
    clip: np.ndarray  # (samples, channels), from -1 to 1


class Stream:
    """Audio of one format on its way through the model."""

    def __init__(self, model: Model, first: AudioChunk) -> None:
        self.model = model
        self.format = first.rate, first.width, first.channels
        self.origin_ms = first.timestamp or 0
        self.resampler = Resampler(first.rate, model.rate, model.channels)
        self.energy = np.zeros(first.channels)  # of each channel, lately
        self.cache = model.empty_cache
        self.waiting = np.zeros((0, model.channels))  # less than a block
        self.recent: collections.deque[np.ndarray] = collections.deque(maxlen=REMEMBERED_BLOCKS)
        self.sent_samples = 0  # with the padding at the end
        self.heard_samples = 0

    def push(self, chunk: AudioChunk) -> list[Found]:
        """The keywords that this chunk completes."""
        top_bytes = np.frombuffer(chunk.audio, np.uint8).reshape(-1, chunk.width)[:, -2:]  # 16 bits are enough
        wave = np.frombuffer(top_bytes.tobytes(), "<i2").reshape(-1, chunk.channels) / 32768
        # Of too many channels the loudest are taken, since a mix can cancel. Of too few, a copy changes nothing.
        self.energy = self.energy * np.exp(-chunk.seconds / LEVEL_MEMORY_S) + np.square(wave).sum(0)
        loudest = np.argsort(-self.energy, kind="stable")[: self.model.channels]
        chosen = np.resize(np.sort(loudest), self.model.channels)
        self.waiting = np.concatenate([self.waiting, self.resampler.push(wave[:, chosen])])

        found = []
        while len(self.waiting) >= self.model.block_samples:
            found += self._step()
        return found

    def flush(self) -> list[Found]:
        """The keywords that were still held back."""
        return [found for _ in range(1 + self.model.delay_blocks) for found in self._step()]

    def _step(self) -> list[Found]:
        """Run the graph on the next block, padded if the audio has ended."""
        model = self.model
        wave, self.waiting = np.split(self.waiting, [model.block_samples])
        block = np.zeros((model.block_samples, model.channels), np.float32)
        block[: len(wave)] = wave
        self.recent.append(wave)
        self.sent_samples += len(block)
        self.heard_samples += len(wave)

        inputs = dict(samples=block, length=np.array([len(wave)], np.float32), thresholds=model.thresholds)
        scores, (keyword,), seconds_ago, *cache = model.session.run(None, inputs | self.cache)
        self.cache = dict(zip(self.cache, cache, strict=True))
        if keyword < 0:
            return []
        times = self.sent_samples / model.rate - seconds_ago.astype(float)
        start_s, end_s = times.clip(0, self.heard_samples / model.rate).tolist()
        clip = self._between(start_s - SAVED_BEFORE_S, end_s + SAVED_AFTER_S)
        return [Found(model.keywords[keyword], self.origin_ms + round(1000 * end_s), float(scores[keyword]), clip)]

    def _between(self, start_s: float, end_s: float) -> np.ndarray:
        recent = np.concatenate(self.recent)
        first = self.heard_samples - len(recent)
        start = max(round(start_s * self.model.rate) - first, 0)
        return recent[start : round(end_s * self.model.rate) - first]


def fault_of(chunk: AudioChunk) -> str | None:
    """Why this chunk cannot be read, if it cannot."""
    if not LOWEST_RATE <= chunk.rate <= HIGHEST_RATE:
        return f"a rate of {chunk.rate} Hz; send from {LOWEST_RATE} to {HIGHEST_RATE} Hz"
    if chunk.width not in (2, 3, 4) or not 1 <= chunk.channels <= MAX_CHANNELS:  # one byte may or may not be signed
        return f"{chunk.channels} channels of {chunk.width} bytes; send 1 to {MAX_CHANNELS} channels of 2 to 4 bytes"
    if len(chunk.audio) % (chunk.width * chunk.channels):
        return f"a chunk of {len(chunk.audio)} bytes; send whole samples of all {chunk.channels} channels"
    return None


def save(folder: Path, clip: np.ndarray, rate: int) -> None:
    """Keep a clip under the time of day, whole or not at all. A full disk must not stop the server."""
    path = folder / f"{datetime.datetime.now():%Y-%m-%d-%H%M%S-%f}.wav"
    partial = path.with_suffix(".part")
    pcm = (32768 * clip).clip(-32768, 32767).astype("<i2")
    try:
        partial.touch(mode=0o600)  # it holds what is said at home
        with partial.open("wb") as file, wave.open(file, "wb") as writer:
            writer.setnchannels(clip.shape[1])
            writer.setsampwidth(2)
            writer.setframerate(rate)
            writer.writeframes(pcm.tobytes())
        partial.rename(path)
        log.info("saved %s", path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        log.error("%s: not saved (%s)", path, error.strerror)


def describe(keywords: list[str]) -> Info:
    about: dict[str, Any] = dict(attribution=Attribution(name="minispeech", url=""), installed=True, version=None)
    models = [WakeModel(name=word, description=word, phrase=word, languages=[], **about) for word in keywords]
    return Info(wake=[WakeProgram(name="minispeech", description="Keyword spotting", models=models, **about)])


class Handler(AsyncEventHandler):
    """One client. It may say which keywords it wants, and then sends streams of audio, one after another."""

    def __init__(
        self, model: Model, folder: Path | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        super().__init__(reader, writer)
        self.model = model
        self.folder = folder
        self.client = "{}:{}".format(*writer.get_extra_info("peername"))
        self.wanted: dict[str, str] = {}  # keywords, and the client's names for them; none means all
        self.stream: Stream | None = None
        self.detected = False
        self.fault = ""  # the last that this stream was told of
        log.info("%s connected", self.client)

    async def run(self) -> None:
        with contextlib.suppress(ConnectionError):  # a client may hang up at any time, as once it has woken
            await super().run()
        log.info("%s disconnected", self.client)

    async def handle_event(self, event: Event) -> bool:
        if Describe.is_type(event.type):
            await self.write_event(describe(self.model.keywords).event())
        elif Detect.is_type(event.type):
            await self.choose(Detect.from_event(event).names or [])
        elif AudioStart.is_type(event.type):
            self.stream = None
            self.detected = False
            self.fault = ""
        elif AudioChunk.is_type(event.type):
            await self.listen(AudioChunk.from_event(event))
        elif AudioStop.is_type(event.type):
            await self.end_stream()
            if not self.detected:
                await self.write_event(NotDetected().event())
            self.detected = False
        return True  # stay connected

    async def listen(self, chunk: AudioChunk) -> None:
        if fault := fault_of(chunk):
            if fault != self.fault:
                await self.complain(fault, "audio-format")
            self.fault = fault
            return
        if self.stream and self.stream.format != (chunk.rate, chunk.width, chunk.channels):
            await self.end_stream()
        self.stream = self.stream or Stream(self.model, chunk)
        await self.announce(self.stream.push(chunk))

    async def choose(self, names: list[str]) -> None:
        """Listen for those of these words that the model has. If it has none, the house can still wake by its own."""
        keywords = self.model.keywords
        self.wanted = {word: name for name in names for word in keywords if plain(word) == plain(name)}
        if lacking := [name for name in names if name not in self.wanted.values()]:
            await self.complain(f"no wake word {lacking}; listening for {list(self.wanted or keywords)}", "no-model")

    async def complain(self, text: str, code: str) -> None:
        log.warning("%s: %s", self.client, text)
        await self.write_event(Error(text, code).event())

    async def end_stream(self) -> None:
        if self.stream:
            await self.announce(self.stream.flush())
        self.stream = None

    async def announce(self, keywords: list[Found]) -> None:
        for found in keywords:
            if self.wanted and found.keyword not in self.wanted:
                continue
            self.detected = True
            log.info("%s: heard %r with a score of %.3f", self.client, found.keyword, found.score)
            if self.folder:
                save(self.folder, found.clip, self.model.rate)
            name = self.wanted.get(found.keyword, found.keyword)
            await self.write_event(Detection(name=name, timestamp=found.end_ms).event())


def threshold(text: str) -> tuple[str, float]:
    name, _, score = text.rpartition("=")
    if not 0 < float(score) <= 1:
        raise argparse.ArgumentTypeError(f"{text}: give a score above 0 and at most 1")
    return name, float(score)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("graph", type=Path, help="from minispeech export --audio")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=10400, help="(default: 10400)")
    add("--threshold", type=threshold, action="append", metavar="[WORD=]SCORE", help="0 to 1; repeatable")
    add("--save", type=Path, metavar="DIR", help="keep the audio of each detection there, for --hard-negatives")
    return parser.parse_args(argv)


async def serve(args: argparse.Namespace) -> None:
    model = Model(args.graph, args.threshold or [])
    if args.save:
        args.save.mkdir(parents=True, exist_ok=True)
    words = ", ".join(f"{word!r} at {value:.3g}" for word, value in zip(model.keywords, model.thresholds, strict=True))
    log.info("listening on %s:%d for %s", args.host, args.port, words)
    await AsyncTcpServer(args.host, args.port).run(functools.partial(Handler, model, args.save))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        asyncio.run(serve(parse()))
    except KeyboardInterrupt:
        pass
    except (OSError, ValueError) as error:
        log.error("error: %s", error)
        sys.exit(2)
