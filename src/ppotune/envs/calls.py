"""Calls rewards, plain or async, within a time limit and again if they fail."""

import asyncio
import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent import futures
from functools import partial
from typing import Any

from ppotune.envs.concurrency import Overdue, can_interrupt, event_loop, result_within
from ppotune.envs.user_code import described
from ppotune.errors import warn

_SECONDS_BEFORE_RETRIES = (1, 4, 16, 60)
_logger = logging.getLogger(__name__)


def call_with_retries(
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
            outcomes[name] = _timely_result(call, timeout)
        except Overdue as overdue:
            outcomes[name] = TimeoutError(late).with_traceback(overdue.__traceback__)
        except Exception as failure:
            outcomes[name] = failure
    running = {
        name: asyncio.run_coroutine_threadsafe(_outcome(result), event_loop())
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


def _result(call: Callable[[], Any]) -> Any:
    result = call()
    # A generator does its work only as it is read.
    return list(result) if isinstance(result, Iterator) else result


def _timely_result(call: Callable[[], Any], timeout: float | None) -> Any:
    if timeout is None:
        return _result(call)
    result = result_within(timeout, partial(_result, call))
    if not can_interrupt() and not inspect.isawaitable(result):
        warn("reward_timeout stops a plain function only on Unix's main thread. Make it async.")
    return result
