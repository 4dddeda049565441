"""Arranges rows into the tensors of one forward pass, padded or packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppotune.forward.attention import TiledMask
from ppotune.types import Row, Tokens


@dataclass(frozen=True)
class Placement:
    """Where each row's tokens lie in a (lanes, width) grid. Rows may share slots."""

    shape: tuple[int, int]
    slots: list[Tensor]
    """For each row, indices into the flattened grid."""

    def collect(self, grid: Tensor) -> list[Tensor]:
        """From (lanes, width, size) to one (tokens, size) tensor a row."""
        flat = grid.flatten(0, 1)
        return [flat[slots] for slots in self.slots]

    def spread(self, rows: Sequence[Tensor]) -> Tensor:
        """The reverse of `collect`. Padding gets zeros."""
        lanes, width = self.shape
        grid = rows[0].new_zeros(lanes * width, rows[0].shape[-1])
        for slots, row in zip(self.slots, rows, strict=True):
            grid[slots] = row
        return grid.view(lanes, width, -1)


@dataclass(frozen=True)
class Layout:
    """One forward pass."""

    inputs: dict[str, Any]
    predictors: Tensor
    """The slots whose outputs are wanted, as indices into the decoder's flattened grid."""
    placements: tuple[Placement, ...]
    """One for each stack of blocks: any encoder's, then the decoder's."""


def to_device(data: Any, device: torch.device) -> Tensor:
    """The data on the device. A blocking copy would wait for all work that is queued there."""
    return torch.as_tensor(data).to(device, non_blocking=device.type == "cuda")


def context(row: Row, decoder_start: int | None = None) -> Tokens:
    """The tokens that the decoder reads. Its last len(response) outputs predict the response."""
    lead = row.prompt if decoder_start is None else (decoder_start,)
    return lead + row.response[:-1]


def _predictors(rows: Sequence[Row], placement: Placement) -> Tensor:
    pairs = zip(rows, placement.slots, strict=True)
    return torch.cat([slots[-len(row.response) :] for row, slots in pairs])


def common_prefix_length(first: Tokens, second: Tokens) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def pad_rows(
    sequences: Sequence[Tokens], device: torch.device, side: str = "right"
) -> tuple[Tensor, Tensor, Placement]:
    """Ids, attention mask and placement, with one lane a row."""
    rows = [torch.tensor(tokens) for tokens in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    slots = mask.flatten().nonzero().squeeze(1)
    by_row = list(to_device(slots, device).split([len(row) for row in rows]))
    return (
        to_device(ids, device),
        to_device(mask, device),
        Placement((len(rows), ids.shape[1]), by_row),
    )


def padded_layout(rows: Sequence[Row], device: torch.device, decoder_start: int | None) -> Layout:
    """Padding goes on the right, where no causal model can see it."""
    ids, mask, decoder = pad_rows([context(row, decoder_start) for row in rows], device)
    if decoder_start is None:
        inputs = {"input_ids": ids, "attention_mask": mask}
        return Layout(inputs, _predictors(rows, decoder), (decoder,))
    prompts, prompt_mask, encoder = pad_rows([row.prompt for row in rows], device)
    inputs = {"input_ids": prompts, "attention_mask": prompt_mask, "decoder_input_ids": ids}
    return Layout(inputs, _predictors(rows, decoder), (encoder, decoder))


def packed_layout(
    rows: Sequence[Row], device: torch.device, dtype: torch.dtype, *, tiled: bool = False
) -> Layout:
    """All rows in one lane, as a tree: what a row has in common with the last is stored once.

    Sorted rows share the most. A token attends to its ancestors in the tree.
    """
    tokens: list[int] = []
    positions: list[int] = []
    paths: list[list[int]] = []
    previous: Tokens = ()
    for current in map(context, rows):
        shared = common_prefix_length(previous, current)
        new_slots = range(len(tokens), len(tokens) + len(current) - shared)
        paths.append([*(paths[-1][:shared] if shared else ()), *new_slots])
        tokens += current[shared:]
        positions += range(shared, len(current))
        previous = current
    slots = [to_device(path, device) for path in paths]
    placement = Placement((1, len(tokens)), slots)
    inputs = {
        "input_ids": to_device([tokens], device),
        "position_ids": to_device([positions], device),
        "attention_mask": _ancestor_mask(paths, len(tokens), device, dtype, tiled),
    }
    return Layout(inputs, _predictors(rows, placement), (placement,))


def _ancestor_mask(
    paths: list[list[int]], size: int, device: torch.device, dtype: torch.dtype, tiled: bool
) -> Tensor:
    # Slots are in depth-first order, so a token's descendants are the run of slots after it.
    last_descendant = torch.zeros(size, dtype=torch.long)
    newest = 0
    for path in paths:
        newest = max(newest, path[-1])
        last_descendant[path] = newest
    slot = torch.arange(size, device=device)
    visible = (slot <= slot[:, None]) & (slot[:, None] <= to_device(last_descendant, device))
    mask = torch.zeros(1, 1, size, size, dtype=dtype, device=device)
    mask.masked_fill_(~visible, torch.finfo(dtype).min)
    return TiledMask.of(mask, last_descendant) if tiled else mask
