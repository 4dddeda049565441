"""Reads prompts into a key-value cache, each distinct one once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ppotune.config import FastPath
from ppotune.forward.batching import MicroBatch
from ppotune.forward.packing import Layout, packed_layout, pad_rows, to_device
from ppotune.forward.runner import ModelRunner
from ppotune.models.anatomy import LanguageModel, attention_reach, forward_arguments, input_device
from ppotune.sampling.cache import PreallocatedLayer
from ppotune.sampling.kept import Kept
from ppotune.types import Row, Tokens


@dataclass(frozen=True)
class Prefill:
    """Prompts that have been read. In the cache they are padded on the left."""

    cache: Any
    states: Tensor
    """The last hidden state of each prompt."""
    logits: Tensor
    trunks: list[Tensor]
    """Each prompt's trunk states, if the model has a trunk."""


def cache_argument(model: LanguageModel) -> str:
    """What this model, in this version of transformers, calls its cache."""
    arguments = forward_arguments(model)
    for name in ("cache", "past_key_values", "cache_params"):
        if name in arguments:
            return name
    raise TypeError("the model takes no cache")


def step_inputs(model: LanguageModel, ids: Tensor, mask: Tensor) -> dict[str, Any]:
    """Inputs for the last columns of left-padded rows, where `mask` covers the cached ones too."""
    inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "use_cache": True}
    if "position_ids" in forward_arguments(model):
        inputs["position_ids"] = (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
    return inputs


def prefill(
    reader: ModelRunner, prompts: Sequence[Tokens], new_tokens: int, budget: int, kept: Kept
) -> Prefill:
    """Leave room for `new_tokens` more tokens in each row."""
    distinct = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    places = [distinct[prompt] for prompt in prompts]
    capacity = max(map(len, prompts)) + new_tokens
    fits_window = capacity <= (attention_reach(reader.model) or capacity)
    if FastPath.PACKED_PREFILL in reader.paths and fits_window:
        read = _packed(reader, list(distinct), places, capacity, budget, kept)
        if FastPath.KEPT_PREFIX in reader.paths:
            kept.tokens, kept.trunk = prompts[0], read.trunks[0] if read.trunks else None
            parts = _keys_and_values(read.cache)
            kept.keys_and_values = [part[:1, :, -len(prompts[0]) :].clone() for part in parts]
    else:
        read = _padded(reader, list(distinct), places)
    trunks = [read.trunks[place] for place in places] if read.trunks else []
    return Prefill(read.cache, read.states[places], read.logits[places], trunks)


def _padded(reader: ModelRunner, prompts: list[Tokens], places: list[int]) -> Prefill:
    """One pass, into whatever cache the model makes for itself."""
    device = input_device(reader.model)
    ids, mask, placement = pad_rows(prompts, device, side="left")
    last = torch.stack([slots[-1] for slots in placement.slots])
    layout = Layout(step_inputs(reader.model, ids, mask), last, (placement,))
    readout, trunk = reader.read_keeping_trunk(layout)
    cache = getattr(readout.output, cache_argument(reader.model))
    if len(places) > len(prompts):
        cache.reorder_cache(torch.tensor(places, device=device))
    trunks = placement.collect(trunk[0]) if trunk else []
    return Prefill(cache, readout.states, readout.logits(), trunks)


def _packed(
    reader: ModelRunner,
    prompts: list[Tokens],
    places: list[int],
    capacity: int,
    budget: int,
    kept: Kept,
) -> Prefill:
    """Passes without padding, in which a common prefix is read once, copied into our own cache."""
    width, known = max(map(len, prompts)), kept.shared_with(prompts)
    buffers: list[Tensor] = []
    results: dict[int, tuple[Tensor, Tensor]] = {}
    trunks: dict[int, Tensor] = {}
    # Any one-token response has the whole prompt as its context.
    rows = {place: Row(prompt[known:], (0,)) for place, prompt in enumerate(prompts)}
    for group in reader.split(rows, budget):
        layout, scratch = _after_prefix(reader, group, kept, known)
        cached = {cache_argument(reader.model): scratch, "use_cache": True}
        readout, trunk = reader.read_keeping_trunk(replace(layout, inputs=layout.inputs | cached))
        (placement,) = layout.placements
        pairs = zip(readout.states, readout.logits(), strict=True)
        results.update(zip(group.indices, pairs, strict=True))
        if trunk:
            lead = [kept.trunk[:known]] if kept.trunk is not None else []
            wholes = (torch.cat([*lead, tail]) for tail in placement.collect(trunk[0]))
            trunks.update(zip(group.indices, wholes, strict=True))

        computed = _keys_and_values(scratch)
        buffers = buffers or [
            part.new_zeros(len(places), part.shape[1], capacity, part.shape[3]) for part in computed
        ]
        lead_slots = torch.arange(known, device=layout.predictors.device)
        paths = (torch.cat([lead_slots, own + known]) for own in placement.slots)
        slots = dict(zip(group.indices, paths, strict=True))
        _copy_rows(
            computed, buffers, {r: slots[p] for r, p in enumerate(places) if p in slots}, width
        )

    layers = [
        PreallocatedLayer(k, v, width) for k, v in zip(buffers[::2], buffers[1::2], strict=True)
    ]
    states, logits = (
        torch.stack(column) for column in zip(*map(results.__getitem__, rows), strict=True)
    )
    return Prefill(Cache(layers=list(layers)), states, logits, [trunks[p] for p in sorted(trunks)])


def _after_prefix(
    reader: ModelRunner, group: MicroBatch, kept: Kept, known: int
) -> tuple[Layout, DynamicCache]:
    """A pass whose rows all follow the first `known` tokens of `kept`, and a cache with those."""
    cache = DynamicCache()
    if not known:
        return reader.layout(group), cache
    parts = [part[:, :, :known] for part in kept.keys_and_values]
    for layer, (keys, values) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        cache.update(keys, values, layer)
    layout = packed_layout(group.rows, input_device(reader.model), reader.model.dtype)
    shifted = {
        "position_ids": layout.inputs["position_ids"] + known,
        "attention_mask": torch.nn.functional.pad(layout.inputs["attention_mask"], (known, 0)),
    }
    return replace(layout, inputs=layout.inputs | shifted), cache


def _keys_and_values(cache: Any) -> list[Tensor]:
    return [part for layer in cache.layers for part in (layer.keys, layer.values)]


def _copy_rows(
    computed: list[Tensor], buffers: list[Tensor], slots: dict[int, Tensor], width: int
) -> None:
    """Copy each row's slots of a pass into that row of the buffers, ending at column `width`."""
    sources = torch.cat(list(slots.values()))
    rows = torch.cat([torch.full_like(each, row) for row, each in slots.items()])
    columns = torch.cat([torch.arange(width - len(each), width) for each in slots.values()])
    columns = to_device(columns, rows.device)
    for part, buffer in zip(computed, buffers, strict=True):
        by_slot = part.transpose(1, 2).flatten(0, 1)
        device = buffer.device
        buffer[rows.to(device), :, columns.to(device)] = by_slot[sources.to(device)]
