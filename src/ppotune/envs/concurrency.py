"""Makes many calls of users' code at once, each within a time limit."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from ppotune.interrupts import Terminated


class Call(NamedTuple):
    function: Callable[[], Any]
    """Plain or async."""
    in_thread: bool = False
    """If not, plain code runs on the caller's thread and in order, as code with a state needs."""


class _Overdue(BaseException):
    """No Exception, so that a user's retry loop does not swallow it."""


def call_all(calls: Sequence[Call], timeout: float) -> list[Any]:
    """Each call's result, or else the error that it raised, or a TimeoutError."""
    futures: list[Future[Any]] = [Future() for _ in calls]
    for call, future in zip(calls, futures, strict=True):
        arguments = call.function, future, _event_loop(), timeout
        if call.in_thread:
            # A pool's threads are joined at exit, so one that hangs would keep the process alive.
            threading.Thread(target=_settle, args=arguments, daemon=True).start()
        else:
            with suppress(_Overdue), _alarm(timeout):
                _settle(*arguments)
            if not future.running() and not future.done():
                future.set_result(_overdue(timeout))
    done, _ = wait(futures, timeout)
    return [future.result() if future in done else _overdue(timeout) for future in futures]


def _overdue(timeout: float) -> TimeoutError:
    return TimeoutError(f"no result within the tool_timeout of {timeout:g} seconds")


def _settle(
    function: Callable[[], Any],
    future: Future[Any],
    loop: asyncio.AbstractEventLoop,
    timeout: float,
) -> None:
    try:
        result = function()
    except Terminated:
        raise
    except (Exception, SystemExit) as error:
        result = error
    if inspect.isawaitable(result):
        future.set_running_or_notify_cancel()
        asyncio.run_coroutine_threadsafe(_settle_async(result, future, timeout), loop)
    else:
        future.set_result(result)


async def _settle_async(awaitable: Awaitable[Any], future: Future[Any], timeout: float) -> None:
    try:
        async with asyncio.timeout(timeout) as limit:
            future.set_result(await awaitable)
    except (Exception, SystemExit) as error:
        future.set_result(_overdue(timeout) if limit.expired() else error)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """On a thread of its own, since in a notebook the main one runs a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(*_: Any) -> None:
        raise _Overdue

    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else (text[: max(most - 3, 0)] + "...")[:most]
