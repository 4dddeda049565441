"""Splits rows into forward passes under a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppotune.config import FastPath
from ppotune.forward.packing import common_prefix_length, context, to_device
from ppotune.types import Row, Tokens


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward pass, and their places in the batch."""

    indices: list[int]
    rows: list[Row]
    packed: bool

    def cells(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The index of these rows' response tokens in a (batch rows, longest response) tensor."""
        lengths = [len(row.response) for row in self.rows]
        rows = torch.tensor(self.indices).repeat_interleave(torch.tensor(lengths))
        return to_device(rows, device), to_device(
            torch.cat([torch.arange(n) for n in lengths]), device
        )

    def targets(self, device: torch.device) -> Tensor:
        return to_device([token for row in self.rows for token in row.response], device)

    def temperatures(self, device: torch.device) -> Tensor:
        each = [row.temperature for row in self.rows for _ in row.response]
        return to_device(torch.tensor(each, dtype=torch.float32), device)


def split(
    rows: dict[int, Row], paths: frozenset[FastPath], budget: int, attention_reach: int
) -> list[MicroBatch]:
    """Group rows, given by their place in the batch. A row over the budget goes alone."""
    contexts = {index: context(row) for index, row in rows.items()}
    # Windows are counted in slots, not in positions, so a pack must fit inside one.
    pack_size = min(budget, attention_reach) if FastPath.PACKING in paths else 0
    short = {index: tokens for index, tokens in contexts.items() if len(tokens) <= pack_size}
    long = {index: len(tokens) for index, tokens in contexts.items() if index not in short}

    def group(indices: Sequence[int], packed: bool) -> MicroBatch:
        return MicroBatch(list(indices), [rows[index] for index in indices], packed)

    packs = [group(indices, len(indices) > 1) for indices in _packs(short, pack_size)]
    grids = _grids(long, budget if FastPath.BATCHING in paths else 0)
    return packs + [group(indices, False) for indices in grids]


def _packs(contexts: dict[int, Tokens], size: int) -> list[list[int]]:
    packs: list[list[int]] = []
    previous: Tokens = ()
    used = size
    for index, tokens in sorted(contexts.items(), key=lambda item: item[1]):
        used += len(tokens) - common_prefix_length(previous, tokens)
        if used > size:
            packs.append([])
            used = len(tokens)
        packs[-1].append(index)
        previous = tokens
    return packs


def _grids(lengths: dict[int, int], size: int) -> list[list[int]]:
    grids: list[list[int]] = []
    for index in sorted(lengths, key=lambda index: -lengths[index]):
        if not grids or lengths[grids[-1][0]] * (len(grids[-1]) + 1) > size:
            grids.append([])
        grids[-1].append(index)
    return grids
