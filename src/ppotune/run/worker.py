"""Turns prompts into rollouts. Each rank samples its share, and all ranks get every rollout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from ppotune import interrupts
from ppotune.data.rows import Prompt
from ppotune.data.tokenization import PromptEncoder
from ppotune.envs.chat_format import ChatFormat
from ppotune.envs.completions import Completions
from ppotune.envs.dialogue import Dialogues
from ppotune.envs.episodes import Episode, advance
from ppotune.errors import InputError
from ppotune.models.model_utils import context_length
from ppotune.rollouts import Rollout
from ppotune.run.components import RunComponents
from ppotune.run.serving import ServedPolicy
from ppotune.sampling.params import Request, SamplingParams
from ppotune.sampling.sampler import Sampler
from ppotune.training.inputs import InputChecker
from ppotune.training.sampler import PolicySampler, note_stops


@dataclass
class Job:
    """A batch of rollouts that has been submitted for sampling."""

    rows: Sequence[Prompt]
    params: SamplingParams
    kind: Completions | Dialogues
    episodes: Sequence[Any]
    """This rank's share of the episodes."""
    first_turns: Any
    """The sampler's job for the first turn of each episode."""
    rollouts: list[Rollout] | None = None


class RolloutWorker:
    """Every rank must make each call. A `server` samples in place of the `local` model."""

    def __init__(
        self,
        parts: RunComponents,
        encoder: PromptEncoder,
        local: PolicySampler,
        server: ServedPolicy | None = None,
    ) -> None:
        if parts.environments is not None and parts.policy.is_encoder_decoder:
            raise InputError("Episodes need a causal model, and this one is an encoder-decoder.")
        if parts.image_tokenizer and local.is_collective:
            raise InputError("Images do not work under FSDP2 or ZeRO 3. Use DDP, or ZeRO 1 or 2.")
        self._parts, self._encoder, self._server, self.comm = parts, encoder, server, local.comm
        self._sampler: Sampler = server or local
        self._checker = InputChecker(local.models, parts.tokenizer)

    def sync(self) -> None:
        """Give the sampler the current weights. First collect the result of every job."""
        self._sampler.sync()

    def submit(self, rows: Sequence[Prompt], *, is_training: bool) -> Job:
        """Start a job. Until `result`, a server samples the first turns and no user code runs."""
        with self._sampling():
            params = self._params(is_training)
            kind = self._kind(params)
            episodes = kind.open(rows[self.comm.local_slice(len(rows))])
            job = Job(rows, params, kind, episodes, self._submit_first_turns(episodes, params))
        # Learn of another rank's failure here, and not in the middle of an update.
        self.comm.all_gather("the start of sampling", None)
        return job

    def result(self, job: Job) -> list[Rollout]:
        """Finish the job and give all ranks' rollouts. A repeated call gives the same ones."""
        if job.rollouts is None:
            with self._sampling():
                self._play(job.episodes, job.params, job.first_turns)
                own = job.kind.close(job.episodes)
            job.rollouts = self._gathered(own, job.rows)
        return job.rollouts

    def replay(self, rows: Sequence[Prompt], turns: Sequence[list[list[int]]]) -> list[Rollout]:
        """The rollouts of an evaluation in which the model takes these turns in each episode."""
        share = self.comm.local_slice(len(rows))
        with self._sampling():
            params = self._params(is_training=False)
            kind = self._kind(params)
            episodes: Sequence[Any] = kind.open(rows[share])
            scripts, running = dict(zip(episodes, turns[share], strict=True)), episodes
            while running := [each for each in running if len(each.turns) < len(scripts[each])]:
                said = [(Request(e.ids, 0, 0), scripts[e][len(e.turns)]) for e in running]
                taken = [params.trajectory(request, ids, None) for request, ids in said]
                running = advance(running, taken, self._parts.settings.tool_timeout)
            own = kind.close(episodes)
        return self._gathered(own, rows)

    def _gathered(self, own: list[Rollout], rows: Sequence[Prompt]) -> list[Rollout]:
        by_rank = self.comm.all_gather("the end of sampling", [r.for_other_ranks() for r in own])
        by_rank[self.comm.rank] = own
        return [rollout.of_row(row) for rollout, row in zip(chain(*by_rank), rows, strict=True)]

    def dry_run(self) -> None:
        """Raise now if the first prompt or the sampling options cannot work."""
        first = self._parts.prompts[0]
        self.sync()
        with self._sampling():
            both = [self._params(is_training, max_new_tokens=1) for is_training in (True, False)]
            ids = self._kind(both[0]).open([first])[0].ids
            for params in both:
                # A plain Episode calls no tool or env.step, which may be slow or have side effects.
                episodes = [Episode(ids)]
                self._play(episodes, params, self._submit_first_turns(episodes, params))

    def note_format(self) -> None:
        """Tell the model what it trains on, which its saved stop tokens and its card follow."""
        policy = self._parts.policy
        note_stops(policy, self._params(is_training=True))
        policy.training_notes.is_chat = self._parts.is_chat
        policy.training_notes.needs_parts = self._encoder.render.needs_parts

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        with (
            self.comm.sharing_failures(may_block_others=False),
            interrupts.allowed(at_once=not self._sampler.is_collective),
        ):
            yield

    def _play(self, episodes: Sequence[Episode], params: SamplingParams, turns: Any) -> None:
        timeout = self._parts.settings.tool_timeout
        while self._has_work(episodes):
            episodes = advance(episodes, self._sampler.result(turns), timeout)
            turns = self._submit_turns(episodes, params)

    def _has_work(self, episodes: Sequence[Episode]) -> bool:
        """Where weights are sharded, a rank samples for as long as any other does."""
        if self._sampler.is_collective:
            return any(self.comm.all_gather("the next turn", bool(episodes)))
        return bool(episodes)

    def _submit_first_turns(self, episodes: Sequence[Episode], params: SamplingParams) -> Any:
        if episodes:
            self._checker.queries([episode.ids for episode in episodes])
        return self._submit_turns(episodes, params)

    def _submit_turns(self, episodes: Sequence[Episode], params: SamplingParams) -> Any:
        lengths = (episode.room(params.lengths["max_new_tokens"]) for episode in episodes)
        requests = self._checker.requests([e.ids for e in episodes], params, lambda: next(lengths))
        will_continue = any(len(episode.turns) + 1 < episode.max_turns for episode in episodes)
        return self._sampler.submit(requests, replace(params, will_continue=will_continue))

    def _kind(self, params: SamplingParams) -> Completions | Dialogues:
        parts, settings = self._parts, self._parts.settings
        chat = ChatFormat(self._encoder.render, params.stop_ids)
        if parts.environments is None:
            is_causal = not parts.policy.is_encoder_decoder
            return Completions(self._encoder, chat, settings.stop_sequences, is_causal)
        return Dialogues(
            environments=parts.environments,
            encoder=self._encoder,
            chat=chat,
            stop_sequences=settings.stop_sequences,
            max_turns=settings.max_turns,
            max_tokens=_token_limit(parts),
            max_response_tokens=parts.max_response_tokens,
            max_observation_chars=settings.max_observation_chars,
            timeout=settings.tool_timeout,
        )

    def _params(self, is_training: bool, **overrides: Any) -> SamplingParams:
        options = sampling_options(self._parts, is_training=is_training) | overrides
        params = self._checker.sampling_params(options, self._parts.settings.temperature)
        if self._server and is_training:
            self._server.require_logprobs(params)
        return params


def prompt_encoder(parts: RunComponents) -> PromptEncoder:
    side = parts.settings.truncation_side
    limit, images = _prompt_limit(parts), parts.image_tokenizer
    return PromptEncoder(parts.tokenizer, limit, side, parts.add_special_tokens, images=images)


def sampling_options(parts: RunComponents, *, is_training: bool) -> dict[str, Any]:
    settings = parts.settings
    own = None if is_training else parts.eval_generation_kwargs
    defaults = {
        "do_sample": True,
        "max_new_tokens": settings.max_new_tokens,
        "stop_strings": settings.stop_sequences,
    }
    usual = settings.generation_kwargs if is_training else settings.eval_options
    return defaults | (usual if own is None else own)


def _token_limit(parts: RunComponents) -> int | None:
    limits = context_length(parts.policy.pretrained_model), parts.settings.max_episode_tokens
    return min(filter(None, limits), default=None)


def _prompt_limit(parts: RunComponents) -> int | None:
    settings, context = parts.settings, _token_limit(parts)
    if context is None:
        return settings.max_prompt_tokens
    room = context if parts.policy.is_encoder_decoder else context - settings.max_new_tokens
    if room < 1:
        raise InputError(
            f"The model's context of {context} tokens leaves no room for a prompt beside a "
            f"response of {settings.max_new_tokens}. Lower max_new_tokens."
        )
    return min(settings.max_prompt_tokens or room, room)
