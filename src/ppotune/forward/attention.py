"""Attention over a pack that leaves out the keys which a run of queries cannot see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

_TILE = 32
# Gathering keys has a cost, which only a large saving pays for.
_LARGEST_SHARE_OF_KEYS = 0.7


class TiledMask(Tensor):
    """An additive (1, 1, slots, slots) mask that makes torch's attention run tile by tile.

    A model that does anything else with it sees an ordinary tensor, and attends densely.
    """

    keys: Tensor
    """(tiles, keys): the slots that any query of each tile can see."""
    tiles: Tensor
    """(tiles, 1, queries, keys): the mask for those."""

    @classmethod
    def of(cls, mask: Tensor, last_queries: Tensor) -> Tensor:
        """Key k is seen by the queries from k to `last_queries[k]`, which is on the CPU."""
        size = mask.shape[-1]
        starts = torch.arange(0, size, _TILE)[:, None]
        is_seen = (torch.arange(size) < starts + _TILE) & (last_queries >= starts)
        width = int(is_seen.sum(1).max())
        if width > _LARGEST_SHARE_OF_KEYS * size:
            return mask
        # Tiles that see fewer keys are filled up with unseen ones, which their mask hides.
        keys = is_seen.int().argsort(dim=1, descending=True, stable=True)[:, :width]
        tiled = mask.as_subclass(cls)
        tiled.keys = keys.to(mask.device, non_blocking=mask.is_cuda)
        by_tile = pad(mask[0, 0], (0, 0, 0, -size % _TILE)).view(-1, _TILE, size)
        tiled.tiles = by_tile.gather(2, tiled.keys[:, None].expand(-1, _TILE, -1))[:, None]
        return tiled

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is scaled_dot_product_attention and "attn_mask" in kwargs:
                return _attend(*args, **kwargs)
            return func(*args, **kwargs)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: TiledMask, **options: Any
) -> Tensor:
    """Each tensor is (1, heads, slots, size), and the tiles become a batch."""
    slots = query.shape[2]

    def by_tile(states: Tensor) -> Tensor:
        chosen = states.squeeze(0).transpose(0, 1).index_select(0, attn_mask.keys.flatten())
        return chosen.view(*attn_mask.keys.shape, *chosen.shape[1:]).transpose(1, 2)

    queries = pad(query.squeeze(0).transpose(0, 1), (0, 0, 0, 0, 0, -slots % _TILE))
    queries = queries.unflatten(0, (-1, _TILE)).transpose(1, 2)
    outputs = scaled_dot_product_attention(
        queries, by_tile(key), by_tile(value), attn_mask=attn_mask.tiles, **options
    )
    return outputs.transpose(1, 2).flatten(0, 1)[None, :slots].transpose(1, 2)
