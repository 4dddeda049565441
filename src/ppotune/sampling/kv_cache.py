"""A paged KV cache, and attention over it. Each KV slot holds one token's keys and values.

A block table says which KV slot holds each position of each row. So rows can share a prompt's KV
slots, and leave or join the batch without a copy.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ppotune.devices import to_device
from ppotune.forward.attention import (
    Attention,
    AttentionLayer,
    Indices,
    Options,
    attention_weights,
    padded_attention,
    rows_at,
    visible_keys,
)

# Set on each attention module: a lookup by layer number would make every block recompile.
_ATTRIBUTE = "ppotune_cache"


@dataclass
class LayerCache:
    kv_slots: Tensor
    """(KV slots, heads, key size + value size). KV slot 0 takes the writes of idle batch slots."""
    address: Tensor
    """The data pointer of `kv_slots`. CUDA graphs read it here, so the pool can be reallocated."""


class KVCache:
    """Grows at the start of each sampling call, then shrinks to what later calls can reuse."""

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
        """(KV slots, hidden): the frozen blocks' output, if training will reuse it."""

    @property
    def capacity(self) -> int:
        return len(self._layers[0].kv_slots)

    @property
    def bytes_per_kv_slot(self) -> int:
        return sum(layer.kv_slots[0].nbytes for layer in self._layers)

    def resize(self, capacity: int, kept: Indices) -> None:
        """The `kept` KV slots become KV slots 1, 2 and so on. The others' contents are lost."""
        sources = to_device([0, *kept.tolist()], self._device)

        def resized(old: Tensor) -> Tensor:
            new = old.new_empty(capacity, *old.shape[1:])
            torch.index_select(old, 0, sources, out=new[: len(sources)])
            return new

        for layer in self._layers:
            layer.kv_slots = resized(layer.kv_slots)
            layer.address.fill_(layer.kv_slots.data_ptr())
        if self.trunk is not None:
            self.trunk = resized(self.trunk)

    def store_trunk(self, kv_slots: Tensor, states: Tensor) -> None:
        if self.trunk is None:
            self.trunk = states.new_zeros(self.capacity, states.shape[-1])
        self.trunk[kv_slots] = states

    @contextmanager
    def attached(self) -> Iterator[None]:
        for module, layer in zip(self._modules, self._layers, strict=True):
            vars(module)[_ATTRIBUTE] = layer
        try:
            yield
        finally:
            for module in self._modules:
                del vars(module)[_ATTRIBUTE]


def _stored(module: nn.Module, kv_slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
    pool: Tensor = getattr(module, _ATTRIBUTE).kv_slots
    return pool.index_copy_(0, kv_slots, torch.cat([key, value], -1))


@dataclass(frozen=True)
class Prefill:
    """Caches the new tokens' keys and values, then runs packed attention over the cache."""

    compiles: ClassVar[bool] = False
    kv_slots: Tensor
    segments: Any
    reach: Tensor | None = None
    """See `PaddedSegments`."""

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        pool, size = _stored(module, self.kv_slots, key, value), key.shape[-1]
        attend: Attention = self.segments
        if self.reach is not None:
            attend = replace(self.segments, reach=self.reach)
        return attend(module, query, pool[..., :size], pool[..., size:], options)


@dataclass(frozen=True)
class GatheringDecode:
    """Decode attention on any device: each row's KV slots are gathered into a padded batch."""

    compiles: ClassVar[bool] = True
    paths: Tensor
    new_kv_slots: Tensor
    positions: Tensor

    @classmethod
    def of(cls, block_table: Tensor, batch_slots: Tensor, positions: Tensor) -> "GatheringDecode":
        # Pad with the row's newest KV slot: an unwritten one may hold NaN, which no mask hides.
        columns = torch.arange(block_table.shape[1], device=block_table.device)
        paths = block_table[batch_slots[:, None], columns.minimum(positions[:, None])].long()
        return cls(paths, paths[:, -1], positions[:, None])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        pool, size = _stored(module, self.new_kv_slots, key, value), key.shape[-1]
        rows = rows_at(pool, self.paths)
        keys, values = rows[..., :size], rows[..., size:]
        return padded_attention(query[:, None], keys, values, self.positions, options)[:, 0]


@dataclass(frozen=True)
class SparseDecode(GatheringDecode):
    """Decode attention for fp32 on a CPU, as two sparse products that read the KV slots in place.

    The pool counts as a table of vectors, in which each head's value follows its key.
    """

    _patterns: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        pool, (rows, heads, size) = _stored(module, self.new_kv_slots, key, value), query.shape
        table, width = pool.view(-1, size), self.paths.shape[1]
        if (shape := (heads, key.shape[1])) not in self._patterns:
            self._patterns[shape] = self._pattern(*shape, len(table))
        keys, values = self._patterns[shape]
        products = torch.sparse.sampled_addmm(keys, query.reshape(-1, size), table.T).values()
        visible = visible_keys(self.positions[:, None], width, options)
        weights = attention_weights(products.view(rows, heads, 1, width), visible, options).view(
            -1, width
        )
        output = embedding_bag(values, table, mode="sum", per_sample_weights=weights)
        return output.view(rows, heads, size)

    def _pattern(self, heads: int, key_heads: int, vectors: int) -> tuple[Tensor, Tensor]:
        """For each head of each row, its keys as a sparse row of zeros, and its values' indices."""
        own = torch.arange(heads)[:, None] // (heads // key_heads)
        keys = 2 * (self.paths[:, None] * key_heads + own).flatten(0, 1)
        parts = (
            torch.arange(len(keys) + 1) * keys.shape[1],
            keys.flatten(),
            torch.zeros(keys.numel()),
        )
        # torch warns that its sparse tensors are in beta.
        with warnings.catch_warnings(action="ignore"):
            zeros = torch.sparse_csr_tensor(*parts, (len(keys), vectors), check_invariants=False)
        return zeros, keys + 1


@dataclass(frozen=True)
class KernelDecode:
    """Decode attention in one Triton kernel, which reads the KV slots in place."""

    compiles: ClassVar[bool] = True
    block_table: Tensor
    batch_slots: Tensor
    positions: Tensor

    @classmethod
    def of(cls, block_table: Tensor, batch_slots: Tensor, positions: Tensor) -> "KernelDecode":
        return cls(block_table, batch_slots, positions)

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        address = getattr(module, _ATTRIBUTE).address
        cache = address, self.block_table, self.batch_slots, self.positions
        rules = options.scale, options.window or 0, options.softcap or 0.0, options.sinks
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
    block_table: Tensor,
    batch_slots: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    # Only CUDA builds of torch bring Triton along.
    kernel = import_module("ppotune.sampling.kernel")
    cache = address, block_table, batch_slots, positions
    rules = scale, window, softcap, sinks
    output: Tensor = kernel.decode_attention(query, key, value, *cache, *rules)
    return output


@_decode_attention.register_fake
def _(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)
