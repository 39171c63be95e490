"""Ctrl-C and SIGTERM, turned into a request to stop where the run can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator


class StopRequest:
    """While it listens, `number` is the signal that came, or 0."""

    def __init__(self) -> None:
        self.number = 0
        self.agreed = False  # all ranks know of it
        self.urgent = False  # a second Ctrl-C, which waits for nothing

    def exit_code(self) -> int:
        return 128 + (self.number or signal.SIGTERM)

    @contextlib.contextmanager
    def listening(self, on_signal: Callable[[], None], alone: bool) -> Iterator[None]:
        """`alone` is False under torchrun, which repeats the terminal's Ctrl-C."""

        listener = os.getpid()

        def handle(number: int, frame: object) -> None:
            if self.number == number == signal.SIGINT and alone:
                self.urgent = True
                raise KeyboardInterrupt
            self.number = number
            if os.getpid() == listener:  # a DataLoader's forked workers inherit this handler
                on_signal()

        earlier = {}
        if threading.current_thread() is threading.main_thread():
            earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
            self.number = 0
            self.agreed = False
            self.urgent = False
