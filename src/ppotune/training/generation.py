"""The trainer's `generate`: from the caller's queries to tensors in the form that they expect."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ppotune.config import FastPath, PPOConfig
from ppotune.distributed.backend import Backend
from ppotune.distributed.runtime import Runtime
from ppotune.errors import Notices
from ppotune.forward.scorer import Scorer
from ppotune.models.anatomy import decoder_start
from ppotune.rules import COUNT
from ppotune.sampling.kept import Kept
from ppotune.sampling.memory import SampleMemory
from ppotune.sampling.params import SamplingOptions
from ppotune.sampling.sampler import sample
from ppotune.training.inputs import InputChecker, is_single_row
from ppotune.types import Row

_DEFAULT_BATCH_SIZE = 64


@dataclass
class Generator:
    config: PPOConfig
    scorer: Scorer
    tokenizer: Any
    checker: InputChecker
    memory: SampleMemory
    runtime: Runtime
    backend: Backend
    notices: Notices

    def __call__(
        self,
        queries: Any,
        length_sampler: Callable[[], int] | None,
        batch_size: int | None,
        return_prompt: bool,
        generate_ref_response: bool,
        given: dict[str, Any],
    ) -> Any:
        COUNT.or_none().enforce("batch_size", batch_size)
        remove_padding = given.pop("remove_padding", True)
        multiple = given.pop("pad_to_multiple_of", None)
        COUNT.or_none().enforce("pad_to_multiple_of", multiple)
        masks = given.pop("attention_mask", None)
        if is_single := is_single_row(queries):
            queries, masks = [queries], None if masks is None else [masks]
        prompts = self.checker.queries(queries, "query_tensor", masks)

        policy, budget = self.scorer.policy, self.scorer.token_budget
        options = SamplingOptions.parse(
            given, policy.model, self.tokenizer, self.config.temperature
        )
        self._mention_overruled(options, given)
        jobs = [
            options.job(row, prompt, policy.model, length_sampler, self.notices)
            for row, prompt in enumerate(prompts)
        ]
        size = batch_size or _DEFAULT_BATCH_SIZE
        records = not policy.paths.isdisjoint({FastPath.SAMPLE_REUSE, FastPath.KEPT_PREFIX})
        kept = self.memory.before_sampling(records=records)
        with self.runtime.autocast(), self._reading():
            drawn = [sample(policy, self.scorer.policy_values, jobs, options, size, budget, kept)]
            if generate_ref_response:
                reference = self.scorer.reference
                drawn.append(sample(reference, None, jobs, options, size, budget, Kept()))
        self.memory.remember(drawn[0])

        outputs: list[Any] = []
        for rows in drawn:
            tensors = [self._tensor(row, return_prompt) for row in rows]
            if is_single or not remove_padding:
                grid = _padded(
                    tensors, self._pad_id(given, options), None if remove_padding else multiple
                )
                outputs.append(grid if is_single else list(grid))
            else:
                outputs.append(tensors)
        return tuple(outputs) if generate_ref_response else outputs[0]

    def _reading(self) -> AbstractContextManager[None]:
        models = [self.scorer.policy.model, self.scorer.reference.model]
        if decoder_start(models[0]) is None:
            return self.backend.reading(models, whole=[])
        # transformers runs an encoder by itself, outside its model's forward.
        return self.backend.reading([], whole=[torch.nn.ModuleList(models)])

    def _mention_overruled(self, options: SamplingOptions, given: dict[str, Any]) -> None:
        if options.do_sample and (names := [key for key in options.overruled if key not in given]):
            self.notices.warn(
                "overruled",
                f"The model's generation_config sets {', '.join(names)}, which generate does not "
                "apply: PPO needs the policy's full distribution. To use them, pass them.",
            )

    def _tensor(self, row: Row, return_prompt: bool) -> Tensor:
        start = decoder_start(self.scorer.policy.model)
        lead = (start,) if start is not None else row.prompt if return_prompt else ()
        return torch.tensor(lead + row.response, device=self.runtime.device)

    def _pad_id(self, given: dict[str, Any], options: SamplingOptions) -> int:
        choices = (given.get("pad_token_id"), getattr(self.tokenizer, "pad_token_id", None))
        return next(int(token) for token in (*choices, *options.stop_ids, 0) if token is not None)


def _padded(rows: list[Tensor], pad_id: int, multiple: int | None) -> Tensor:
    grid = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad_id)
    return torch.nn.functional.pad(grid, (0, -grid.shape[1] % (multiple or 1)), value=pad_id)
