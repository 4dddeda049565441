"""Defers signals, so that a run stops only at points where no finished work is lost.

Inside `caught`, a signal waits until the run enters an `allowed` block or calls `raise_pending`.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Sent when a terminal closes, or by a job scheduler before it kills. Windows has none of them.
_OTHER_SIGNALS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Terminated(SystemExit):
    """A signal other than Ctrl-C, with the exit status that shells give it."""


class Aborted(KeyboardInterrupt):
    """A second Ctrl-C, which stops the run at once and without saving."""


class _State(threading.local):
    pending: BaseException | None = None
    terminated_at: float | None = None
    was_interrupted = False
    is_allowed = False
    is_at_once = False


_state = _State()


@contextmanager
def caught() -> Iterator[None]:
    others = [getattr(signal, name) for name in _OTHER_SIGNALS if hasattr(signal, name)]
    # Leave alone the signals that nohup ignores or that the program handles itself.
    numbers = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
    numbers += [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, _handle) for number in numbers}
    try:
        yield
        raise_pending()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        vars(_state).clear()


@contextmanager
def allowed(*, at_once: bool = True) -> Iterator[None]:
    """Let signals interrupt this block. For work that can be repeated, such as sampling.

    Args:
        at_once: False for work with collectives, since a signal reaches each rank at a different
            moment. Such work stops only where it calls `raise_if_allowed`.
    """
    before = _state.is_allowed, _state.is_at_once
    try:
        _state.is_allowed, _state.is_at_once = True, at_once
        raise_pending()
        yield
    finally:
        _state.is_allowed, _state.is_at_once = before
    # The user's code may have swallowed the signal's exception.
    raise_pending()


def raise_pending() -> None:
    if _state.pending is not None:
        _state.is_at_once = False
        raise _state.pending


def raise_if_allowed() -> None:
    if _state.is_allowed:
        raise_pending()


def postpone(failure: BaseException) -> None:
    """Defer `failure` like a signal. It replaces any signal that is already pending."""
    _state.pending = failure


def seconds_since_terminated() -> float:
    """Time since a signal other than Ctrl-C came, or 0. A SIGKILL may soon follow such a signal."""
    return 0.0 if _state.terminated_at is None else time.monotonic() - _state.terminated_at


def _handle(number: int, _: FrameType | None) -> None:
    if number != signal.SIGINT:
        _state.terminated_at = _state.terminated_at or time.monotonic()
    elif _state.was_interrupted:
        raise Aborted
    else:
        _state.was_interrupted = True
    if _state.pending is None:
        postpone(KeyboardInterrupt() if number == signal.SIGINT else Terminated(128 + number))
    if _state.is_at_once:
        raise_pending()
