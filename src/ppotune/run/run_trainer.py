"""The trainer as a run uses it: prompts in, samples out, and a say after every update."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ppotune.data.encoding import PromptEncoder
from ppotune.data.rows import Prompt
from ppotune.distributed.comm import Comm
from ppotune.envs.rewards import RewardOutput, Scores
from ppotune.envs.samples import Batch, decoded_sample
from ppotune.errors import InputError
from ppotune.models.anatomy import context_length, decoder_start
from ppotune.run.folder import Record
from ppotune.run.plan import Plan
from ppotune.sampling.params import SamplingOptions
from ppotune.training.metrics import Statistics
from ppotune.training.trainer import PPOTrainer


class RunTrainer(PPOTrainer):
    def __init__(self, plan: Plan, after_update: Callable[[], bool]) -> None:
        self._plan, self._on_update = plan, after_update
        self.encoder = PromptEncoder(
            plan.tokenizer, _prompt_limit(plan), plan.settings.truncation_side
        )
        super().__init__(
            plan.settings,
            plan.policy,
            tokenizer=plan.tokenizer,
            optimizer=plan.optimizer,
            lr_scheduler=plan.scheduler,
            value_model=plan.value_model,
        )

    @property
    def comm(self) -> Comm:
        return self._comm

    def sample(
        self, prompts: Sequence[Prompt], columns: frozenset[str], *, is_training: bool
    ) -> Batch:
        """Each process answers its share of the prompts, and all get every sample."""
        settings, is_causal = self._plan.settings, not self.is_encoder_decoder
        options, own = self._options(is_training), prompts[self._comm.share(len(prompts))]
        # A process without a share samples too, since under ZeRO stage 3 the others need it to.
        queries = [self.encoder(prompt) for prompt in own or prompts[:1]]
        drawn = self.generate([query.ids for query in queries], return_prompt=False, **options)
        if not is_training:
            self._memory.note_training()
        outputs = [response.tolist()[0 if is_causal else 1 :] for response in drawn]
        pairs = list(zip(queries, outputs, strict=True))[: len(own)]
        everyones = chain.from_iterable(self._comm.exchange("the end of sampling", pairs))

        parsed = SamplingOptions.parse(options, self.model.pretrained_model, self.tokenizer, None)
        samples = []
        for prompt, (query, ids) in zip(prompts, everyones, strict=True):
            facts = {"ended": parsed.has_ended(ids), "is_causal": is_causal}
            stops = settings.stop_sequences
            samples.append(decoded_sample(prompt, query, ids, self.tokenizer, stops, **facts))
        return Batch(samples, columns, self.tokenizer, is_training, "" if is_causal else " ")

    def judge(self, batch: Batch) -> RewardOutput:
        """Each process judges its share, or the main one all. All get every score."""
        reward, comm = self._plan.reward, self._comm
        own = batch.samples
        if not self._plan.settings.reward_on_main:
            own = own[comm.share(len(own))]
        parts = comm.together(
            "the reward", lambda: reward(replace(batch, samples=own)) if reward and own else None
        )
        return RewardOutput.joined([part for part in parts if part is not None])

    def dry_run(self) -> None:
        """Raise now if the first prompt or the sampling options cannot work."""
        query = self.encoder(self._plan.prompts[0]).ids
        for is_training in (True, False):
            options: dict[str, Any] = self._options(is_training) | {"max_new_tokens": 1}
            self.generate([query], **options)
        self._memory.note_training()

    def learn(self, batch: Batch, scores: list[Scores]) -> Statistics:
        start = decoder_start(self.model.pretrained_model)
        lead = [] if start is None else [start]
        own = self._comm.share(len(scores))
        queries = [sample.prompt_ids for sample in batch.samples[own]]
        responses = [lead + sample.output_ids for sample in batch.samples[own]]
        # Rows with equal prompts may differ in the columns that the reward reads.
        groups = [row // self._plan.settings.group_size for row in range(len(queries))]
        is_grouped = self.config.compares_in_groups
        return self.step(queries, responses, scores[own], group_ids=groups if is_grouped else None)

    def track(self, figures: Statistics, texts: list[Record]) -> None:
        table = {"query": [t["prompt"] for t in texts], "response": [t["reply"] for t in texts]}
        self.log_stats(figures, table, [text["reward"] for text in texts])

    def track_evaluation(self, figures: Record) -> None:
        self._tracking.log_beside({f"eval/{name}": value for name, value in figures.items()})

    def _options(self, is_training: bool) -> dict[str, Any]:
        settings = self._plan.settings
        own = None if is_training else self._plan.eval_generation_kwargs
        defaults = {
            "do_sample": True,
            "max_new_tokens": settings.max_new_tokens,
            "stop_strings": settings.stop_sequences,
        }
        return defaults | (settings.generation_kwargs if own is None else own)

    def _after_update(self) -> bool:
        if self._plan.counts_updates:
            self.lr_scheduler.step()
        return self._on_update()

    def _advance_schedule(self, mean_score: float) -> None:
        if not self._plan.counts_updates:
            super()._advance_schedule(mean_score)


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
