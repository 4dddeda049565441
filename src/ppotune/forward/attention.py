"""ppotune's attention function, registered with transformers in place of the model's usual one.

transformers builds no mask for an unknown attention function, and passes keyword arguments down to
it. So all rows can form one packed sequence, and a keyword argument says what each query sees.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ppotune.devices import Hardware, to_device

IMPLEMENTATION = "ppotune"
KEYWORD = "ppotune_attention"
# The padding allowed per bucket: this share of its real query-key pairs, plus this many pairs.
# A GPU pays more for another bucket, and less for padding.
_PADDING_SHARE, _CPU_PADDING_SHARE, _PADDING_PAIRS = 0.6, 0.1, 2**12

Indices = np.ndarray[Any, np.dtype[np.int64]]
Masks = dict[Hashable, Tensor]
"""The attention masks that layers share. Autograd would otherwise keep one for each layer."""


class Options(NamedTuple):
    """The attention settings of one layer."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """For each head, the score of a key that every query sees and whose value is zero."""


class Attention(Protocol):
    """Computes attention for one forward pass, and knows which keys each query may see."""

    compiles: ClassVar[bool]
    """Whether blocks that use it are worth compiling."""

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        """Each tensor is (tokens, heads, size)."""


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    attention = keywords.get(KEYWORD)
    scale = keywords.get("scaling") or query.shape[-1] ** -0.5
    if attention is None:
        # A forward pass from outside `ModelRunner`, such as the dummy passes that sharding needs.
        output = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None
    if isinstance(attention, Survey):
        attention.keywords.append(keywords | {"attention_mask": mask})
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    query, key, value = (part.squeeze(0).transpose(0, 1).to(dtype) for part in (query, key, value))
    options = Options(scale, *map(keywords.get, ("sliding_window", "softcap", "s_aux")))
    return attention(module, query, key, value, options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)


class AttentionLayer(NamedTuple):
    module: nn.Module
    key_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    options: Options


@dataclass
class Survey:
    """A dummy attention that returns zeros, and records each layer's shapes and arguments."""

    compiles: ClassVar[bool] = False
    layers: list[AttentionLayer] = field(default_factory=list)
    keywords: list[dict[str, Any]] = field(default_factory=list)

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        sizes = key.shape[1], key.shape[2], value.shape[2]
        self.layers.append(AttentionLayer(module, *sizes, value.dtype, options))
        return value.new_zeros(*query.shape[:2], value.shape[2])


@dataclass(frozen=True)
class FlashSegments:
    """Packed flash attention. A segment is one row's queries, and its path is the indices of all
    that row's keys, including any shared prefix.

    The queries are the path's last tokens, which is how flash attention aligns its causal mask.
    """

    compiles: ClassVar[bool] = True
    keys: Tensor
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(
        cls, paths: Sequence[Indices], counts: Sequence[int], device: torch.device
    ) -> "FlashSegments":
        """Segment i has the next `counts[i]` queries, and the keys at `paths[i]`."""
        lengths = [len(path) for path in paths]
        starts = (to_device(np.cumsum([0, *n]), device, torch.int32) for n in (counts, lengths))
        keys = to_device(np.concatenate(paths), device)
        return cls(keys, next(starts), next(starts), max(counts), max(lengths))

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        keys, device = self.keys.to(query.device), query.device
        tensors = query, key.index_select(0, keys), value.index_select(0, keys)
        starts = self.query_starts.to(device), self.key_starts.to(device)
        segments = *starts, self.most_queries, self.most_keys
        rules = {
            "scale": options.scale,
            "window_size_left": None if options.window is None else options.window - 1,
            "window_size_right": None if options.window is None else 0,
        }
        if options.sinks is None:
            return _flash(tensors, segments, rules)[0]
        output: Tensor = _FlashWithSinks.apply(*tensors, options.sinks, segments, rules)  # type: ignore[no-untyped-call]
        return output


def _flash(tensors: Sequence[Tensor], segments: Any, rules: Any) -> Sequence[Tensor]:
    # The public varlen_attn takes grouped keys only from torch 2.13 on.
    results: Sequence[Tensor] = torch.ops.aten._flash_attention_forward(  # noqa: SLF001
        *tensors, *segments, dropout_p=0.0, is_causal=True, return_debug_mask=False, **rules
    )
    return results


class _FlashWithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, so the plain kernel's output is rescaled.

    The backward kernel rebuilds the weights from the log of that denominator, and so is right too
    when it is given the new denominator and the new output.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        segments: Any,
        rules: Any,
    ) -> Tensor:
        output, of_keys, *seeds, _ = _flash((query, key, value), segments, rules)
        log_totals = torch.logaddexp(of_keys, sinks.float()[:, None])
        output = (output * (of_keys - log_totals).exp().T[..., None]).to(output.dtype).contiguous()
        ctx.save_for_backward(query, key, value, output, log_totals, sinks, *seeds)
        ctx.segments, ctx.rules = segments, rules
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, output, log_totals, sinks, seed, offset = ctx.saved_tensors
        given = grad.contiguous(), *tensors, output, log_totals, *ctx.segments
        grads = torch.ops.aten._flash_attention_backward(  # noqa: SLF001
            *given, 0.0, True, seed, offset, **ctx.rules
        )
        weights = (sinks.float()[:, None] - log_totals).exp()
        grad_sinks = -(weights * (grad.float() * output).sum(-1).T).sum(1)
        return *grads, grad_sinks.to(sinks.dtype), None, None


@dataclass(frozen=True)
class PaddedSegments:
    """Like `FlashSegments`, for any device and dtype: pads similar-sized segments into buckets."""

    compiles: ClassVar[bool] = True
    buckets: list[tuple[Tensor, Tensor, Tensor, Masks]]
    """Per bucket: query indices, key indices and query positions, each with a row per segment."""
    outputs: Tensor
    """The index of each query's output in the concatenated outputs of all buckets."""
    reach: Tensor | None = None
    """For each query, how many later keys it sees too, as within some models' images."""

    @classmethod
    def of(
        cls, paths: Sequence[Indices], counts: Sequence[int], device: torch.device
    ) -> "PaddedSegments":
        sizes, lengths = np.array(counts), np.array([len(path) for path in paths])
        starts, outputs = sizes.cumsum() - sizes, np.empty(sizes.sum(), np.int64)
        buckets, taken = [], 0
        share = _CPU_PADDING_SHARE if Hardware.of(device).is_cpu else _PADDING_SHARE
        for members in _buckets(sizes, lengths, share):
            # Padding repeats a segment's last query and its last key.
            steps = np.arange(sizes[members].max())
            own = np.minimum(steps, sizes[members, None] - 1)
            width = np.arange(lengths[members].max())
            keys = np.stack([paths[i].take(width, mode="clip") for i in members])
            queries = starts[members, None] + own
            outputs[queries[own == steps]] = taken + np.flatnonzero(own == steps)
            taken += queries.size
            positions = (lengths - sizes)[members, None] + own
            parts = (to_device(part, device) for part in (queries, keys, positions))
            buckets.append((next(parts), next(parts), next(parts), Masks()))
        return cls(buckets, to_device(outputs, device))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options
    ) -> Tensor:
        outputs = [
            padded_attention(
                rows_at(query, queries),
                rows_at(key, keys),
                rows_at(value, keys),
                places,
                options,
                masks,
                None if self.reach is None else self.reach[queries],
            ).flatten(0, 1)
            for queries, keys, places, masks in self.buckets
        ]
        return rows_at(torch.cat(outputs) if outputs[1:] else outputs[0], self.outputs)


def _buckets(queries: Indices, keys: Indices, share: float) -> list[list[int]]:
    buckets: list[list[int]] = []
    pairs = widest = 0
    for i in np.argsort(-queries, kind="stable").tolist():
        pairs, widest = pairs + queries[i] * keys[i], max(widest, keys[i])
        padded = (len(buckets[-1]) + 1) * queries[buckets[-1][0]] * widest if buckets else np.inf
        if padded > (1 + share) * pairs + _PADDING_PAIRS:
            buckets.append([])
            pairs, widest = queries[i] * keys[i], keys[i]
        buckets[-1].append(i)
    return buckets


def rows_at(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[indices]`, through `index_select`, which is faster both forward and backward."""
    rows = tensor.index_select(0, indices.flatten().to(tensor.device))
    return rows.view(*indices.shape, *tensor.shape[1:])


def padded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    options: Options,
    masks: Masks | None = None,
    reach: Tensor | None = None,
) -> Tensor:
    """Each tensor is (rows, tokens, heads, size). Key k is at position k of its row."""
    rows, queries, heads, _ = query.shape
    sharing = heads // key.shape[2]
    # Heads that share keys become more queries of one head, so the keys need no copies.
    query = query.transpose(1, 2).reshape(rows, key.shape[2], sharing * queries, -1)
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    places = positions.to(query.device)[:, None]
    last = None if reach is None else places + reach.to(query.device)[:, None]
    if options.softcap is None and options.sinks is None:
        masks, kind = (
            {} if masks is None else masks,
            (sharing, options.window, query.dtype, query.device),
        )
        if kind not in masks:
            visible = visible_keys(places, key.shape[2], options, last).repeat(1, 1, sharing, 1)
            masks[kind] = query.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)
        output = scaled_dot_product_attention(query, key, value, masks[kind], scale=options.scale)
    else:
        products = (query @ key.mT).view(rows, heads, queries, -1)
        visible = visible_keys(places, key.shape[2], options, last)
        weights = attention_weights(products, visible, options)
        output = weights.to(value.dtype).view(*query.shape[:3], -1) @ value
    return output.reshape(rows, heads, queries, -1).transpose(1, 2)


def visible_keys(
    positions: Tensor, keys: int, options: Options, last: Tensor | None = None
) -> Tensor:
    """(..., keys): which of a row's keys each query sees: up to itself, or else to `last`."""
    places, columns = positions[..., None], torch.arange(keys, device=positions.device)
    visible = columns <= (places if last is None else last[..., None])
    return visible if options.window is None else visible & (columns > places - options.window)


def attention_weights(products: Tensor, visible: Tensor, options: Options) -> Tensor:
    """From (rows, heads, queries, keys) dot products to the weights of the values, in fp32."""
    scores = products.float() * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = torch.where(visible, scores, -torch.inf)
    if options.sinks is None:
        return scores.softmax(-1)
    sinks = options.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].contiguous()
