"""Messages between the processes of a launch. Alone, a process talks to itself."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from accelerate.utils import send_to_device
from torch import Tensor, distributed

from ppotune.errors import InputError

Value = TypeVar("Value")

# A person may be the reward, and another process that dies breaks the wait by itself.
_WAIT = timedelta(days=7)
_WAIT_TO_REPORT_A_FAILURE = timedelta(seconds=60)
_WAIT_TO_SAVE = timedelta(seconds=20)
_SEED_STRIDE = 1_000_003
# Set on an error once there has been an attempt to tell the others of it.
_REACH = "_ppotune_reach"


class _OutOfStepError(InputError):
    """The processes are at different calls."""


@cache
def _side_group(world: Any) -> Any:
    """A group of our own on the CPU, so that a message never meets a collective on the models."""
    try:
        return distributed.new_group(backend="gloo", timeout=_WAIT)
    except RuntimeError as failure:
        raise InputError(
            f"The ranks could not connect through gloo, which ppotune uses beside NCCL "
            f"({failure}). gloo goes by host names: if those do not resolve, set "
            "GLOO_SOCKET_IFNAME to the network interface that joins the machines, such as eth0."
        ) from failure


@dataclass(frozen=True)
class Comm:
    rank: int = 0
    world_size: int = 1
    _group: Any = None

    @classmethod
    def of_this_launch(cls) -> "Comm":
        if not distributed.is_initialized() or distributed.get_world_size() == 1:
            return cls()
        group = _side_group(distributed.group.WORLD)
        return cls(distributed.get_rank(), distributed.get_world_size(), group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def own_seed(self, seed: int) -> int:
        return (seed + self.rank * _SEED_STRIDE) % 2**32

    def share(self, rows: int) -> slice:
        """This process's part of that many rows."""
        return slice(rows * self.rank // self.world_size, rows * (self.rank + 1) // self.world_size)

    def all_gather(self, purpose: str, value: Value) -> list[Value]:
        """Every process's value, in order. It raises if one has failed or is at another task."""
        if self.world_size == 1:
            return [value]
        messages = self._gather_messages(purpose, value)
        for sender, (_, content) in enumerate(messages):
            if isinstance(content, _Failure):
                raise content.revived(sender)
        for sender, (other, _) in enumerate(messages):
            if other != purpose:
                raise _known_to_all(
                    _OutOfStepError(
                        f"Process {self.rank} is at {purpose} while process {sender} is at "
                        f"{other}. Every process must make these calls, and in the same order."
                    )
                )
        return [content for _, content in messages]

    def all_gather_tensors(self, purpose: str, value: Value, device: torch.device) -> list[Value]:
        """`all_gather` for a value that holds tensors, which arrive on `device`."""
        if self.world_size == 1:
            return [value]
        values: list[Value] = send_to_device(
            self.all_gather(purpose, send_to_device(value, "cpu")), device
        )
        return values

    def all_reduce(self, purpose: str, parts: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
        """Each name's total over these scalars and those of the other ranks."""
        names = [name for part in parts for name in part]
        scalars = [scalar for part in parts for scalar in part.values()]
        own: dict[str, float] = defaultdict(float)
        for name, number in zip(names, torch.stack(scalars).tolist() if names else [], strict=True):
            own[name] += number
        everyones = self.all_gather(purpose, own)
        all_names = dict.fromkeys(name for sums in everyones for name in sums)
        return {name: sum(sums[name] for sums in everyones) for name in all_names}

    def together(self, purpose: str, work: Callable[[], Value]) -> list[Value]:
        """Each process does its own work. All get all results, or all raise the first error."""
        with self.sharing_failures(may_block_others=False):
            value = work()
        return self.all_gather(purpose, value)

    def on_main(self, purpose: str, work: Callable[[], Value]) -> Value:
        """The main process does the work, and all get its result or its error."""
        result: Any = self.together(purpose, work if self.is_main else lambda: None)[0]
        return result  # type: ignore[no-any-return]

    @contextmanager
    def sharing_failures(self, *, may_block_others: bool = True) -> Iterator[None]:
        """An error in here is raised in the other processes too, at their next exchange.

        Args:
            may_block_others: Whether they may be stuck in a collective that this work has left.
                The wait for them is then short, since only this process's end can stop them.
        """
        wait = _WAIT_TO_REPORT_A_FAILURE if may_block_others else _WAIT
        try:
            yield
        except BaseException as failure:
            if self.world_size > 1 and _REACH not in vars(failure):
                vars(failure)[_REACH] = "this process"
                with suppress(RuntimeError), self._waiting(wait):
                    self._gather_messages("a failure", _Failure.of(failure))
                    _known_to_all(failure)
            raise

    def require_all(self, call: str, reason: str) -> None:
        """Fail soon, instead of hanging, where the main process alone has made a call."""
        try:
            with self._waiting(_WAIT_TO_SAVE if self.is_main else _WAIT):
                self.all_gather(call, None)
        except (RuntimeError, _OutOfStepError) as failure:
            if isinstance(failure, RuntimeError) and is_known_to_all(failure):
                raise
            raise _known_to_all(
                InputError(
                    f"{reason}, so every process must call {call}, and the others did not within "
                    f"{_WAIT_TO_SAVE.seconds} seconds. Take it out of `if is_main_process`; if "
                    "they are only slow, call accelerator.wait_for_everyone() first."
                )
            ) from failure

    def _gather_messages(self, purpose: str, value: Any) -> list[Any]:
        messages: list[Any] = [None] * self.world_size
        distributed.all_gather_object(messages, (purpose, value), self._group)
        return messages

    @contextmanager
    def _waiting(self, most: timedelta) -> Iterator[None]:
        if self._group is None:
            yield
            return
        self._group.set_timeout(most)
        try:
            yield
        finally:
            self._group.set_timeout(_WAIT)


@dataclass(frozen=True)
class _Failure:
    """An error on its way to the other processes."""

    summary: str
    pickled: bytes | None

    @classmethod
    def of(cls, failure: BaseException) -> "_Failure":
        pickled = None
        with suppress(Exception):
            pickled = pickle.dumps(failure)
        return cls(f"{type(failure).__name__}: {failure}", pickled)

    def revived(self, sender: int) -> BaseException:
        failure: BaseException = RuntimeError(self.summary)
        # An error's class may exist in its own process alone.
        with suppress(Exception):
            failure = pickle.loads(self.pickled or b"")
        failure.add_note(f"This happened on process {sender}.")
        return _known_to_all(failure)


def _known_to_all(failure: BaseException) -> BaseException:
    vars(failure)[_REACH] = "all"
    return failure


def is_known_to_all(failure: BaseException) -> bool:
    """Whether every process is raising this error, so that they can still act together."""
    return vars(failure).get(_REACH) == "all"
