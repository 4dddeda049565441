"""Loads the components of a run. It needs no output folder, and writes nothing."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ppotune.core import set_seed
from ppotune.data.chat_checks import check_chats, is_rendered
from ppotune.data.chat_template import ChatRenderer
from ppotune.data.chats import texts_of
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import RowReader
from ppotune.data.splits import load_prompt_sets
from ppotune.distributed.comm import Comm
from ppotune.envs.chat_format import ChatFormat
from ppotune.envs.environments import Environments
from ppotune.errors import InputError, warn
from ppotune.models.model_utils import context_length
from ppotune.models.placement import own_device
from ppotune.models.precision import trains_in_half_precision
from ppotune.rewards.combined import Reward, RewardConfig
from ppotune.rewards.functions import UserFunction
from ppotune.run import defaults
from ppotune.run.components import RunComponents
from ppotune.run.images import with_processor
from ppotune.run.listeners import Callbacks
from ppotune.run.optimizers import run_optimizer, run_schedule, settle_value_model
from ppotune.run.policy import (
    check_loading,
    load_policy,
    load_reference,
    load_value_model,
    tokenizer_for,
)
from ppotune.run.settings import OF_SCORES, REWARDS, RunSettings, require_essentials
from ppotune.run.stop_tokens import stop_at_end_of_turn
from ppotune.run.teacher import Teacher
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
    if given["ref_model"] is not None and not settings.has_reference:
        raise InputError(
            "ref_model would lie idle: use_reference=False or init_kl_coef=0 turns the reference "
            "off. Leave it out, or set use_reference=True."
        )
    callbacks = Callbacks.load(given["callbacks"], comm)
    parts = load_sampling_components(settings, comm, objects, has_begun=has_begun)
    if parts.teacher and parts.teacher.is_the_reward:
        defaults.settle_for_teacher_alone(settings, has_reference=given["ref_model"] is not None)
        # The teacher reaches the advantages token by token, so its score is for the log alone.
        parts = replace(parts, transform_scores=lambda scores: [0 * each for each in scores])
    elif parts.teacher is None and "teacher_coef" in settings.changed:
        raise InputError("teacher_coef has no effect without teacher_model. Give both, or neither.")
    has_value_model = given["value_model"] is not None
    defaults.settle_estimator(settings, is_chat=parts.is_chat, has_value_model=has_value_model)
    _mention_idle_settings(settings)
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
    *,
    has_begun: bool = False,
    is_trainable: bool = True,
) -> RunComponents:
    """The components that sampling and scoring need. If nothing trains, both sets are one."""
    given: dict[str, Any] = vars(settings) | {"reward": None} | objects
    check_loading(given["model"], settings)
    if settings.eval_samples_per_prompt > 1 and not settings.eval_options.get("do_sample", True):
        warn("Greedy responses to a prompt are all alike, so one sample a prompt would do.")
    environments = _environments(settings, given, comm.world_size)
    reads = environments.reads if environments and environments.has_instances else None
    facts = {"is_strict": not has_begun, "reads_images": settings.has_images or not has_begun}
    reader = RowReader.of(settings, environment_reads=reads, **facts)
    tokenizer = cache(partial(tokenizer_for, given["model"], given["tokenizer"], settings))
    prompts, eval_prompts = load_prompt_sets(
        given["prompts"],
        given["eval_prompts"],
        reader,
        eval_size=settings.eval_size,
        seed=settings.seed,
        encoding=settings.encoding,
        by_row=settings.hold_out == "rows",
        needs_template=partial(_needs_template, tokenizer) if settings.chat is None else None,
    )
    settings.chat = prompts.reader.chat
    defaults.settle_run_length(settings, len(prompts), is_stream=bool(prompts.stream))
    if not is_trainable:
        prompts = eval_prompts = _whole(eval_prompts or prompts)
    columns = prompts.columns
    metric_fn = given["metric_fn"]
    if metric_fn is not None:
        if eval_prompts is None:
            raise InputError("metric_fn runs at evaluation, which eval_size=0 turns off. Drop one.")
        metric_fn = load_function(metric_fn) if isinstance(metric_fn, str) else metric_fn
        offered = columns | eval_prompts.columns
        metric_fn = UserFunction(metric_fn, "metric_fn", offered, settings.keep_special_tokens)
    check_chats(prompts, eval_prompts, tokenizer)
    if environments:
        check_episodes(environments, [*filter(None, (prompts, eval_prompts))], tokenizer)
    scores_here = comm.is_main or not settings.reward_on_main
    reward, teacher_alone = None, _is_teacher_alone(given, settings.changed, environments)
    if scores_here and not teacher_alone:
        config = RewardConfig.of(settings)
        reward = Reward.build(given["reward"], config, columns, environments=environments)
        if eval_prompts and reader.is_strict:
            _require_same_columns(prompts, eval_prompts, reward)

    set_seed(settings.seed)
    policy = load_policy(given["model"], settings, given["peft_config"], is_trainable=is_trainable)
    first = prompts.examples[0].content
    is_chat = not isinstance(first, str) or is_rendered(tokenizer(), first)
    is_chat |= bool(environments and tokenizer().chat_template)
    defaults.settle_response_length(
        settings, is_chat=is_chat, context=context_length(policy.pretrained_model)
    )
    teacher = None
    if given["teacher_model"] is not None:
        loading = given["teacher_model"], settings, policy, tokenizer()
        teacher = Teacher.load(*loading, is_the_reward=teacher_alone)
    parts = RunComponents(
        settings=settings,
        policy=policy,
        tokenizer=tokenizer(),
        prompts=prompts,
        eval_prompts=eval_prompts,
        reward=reward,
        metric_fn=metric_fn,
        teacher=teacher,
        environments=environments,
        is_chat=is_chat,
        sources=tuple(objects.values()),
    )
    parts = with_processor(parts, given["tokenizer"], given["model"])
    settings.has_images = parts.image_tokenizer is not None
    stop_at_end_of_turn(parts)
    return parts


def _is_teacher_alone(
    given: dict[str, Any], changed: set[str], environments: Environments | None
) -> bool:
    """Every rank must know, also those that build no reward."""
    is_paid = given["reward"] is not None or any(each.gives_rewards for each in environments or ())
    if given["teacher_model"] is None or is_paid or changed.intersection(REWARDS):
        return False
    for name in sorted(changed.intersection(OF_SCORES)):
        raise InputError(f"{name} has no effect with a teacher alone. Add a reward, or drop it.")
    return True


def _needs_template(tokenizer: Callable[[], Any], text: str) -> bool:
    # A tokenizer that does not load raises again later, after the checks that need none.
    with suppress(InputError):
        return bool(tokenizer().chat_template) and not is_rendered(tokenizer(), text)
    return False


def _whole(prompts: PromptSet) -> PromptSet:
    if prompts.stream:
        raise InputError(
            f"prompts is a stream that has not ended after {len(prompts):,} rows, and evaluation "
            "takes all. Give a list, such as list(dataset.take(5000))."
        )
    return prompts


def _require_same_columns(prompts: PromptSet, eval_prompts: PromptSet, reward: Reward) -> None:
    """Raise if a reward would get None in evaluations for a column that it has in training."""
    others = sorted(map(str, eval_prompts.columns - prompts.columns))
    for column in sorted(map(str, prompts.columns - eval_prompts.columns)):
        for name, function in reward.functions.items():
            if function.reads(column):
                raise InputError(
                    f"eval_prompts has no column {column}, which the reward {name} gets from the "
                    f"training prompts. Add it{f', or rename {others[0]}' if others else ''}."
                )


def _environments(settings: RunSettings, given: dict[str, Any], ranks: int) -> Environments | None:
    environments = Environments.build(given["tools"], given["environment_factory"], given["env"])
    if environments is None:
        for name in ("max_turns", "max_episode_tokens", "max_observation_chars", "tool_timeout"):
            if name in settings.changed:
                raise InputError(f"{name} has no effect without tools, environment_factory or env.")
    elif environments.has_instances and settings.reward_on_main and ranks > 1:
        warn("With reward_on_main, rewards get None for the environments of other ranks.")
    return environments


def check_episodes(
    environments: Environments, prompt_sets: list[PromptSet], tokenizer: Callable[[], Any]
) -> None:
    for prompts in prompt_sets:
        environments.check_rows(prompts)
    first = prompt_sets[0].examples[0].content
    said = first if isinstance(first, str) else " ".join(texts_of(first))
    for each in (each for each in environments if each.schemas):
        ChatFormat(ChatRenderer(tokenizer()), (), {"tools": each.schemas}).check(said)


def _mention_idle_settings(settings: RunSettings) -> None:
    if settings.critic_warmup_steps >= settings.length:
        warn(
            f"critic_warmup_steps ({settings.critic_warmup_steps}) covers the whole run of "
            f"{settings.length} iterations, so the policy will not train. Lower it."
        )
    if settings.resume:
        return
    if "hold_out" in settings.changed and settings.eval_prompts:
        warn("hold_out has no effect beside eval_prompts. Leave it out.")
    if settings.allow_changed_inputs:
        warn("allow_changed_inputs has no effect without resume. Leave it out.")
    for text in settings.stop_sequences:
        if "\\n" in text:
            warn(
                f"The stop sequence {text} holds a backslash and an n, not a line break. If you "
                'mean one, write it in YAML or Python between plain double quotes: "\\n".'
            )
