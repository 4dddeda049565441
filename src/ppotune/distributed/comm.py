"""Object collectives between ranks. With a single process, they return the local value."""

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

# Very long, since a human may be giving the rewards. A rank that dies ends the wait anyway.
_WAIT = timedelta(days=7)
_WAIT_TO_REPORT_A_FAILURE = timedelta(seconds=60)
_WAIT_TO_SAVE = timedelta(seconds=20)
_SEED_STRIDE = 1_000_003
# An attribute set on an exception once this rank has tried to send it to the other ranks.
_REACH = "_ppotune_reach"


class _OutOfStepError(InputError):
    """The ranks have reached different collective calls."""


@cache
def _side_group(world: Any) -> Any:
    """A separate gloo group, so that messages never interleave with the models' collectives."""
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

    def rank_seed(self, seed: int) -> int:
        return (seed + self.rank * _SEED_STRIDE) % 2**32

    def local_slice(self, rows: int) -> slice:
        """This rank's slice of `rows` rows."""
        return slice(rows * self.rank // self.world_size, rows * (self.rank + 1) // self.world_size)

    def all_gather(self, purpose: str, value: Value) -> list[Value]:
        """Each rank's value, in rank order. Raises if a rank failed or gave another `purpose`."""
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
        """Sum the scalars by name, over `parts` and over all ranks."""
        names = [name for part in parts for name in part]
        scalars = [scalar for part in parts for scalar in part.values()]
        own: dict[str, float] = defaultdict(float)
        for name, number in zip(names, torch.stack(scalars).tolist() if names else [], strict=True):
            own[name] += number
        everyones = self.all_gather(purpose, own)
        all_names = dict.fromkeys(name for sums in everyones for name in sums)
        return {name: sum(sums[name] for sums in everyones) for name in all_names}

    def on_each_rank(self, purpose: str, work: Callable[[], Value]) -> list[Value]:
        """Run `work` on every rank. All ranks get all results, or all raise the first error."""
        with self.sharing_failures(may_block_others=False):
            value = work()
        return self.all_gather(purpose, value)

    def on_main(self, purpose: str, work: Callable[[], Value]) -> Value:
        """Run `work` on the main rank. Every rank gets its result or raises its error."""
        result: Any = self.on_each_rank(purpose, work if self.is_main else lambda: None)[0]
        return result  # type: ignore[no-any-return]

    @contextmanager
    def sharing_failures(self, *, may_block_others: bool = True) -> Iterator[None]:
        """Raise any error from this block on the other ranks too, at their next `all_gather`.

        Args:
            may_block_others: Whether the other ranks may be stuck in a collective that this rank
                abandoned. If so, wait only briefly, since only this rank's exit can free them.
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
        """Raise quickly, instead of hanging, if only the main rank has made this call."""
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
    """An exception, serialised for sending to the other ranks."""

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
        # Unpickling fails if the exception's class exists only on the rank that raised it.
        with suppress(Exception):
            failure = pickle.loads(self.pickled or b"")
        failure.add_note(f"This happened on process {sender}.")
        return _known_to_all(failure)


def _known_to_all(failure: BaseException) -> BaseException:
    vars(failure)[_REACH] = "all"
    return failure


def is_known_to_all(failure: BaseException) -> bool:
    """Whether every rank is raising this error, so that collectives are still safe."""
    return vars(failure).get(_REACH) == "all"
