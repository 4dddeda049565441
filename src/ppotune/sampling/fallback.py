"""Sampling through transformers' `generate`, for what the built-in decode loop cannot do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StoppingCriteria, StoppingCriteriaList

from ppotune.errors import InputError
from ppotune.forward.packing import pad_rows
from ppotune.forward.runner import ModelRunner
from ppotune.forward.vision import has_images
from ppotune.models.model_utils import decoder_start, without_peft
from ppotune.sampling.params import Request, SamplingParams
from ppotune.types import Trajectory

# With these, the last forward pass before a token is not the one that predicted it.
_OTHER_PASSES = {
    *("num_beams", "guidance_scale", "custom_generate"),
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
}


@dataclass(frozen=True)
class TransformersSampler:
    """Call `sample` inside `runner.active()`."""

    runner: ModelRunner

    def sample(
        self, requests: Sequence[Request], params: SamplingParams, slots: int
    ) -> list[Trajectory]:
        """`params.n` trajectories for each request, about `slots` of them at a time."""
        if params.n > slots and not params.searches_beams:
            repeated = [request for request in requests for _ in range(params.n)]
            return self.sample(repeated, replace(params, n=1), slots)
        # One call has one min and max length, and custom processors would see padding as text.
        may_pad = not {"logits_processor", "stopping_criteria"} & params.hf_kwargs.keys()
        alike = defaultdict(list)
        for index, request in sorted(enumerate(requests), key=lambda item: len(item[1].prompt)):
            is_short = request.max_length <= (self.runner.length_limit or request.max_length)
            length = None if may_pad and is_short else len(request.prompt)
            own = index if has_images(request.prompt) else None
            alike[request.min_new_tokens, request.max_new_tokens, length, own].append(index)
        drawn: dict[int, list[Trajectory]] = {}
        size, copies = max(1, slots // params.n), params.n
        for batch in (
            some[i : i + size] for some in alike.values() for i in range(0, len(some), size)
        ):
            rows = self._generate([requests[index] for index in batch], params)
            drawn |= {index: rows[n * copies : (n + 1) * copies] for n, index in enumerate(batch)}
        return [each for index in range(len(requests)) for each in drawn[index]]

    def _generate(self, requests: list[Request], params: SamplingParams) -> list[Trajectory]:
        model = self.runner.model
        is_causal = decoder_start(model) is None
        prompts = [request.prompt for request in requests]
        ids, mask, _ = pad_rows(prompts, self.runner.device, "left" if is_causal else "right")
        watcher = _Watcher(params, lead=ids.shape[1] if is_causal else 1)
        settings = _settings(params, requests[0])
        settings["stopping_criteria"] = StoppingCriteriaList(
            [*settings.get("stopping_criteria", ()), watcher]
        )
        rows = params.hf_kwargs["num_beams"] if params.searches_beams else params.n
        try:
            with (
                self.runner.vision.generating(prompts[0], rows) as for_images,
                without_peft(model).register_forward_hook(watcher.keep_logits),
            ):
                output = model.generate(
                    input_ids=ids, attention_mask=mask, **for_images, **settings
                )
        except ValueError as refusal:
            raise InputError(f"transformers refused the generation options: {refusal}") from refusal
        responses = output[:, watcher.lead :].tolist()
        is_plain = _OTHER_PASSES.isdisjoint(params.hf_kwargs)
        is_plain &= len(watcher.logprobs) >= len(responses[0])
        logprobs = torch.stack(watcher.logprobs, 1).cpu() if is_plain else None
        return [
            params.trajectory(
                requests[row // params.n],
                response,
                None if logprobs is None else logprobs[row, : len(response)],
            )
            for row, response in enumerate(map(params.cut, responses))
        ]


def _settings(params: SamplingParams, request: Request) -> dict[str, Any]:
    shaping = {
        "temperature": params.temperature,
        "top_k": params.top_k,
        "top_p": params.top_p,
        "min_p": params.min_p or None,
    }
    return {
        **params.overruled,
        **(shaping if params.do_sample else {}),
        **params.hf_kwargs,
        "do_sample": bool(params.do_sample),
        "num_return_sequences": params.n,
        "max_new_tokens": request.max_new_tokens,
        "min_new_tokens": min(request.min_new_tokens, request.max_new_tokens) or None,
        "max_length": None,
        "min_length": None,
        "eos_token_id": list(params.stop_ids) or None,
        "pad_token_id": params.stop_ids[0] if params.stop_ids else 0,
        "use_cache": True,
        # The distributed back end already keeps FSDP's ranks in step.
        "synced_gpus": False,
    }


class _Watcher(StoppingCriteria):
    """Records each chosen token's log-prob, and looks for stop strings.

    Unlike transformers' `StopStringCriteria`, it searches only the response, not the prompt.
    """

    def __init__(self, params: SamplingParams, lead: int) -> None:
        self._params, self.lead = params, lead
        self._logits: Tensor | None = None
        self.logprobs: list[Tensor] = []

    def keep_logits(self, _: nn.Module, __: Any, output: Any) -> None:
        self._logits = output.logits[:, -1]

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        if self._logits is not None and len(self._logits) == len(input_ids):
            logprobs = (self._logits.float() / self._params.temperature).log_softmax(-1)
            self.logprobs.append(logprobs.gather(1, input_ids[:, -1:].to(logprobs.device))[:, 0])
        if (strings := self._params.stop_strings) is None:
            return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        responses = input_ids[:, self.lead :].tolist()
        return input_ids.new_tensor(list(map(strings.end, responses))).bool()
