"""Ctrl-C and SIGTERM stop a run only where its state is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Terminated(SystemExit):
    """SIGTERM, with the exit status that shells give it."""

    def __init__(self, status: int = 128 + signal.SIGTERM) -> None:
        super().__init__(status)


class Interrupts:
    def __init__(self) -> None:
        self._deferring = False
        self._pending: BaseException | None = None

    @contextmanager
    def caught(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a signal back until the block ends. A second Ctrl-C does not wait."""
        was_deferring, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = was_deferring
        if self._pending is not None and not was_deferring:
            pending, self._pending = self._pending, None
            raise pending

    def postpone(self, failure: BaseException) -> None:
        """Raise this where a deferred signal would be."""
        self._pending = self._pending or failure

    def _handle(self, number: int, _: FrameType | None) -> None:
        stop = KeyboardInterrupt() if number == signal.SIGINT else Terminated()
        insists = number == signal.SIGINT and isinstance(self._pending, KeyboardInterrupt)
        if insists or not self._deferring:
            raise stop
        self.postpone(stop)
