"""Calls rewards, plain or async, within a time limit and again if they fail."""

import inspect
import logging
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from threading import Event
from typing import Any

from ppotune.errors import warn
from ppotune.user_code.concurrency import Call, Overdue, call_all, can_interrupt, in_background
from ppotune.user_code.loading import described

_SECONDS_BEFORE_RETRIES = (1, 4, 16, 60)
_SECONDS_BEFORE_A_NOTICE = 20.0
_logger = logging.getLogger(__name__)


def call_with_retries(
    calls: Mapping[str, Callable[[], Any]], retries: int = 0, timeout: float | None = None
) -> dict[str, Any]:
    """Each call's result, or the exception of its last attempt. Only failed calls are repeated."""
    outcomes = _attempt(calls, timeout)
    for retry in range(retries):
        failed = {name: calls[name] for name in calls if isinstance(outcomes[name], BaseException)}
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
    running: set[str] = set()

    async def awaited(name: str, result: Awaitable[Any]) -> Any:
        running.add(name)
        try:
            return await result
        finally:
            running.discard(name)

    def call(name: str) -> Any:
        running.add(name)
        try:
            result = _result(calls[name], timeout)
        finally:
            running.discard(name)
        return awaited(name, result) if inspect.isawaitable(result) else result

    def announce(has_ended: Event) -> None:
        waited = 0.0
        while not has_ended.wait(pause := max(waited, _SECONDS_BEFORE_A_NOTICE)):
            waited += pause
            for name in sorted(running.copy()):
                _logger.warning("%s has not returned after %.0f s. Still waiting.", name, waited)

    with in_background(announce):
        prepared = [Call(partial(call, name)) for name in calls]
        return dict(zip(calls, call_all(prepared, timeout, "reward_timeout={:g}"), strict=True))


def _result(call: Callable[[], Any], timeout: float | None) -> Any:
    try:
        result = call()
        # A generator does its work only as it is read.
        result = list(result) if isinstance(result, Iterator) else result
    except (Overdue, KeyboardInterrupt):
        _end_trls_grader()
        raise
    if timeout is not None and not can_interrupt() and not inspect.isawaitable(result):
        warn("reward_timeout stops a plain function only on Unix's main thread. Make it async.")
    return result


def _end_trls_grader() -> None:
    """Kill TRL's grader, which restarts. Once interrupted, it would answer one response behind."""
    grader = getattr(sys.modules.get("trl.rewards.accuracy_rewards"), "_grader", None)
    if process := getattr(grader, "_process", None):
        process.kill()
        process.wait()
