"""`train`: a whole run in one call."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel

from ppotune.launch import start_runtime
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.run.inputs import input_paths
from ppotune.run.logs import Record
from ppotune.run.output_dir import OutputDir
from ppotune.run.policy import peft_settings
from ppotune.run.resume import layered
from ppotune.run.settings import LOADING, RunSettings, require_essentials
from ppotune.run.settings_file import build_settings, names_and_objects
from ppotune.run.setup import load_components
from ppotune.run.start import Run
from ppotune.tracking.reporter import tracker_names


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
    ref_model: Any = None,
    teacher_model: Any = None,
    tokenizer: Any = None,
    peft_config: PeftConfig | dict[str, Any] | None = None,
    callbacks: Sequence[Callable[[Record], Any] | str] | None = None,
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
        ref_model: What KL is measured against, by name or loaded. By default the model itself.
        teacher_model: A model to distil from, by name or loaded. With one, `reward` is optional.
        tokenizer: By default the model's own.
        peft_config: Train this adapter. For a ready-made one, pass `lora=True`.
        callbacks: Each gets an iteration's metrics, and may return True to end the run.
        config: A YAML file of settings, which the arguments override.
        **settings: Any flag of `ppotune train`, and so any field of `PPOConfig`.
    """
    names, objects = names_and_objects(locals())
    if isinstance(peft_config, PeftConfig):
        names["peft_config"] = peft_settings(peft_config)
    elif "peft_config" in objects:
        names["peft_config"] = objects.pop("peft_config")
    # The saved loading options, such as dtype, do not apply to a model that is passed loaded.
    values = layered(names, config, not_resumed=LOADING if "model" in objects else ())
    if isinstance(model, PreTrainedModelWrapper | PeftModel) and "peft_config" not in names:
        values.pop("peft_config", None)
    values = {k: v for k, v in values.items() if k not in objects or k in names}
    return execute(build_settings(values), **objects)


def execute(settings: RunSettings, **objects: Any) -> TrainResult:
    """Train with these settings. `objects` are the arguments given loaded, not by name."""
    given = vars(settings) | objects
    require_essentials(given)
    folder = OutputDir(Path(given["output_dir"]))
    paths = input_paths(settings, objects.values())
    runtime = start_runtime(settings, tracker_names(settings))
    runtime.comm.on_main("the start of a run", lambda: folder.check_early(settings, paths))
    has_begun = settings.resume and bool(folder.checkpoints())
    parts = load_components(settings, runtime.comm, has_begun=has_begun, **objects)
    logs = Run(parts, runtime, folder).train()
    return TrainResult(parts.policy, parts.tokenizer, folder.path, logs.metrics, logs.evaluations)
