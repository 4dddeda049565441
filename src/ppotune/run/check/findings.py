"""`ppotune check`: what a run would see, earn and take, and what would go wrong."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from itertools import islice
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import fmean
from typing import Any

from ppotune.devices import is_out_of_memory
from ppotune.engine_config import FastPath
from ppotune.envs.episodes import shortened
from ppotune.errors import InputError, PPOWarning
from ppotune.launch import start_runtime
from ppotune.rewards.combined import load_reward
from ppotune.rollouts import Rollout, continuation, decoded, mean_trained_tokens, scores_by_reward
from ppotune.run.check.memory import Estimator, Lengths
from ppotune.run.check.shapes import meta_policy
from ppotune.run.check.trial import Trial
from ppotune.run.components import RunComponents
from ppotune.run.inputs import input_paths
from ppotune.run.output_dir import OutputDir
from ppotune.run.policy import check_loading, tokenizer_for
from ppotune.run.records import episode_metrics
from ppotune.run.settings import LOADING, RunSettings
from ppotune.run.settings_file import build_settings
from ppotune.run.setup import load_components
from ppotune.run.worker import prompt_encoder, sampling_options
from ppotune.sampling.client import Client, ServerError
from ppotune.sampling.params import SamplingParams
from ppotune.sampling.vllm import ServerInfo, adapter_rank
from ppotune.text import say
from ppotune.training.engine import Engine

_RESPONSES_SHOWN = 4
_CHARACTERS_SHOWN = 2000
_PROMPT_ENDING = 60
_PROMPTS_MEASURED = 256
_SAVINGS_SHOWN = 4
# The starts of the names of settings that have weights loaded, or need them.
_OF_WEIGHTS = (
    *LOADING,
    *("reward_", "lora", "peft_config", "ref_model", "teacher_", "value_", "num_layers"),
)
_DECIDED = ("max_new_tokens", "advantage_estimator", "samples_per_prompt", "prompt_count")
_OF_EPISODES = ("turns", "tool_calls", "tool_errors")
_NEEDS = {
    FastPath.GATHERED_WEIGHTS: "it needs weights that FSDP2 or ZeRO 3 has sharded",
    FastPath.SINGLE_PASS: "it needs one update a batch, no critic and no KL in the reward",
    FastPath.ZERO_ADVANTAGE: "the loss has a critic's, KL, entropy or balancing term",
    FastPath.FUSED_OPTIMIZER: "it needs adam or adamw, on a device that has their fused kernel",
}


def check(settings: RunSettings) -> bool:
    """Print the findings, and say whether the run fits in memory, and any server suits it."""
    with _collected_warnings() as problems:
        fits = _Check(settings, problems).run()
    say("\nProblems:" if problems else "\nNo problem was found.")
    say(*(f"- {problem}" for problem in dict.fromkeys(problems)))
    return fits


class _Check:
    def __init__(self, settings: RunSettings, problems: list[str]) -> None:
        self._settings, self._problems = settings, problems
        self._runtime = start_runtime(settings)
        if self._runtime.comm.world_size > 1:
            raise InputError("check looks at one rank of a run. Start it without a launcher.")
        # A reward's file may load a model, whose memory is then no longer free.
        for reference in settings.reward:
            load_reward(reference)
        self._estimator, self._done = Estimator(settings, self._runtime.device), 0
        if settings.output_dir is not None:
            folder = OutputDir(Path(settings.output_dir), is_read_only=True)
            paths = input_paths(settings, ())
            folder.check_early(settings, paths)
            folder.check(settings, paths, saves_configs=not self._estimator.adapter(settings))
            self._done = max(folder.checkpoints(), default=0) if settings.resume else 0

    def run(self) -> bool:
        settings, estimator = self._settings, self._estimator
        loads = estimator.fits(estimator.models(settings))
        try:
            components = self._load(has_weights=loads)
            encoder = prompt_encoder(components)
            prompts = components.prompts
            measured = range(0, len(prompts), math.ceil(len(prompts) / _PROMPTS_MEASURED))
            sizes = [len(encoder(prompts[index]).ids) for index in measured]
            lengths = Lengths(fmean(sizes), max(sizes), settings.max_new_tokens)
            encoder.warn_of_truncation()
            suits = self._show_server(components, max(sizes))
            if loads:
                trial = Trial(components, encoder, self._runtime)
                return self._try(components, trial, lengths) and suits
        except (RuntimeError, MemoryError) as failure:
            if not isinstance(failure, MemoryError) and not is_out_of_memory(failure):
                raise
            self._problems.append(
                "Memory ran out in the check itself, so the run will not fit. Stop other programs "
                "that use it, or try --lora, --gradient-checkpointing or a lower --token-budget."
            )
            return False
        _show_prompt(components, encoder(prompts.examples[0]).ids)
        say("\nThe models are too large to load here, so nothing was sampled or timed.")
        return self._show_memory(lengths, None) and suits

    def _load(self, *, has_weights: bool) -> RunComponents:
        """Without weights, it serves only to make prompts."""
        settings, objects = self._settings, dict[str, Any]()
        if not has_weights:
            values = {k: v for k, v in settings.to_dict().items() if not k.startswith(_OF_WEIGHTS)}
            check_loading(settings.model, settings)
            tokenizer = tokenizer_for(settings.model, settings.tokenizer, settings)
            objects = {"model": meta_policy(settings), "tokenizer": tokenizer}
            if settings.reward_model or settings.teacher_model:
                objects["reward"] = lambda outputs: None
            settings = build_settings(values | dict.fromkeys(settings.unset))
        parts = load_components(settings, self._runtime.comm, has_begun=self._done > 0, **objects)
        # The estimates must see the defaults that loading has decided.
        vars(self._settings).update({name: getattr(settings, name) for name in _DECIDED})
        return parts

    def _show_server(self, components: RunComponents, longest_prompt: int) -> bool:
        """It is only asked how it was started, since weights would reach it through files."""
        settings, policy = self._settings, components.policy
        if settings.sampler_url is None:
            return True
        try:
            with closing(Client(settings.sampler_url, settings.sampler_timeout)) as client:
                info = client.run(ServerInfo.of(client))
            info.require_model(policy, adapter_rank(policy))
            for is_training in (True, False):
                options = sampling_options(components, is_training=is_training)
                model, temperature = policy.pretrained_model, settings.temperature
                params = SamplingParams.parse(options, model, components.tokenizer, temperature)
                info.require_sampling(params, longest_prompt + params.lengths["max_new_tokens"])
                if is_training:
                    info.require_logprobs(params)
        except (InputError, ServerError) as failure:
            self._problems.append(str(failure))
            suits = False
        else:
            say(f"The server at {client.address} serves {info.model}, with flags that suit.")
            suits = True
        say("A check gives the server no weights, so all that follows is found without it.\n")
        return suits

    def _try(self, components: RunComponents, trial: Trial, lengths: Lengths) -> bool:
        rollouts = trial.sample()
        _show_prompt(components, rollouts[0].prompt_ids)
        rollouts = trial.score(rollouts)
        _show_responses(components, rollouts)
        self._show_endings(rollouts)
        equal_share = self._show_signal(rollouts)
        _show_fast_paths(self._settings, trial.engine)
        # An episode is as long as its turns and observations make it.
        longest = max(lengths.response, *(len(each.response_ids) for each in rollouts))
        fits = self._show_memory(lengths._replace(response=longest), trial.token_budget)
        if fits:
            self._show_time(components, trial.seconds(rollouts), equal_share)
        return fits

    def _show_endings(self, rollouts: list[Rollout]) -> None:
        settings, episodes = self._settings, episode_metrics(rollouts)
        cut = fmean(not each.finished for each in rollouts)
        tokens = mean_trained_tokens(rollouts)
        say(f"\n{len(rollouts)} responses of {tokens:.0f} tokens on average: {cut:.0%} cut off.")
        if episodes:
            turns, calls, errors = (episodes[f"episode/{name}"] for name in _OF_EPISODES)
            say(f"An episode has {turns:.1f} turns, {calls:.1f} tool calls, {errors:.1f} failed.")
            if (settings.tools or settings.environment_factory) and errors >= calls:
                self._problems.append(
                    "No tool was called with success. Ask for the tools in --system-prompt, look "
                    "at their errors above, or start from a model that was trained with tools."
                )
        if cut > 0.5 and not settings.has_fixed_length:
            limits = "--max-new-tokens" + " or --max-turns" * bool(episodes)
            effect = ", and --mask-unfinished leaves those out" * settings.mask_unfinished
            self._problems.append(
                f"Most responses ({cut:.0%}) are cut off{effect}. If they should end by "
                f"themselves, raise {limits}, or set --stop-sequences."
            )
        if fmean(not each.response.strip() for each in rollouts) > 0.5 and not episodes:
            self._problems.append(
                "Most responses are empty. Look at --stop-sequences and at how the prompt ends."
            )

    def _show_signal(self, rollouts: list[Rollout]) -> float:
        """Gives the share of groups whose rewards are all equal."""
        size, totals = self._settings.group_size, [each.reward for each in rollouts]
        for name, scores in scores_by_reward(rollouts).items():
            if not (known := _known(scores)):
                self._problems.append(
                    f"The reward {name} gave None for every response. Check its columns."
                )
                continue
            say(f"Reward {name}: mean {fmean(known):.3g}, {min(known):.3g} to {max(known):.3g}.")
            if len(known) > 1 and len(set(known)) == 1:
                self._problems.append(
                    f"The reward {name} gave every response the same score, {known[0]:g}, so it "
                    "teaches nothing. Give partial credit in it, or use easier prompts."
                )
        if size == 1:
            differ = "differ" if len(set(_known(totals))) > 1 else "do not differ"
            say(f"Each prompt has one response, so there are no groups. Rewards {differ}.")
            return 0.0
        groups = [set(_known(totals[at : at + size])) for at in range(0, len(totals), size)]
        equal = sum(len(group) < 2 for group in groups)
        say(f"Rewards differ within {len(groups) - equal} of {len(groups)} groups.")
        if self._settings.compares_in_groups and equal > len(groups) / 2:
            self._problems.append(
                f"In {equal} of {len(groups)} groups all rewards are equal, and such a group gives "
                "no signal. Give partial credit, raise --samples-per-prompt or --temperature, or "
                "set --dynamic-sampling."
            )
        return equal / len(groups)

    def _show_memory(self, lengths: Lengths, budget: int | None) -> bool:
        estimator = self._estimator
        parts = estimator.peak(self._settings, lengths, budget)
        needed, free = _gb(sum(parts.values())), _gb(estimator.free)
        say(f"\nMemory: about {needed} at the peak, of {free} free on {self._runtime.device}.")
        say(*(f"  {name:<18}{_gb(size):>11}" for name, size in parts.items() if size))
        if estimator.fits(parts):
            return True
        ways = [
            f"\n    {_as_flags(change)} ({_gb(sum(less.values()))})"
            for change, less in islice(estimator.savings(self._settings, lengths), _SAVINGS_SHOWN)
        ]
        remedy = "Use a smaller model or shorter texts, or shard the model over several GPUs."
        self._problems.append(
            f"The run will not fit: it needs about {needed} and a margin, and {free} are free. "
            + (f"It would fit with any one of these lines:{''.join(ways)}" if ways else remedy)
        )
        return False

    def _show_time(
        self, components: RunComponents, seconds: dict[str, float], equal_share: float
    ) -> None:
        settings, left = self._settings, max(self._settings.length - self._done, 0)
        rows = len(components.eval_prompts or ()) * settings.eval_samples_per_prompt
        batches = math.ceil(rows / settings.batch_size)
        evaluations = math.ceil(left / settings.eval_every) + 1
        evaluating = evaluations * batches * (seconds["sampling"] + seconds["rewards"])
        if settings.dynamic_sampling:
            draws = sum(equal_share**n for n in range(settings.dynamic_sampling_rounds + 1))
            seconds = seconds | {stage: draws * seconds[stage] for stage in ("sampling", "rewards")}
        each = sum(seconds.values())
        stages = ", ".join(f"{stage} {value:.1f} s" for stage, value in seconds.items())
        total = timedelta(seconds=math.ceil(left * each + evaluating))
        say(f"\nTime: about {total} (h:mm:ss) for {left} iterations and their evaluations.")
        say(f"An iteration takes {each:.1f} s: {stages}.")
        if settings.torch_compile or self._runtime.device.type == "cuda":
            say("That is without torch.compile, which a run may use to go faster.")


def _show_prompt(components: RunComponents, ids: list[int]) -> None:
    last = continuation(components.tokenizer, ids[:-1], ids[-1:], skip_special=False)
    say(f"The first prompt as the model sees it ({len(ids)} tokens, the last being {last!r}):")
    _quote(decoded(components.tokenizer, ids, skip_special=False))


def _show_responses(components: RunComponents, rollouts: list[Rollout]) -> None:
    """With their special tokens, so an episode shows each turn and observation."""
    for each in rollouts[:_RESPONSES_SHOWN]:
        scores = [*each.score.by_reward.items(), ("total", each.reward)]
        listed = ", ".join(f"{n} {'None' if math.isnan(x) else f'{x:.3g}'}" for n, x in scores)
        is_first = each.prompt == rollouts[0].prompt
        prompt = "the first prompt" if is_first else repr(each.prompt[-_PROMPT_ENDING:])
        say(f"\nResponse to {prompt}{'' if each.finished else ', cut off'}. Scores: {listed}")
        context = [] if components.policy.is_encoder_decoder else each.prompt_ids
        text = continuation(components.tokenizer, context, each.response_ids, skip_special=False)
        _quote(shortened(text, _CHARACTERS_SHOWN))
        for name, value in each.score.extras.items():
            say(f"  {name}: {shortened(repr(value), _CHARACTERS_SHOWN)}")


def _show_fast_paths(settings: RunSettings, engine: Engine) -> None:
    on, reasons = engine.fast_paths, _NEEDS | engine.reasons_for_paths_off
    say(f"\nFast paths that are on: {', '.join(on) or 'none'}.", "Those that are off:")
    for path in (path for path in FastPath if path not in on):
        reason = reasons.get(path, "this launch rules it out")
        say(f"  {path}: {reason if path in settings.wanted_paths else 'your settings turn it off'}")


def _known(scores: list[float]) -> list[float]:
    return [score for score in scores if not math.isnan(score)]


def _as_flags(change: dict[str, Any]) -> str:
    words = []
    for name, value in change.items():
        words.append("--" + name.replace("_", "-"))
        words += value if isinstance(value, list) else [] if value is True else [str(value)]
    return " ".join(words)


def _gb(size: float) -> str:
    return f"{size / 2**30:.2f} GB"


def _quote(text: str) -> None:
    """The margin keeps users' text apart from ours."""
    say(*(f"  | {line}" for line in text.split("\n")))


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Our warnings join the list at the end. After an error they are shown as ever."""
    problems: list[str] = []
    logger, log = logging.getLogger("ppotune"), BufferingHandler(capacity=2**20)
    log.setLevel(logging.WARNING)
    logger.addHandler(log)
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield problems
        problems += [record.getMessage() for record in log.buffer]
        problems += [str(each.message) for each in caught if each.category is PPOWarning]
        caught[:] = [each for each in caught if each.category is not PPOWarning]
    finally:
        logger.removeHandler(log)
        for each in caught:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
