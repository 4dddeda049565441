"""Signals stop a run only where that loses nothing.

Inside `caught`, a signal waits until the run enters an `allowed` block or calls `raise_pending`.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# A closed terminal, and the warnings of job schedulers. Windows has none of them.
_OTHER_SIGNALS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


class Terminated(SystemExit):
    """A signal other than Ctrl-C, with the exit status that shells give it."""


class Aborted(KeyboardInterrupt):
    """A second Ctrl-C, which waits for nothing."""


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
    # What nohup ignores, or the program handles itself, is left alone.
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
    """For work that can be done again, such as sampling or a reward.

    Args:
        at_once: False for work in which ranks talk to each other, since a signal reaches each at
            another moment. That work stops only where it calls `raise_if_allowed`.
    """
    before = _state.is_allowed, _state.is_at_once
    try:
        _state.is_allowed, _state.is_at_once = True, at_once
        raise_pending()
        yield
    finally:
        _state.is_allowed, _state.is_at_once = before
    # Users' code may have swallowed it.
    raise_pending()


def raise_pending() -> None:
    if _state.pending is not None:
        _state.is_at_once = False
        raise _state.pending


def raise_if_allowed() -> None:
    if _state.is_allowed:
        raise_pending()


def postpone(failure: BaseException) -> None:
    """Raise this where a signal would be raised, and in place of any that waits."""
    _state.pending = failure


def seconds_since_terminated() -> float:
    """Whoever sent that signal may follow it with a SIGKILL."""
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
