"""A wake-word server for Home Assistant. It needs numpy, onnxruntime, wyoming, and microphone.py beside it.

    minispeech export runs/kws/best.pt --audio --out wake.onnx
    python wyoming_server.py wake.onnx

Then add the Wyoming Protocol integration, with this computer's address and port 10400. The protocol has no
authentication, so only this computer can connect unless --host says otherwise.
"""

import argparse
import asyncio
import contextlib
import functools

import onnxruntime
from microphone import Event as Keyword
from microphone import Listener, open_graph
from wyoming.audio import AudioChunk, AudioChunkConverter, AudioStart, AudioStop
from wyoming.event import Event
from wyoming.info import Attribution, Describe, Info, WakeModel, WakeProgram
from wyoming.server import AsyncEventHandler, AsyncTcpServer
from wyoming.wake import Detect, Detection, NotDetected


def describe(keywords: list[str]) -> Info:
    about = dict(attribution=Attribution(name="minispeech", url=""), installed=True, version=None)
    models = [WakeModel(name=word, description=word, phrase=word, languages=[], **about) for word in keywords]
    return Info(wake=[WakeProgram(name="minispeech", description="Keyword spotting", models=models, **about)])


class Handler(AsyncEventHandler):
    """One client. It may say which keywords it wants, and then sends streams of audio, one after another."""

    def __init__(
        self,
        graph: onnxruntime.InferenceSession,
        threshold: float | None,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        super().__init__(reader, writer)
        self.graph = graph
        self.threshold = threshold
        self.wanted: list[str] = []  # none means all
        self.begin_stream()

    def begin_stream(self) -> None:
        self.listener = Listener(self.graph, self.threshold)
        self.converter = AudioChunkConverter(rate=self.listener.rate, width=2, channels=self.listener.channels)
        self.origin_ms: int | None = None  # the client's time of the first chunk
        self.detected = False

    async def handle_event(self, event: Event) -> bool:
        if Describe.is_type(event.type):
            await self.write_event(describe(self.listener.keywords).event())
        elif Detect.is_type(event.type):
            self.wanted = Detect.from_event(event).names or []
        elif AudioStart.is_type(event.type):
            self.begin_stream()
        elif AudioChunk.is_type(event.type):
            chunk = self.converter.convert(AudioChunk.from_event(event))
            if self.origin_ms is None:
                self.origin_ms = chunk.timestamp or 0
            await self.announce(self.listener.push(chunk.audio))
        elif AudioStop.is_type(event.type):
            await self.announce(self.listener.flush())
            if not self.detected:
                await self.write_event(NotDetected().event())
            self.begin_stream()
        return True  # stay connected

    async def announce(self, keywords: list[Keyword]) -> None:
        for found in keywords:
            if not self.wanted or found.keyword in self.wanted:
                self.detected = True
                end_ms = (self.origin_ms or 0) + round(1000 * found.end)
                await self.write_event(Detection(name=found.keyword, timestamp=end_ms).event())


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graph", help="from minispeech export --audio")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=10400, help="(default: 10400)")
    parser.add_argument("--threshold", type=float, help="0 to 1 (default: the checkpoint's)")
    return parser.parse_args(argv)


async def serve(args: argparse.Namespace) -> None:
    graph = open_graph(args.graph)
    Listener(graph, args.threshold)  # so that a wrong threshold shows now, and not at the first client
    await AsyncTcpServer(args.host, args.port).run(functools.partial(Handler, graph, args.threshold))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(parse()))
