"""Makes many calls of users' code at once, each within a time limit."""

import asyncio
import inspect
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

from ppotune.interrupts import Terminated


class Call(NamedTuple):
    function: Callable[[], Any]
    """Plain or async."""
    in_thread: bool = False
    """If False, a plain function runs in order on the caller's thread, as stateful code needs."""


class Overdue(BaseException):
    """A call has timed out. Not an `Exception`, so that a user's retry loop cannot swallow it."""


def call_all(
    calls: Sequence[Call], timeout: float | None, limit: str = "the tool_timeout of {:g}"
) -> list[Any]:
    """Each call's result, or else the error that it raised, or a TimeoutError that names `limit`.

    Plain calls run one by one on this thread. Then the async and threaded calls run together.
    """
    with _time_limit(timeout if calls else None) as within:
        results = [
            _in_thread(function) if in_thread else _outcome(partial(within, function))
            for function, in_thread in calls
        ]
    running = {
        index: asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop(os.getpid()))
        for index, result in enumerate(results)
        if inspect.isawaitable(result)
    }
    try:
        done, _ = wait(running.values(), timeout)
    finally:
        for future in running.values():
            future.cancel()
    for index, future in running.items():
        results[index] = future.result() if future in done else Overdue()
    late = f"no result within {limit.format(timeout or 0)} seconds"
    return [
        TimeoutError(late).with_traceback(each.__traceback__) if isinstance(each, Overdue) else each
        for each in results
    ]


def _outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Terminated:
        raise
    except (Exception, SystemExit, Overdue) as error:
        return error


async def _in_thread(function: Callable[[], Any]) -> Any:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    # A pool's threads are joined at exit, so one that hangs would keep the process alive.
    threading.Thread(target=lambda: future.set_result(_outcome(function)), daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except Exception as error:
        return error
    except BaseException as stop:  # A SystemExit would end the loop, and the wait would not end.
        return RuntimeError(repr(stop)).with_traceback(stop.__traceback__)


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for all users' code, since an async client binds to the first loop that it uses.

    It has a thread of its own, since in a notebook the main one runs a loop already.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ppotune-async", daemon=True).start()
    return loop


@contextmanager
def in_background(watch: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `watch` on a thread during the block. Its event is set at the end, and it must return."""
    has_ended, outcome = threading.Event(), Future[None]()

    def run() -> None:
        try:
            watch(has_ended)
            outcome.set_result(None)
        except BaseException as failure:
            outcome.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        outcome.result()


def can_interrupt() -> bool:
    return os.name == "posix" and threading.current_thread() is threading.main_thread()


@contextmanager
def _time_limit(seconds: float | None) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Gives a caller that raises `Overdue` in a plain function that takes too long, if it can.

    A watcher thread sends the signal. `signal.alarm` is not used, since `math_verify` resets it.
    """
    if seconds is None or not can_interrupt():
        yield lambda call: call()
        return
    deadline, caller = math.inf, threading.get_ident()

    def run(call: Callable[[], Any]) -> Any:
        return call()

    def within(call: Callable[[], Any]) -> Any:
        nonlocal deadline
        deadline = time.monotonic() + seconds
        try:
            result = run(call)
        finally:
            is_late, deadline = time.monotonic() > deadline, math.inf
        if is_late:
            raise Overdue
        return result

    def watch(has_ended: threading.Event) -> None:
        while not has_ended.wait(min(seconds / 2, 1)):
            if time.monotonic() > deadline:
                signal.pthread_kill(caller, signal.SIGVTALRM)

    def interrupt(_: int, frame: FrameType | None) -> None:
        is_in_call = any(each.f_code is run.__code__ for each, _ in traceback.walk_stack(frame))
        if is_in_call and time.monotonic() > deadline:
            raise Overdue

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with in_background(watch):
            yield within
    finally:
        signal.signal(signal.SIGVTALRM, previous)
