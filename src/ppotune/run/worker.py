"""From prompts to judged samples, with each rank doing its share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from ppotune import interrupts
from ppotune.data.rows import Prompt
from ppotune.data.tokenization import PromptEncoder
from ppotune.envs.chat_format import ChatFormat
from ppotune.envs.dialogue import Dialogues
from ppotune.envs.episodes import Episode, advance
from ppotune.errors import InputError
from ppotune.models.model_utils import context_length
from ppotune.rewards.combined import RewardOutput
from ppotune.rollouts import Batch, Sample, decoded_sample
from ppotune.run.components import RunComponents
from ppotune.run.serving import ServedPolicy, served_policy
from ppotune.sampling.params import Request, SamplingParams
from ppotune.training.engine import Engine
from ppotune.training.inputs import InputChecker
from ppotune.types import Trajectory

_IDLE_REQUEST = Request((1,), min_new_tokens=0, max_new_tokens=1)
_Turns = Callable[[], list[Trajectory]]
"""Gives the next turn of each episode. A server is at work on them before it is called."""


def prompt_encoder(plan: RunComponents) -> PromptEncoder:
    side = plan.settings.truncation_side
    encoder = PromptEncoder(plan.tokenizer, _prompt_limit(plan), side, plan.add_special_tokens)
    if plan.environment is not None:
        encoder.render = ChatFormat(encoder.render).with_tools(plan.environment.schemas).render
    return encoder


class RolloutWorker:
    def __init__(self, plan: RunComponents, encoder: PromptEncoder, engine: Engine) -> None:
        self._plan, self._encoder, self._engine = plan, encoder, engine
        self.comm, self._checker = engine.comm, InputChecker(engine)
        if plan.environment is not None and plan.policy.is_encoder_decoder:
            raise InputError("Episodes need a causal model, and this one is an encoder-decoder.")
        self._served: ServedPolicy | None = None

    @contextmanager
    def using_server(self, output_dir: Path) -> Iterator[None]:
        """In here, the server that the settings name, if any, does the sampling."""
        try:
            with served_policy(self._plan.settings, self._engine, output_dir) as self._served:
                yield
        finally:
            self._served = None

    def sample(
        self, prompts: Sequence[Prompt], columns: frozenset[str], *, is_training: bool
    ) -> Batch:
        """Each rank plays its share of the prompts, and all get every sample."""
        self.sync()
        return self.begin(prompts, columns, is_training=is_training)()

    def sync(self) -> None:
        """Give any server the present weights. Whatever was begun must have been completed."""
        if self._served:
            self._served.sync()

    def begin(
        self, prompts: Sequence[Prompt], columns: frozenset[str], *, is_training: bool
    ) -> Callable[[], Batch]:
        """`sample` without the sync. Gives the function that completes it.

        Until then a server works on the first turns. Users' code runs only within the two calls.
        """
        plan, comm = self._plan, self.comm
        with self._sampling():
            params = self._params(is_training)
            episodes, close = self._open(prompts[comm.share(len(prompts))], params)
            first_turns = self._first_turns(episodes, params)
        if self._served:
            # A rank that has failed must not be met in the middle of an update.
            comm.all_gather("the start of sampling", None)

        def finish() -> Batch:
            with self._sampling():
                self._play(episodes, params, first_turns)
                own = close()
            by_rank = comm.all_gather(
                "the end of sampling", [each.for_other_ranks() for each in own]
            )
            by_rank[comm.rank] = own
            pairs = zip(chain(*by_rank), prompts, strict=True)
            samples = [replace(sample, source=prompt) for sample, prompt in pairs]
            is_causal, stops = not plan.policy.is_encoder_decoder, plan.settings.stop_sequences
            return Batch(samples, columns, plan.tokenizer, is_training, is_causal, stops)

        return cache(finish)

    def _open(
        self, prompts: Sequence[Prompt], params: SamplingParams
    ) -> tuple[Sequence[Episode], Callable[[], list[Sample]]]:
        """The episodes, and the function that turns them into samples once they are played."""
        if dialogues := self._dialogues(params):
            opened = dialogues.open(prompts)
            return opened, partial(dialogues.close, opened)
        plan, encoded = self._plan, [self._encoder(prompt) for prompt in prompts]
        episodes = [Episode(each.ids) for each in encoded]
        is_causal, stops = not plan.policy.is_encoder_decoder, plan.settings.stop_sequences
        return episodes, lambda: [
            decoded_sample(p, each.text, e.trajectory(), plan.tokenizer, stops, is_causal=is_causal)
            for p, each, e in zip(prompts, encoded, episodes, strict=True)
        ]

    @property
    def _samples_in_lockstep(self) -> bool:
        return self._engine.backend.shards_weights and not self._served

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        with (
            self.comm.sharing_failures(may_block_others=False),
            interrupts.allowed(at_once=not self._samples_in_lockstep),
        ):
            yield

    def _first_turns(self, episodes: Sequence[Episode], params: SamplingParams) -> _Turns:
        if episodes:
            self._checker.queries([episode.ids for episode in episodes])
        return self._next_turns(episodes, params)

    def _play(self, episodes: Sequence[Episode], params: SamplingParams, turns: _Turns) -> None:
        while self._has_work(episodes):
            episodes = advance(episodes, turns(), self._plan.settings.tool_timeout)
            turns = self._next_turns(episodes, params)

    def _has_work(self, episodes: Sequence[Episode]) -> bool:
        """Where weights are sharded, a rank samples for as long as any other does."""
        if self._samples_in_lockstep:
            return any(self.comm.all_gather("the next turn", bool(episodes)))
        return bool(episodes)

    def _next_turns(self, episodes: Sequence[Episode], params: SamplingParams) -> _Turns:
        lengths = (episode.room(params.lengths["max_new_tokens"]) for episode in episodes)
        requests = self._checker.requests([e.ids for e in episodes], params, lambda: next(lengths))
        if self._served:
            return self._served.begin(requests, params)
        will_continue = any(len(episode.turns) + 1 < episode.max_turns for episode in episodes)
        params = replace(params, will_continue=will_continue)
        return lambda: self._engine.sample(requests or [_IDLE_REQUEST], params)[: len(episodes)]

    def _dialogues(self, params: SamplingParams) -> Dialogues | None:
        plan, settings = self._plan, self._plan.settings
        if plan.environment is None:
            return None
        return Dialogues(
            environment=plan.environment,
            encoder=self._encoder,
            chat=ChatFormat(self._encoder.render, params.stop_ids),
            stop_sequences=settings.stop_sequences,
            max_turns=settings.max_turns,
            max_tokens=_token_limit(plan),
            max_observation_chars=settings.max_observation_chars,
            timeout=settings.tool_timeout,
        )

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
        first = self._plan.prompts[0]
        self.sync()
        with self._sampling():
            both = [self._params(is_training, max_new_tokens=1) for is_training in (True, False)]
            dialogues = self._dialogues(both[0])
            ids = (dialogues.open([first])[0] if dialogues else self._encoder(first)).ids
            for params in both:
                # No tool or step runs, since it may be slow or have effects.
                episodes = [Episode(ids)]
                self._play(episodes, params, self._first_turns(episodes, params))

    def _params(self, is_training: bool, **overrides: Any) -> SamplingParams:
        options = sampling_options(self._plan, is_training=is_training)
        params = self._checker.sampling_params(options | overrides)
        if self._served and is_training:
            self._served.require_logprobs(params)
        return params


def sampling_options(plan: RunComponents, *, is_training: bool) -> dict[str, Any]:
    settings = plan.settings
    own = None if is_training else plan.hooks.eval_generation_kwargs
    defaults = {
        "do_sample": True,
        "max_new_tokens": settings.max_new_tokens,
        "stop_strings": settings.stop_sequences,
    }
    usual = settings.generation_kwargs if is_training else settings.eval_options
    return defaults | (usual if own is None else own)


def _token_limit(plan: RunComponents) -> int | None:
    limits = context_length(plan.policy.pretrained_model), plan.settings.max_episode_tokens
    return min(filter(None, limits), default=None)


def _prompt_limit(plan: RunComponents) -> int | None:
    settings, context = plan.settings, _token_limit(plan)
    if context is None:
        return settings.max_prompt_tokens
    room = context if plan.policy.is_encoder_decoder else context - settings.max_new_tokens
    if room < 1:
        raise InputError(
            f"The model's context of {context} tokens leaves no room for a prompt beside a "
            f"response of {settings.max_new_tokens}. Lower max_new_tokens."
        )
    return min(settings.max_prompt_tokens or room, room)
