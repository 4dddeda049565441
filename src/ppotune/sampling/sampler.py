"""Draws responses by whichever route can honour the options."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ppotune.config import FastPath
from ppotune.errors import InputError
from ppotune.forward.runner import ModelRunner
from ppotune.models.anatomy import decoder_start, input_device
from ppotune.sampling.choice import Chooser
from ppotune.sampling.fallback import generate_with_transformers
from ppotune.sampling.kept import Kept
from ppotune.sampling.loop import decode
from ppotune.sampling.params import Job, SamplingOptions
from ppotune.types import Recording, Row


@torch.no_grad()
def sample(
    reader: ModelRunner,
    values_of: Callable[[Tensor], Tensor] | None,
    jobs: Sequence[Job],
    options: SamplingOptions,
    batch_size: int,
    budget: int,
    kept: Kept,
) -> list[Row]:
    """`options.copies` rows for each job, in order. With `values_of` they may carry recordings."""
    uses_loop = FastPath.DECODE_LOOP in reader.paths and not options.foreign
    # Neighbours in this order have similar lengths, and equal prompts meet.
    order = sorted(range(len(jobs)), key=lambda i: (len(jobs[i].prompt), jobs[i].prompt))
    rows: dict[int, list[Row]] = {}
    with reader.active():
        for start in range(0, len(jobs), batch_size):
            indices = order[start : start + batch_size]
            batch = [jobs[index] for index in indices]
            if uses_loop:
                drawn = _from_loop(reader, values_of, batch, options, budget, kept)
            else:
                drawn = _from_transformers(reader, batch, options)
            for place, index in enumerate(indices):
                rows[index] = drawn[place * options.copies : (place + 1) * options.copies]
    return [row for index in range(len(jobs)) for row in rows[index]]


def _from_transformers(reader: ModelRunner, jobs: list[Job], options: SamplingOptions) -> list[Row]:
    # These probes have shown that neighbours, padded as this model needs, change nothing.
    is_causal = decoder_start(reader.model) is None
    may_batch = (FastPath.DECODE_LOOP if is_causal else FastPath.BATCHING) in reader.paths
    responses = generate_with_transformers(reader.model, jobs, options, may_batch=may_batch)
    return [
        Row(jobs[place // options.copies].prompt, response, options.temperature, options.biases)
        for place, response in enumerate(responses)
    ]


def _from_loop(
    reader: ModelRunner,
    values_of: Callable[[Tensor], Tensor] | None,
    jobs: list[Job],
    options: SamplingOptions,
    budget: int,
    kept: Kept,
) -> list[Row]:
    jobs = [job for job in jobs for _ in range(options.copies)]
    prompts = [job.prompt for job in jobs]
    chooser = Chooser(options, jobs, input_device(reader.model))
    decoded = decode(
        reader, prompts, chooser, max(job.max_new_tokens for job in jobs), budget, kept
    )
    if torch.cat([each.logprobs for each in decoded]).isnan().any():
        raise InputError(
            "The model gives NaN logits, so nothing can be sampled. Check its weights, and if it "
            "is in float16, load it in bfloat16 or float32."
        )
    rows = [
        Row(prompt, each.tokens, options.temperature, options.biases)
        for prompt, each in zip(prompts, decoded, strict=True)
    ]
    if values_of is None or FastPath.SAMPLE_REUSE not in reader.paths:
        return rows
    return [
        replace(
            row,
            recording=Recording(each.logprobs, values_of(each.states)),
            trunk=None if each.trunk is None else (each.trunk,),
        )
        for row, each in zip(rows, decoded, strict=True)
    ]
