"""The trainer as a run uses it: prompts in, samples out, and a say after every update."""

from collections.abc import Callable, Sequence
from typing import Any

from ppotune.errors import InputError
from ppotune.models.anatomy import context_length, decoder_start
from ppotune.run.folder import Record
from ppotune.run.plan import Plan
from ppotune.run.prompts.encoding import PromptEncoder
from ppotune.run.prompts.rows import Prompt
from ppotune.run.rewards import Scores
from ppotune.run.samples import Batch, decoded_sample
from ppotune.sampling.options import SamplingOptions
from ppotune.trainer.statistics import Statistics
from ppotune.trainer.trainer import PPOTrainer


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
        )

    def sample(
        self, prompts: Sequence[Prompt], columns: frozenset[str], *, is_training: bool
    ) -> Batch:
        settings, is_causal = self._plan.settings, not self.is_encoder_decoder
        options = self._options(is_training)
        queries = [self.encoder(prompt) for prompt in prompts]
        drawn = self.generate(queries, return_prompt=False, **options)
        if not is_training:
            self._memory.note_training()
        parsed = SamplingOptions.parse(options, self.model.pretrained_model, self.tokenizer, None)
        samples = []
        for prompt, query, response in zip(prompts, queries, drawn, strict=True):
            ids = response.tolist()[0 if is_causal else 1 :]
            facts = {"ended": parsed.has_ended(ids), "is_causal": is_causal}
            stops = settings.stop_sequences
            samples.append(decoded_sample(prompt, query, ids, self.tokenizer, stops, **facts))
        return Batch(samples, columns, self.tokenizer, is_training, "" if is_causal else " ")

    def rehearse(self) -> None:
        """Raise now if the first prompt or the sampling options cannot work."""
        query = self.encoder(self._plan.prompts[0])
        for is_training in (True, False):
            options: dict[str, Any] = self._options(is_training) | {"max_new_tokens": 1}
            self.generate([query], **options)
        self._memory.note_training()

    def learn(self, batch: Batch, scores: list[Scores]) -> Statistics:
        start = decoder_start(self.model.pretrained_model)
        lead = [] if start is None else [start]
        queries = [sample.prompt_ids for sample in batch.samples]
        return self.step(queries, [lead + sample.output_ids for sample in batch.samples], scores)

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
