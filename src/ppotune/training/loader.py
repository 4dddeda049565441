"""The loader over the caller's data set."""

from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset

from ppotune.distributed.comm import Comm
from ppotune.errors import InputError, warn

Collator = Callable[[list[Any]], Any]


def collate_as_lists(rows: list[Any]) -> Any:
    """A list for each column, so that rows may differ in length and columns hold anything."""
    if isinstance(rows[0], Mapping):
        return {column: [row[column] for row in rows] for column in rows[0]}
    if isinstance(rows[0], tuple):
        return [list(column) for column in zip(*rows, strict=True)]
    return rows


def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray[Any, Any]:
    """The order of one pass over the data. It needs no state, so a run can resume anywhere."""
    return np.random.default_rng([seed, epoch]).permutation(rows)


class Loader:
    """A resumable loader of full batches on the device, shuffled unless the data is a stream.

    All processes draw the same global batch, and each takes its own part of it.
    """

    def __init__(
        self,
        dataset: Any,
        collator: Collator | None,
        batch_size: int,
        seed: int,
        device: torch.device,
        comm: Comm,
    ) -> None:
        self.dataset, self.collate_fn, self._comm = dataset, collator or collate_as_lists, comm
        self._is_stream = isinstance(dataset, IterableDataset)
        self.batch_size = batch_size
        if not self._is_stream:
            self.batch_size = _fitting_size(dataset, batch_size, comm.world_size)
        self._seed, self._device = seed, device
        self._epoch, self._batches_given, self._resuming = -1, 0, False

    def __len__(self) -> int:
        return len(self.dataset) // (self.batch_size * self._comm.world_size)

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming:
            self._epoch, self._batches_given = self._epoch + 1, 0
        self._resuming = False
        return self._counted(self._remaining_batches())

    def _remaining_batches(self) -> Iterator[Any]:
        size = self.batch_size * self._comm.world_size
        own = self._comm.local_slice(size)
        # Its own generator keeps DataLoader from drawing on the global random state.
        options: Any = {"drop_last": True, "generator": torch.Generator()}
        if self._is_stream:
            rounds = DataLoader(self.dataset, size, collate_fn=list, **options)
            return (self.collate_fn(r[own]) for r in islice(rounds, self._batches_given, None))
        order = shuffled(len(self.dataset), self._seed, self._epoch)
        rows = order[: len(self) * size].reshape(-1, size)[self._batches_given :, own]
        options |= {"sampler": rows.ravel().tolist(), "collate_fn": self.collate_fn}
        return iter(DataLoader(self.dataset, self.batch_size, **options))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._batches_given += 1
            yield send_to_device(batch, self._device)

    def state_dict(self) -> dict[str, int]:
        rows = self._batches_given * self.batch_size * self._comm.world_size
        return {"epoch": self._epoch, "batches": self._batches_given, "rows": rows}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next `__iter__` continues the saved epoch, unless that had ended."""
        self._epoch, self._batches_given = state["epoch"], state["batches"]
        if "rows" in state:
            # The number of processes may have changed, and no row is to be left out.
            self._batches_given = state["rows"] // (self.batch_size * self._comm.world_size)
        has_ended = not self._is_stream and self._batches_given >= len(self)
        self._resuming = self._epoch >= 0 and not has_ended


def _fitting_size(dataset: Any, batch_size: int, processes: int) -> int:
    if isinstance(dataset, str | Mapping) or not isinstance(dataset, Sized):
        raise InputError(
            f"dataset is a {type(dataset).__name__}. Give a list of rows, a torch data set or "
            'one split of a `datasets` one, such as dataset["train"].'
        )
    if not len(dataset):
        raise InputError("dataset is empty. Check the filters that made it.")
    share = len(dataset) // processes
    if not share:
        raise InputError(f"dataset has {len(dataset)} rows for {processes} processes. Add rows.")
    if share < batch_size:
        each = f" on each of {processes} processes" if processes > 1 else ""
        warn(
            f"dataset has {len(dataset)} rows, fewer than batch_size ({batch_size}){each}, so each "
            "pass over it is one smaller batch. Add rows or lower batch_size."
        )
    return min(batch_size, share)
