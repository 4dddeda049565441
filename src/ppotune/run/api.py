"""`train`: a whole run in one call."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from peft import PeftConfig

from ppotune.core import set_seed
from ppotune.data.chat_checks import check_chats, mention_plain_text
from ppotune.data.chats import ChatRenderer
from ppotune.data.prompt_set import load_prompt_sets
from ppotune.data.rows import RowReader
from ppotune.distributed.runtime import Runtime
from ppotune.envs.chat_format import ChatFormat
from ppotune.envs.environments import Environment
from ppotune.envs.functions import UserFunction
from ppotune.envs.rewards import Reward, RewardSettings
from ppotune.envs.user_code import load_function, names_function
from ppotune.errors import InputError, warn
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.run.folder import Record, RunFolder
from ppotune.run.inputs import input_paths
from ppotune.run.loop import Run
from ppotune.run.optimizers import choose_rates, named_optimizer, named_schedule
from ppotune.run.plan import Plan
from ppotune.run.policy import load_policy, load_tokenizer, load_value_model
from ppotune.run.resume import resumed_values
from ppotune.run.settings import RunSettings, require_essentials
from ppotune.run.settings_file import build_settings, read_settings


@dataclass(frozen=True)
class TrainResult:
    """What `train` gives back. `metrics` and `evaluations` are the lines of those two logs."""

    model: PreTrainedModelWrapper
    tokenizer: Any
    output_dir: Path
    metrics: list[Record]
    evaluations: list[Record]


def train(
    model: Any = None,
    prompts: Any = None,
    reward: Any = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    eval_prompts: Any = None,
    metric_fn: Callable[..., Any] | str | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Callable[[], Any] | str | None = None,
    env: Callable[[], Any] | str | None = None,
    value_model: Any = None,
    tokenizer: Any = None,
    peft_config: PeftConfig | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> TrainResult:
    """Tune a model against a reward, and leave it in `output_dir` with its logs and a report.

    Args:
        model: A Hub name, a folder or a loaded model.
        prompts: A list, a data set, a stream, a Hub name, or a file, folder or glob.
        reward: A function, a classifier's name or a `RewardModel`. For a sum, a list or a dict of
            those, each alone or in a pair with its weight.
        eval_prompts: Like `prompts`. By default some of those are held out.
        metric_fn: Called like a reward at each evaluation; returns `{name: values}`.
        tools: Typed functions with docstrings, which the model may call.
        environment_factory: A class with `reset(**row)`, whose other public methods are tools,
            apart from an optional `get_reward()`.
        env: A class with `reset(**row)` and `step(response) -> (observation, reward, done)`.
        value_model: A separate critic, by name or loaded.
        tokenizer: By default the model's own.
        peft_config: Train this adapter. For a ready-made one, pass `lora=True`.
        config: A YAML file of settings, which the arguments override.
        **settings: Any flag of `ppotune train`, and so any field of `PPOConfig`.
    """
    sources = {
        "model": model,
        "prompts": prompts,
        "output_dir": output_dir,
        "eval_prompts": eval_prompts,
        "metric_fn": metric_fn,
        "value_model": value_model,
        "tools": tools,
        "environment_factory": environment_factory,
        "env": env,
    }
    # What has a name becomes a setting, so that the saved settings can repeat the run.
    names: dict[str, Any] = {
        k: os.fspath(v) for k, v in sources.items() if isinstance(v, str | os.PathLike)
    }
    listed = [tools] if isinstance(tools, str) else tools
    if isinstance(listed, list | tuple) and all(isinstance(tool, str) for tool in listed):
        names["tools"] = list(listed)
    objects = {k: v for k, v in sources.items() if v is not None and k not in names}
    values = read_settings(config) if config is not None else {}
    values = resumed_values(values | names | settings) | values
    if isinstance(reward, str):
        names |= {"reward": [reward]} if names_function(reward) else {"reward_model": reward}
    elif reward is not None:
        objects["reward"] = reward
    values = {k: v for k, v in values.items() if k not in objects} | names | settings
    return execute(build_settings(values), tokenizer=tokenizer, peft_config=peft_config, **objects)


def execute(settings: RunSettings, **objects: Any) -> TrainResult:
    """Run the settings, with `objects` standing in for what they do not name.

    Everything that is quick to check comes before anything that is slow to load.
    """
    given: dict[str, Any] = (
        vars(settings) | {"reward": None, "tokenizer": None, "peft_config": None} | objects
    )
    require_essentials(given)
    _mention_idle_settings(settings)
    folder = RunFolder(Path(given["output_dir"]), best="best")
    paths = input_paths(settings, objects.values())
    comm = Runtime(settings, trackers=[]).comm
    comm.on_main("the start of a run", lambda: folder.check_early(settings, paths))
    prompts, eval_prompts = load_prompt_sets(
        given["prompts"],
        given["eval_prompts"],
        RowReader.of(settings),
        eval_size=settings.eval_size,
        seed=settings.seed,
        encoding=settings.encoding,
    )
    columns = prompts.columns
    metric_fn = given["metric_fn"]
    if metric_fn is not None:
        if eval_prompts is None:
            raise InputError("metric_fn runs at evaluation, which eval_size=0 turns off. Drop one.")
        metric_fn = load_function(metric_fn) if isinstance(metric_fn, str) else metric_fn
        offered = columns | eval_prompts.columns
        metric_fn = UserFunction(metric_fn, "metric_fn", offered, settings.keep_special_tokens)
    source = given["tokenizer"], given["model"], settings.trust_remote_code
    tokenizer = cache(partial(load_tokenizer, *source))
    has_begun = settings.resume and bool(folder.checkpoints())
    check_chats(prompts, eval_prompts, tokenizer, has_begun=has_begun)
    is_judge = comm.is_main or not settings.reward_on_main
    reward_settings = RewardSettings.of(settings)
    environment = _environment(settings, given, columns, tokenizer, comm.world_size)
    reward = None
    if is_judge:
        reward = Reward.build(given["reward"], reward_settings, columns, environment=environment)

    set_seed(settings.seed)
    policy = load_policy(given["model"], settings, given["peft_config"])
    value_model = load_value_model(given["value_model"], settings)
    choose_rates(settings, policy, value_model)
    optimizer = named_optimizer(settings, policy, value_model)
    plan = Plan(
        settings=settings,
        policy=policy,
        tokenizer=tokenizer(),
        prompts=prompts,
        eval_prompts=eval_prompts,
        reward=reward,
        metric_fn=metric_fn,
        optimizer=optimizer,
        scheduler=named_schedule(settings, optimizer),
        value_model=value_model,
        environment=environment,
        sources=tuple(objects.values()),
    )
    if comm.is_main and environment is None:
        mention_plain_text(prompts, plan.tokenizer)
    run = Run(plan, folder)
    history = run.run()
    return TrainResult(policy, plan.tokenizer, folder.path, history.metrics, history.evaluations)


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
