"""Loads the components of a run. It needs no output folder, and writes nothing."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ppotune.core import set_seed
from ppotune.data.chat_checks import check_chats, mention_plain_text
from ppotune.data.chat_template import ChatRenderer
from ppotune.data.prompt_set import PromptSet, load_prompt_sets
from ppotune.data.rows import RowReader
from ppotune.distributed.comm import Comm
from ppotune.envs.chat_format import ChatFormat
from ppotune.envs.environments import Environment
from ppotune.errors import InputError, warn
from ppotune.models.placement import own_device
from ppotune.models.precision import trains_in_half_precision
from ppotune.rewards.combined import Reward, RewardConfig
from ppotune.rewards.functions import UserFunction
from ppotune.run.components import RunComponents
from ppotune.run.listeners import Callbacks
from ppotune.run.optimizers import run_optimizer, run_schedule, settle_value_model
from ppotune.run.policy import (
    check_loading,
    load_policy,
    load_reference,
    load_value_model,
    tokenizer_for,
)
from ppotune.run.settings import RunSettings, require_essentials
from ppotune.user_code.loading import load_function

_logger = logging.getLogger(__name__)


def load_components(
    settings: RunSettings, comm: Comm, *, has_begun: bool = False, **objects: Any
) -> RunComponents:
    """`objects` are the arguments given loaded, not by name. `has_begun` means a resumed run.

    Everything that is quick to check comes before anything that is slow to load.
    """
    given = vars(settings) | objects
    require_essentials(given, ("model", "prompts"))
    _mention_idle_settings(settings)
    if given["ref_model"] is not None and not settings.has_reference:
        raise InputError(
            "ref_model would lie idle: use_reference=False or init_kl_coef=0 turns the reference "
            "off. Leave it out, or set use_reference=True."
        )
    callbacks = Callbacks.load(given["callbacks"], comm)
    prompts, eval_prompts = load_prompt_sets(
        given["prompts"],
        given["eval_prompts"],
        RowReader.of(settings),
        eval_size=settings.eval_size,
        seed=settings.seed,
        encoding=settings.encoding,
    )
    parts = load_sampling_components(
        settings, comm, objects, prompts, eval_prompts, has_begun=has_begun
    )
    value_model = load_value_model(given["value_model"], settings)
    ref_model = load_reference(given["ref_model"], settings, parts.tokenizer)
    policy = parts.policy
    if settings.dtype and own_device().type == "cpu" and trains_in_half_precision(policy):
        _logger.warning(
            "Weights that train are kept in float32, so on a CPU dtype only rounds them once."
        )
    if value_model is not None:
        settle_value_model(settings, value_model)
    optimizer = run_optimizer(settings, policy, value_model)
    return replace(
        parts,
        optimizer=optimizer,
        scheduler=run_schedule(settings, optimizer),
        value_model=value_model,
        ref_model=ref_model,
        listeners=(callbacks,) if callbacks.functions else (),
    )


def load_sampling_components(
    settings: RunSettings,
    comm: Comm,
    objects: dict[str, Any],
    prompts: PromptSet,
    eval_prompts: PromptSet | None,
    *,
    has_begun: bool = False,
    is_trainable: bool = True,
) -> RunComponents:
    """The components that sampling and scoring need."""
    given: dict[str, Any] = vars(settings) | {"reward": None} | objects
    check_loading(given["model"], settings)
    if settings.eval_samples_per_prompt > 1 and not settings.eval_options.get("do_sample", True):
        warn("Greedy responses to a prompt are all alike, so one sample a prompt would do.")
    columns = prompts.columns
    metric_fn = given["metric_fn"]
    if metric_fn is not None:
        if eval_prompts is None:
            raise InputError("metric_fn runs at evaluation, which eval_size=0 turns off. Drop one.")
        metric_fn = load_function(metric_fn) if isinstance(metric_fn, str) else metric_fn
        offered = columns | eval_prompts.columns
        metric_fn = UserFunction(metric_fn, "metric_fn", offered, settings.keep_special_tokens)
    tokenizer = cache(partial(tokenizer_for, given["model"], given["tokenizer"], settings))
    check_chats(prompts, eval_prompts, tokenizer, has_begun=has_begun)
    scores_here = comm.is_main or not settings.reward_on_main
    reward_settings = RewardConfig.of(settings)
    environment = _environment(settings, given, columns, tokenizer, comm.world_size)
    reward = None
    if scores_here:
        reward = Reward.build(given["reward"], reward_settings, columns, environment=environment)

    set_seed(settings.seed)
    policy = load_policy(given["model"], settings, given["peft_config"], is_trainable=is_trainable)
    if comm.is_main and environment is None:
        mention_plain_text(prompts, tokenizer())
    return RunComponents(
        settings=settings,
        policy=policy,
        tokenizer=tokenizer(),
        prompts=prompts,
        eval_prompts=eval_prompts,
        reward=reward,
        metric_fn=metric_fn,
        environment=environment,
        sources=tuple(objects.values()),
    )


def _environment(
    settings: RunSettings,
    given: dict[str, Any],
    columns: frozenset[str],
    tokenizer: Callable[[], Any],
    ranks: int,
) -> Environment | None:
    parts = given["tools"], given["environment_factory"], given["env"]
    if (environment := Environment.build(*parts, columns)) is None:
        for name in ("max_turns", "max_episode_tokens", "max_observation_chars", "tool_timeout"):
            if getattr(settings, name) != getattr(RunSettings, name):
                raise InputError(f"{name} has no effect without tools, environment_factory or env.")
    elif environment.schemas:
        ChatFormat(ChatRenderer(tokenizer())).with_tools(environment.schemas).check()
    if environment and environment.factory and settings.reward_on_main and ranks > 1:
        warn("With reward_on_main, rewards get None for the environments of other ranks.")
    return environment


def _mention_idle_settings(settings: RunSettings) -> None:
    if settings.critic_warmup_steps >= settings.length:
        warn(
            f"critic_warmup_steps ({settings.critic_warmup_steps}) covers the whole run of "
            f"{settings.length} iterations, so the policy will not train. Lower it."
        )
    if settings.resume:
        return
    if settings.allow_changed_inputs:
        warn("allow_changed_inputs has no effect without resume. Leave it out.")
    for text in settings.stop_sequences:
        if "\\n" in text:
            warn(
                f"The stop sequence {text} holds a backslash and an n, not a line break. If you "
                'mean one, write it in YAML or Python between plain double quotes: "\\n".'
            )
