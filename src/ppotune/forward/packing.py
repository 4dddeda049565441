"""Splits rows into micro-batches, and arranges each as the tensors of one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppotune.devices import to_device
from ppotune.forward.attention import KEYWORD, Attention, Indices
from ppotune.forward.vision import PlacedImages, token_types
from ppotune.types import Tokens, Trajectory

# Attention copies a shared prompt's keys for each row, so a pack also has a budget of keys.
_KEYS_PER_TOKEN = 8

Segmenter = Callable[[Sequence[Indices], Sequence[int], torch.device], Attention]


@dataclass(frozen=True)
class MicroBatch:
    """The trajectories of one forward pass, and their rows in the batch."""

    rows: list[int]
    trajectories: list[Trajectory]
    is_packed: bool = False

    @property
    def lengths(self) -> list[int]:
        return [len(each.response) for each in self.trajectories]

    def token_index(self) -> tuple[Indices, Indices]:
        """The index of the response tokens in a (batch rows, longest response) tensor."""
        columns = np.concatenate([np.arange(length) for length in self.lengths])
        return np.repeat(self.rows, self.lengths), columns

    def targets(self, device: torch.device) -> Tensor:
        return to_device(_joined([each.response for each in self.trajectories]), device)

    def temperatures(self, device: torch.device) -> Tensor:
        each = np.array([each.temperature for each in self.trajectories], np.float32)
        return to_device(each.repeat(self.lengths), device)


def split(
    rows: Mapping[int, Trajectory], budget: int, length_limit: int | None, *, packs: bool
) -> list[MicroBatch]:
    """Micro-batches of at most `budget` tokens, or of one longer row.

    Rows past the model's `length_limit` are never packed, or batched with rows within the limit.
    """
    lengths = {row: each.length for row, each in rows.items()}
    long = {row: n for row, n in lengths.items() if length_limit is not None and n > length_limit}
    short = {row: n for row, n in lengths.items() if row not in long}
    if packs:
        contexts = {row: _context(rows[row]) for row in short}
        first = _packs(contexts, min(budget, length_limit or budget))
    else:
        first = _grids(short, budget)
    return [
        MicroBatch(some, [rows[row] for row in some], is_packed)
        for parts, is_packed in ((first, packs), (_grids(long, budget), False))
        for some in parts
    ]


def _packs(contexts: dict[int, Tokens], size: int) -> list[list[int]]:
    packs: list[list[int]] = []
    previous: Tokens = ()
    tokens = keys = 0
    for row, context in sorted(contexts.items(), key=lambda item: item[1]):
        tokens += len(context) - common_prefix_length(previous, context)
        keys += len(context)
        if not packs or tokens > size or keys > _KEYS_PER_TOKEN * size:
            packs.append([])
            tokens = keys = len(context)
        packs[-1].append(row)
        previous = context
    return packs


def _grids(lengths: dict[int, int], size: int) -> list[list[int]]:
    grids: list[list[int]] = []
    for row in sorted(lengths, key=lambda row: -lengths[row]):
        if not grids or lengths[grids[-1][0]] * (len(grids[-1]) + 1) > size:
            grids.append([])
        grids[-1].append(row)
    return grids


@dataclass(frozen=True)
class Placement:
    """Where each row's tokens lie in a (sequences, width) grid. Rows may share grid indices."""

    shape: tuple[int, int]
    indices: Sequence[Indices] = ()
    """For each row, indices into the flattened grid."""

    def collect(self, grid: Tensor) -> list[Tensor]:
        """Split a (sequences, width, size) tensor into one (tokens, size) tensor per row."""
        indices = to_device(np.concatenate(self.indices), grid.device)
        return list(grid.flatten(0, 1)[indices].split([len(own) for own in self.indices]))

    def spread(self, rows: Sequence[Tensor]) -> Tensor:
        """The reverse of `collect`. Padding gets zeros, as may a row's unread last token."""
        pairs = [(s[: len(row)], row[: len(s)]) for s, row in zip(self.indices, rows, strict=True)]
        indices, states = zip(*pairs, strict=True)
        grid = rows[0].new_zeros(self.shape[0] * self.shape[1], rows[0].shape[-1])
        grid[to_device(np.concatenate(indices), grid.device)] = torch.cat(states)
        return grid.view(*self.shape, -1)


@dataclass(frozen=True)
class Layout:
    """The model's inputs for one forward pass, and where each row's tokens lie in them."""

    inputs: dict[str, Any]
    predictors: Tensor | None
    """Which tokens' outputs are needed, as indices into the flattened decoder grid. None is all."""
    placements: tuple[Placement, ...]
    """One for each stack of blocks: any encoder's, then the decoder's."""
    images: PlacedImages | None = None

    def with_images(self, images: PlacedImages | None) -> "Layout":
        """Where images are bidirectional, a packed layout's attention must be `PaddedSegments`."""
        inputs = dict(self.inputs)
        if images is not None and images.positions is not None:
            inputs["position_ids"] = images.positions
        if images is not None and images.reach is not None:
            if KEYWORD in inputs:
                inputs[KEYWORD] = replace(inputs[KEYWORD], reach=images.reach)
            else:
                inputs |= token_types(images, self.placements[-1].shape)
        return replace(self, inputs=inputs, images=images)

    @classmethod
    def one_sequence(
        cls, tokens: Tensor, positions: Tensor, attention: Attention, predictors: Tensor | None
    ) -> "Layout":
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], KEYWORD: attention}
        return cls(inputs, predictors, (Placement((1, len(tokens))),))


def common_prefix_length(first: Tokens, second: Tokens) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def pad_rows(
    sequences: Sequence[Tokens], device: torch.device, side: str = "right"
) -> tuple[Tensor, Tensor, Placement]:
    """Ids, attention mask and placement, with one sequence per row."""
    lengths = np.array([len(tokens) for tokens in sequences])
    columns = np.arange(lengths.max())
    mask = (columns if side == "right" else columns[::-1]) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = _joined(sequences)
    placement = Placement(mask.shape, np.split(np.flatnonzero(mask), lengths.cumsum()[:-1]))
    return to_device(ids, device), to_device(mask, device, torch.long), placement


def padded_layout(
    rows: Sequence[Trajectory], device: torch.device, decoder_start: int | None
) -> Layout:
    """Padding goes on the right, where no causal model can see it."""
    if decoder_start is None:
        # Include each row's last token, since some models' outputs depend on the total length.
        ids, mask, decoder = pad_rows([row.prompt + row.response for row in rows], device)
        predictors = _predictors(rows, [indices[:-1] for indices in decoder.indices], device)
        return Layout({"input_ids": ids, "attention_mask": mask}, predictors, (decoder,))
    ids, _, decoder = pad_rows([(decoder_start, *row.response[:-1]) for row in rows], device)
    prompts, mask, encoder = pad_rows([row.prompt for row in rows], device)
    inputs = {"input_ids": prompts, "attention_mask": mask, "decoder_input_ids": ids}
    return Layout(inputs, _predictors(rows, decoder.indices, device), (encoder, decoder))


def packed_layout(rows: Sequence[Trajectory], device: torch.device, segments: Segmenter) -> Layout:
    """One packed sequence, in which a prefix shared with the previous row is stored once."""
    contexts = [_context(row) for row in rows]
    shared = [common_prefix_length(*pair) for pair in zip([(), *contexts], contexts, strict=False)]
    paths: list[Indices] = []
    size = 0
    for context, known in zip(contexts, shared, strict=True):
        own = np.arange(size, size + len(context) - known)
        paths.append(np.concatenate([paths[-1][:known], own]) if known else own)
        size += len(own)
    tokens, positions, attention = new_tokens(contexts, shared, paths, device, segments)
    layout = Layout.one_sequence(tokens, positions, attention, _predictors(rows, paths, device))
    return replace(layout, placements=(Placement((1, size), paths),))


def new_tokens(
    contexts: Sequence[Tokens],
    shared: Sequence[int],
    paths: Sequence[Indices],
    device: torch.device,
    segments: Segmenter,
) -> tuple[Tensor, Tensor, Attention]:
    """The ids, positions and attention of what each context has beyond its `shared` tokens."""
    own = [i for i, context in enumerate(contexts) if shared[i] < len(context)]
    tails = [contexts[i][shared[i] :] for i in own]
    positions = np.concatenate([np.arange(shared[i], len(contexts[i])) for i in own])
    attention = segments([paths[i] for i in own], [len(tail) for tail in tails], device)
    return to_device(_joined(tails), device), to_device(positions, device), attention


def _context(row: Trajectory) -> Tokens:
    """The tokens whose last len(response) outputs predict the response."""
    return row.prompt + row.response[:-1]


def _predictors(
    rows: Sequence[Trajectory], paths: Sequence[Indices], device: torch.device
) -> Tensor:
    ends = [path[-len(row.response) :] for row, path in zip(rows, paths, strict=True)]
    return to_device(np.concatenate(ends), device)


def _joined(sequences: Sequence[Tokens]) -> Indices:
    return np.fromiter(chain.from_iterable(sequences), np.int64)
