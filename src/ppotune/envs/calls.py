"""Calls users' functions, plain or async, within a time limit and again if they fail."""

import asyncio
import inspect
import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent import futures
from functools import cache
from types import FrameType
from typing import Any

from ppotune.envs.user_code import described
from ppotune.errors import warn

_SECONDS_BEFORE_RETRIES = (1, 4, 16, 60)
_TRLS_GRADER = "trl.rewards.accuracy_rewards"
_logger = logging.getLogger(__name__)


class _Overdue(BaseException):
    """No `Exception`, which a reward's own handler would turn into a score."""


def call_all(
    calls: Mapping[str, Callable[[], Any]], retries: int = 0, timeout: float | None = None
) -> dict[str, Any]:
    """Each call's result, or the exception of its last attempt. Only failed calls are repeated."""
    outcomes = _attempt(calls, timeout)
    for retry in range(retries):
        failed = {name: calls[name] for name in calls if isinstance(outcomes[name], Exception)}
        if not failed:
            break
        pause = _SECONDS_BEFORE_RETRIES[: retry + 1][-1]
        for name in failed:
            _logger.warning(
                "%s raised %s. Retrying in %g s.", name, described(outcomes[name]), pause
            )
        time.sleep(pause)
        outcomes |= _attempt(failed, timeout)
    return outcomes


def _attempt(calls: Mapping[str, Callable[[], Any]], timeout: float | None) -> dict[str, Any]:
    """Plain functions run in turn on this thread, and then the async ones all at once."""
    outcomes: dict[str, Any] = {}
    late = f"no result within reward_timeout={timeout} seconds"
    for name, call in calls.items():
        try:
            outcomes[name] = _result(call) if timeout is None else _result_within(timeout, call)
        except _Overdue as overdue:
            outcomes[name] = TimeoutError(late).with_traceback(overdue.__traceback__)
        except Exception as failure:
            outcomes[name] = failure
    running = {
        name: asyncio.run_coroutine_threadsafe(_outcome(result), _event_loop(os.getpid()))
        for name, result in outcomes.items()
        if inspect.isawaitable(result)
    }
    try:
        done, _ = futures.wait(running.values(), timeout)
        return outcomes | {
            n: f.result() if f in done else TimeoutError(late) for n, f in running.items()
        }
    finally:
        for future in running.values():
            future.cancel()


async def _outcome(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except Exception as failure:
        return failure
    except BaseException as stop:  # A SystemExit would end the loop, and the wait would not end.
        return RuntimeError(repr(stop)).with_traceback(stop.__traceback__)


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """It lasts, since clients bind to their first loop, and has a thread, since a notebook's main
    thread runs a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ppotune-rewards", daemon=True).start()
    return loop


def _result(call: Callable[[], Any]) -> Any:
    result = call()
    # A generator does its work only as it is read.
    return list(result) if isinstance(result, Iterator) else result


def _result_within(seconds: float, call: Callable[[], Any]) -> Any:
    """By a signal from a thread, and not by the alarm clock, which `math_verify` resets."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        if not inspect.isawaitable(result := _result(call)):
            warn("reward_timeout stops a plain function only on Unix's main thread. Make it async.")
        return result
    ended, is_late, caller = threading.Event(), threading.Event(), threading.get_ident()

    def watch() -> None:
        while not ended.wait(min(seconds, 1) if is_late.is_set() else seconds):
            is_late.set()
            signal.pthread_kill(caller, signal.SIGVTALRM)

    def interrupt(_: int, frame: FrameType | None) -> None:
        stack = [each for each, _ in traceback.walk_stack(frame)]
        # TRL's grader has a limit of its own. Cut short, it would give each later response the
        # grade of the one before.
        is_grading = any(each.f_globals.get("__name__") == _TRLS_GRADER for each in stack)
        if any(each.f_code is _result.__code__ for each in stack) and not is_grading:
            raise _Overdue

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        result = _result(call)
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)
    if is_late.is_set():
        raise _Overdue
    return result
