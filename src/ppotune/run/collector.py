"""From prompts to judged samples, with each rank doing its share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ppotune import interrupts
from ppotune.data.encoding import EncodedPrompt, PromptEncoder
from ppotune.data.rows import Prompt
from ppotune.envs.rewards import RewardOutput
from ppotune.envs.samples import Batch, decoded_sample
from ppotune.errors import InputError
from ppotune.models.anatomy import context_length
from ppotune.run.plan import Plan
from ppotune.training.engine import Engine
from ppotune.training.inputs import InputChecker
from ppotune.types import Trajectory


def prompt_encoder(plan: Plan) -> PromptEncoder:
    side = plan.settings.truncation_side
    return PromptEncoder(plan.tokenizer, _prompt_limit(plan), side, plan.add_special_tokens)


class Collector:
    def __init__(self, plan: Plan, encoder: PromptEncoder, engine: Engine) -> None:
        self._plan, self._encoder, self._engine = plan, encoder, engine
        self.comm, self._checker = engine.comm, InputChecker(engine)

    def sample(
        self, prompts: Sequence[Prompt], columns: frozenset[str], *, is_training: bool
    ) -> Batch:
        """Each rank answers its share of the prompts, and all get every sample."""
        plan, comm = self._plan, self.comm
        is_causal, stops = not plan.policy.is_encoder_decoder, plan.settings.stop_sequences
        own = prompts[comm.share(len(prompts))]
        # A rank without a share samples too, since under ZeRO stage 3 the others need it to.
        encoded = [self._encoder(prompt) for prompt in own or prompts[:1]]
        drawn = self._draw(encoded, self._options(is_training))[: len(own)]
        by_rank = comm.exchange("the end of sampling", [(p, t.without_states()) for p, t in drawn])
        by_rank[comm.rank] = drawn
        samples = [
            decoded_sample(prompt, text, trajectory, plan.tokenizer, stops, is_causal=is_causal)
            for prompt, (text, trajectory) in zip(prompts, chain(*by_rank), strict=True)
        ]
        return Batch(samples, columns, plan.tokenizer, is_training, is_causal, stops)

    def _draw(
        self, encoded: Sequence[EncodedPrompt], options: dict[str, Any]
    ) -> list[tuple[str, Trajectory]]:
        """Each prompt's text as rewards see it, and its trajectory."""
        engine, checker = self._engine, self._checker
        at_once = not engine.backend.shards_weights
        with engine.sharing_sampling_failures(), interrupts.allowed(at_once=at_once):
            params = checker.sampling_params(options)
            requests = checker.requests(checker.queries([each.ids for each in encoded]), params)
            drawn = engine.sample(requests, params)
        return [(each.text, trajectory) for each, trajectory in zip(encoded, drawn, strict=True)]

    def judge(self, batch: Batch) -> RewardOutput:
        """Each rank judges its share, or the main one all. All get every score."""
        reward = self._plan.reward and interrupts.allowed()(self._plan.reward)
        comm = self.comm
        own = batch.samples
        if not self._plan.settings.reward_on_main:
            own = own[comm.share(len(own))]
        parts = comm.together(
            "the reward", lambda: reward(replace(batch, samples=own)) if reward and own else None
        )
        return RewardOutput.joined([part for part in parts if part is not None])

    def dry_run(self) -> None:
        """Raise now if the first prompt or the sampling options cannot work."""
        first = [self._encoder(self._plan.prompts[0])]
        for is_training in (True, False):
            self._draw(first, self._options(is_training) | {"max_new_tokens": 1})

    def _options(self, is_training: bool) -> dict[str, Any]:
        settings = self._plan.settings
        own = None if is_training else self._plan.hooks.eval_generation_kwargs
        defaults = {
            "do_sample": True,
            "max_new_tokens": settings.max_new_tokens,
            "stop_strings": settings.stop_sequences,
        }
        return defaults | (settings.generation_kwargs if own is None else own)


def _prompt_limit(plan: Plan) -> int | None:
    settings, context = plan.settings, context_length(plan.policy.pretrained_model)
    if context is None:
        return settings.max_prompt_tokens
    room = context if plan.policy.is_encoder_decoder else context - settings.max_new_tokens
    if room < 1:
        raise InputError(
            f"The model's context of {context} tokens leaves no room for a prompt beside a "
            f"response of {settings.max_new_tokens}. Lower max_new_tokens."
        )
    return min(settings.max_prompt_tokens or room, room)
