"""Makes many calls of users' code at once, each within a time limit."""

import asyncio
import inspect
import os
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

from ppotune.interrupts import Terminated

_TRLS_GRADER = "trl.rewards.accuracy_rewards"


class Call(NamedTuple):
    function: Callable[[], Any]
    """Plain or async."""
    in_thread: bool = False
    """If not, plain code runs on the caller's thread and in order, as code with a state needs."""


class Overdue(BaseException):
    """No Exception, so that a user's retry loop does not swallow it."""


def call_all(calls: Sequence[Call], timeout: float) -> list[Any]:
    """Each call's result, or else the error that it raised, or a TimeoutError."""
    futures: list[Future[Any]] = [Future() for _ in calls]
    for call, future in zip(calls, futures, strict=True):
        arguments = call.function, future, event_loop(), timeout
        if call.in_thread:
            # A pool's threads are joined at exit, so one that hangs would keep the process alive.
            threading.Thread(target=_settle, args=arguments, daemon=True).start()
        else:
            with suppress(Overdue):
                result_within(timeout, partial(_settle, *arguments))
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


def event_loop() -> asyncio.AbstractEventLoop:
    """One for all of users' code, since a client binds to the first loop that it meets."""
    return _event_loop_of(os.getpid())


@cache
def _event_loop_of(process: int) -> asyncio.AbstractEventLoop:
    """On a thread of its own, since in a notebook the main one runs a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ppotune-async", daemon=True).start()
    return loop


def can_interrupt() -> bool:
    return os.name == "posix" and threading.current_thread() is threading.main_thread()


def result_within(seconds: float, call: Callable[[], Any]) -> Any:
    """Raises `Overdue` in a plain function that takes too long, where that is possible.

    By a signal from a thread, and not by the alarm clock, which `math_verify` resets.
    """
    if not can_interrupt():
        return call()
    ended, is_late, caller = threading.Event(), threading.Event(), threading.get_ident()

    def watch() -> None:
        while not ended.wait(min(seconds, 1) if is_late.is_set() else seconds):
            is_late.set()
            signal.pthread_kill(caller, signal.SIGVTALRM)

    def run() -> Any:
        return call()

    def interrupt(_: int, frame: FrameType | None) -> None:
        stack = [each for each, _ in traceback.walk_stack(frame)]
        # TRL's grader has a limit of its own. Cut short, it would give each later response the
        # grade of the one before.
        is_grading = any(each.f_globals.get("__name__") == _TRLS_GRADER for each in stack)
        if any(each.f_code is run.__code__ for each in stack) and not is_grading:
            raise Overdue

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        result = run()
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)
    if is_late.is_set():
        raise Overdue
    return result


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else (text[: max(most - 3, 0)] + "...")[:most]
