"""The KV cache: a pool of cells, each with one token's keys and values, and attention over it.

A table says which cell holds each position of each row. So rows share a prompt's cells, and leave
and join without a copy.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ppotune.devices import to_device
from ppotune.forward.attention import (
    Attention,
    AttentionLayer,
    Indices,
    Options,
    padded_attention,
    rows_at,
)

# On the attention module, since a lookup by layer number would compile each block anew.
_ATTRIBUTE = "ppotune_cache"


@dataclass
class LayerCache:
    cells: Tensor
    """(cells, heads, key size + value size). Cell 0 belongs to no row, and takes idle writes."""
    address: Tensor
    """Where `cells` begins. A captured graph reads this, so the cells are free to move."""


class KVCache:
    """Allocated once for a call of the sampler, then cut back to what later calls can use."""

    def __init__(self, layers: Sequence[AttentionLayer], device: torch.device) -> None:
        self._modules, self._device = [layer.module for layer in layers], device
        self._layers = [
            LayerCache(
                torch.zeros(
                    1, n.key_heads, n.key_size + n.value_size, dtype=n.dtype, device=device
                ),
                torch.zeros(1, dtype=torch.long, device=device),
            )
            for n in layers
        ]
        self.trunk: Tensor | None = None
        """(cells, hidden): the frozen blocks' output, where training is to reuse it."""

    @property
    def capacity(self) -> int:
        return len(self._layers[0].cells)

    @property
    def bytes_a_cell(self) -> int:
        return sum(layer.cells[0].nbytes for layer in self._layers)

    def resize(self, capacity: int, kept: Indices) -> None:
        """The `kept` cells become cells 1, 2 and so on. The others' contents are lost."""
        sources = to_device([0, *kept.tolist()], self._device)

        def resized(old: Tensor) -> Tensor:
            new = old.new_empty(capacity, *old.shape[1:])
            torch.index_select(old, 0, sources, out=new[: len(sources)])
            return new

        for layer in self._layers:
            layer.cells = resized(layer.cells)
            layer.address.fill_(layer.cells.data_ptr())
        if self.trunk is not None:
            self.trunk = resized(self.trunk)

    def store_trunk(self, cells: Tensor, states: Tensor) -> None:
        if self.trunk is None:
            self.trunk = states.new_zeros(self.capacity, states.shape[-1])
        self.trunk[cells] = states

    @contextmanager
    def attached(self) -> Iterator[None]:
        for module, layer in zip(self._modules, self._layers, strict=True):
            vars(module)[_ATTRIBUTE] = layer
        try:
            yield
        finally:
            for module in self._modules:
                del vars(module)[_ATTRIBUTE]


def _stored(module: nn.Module, cells: Tensor, key: Tensor, value: Tensor) -> Tensor:
    pool: Tensor = getattr(module, _ATTRIBUTE).cells
    return pool.index_copy_(0, cells, torch.cat([key, value], -1))


@dataclass(frozen=True)
class Prefill:
    """Stores new tokens, and attends as a pack does, along paths that lead through the cache."""

    compiles: ClassVar[bool] = False
    cells: Tensor
    segments: Attention

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        pool, size = _stored(module, self.cells, key, value), key.shape[-1]
        return self.segments(module, query, pool[..., :size], pool[..., size:], options)


@dataclass(frozen=True)
class GatheringDecode:
    """One new token a row, on any device: each row's cells are gathered into a padded batch."""

    compiles: ClassVar[bool] = True
    paths: Tensor
    new_cells: Tensor
    positions: Tensor

    @classmethod
    def of(cls, table: Tensor, slots: Tensor, positions: Tensor) -> "GatheringDecode":
        # A cell that is not written yet may hold NaN, which no mask would hide.
        columns = torch.arange(table.shape[1], device=table.device).minimum(positions[:, None])
        paths = table[slots[:, None], columns].long()
        return cls(paths, paths[:, -1], positions[:, None])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        rows, size = rows_at(_stored(module, self.new_cells, key, value), self.paths), key.shape[-1]
        keys, values = rows[..., :size], rows[..., size:]
        return padded_attention(query[:, None], keys, values, self.positions, options)[:, 0]


@dataclass(frozen=True)
class KernelDecode:
    """The same in one Triton kernel, which reads the cells where they lie."""

    compiles: ClassVar[bool] = True
    table: Tensor
    slots: Tensor
    positions: Tensor

    @classmethod
    def of(cls, table: Tensor, slots: Tensor, positions: Tensor) -> "KernelDecode":
        return cls(table, slots, positions)

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        cache = getattr(module, _ATTRIBUTE).address, self.table, self.slots, self.positions
        rules = options.scale, options.window or 0, options.softcap or 0.0
        output: Tensor = _decode_attention(query, key, value, *cache, *rules)
        return output


@torch.library.custom_op(
    "ppotune::decode_attention", mutates_args=(), tags=(torch.Tag.flexible_layout,)
)
def _decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    address: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    # Only CUDA builds of torch bring Triton along.
    kernel = import_module("ppotune.sampling.kernel")
    arguments = query, key, value, address, table, slots, positions, scale, window, softcap
    output: Tensor = kernel.decode_attention(*arguments)
    return output


@_decode_attention.register_fake
def _(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)
