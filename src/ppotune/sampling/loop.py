"""The decode loop. Finished rows leave it, and it keeps what `step` would compute again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ppotune.config import FastPath
from ppotune.forward.packing import Layout, Placement, pad_rows
from ppotune.forward.runner import ModelRunner
from ppotune.models.anatomy import input_device
from ppotune.sampling.cache import PreallocatedLayer
from ppotune.sampling.kept import Kept
from ppotune.sampling.prefill import Prefill, cache_argument, prefill, step_inputs
from ppotune.types import Tokens

Choose = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]
"""From logits, row numbers and the step, to tokens, their log-probs, and which are the last."""


@dataclass(frozen=True)
class Decoded:
    """One response, with an entry for each of its tokens."""

    tokens: Tokens
    logprobs: Tensor
    states: Tensor
    """The last hidden states that predicted the tokens."""
    trunk: Tensor | None
    """Trunk states of the prompt and of all tokens but the last."""


@dataclass(frozen=True)
class _Step:
    """What one step gave for the rows that were still in the loop."""

    rows: Tensor
    counts: Tensor
    """False for a row that had finished, but had not left yet."""
    tokens: Tensor
    logprobs: Tensor
    states: Tensor
    trunk: Tensor | None


@torch.no_grad()
def decode(
    reader: ModelRunner,
    prompts: Sequence[Tokens],
    choose: Choose,
    max_new_tokens: int,
    budget: int,
    kept: Kept,
) -> list[Decoded]:
    """Continue each prompt until `choose` ends it, which it must within `max_new_tokens`."""
    packs = FastPath.CPU_PRODUCTS in reader.paths
    with kept.packed.in_use(reader.model, max_new_tokens, len(prompts)) if packs else nullcontext():
        read = prefill(reader, prompts, max_new_tokens, budget, kept)
        steps = list(_steps(reader, prompts, read, choose, max_new_tokens))
    return list(_by_row(steps, read.trunks))


def _steps(
    reader: ModelRunner, prompts: Sequence[Tokens], read: Prefill, choose: Choose, most: int
) -> Iterator[_Step]:
    device = input_device(reader.model)
    _, mask, _ = pad_rows(prompts, device, side="left")
    cache, states, logits, trunk = read.cache, read.states, read.logits, None
    rows = torch.arange(len(prompts), device=device)
    running = torch.ones_like(rows, dtype=torch.bool)
    for step in count():
        tokens, logprobs, is_last = choose(logits.to(device), rows, step)
        yield _Step(rows, running, tokens, logprobs, states, trunk)
        running = running & ~is_last
        if step + 1 == most:
            return
        if (step + 1) % _steps_between_syncs(device) == 0:
            order = _survivors(running.tolist())
            if not order:
                return
            if len(order) < len(rows):
                _keep_rows(cache, order, device)
                rows, running, tokens, mask = (x[order] for x in (rows, running, tokens, mask))
        # A finished row that has not left yet must not move on, or it could pass the context's end.
        mask = torch.cat([mask, running[:, None].to(mask.dtype)], 1)
        states, logits, trunk = _advance(reader, cache, tokens, mask)


def _steps_between_syncs(device: torch.device) -> int:
    """Seeing which rows have finished makes the host wait for an accelerator."""
    return 1 if device.type == "cpu" else 8


def _advance(
    reader: ModelRunner, cache: Any, tokens: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    inputs = step_inputs(reader.model, tokens[:, None], mask)
    inputs[cache_argument(reader.model)] = cache
    if _is_ours(cache):
        # transformers would look into a plain mask, and so wait for the device at every token.
        dtype = cache.layers[0].dtype
        inputs["attention_mask"] = (1 - mask[:, None, None]).to(dtype) * torch.finfo(dtype).min
    every_row = torch.arange(len(tokens), device=tokens.device)
    layout = Layout(inputs, every_row, (Placement((len(tokens), 1), []),))
    readout, trunk = reader.read_keeping_trunk(layout)
    return readout.states, readout.logits(), trunk[0][:, 0] if trunk else None


def _survivors(running: list[bool]) -> list[int]:
    """The running rows, with the last ones moved into the gaps so that the rest stay in place."""
    kept = sum(running)
    movers = (row for row in range(kept, len(running)) if running[row])
    return [row if running[row] else next(movers) for row in range(kept)]


def _is_ours(cache: Any) -> bool:
    return isinstance(cache.layers[0], PreallocatedLayer)


def _keep_rows(cache: Any, order: list[int], device: torch.device) -> None:
    if _is_ours(cache):
        for layer in cache.layers:
            layer.keep(order)
    else:
        cache.reorder_cache(torch.tensor(order, device=device))


def _by_row(steps: list[_Step], prompt_trunks: list[Tensor]) -> Iterator[Decoded]:
    rows = torch.cat([step.rows for step in steps])
    counted = torch.cat([step.counts for step in steps]).nonzero().squeeze(1)
    order = counted[rows[counted].argsort(stable=True)]
    lengths = rows[counted].bincount().tolist()

    def regrouped(parts: list[Tensor]) -> tuple[Tensor, ...]:
        joined = torch.cat(parts)
        return tuple(joined[order.to(joined.device)].split(lengths))

    tokens = regrouped([step.tokens.cpu() for step in steps])
    logprobs = regrouped([step.logprobs for step in steps])
    states = regrouped([step.states for step in steps])
    trunks: Sequence[Tensor | None] = [None] * len(lengths)
    if prompt_trunks:
        # The first step read the prompts, so their last states stand in its place.
        last = torch.stack([trunk[-1] for trunk in prompt_trunks])
        tails = regrouped([last if step.trunk is None else step.trunk for step in steps])
        trunks = [torch.cat([t[:-1], tail]) for t, tail in zip(prompt_trunks, tails, strict=True)]
    for ids, *recorded in zip(tokens, logprobs, states, trunks, strict=True):
        yield Decoded(tuple(ids.tolist()), *recorded)  # type: ignore[arg-type]
