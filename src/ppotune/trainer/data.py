"""The loader over the caller's data set."""

from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset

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
    """Whole batches on the device, shuffled unless the data is a stream. It knows its place."""

    def __init__(
        self,
        dataset: Any,
        collator: Collator | None,
        batch_size: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self.dataset, self.collate_fn = dataset, collator or collate_as_lists
        self._is_stream = isinstance(dataset, IterableDataset)
        self.batch_size = batch_size if self._is_stream else _fitting_size(dataset, batch_size)
        self._seed, self._device = seed, device
        self._epoch, self._batches_given, self._resuming = -1, 0, False

    def __len__(self) -> int:
        return len(self.dataset) // self.batch_size

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming:
            self._epoch, self._batches_given = self._epoch + 1, 0
        self._resuming = False
        return self._counted(self._remaining_batches())

    def _remaining_batches(self) -> Iterator[Any]:
        # Its own generator keeps DataLoader from drawing on the global random state.
        options: Any = {
            "collate_fn": self.collate_fn,
            "drop_last": True,
            "generator": torch.Generator(),
        }
        if self._is_stream:
            stream = DataLoader(self.dataset, self.batch_size, **options)
            return islice(stream, self._batches_given, None)
        order = shuffled(len(self.dataset), self._seed, self._epoch)
        rows = order[self._batches_given * self.batch_size :].tolist()
        return iter(DataLoader(self.dataset, self.batch_size, sampler=rows, **options))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._batches_given += 1
            yield send_to_device(batch, self._device)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "batches": self._batches_given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next iteration goes on where the saved one stood, unless that had ended."""
        self._epoch, self._batches_given = state["epoch"], state["batches"]
        has_ended = not self._is_stream and self._batches_given >= len(self)
        self._resuming = self._epoch >= 0 and not has_ended


def _fitting_size(dataset: Any, batch_size: int) -> int:
    if isinstance(dataset, str | Mapping) or not isinstance(dataset, Sized):
        raise InputError(
            f"dataset is a {type(dataset).__name__}. Give a list of rows, a torch data set or "
            'one split of a `datasets` one, such as dataset["train"].'
        )
    if not len(dataset):
        raise InputError("dataset is empty. Check the filters that made it.")
    if len(dataset) < batch_size:
        warn(
            f"dataset has {len(dataset)} rows, fewer than batch_size ({batch_size}), so each pass "
            "over it is one smaller batch. Add rows or lower batch_size."
        )
    return min(batch_size, len(dataset))
