"""Sampling through transformers' `generate`, for options and models that our loop lacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from ppotune.errors import InputError
from ppotune.forward.packing import pad_rows
from ppotune.models.anatomy import LanguageModel, decoder_start, input_device
from ppotune.sampling.params import Job, SamplingOptions, StopStrings
from ppotune.types import Tokens


def generate_with_transformers(
    model: LanguageModel, jobs: Sequence[Job], options: SamplingOptions, *, may_batch: bool
) -> list[Tokens]:
    """`options.copies` responses for each job, in order."""
    if not may_batch:
        return [response for job in jobs for response in _alone(model, job, options)]
    # transformers takes one pair of limits a call, and processors would see padding as text.
    may_pad = not {"logits_processor", "stopping_criteria"} & options.foreign.keys()
    alike = defaultdict(list)
    for index, job in enumerate(jobs):
        length = None if may_pad else len(job.prompt)
        alike[job.min_new_tokens, job.max_new_tokens, length].append(index)
    responses: dict[int, list[Tokens]] = {}
    for indices in alike.values():
        drawn = _generate(model, [jobs[index] for index in indices], options)
        for place, index in enumerate(indices):
            responses[index] = drawn[place * options.copies : (place + 1) * options.copies]
    return [response for index in range(len(jobs)) for response in responses[index]]


def _alone(model: LanguageModel, job: Job, options: SamplingOptions) -> list[Tokens]:
    """Some caches mix up the rows of a batch, even where none is padded."""
    if (options.foreign.get("num_beams") or 1) > 1:
        return _generate(model, [job], options)
    single = replace(options, copies=1)
    return [_generate(model, [job], single)[0] for _ in range(options.copies)]


def _generate(model: LanguageModel, jobs: list[Job], options: SamplingOptions) -> list[Tokens]:
    is_causal = decoder_start(model) is None
    prompts = [job.prompt for job in jobs]
    ids, mask, _ = pad_rows(prompts, input_device(model), "left" if is_causal else "right")
    shaping = {"temperature": options.temperature, "top_k": options.top_k, "top_p": options.top_p}
    lead = ids.shape[1] if is_causal else 1
    settings: dict[str, Any] = (
        options.overruled | (shaping if options.do_sample else {}) | options.foreign
    )
    settings |= {
        "do_sample": bool(options.do_sample),
        "num_return_sequences": options.copies,
        "max_new_tokens": jobs[0].max_new_tokens,
        "min_new_tokens": min(jobs[0].min_new_tokens, jobs[0].max_new_tokens) or None,
        "max_length": None,
        "min_length": None,
        "eos_token_id": list(options.stop_ids) or None,
        "pad_token_id": options.stop_ids[0] if options.stop_ids else 0,
        "use_cache": True,
    }
    if options.stop_strings:
        criteria = [
            *settings.get("stopping_criteria", ()),
            _AtStopStrings(options.stop_strings, lead),
        ]
        settings["stopping_criteria"] = StoppingCriteriaList(criteria)
    try:
        output = model.generate(input_ids=ids, attention_mask=mask, **settings)
    except ValueError as refusal:
        raise InputError(f"transformers refused the generation options: {refusal}") from refusal
    return [options.cut(tuple(row)) for row in output[:, lead:].tolist()]


class _AtStopStrings(StoppingCriteria):
    """Unlike transformers' own criterion, it reads the new tokens alone."""

    def __init__(self, stop_strings: StopStrings, lead: int) -> None:
        self._stop_strings, self._lead = stop_strings, lead

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        responses = input_ids[:, self._lead :].tolist()
        return input_ids.new_tensor(list(map(self._stop_strings.end, responses))).bool()
