"""A teacher for on-policy distillation. It reads what the policy has sampled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ppotune.engine_config import FastPath
from ppotune.errors import InputError
from ppotune.forward.choice import choose_runner
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import context_length, decoder_start, output_size
from ppotune.models.placement import is_placed, own_device
from ppotune.models.precision import keep_differentiable
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model
from ppotune.rollouts import Rollout, Score
from ppotune.run.policy import load_reference
from ppotune.run.settings import RunSettings
from ppotune.types import Trajectory

# Without gradients a pass keeps no activations, so this fits wherever the teacher does.
_TOKEN_BUDGET = 2048


@dataclass(frozen=True)
class Teacher:
    """Each rank holds all of it."""

    runner: ModelRunner
    token_budget: int
    is_the_reward: bool
    """Without a reward, a response's score is minus its KL to the teacher."""

    @classmethod
    def load(
        cls,
        given: Any,
        settings: RunSettings,
        policy: PreTrainedModelWrapper,
        tokenizer: Any,
        *,
        is_the_reward: bool,
    ) -> "Teacher":
        model = language_model(load_reference(given, settings, tokenizer, "teacher_model"))
        student = policy.pretrained_model
        is_alike = (decoder_start(model) is None) == (decoder_start(student) is None)
        if not is_alike or (output_size(model) or 0) < (output_size(student) or 0):
            raise InputError(
                f"teacher_model is a {type(model).__name__} that predicts {output_size(model)} "
                f"tokens, and the model a {type(student).__name__} that predicts "
                f"{output_size(student)}. Give a teacher of the same kind and vocabulary."
            )
        if not {p for p in student.parameters() if p.requires_grad}.isdisjoint(model.parameters()):
            raise InputError("teacher_model shares weights that train. Load it separately.")
        keep_differentiable(model)
        plain = ModelRunner.of(model if is_placed(model) else model.to(own_device()))
        wanted = settings.wanted_paths - {FastPath.IN_PLACE_GRADIENTS}
        runner = choose_runner(plain, wanted, None, is_sharded=False, trains=False)
        return cls(runner, settings.token_budget or _TOKEN_BUDGET, is_the_reward)

    @torch.no_grad()
    def logprobs(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Of each response's tokens, at the temperature that they were sampled at."""
        context = context_length(self.runner.model)
        for each in trajectories:
            if each.logprobs is None:
                raise InputError("A teacher needs the sampler's log-probs. Sample without beams.")
            if context and each.length > context:
                raise InputError(
                    f"A row has {each.length} tokens, and the teacher reads at most {context}. "
                    "Lower max_prompt_tokens or max_new_tokens."
                )
        rows = dict(enumerate(each.without_states() for each in trajectories))
        found: dict[int, Tensor] = {}
        with self.runner.active():
            for batch in self.runner.split(rows, self.token_budget):
                logprobs, _ = self.runner.forward(batch).log_probs(batch)
                found |= zip(
                    batch.rows, logprobs.float().cpu().split(list(batch.lengths)), strict=True
                )
        if not all(each.isfinite().all() for each in found.values()):
            raise InputError(
                "The teacher gives NaN or infinite log-probs. Check its weights and dtype."
            )
        return [found[row].clone() for row in rows]

    def added_to(self, rollout: Rollout, logprobs: Tensor) -> Rollout:
        rollout = replace(
            rollout, trajectory=replace(rollout.trajectory, teacher_logprobs=logprobs)
        )
        if not self.is_the_reward:
            return rollout
        scores = -rollout.trajectory.kl_to_teacher().double().numpy()
        return replace(rollout, score=Score(scores, {"teacher": float(scores.sum())}, {}, {}))
