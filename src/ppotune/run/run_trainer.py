"""The engine as a run uses it: prompts in, samples out, and a say after every update."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ppotune import interrupts
from ppotune.data.encoding import PromptEncoder
from ppotune.data.rows import Prompt
from ppotune.envs.rewards import RewardOutput, Scores
from ppotune.envs.samples import Batch, decoded_sample
from ppotune.errors import InputError
from ppotune.models.anatomy import context_length
from ppotune.run.folder import Record
from ppotune.run.plan import Plan
from ppotune.training.engine import Engine
from ppotune.training.inputs import InputChecker
from ppotune.types import Metrics, Trajectory


class RunTrainer:
    def __init__(self, plan: Plan, after_update: Callable[[], bool]) -> None:
        self._plan, self._on_update = plan, after_update
        self.encoder = PromptEncoder(
            plan.tokenizer,
            _prompt_limit(plan),
            plan.settings.truncation_side,
            plan.add_special_tokens,
        )
        self.engine = Engine(
            plan.settings,
            plan.policy,
            tokenizer=plan.tokenizer,
            optimizer=plan.optimizer,
            scheduler=plan.scheduler,
            value_model=plan.value_model,
            planned_steps=plan.settings.length,
        )
        self.comm, self.accelerator = self.engine.comm, self.engine.accelerator
        self._checker = InputChecker(self.engine)
        self._trajectories: list[Trajectory] = []

    def sample(
        self, prompts: Sequence[Prompt], columns: frozenset[str], *, is_training: bool
    ) -> Batch:
        """Each rank answers its share of the prompts, and all get every sample."""
        settings, is_causal = self._plan.settings, not self._plan.policy.is_encoder_decoder
        own = prompts[self.comm.share(len(prompts))]
        # A rank without a share samples too, since under ZeRO stage 3 the others need it to.
        drawn = self._draw(own or prompts[:1], self._options(is_training))[: len(own)]
        if is_training:
            self._trajectories = drawn
        bare = [each.without_states() for each in drawn]
        everyones = chain.from_iterable(self.comm.exchange("the end of sampling", bare))
        samples = []
        for prompt, each in zip(prompts, everyones, strict=True):
            facts = {"ended": each.finish_reason == "stop", "is_causal": is_causal}
            ids, stops = (list(each.prompt), list(each.response)), settings.stop_sequences
            samples.append(decoded_sample(prompt, *ids, self._plan.tokenizer, stops, **facts))
        return Batch(
            samples, columns, self._plan.tokenizer, is_training, is_causal, settings.stop_sequences
        )

    def _draw(self, prompts: Sequence[Prompt], options: dict[str, Any]) -> list[Trajectory]:
        at_once = not self.engine.backend.shards_weights
        with self.engine.sharing_sampling_failures(), interrupts.allowed(at_once=at_once):
            queries = self._checker.queries([self.encoder(prompt) for prompt in prompts])
            params = self._checker.sampling_params(options)
            return self.engine.sample(self._checker.requests(queries, params), params)

    def judge(self, batch: Batch) -> RewardOutput:
        """Each process judges its share, or the main one all. All get every score."""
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
        for is_training in (True, False):
            self._draw([self._plan.prompts[0]], self._options(is_training) | {"max_new_tokens": 1})

    def learn(self, batch: Batch, scores: list[Scores]) -> Metrics:
        """Train on the latest batch that was sampled for training."""
        trajectories, self._trajectories = self._trajectories, []
        own, size = self.comm.share(len(scores)), self._plan.settings.group_size
        # By place, since rows with equal prompts may differ in the columns that the reward reads.
        groups = [row // size for row in range(len(scores))[own]]
        numbers = [each.tolist() for each in scores[own]]
        return self.engine.train_on(trajectories, numbers, groups, after_update=self._on_update)

    def track(self, figures: Metrics, texts: list[Record]) -> None:
        table = {"query": [t["prompt"] for t in texts], "response": [t["reply"] for t in texts]}
        self.engine.tracking.log(figures, table, [text["reward"] for text in texts], list(table))

    def track_evaluation(self, figures: Record) -> None:
        self.engine.tracking.log_beside({f"eval/{name}": value for name, value in figures.items()})

    def save_pretrained(self, folder: Path) -> None:
        self.engine.model.save_pretrained(folder)

    def save_checkpoint(self, folder: Path, extra: Any) -> None:
        self.engine.save_checkpoint(folder, extra)

    def load_checkpoint(self, folder: Path) -> Any:
        return self.engine.load_checkpoint(folder)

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
            f"The model's context of {context} tokens leaves no room for a prompt beside a reply "
            f"of {settings.max_new_tokens}. Lower max_new_tokens."
        )
    return min(settings.max_prompt_tokens or room, room)
