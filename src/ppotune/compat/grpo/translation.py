"""Translates a `GRPOConfig` and its data sets into the settings and the prompts of a run."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import SchedulerType
from transformers.training_args import OptimizerNames

from ppotune.compat.grpo.objectives import GRPO, Objective
from ppotune.config import PPOConfig
from ppotune.data import images
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import Prompt, RowReader
from ppotune.data.sources import is_stream
from ppotune.distributed.runtime import Runtime
from ppotune.engine_config import EngineConfig
from ppotune.envs.environments import Environments
from ppotune.errors import InputError
from ppotune.run.settings import RunSettings

_NO_LIMIT = 2**20
_READ_BY_THE_MODEL = ("prompt", *images.COLUMNS)
_VLLMS_OPTIONS = {
    "stop": "stop_strings",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}


def start_runtime(args: Any) -> Runtime:
    options = {"cpu": args.use_cpu}
    if args.device.type != "cpu" and args.mixed_precision != "no":
        options["mixed_precision"] = args.mixed_precision
    if args.deepspeed:
        options["deepspeed_plugin"] = args.deepspeed_plugin
    return Runtime(options, {})


def loading_options(args: Any, quantization_config: Any) -> dict[str, Any]:
    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    if quantization_config is not None:
        if options.get("quantization_config"):
            raise InputError("model_init_kwargs has a quantization_config too. Give only one.")
        options["quantization_config"] = quantization_config
    if not (args.bf16 or args.fp16 or options.get("dtype") or options.get("torch_dtype")):
        options["dtype"] = torch.float32
    return options


@dataclass(frozen=True)
class Batches:
    """How TRL's generations and steps make up iterations and updates."""

    args: Any

    def __post_init__(self) -> None:
        steps, accumulated = self.args.steps_per_generation, self.args.gradient_accumulation_steps
        rows = self.args.per_device_train_batch_size * self.args.world_size * steps
        if rows != self.args.generation_batch_size or rows % self.args.num_generations:
            raise InputError("A batch size was changed after the config was built. Give it there.")
        if steps % accumulated and (accumulated % steps or self.args.num_iterations > 1):
            raise InputError(
                f"ppotune does not support steps_per_generation={steps} beside "
                f"gradient_accumulation_steps={accumulated}, since an update would mix parts of "
                "generations. Make the first a multiple of the second."
            )

    @property
    def prompts_in_generation(self) -> int:
        return int(self.args.generation_batch_size // self.args.num_generations)

    @property
    def steps_in_iteration(self) -> int:
        return int(max(self.args.steps_per_generation, self.args.gradient_accumulation_steps))

    @property
    def updates_in_iteration(self) -> int:
        steps = self.steps_in_iteration * self.args.num_iterations
        return int(steps // self.args.gradient_accumulation_steps)

    def updates_in_epoch(self, dataset: Any, prompts: PromptSet) -> int:
        args = self.args
        if is_stream(dataset):
            if args.max_steps <= 0:
                raise InputError("train_dataset has no length, so max_steps is needed. Set it.")
            return int(args.max_steps)
        if not (generations := len(prompts) // self.prompts_in_generation):
            raise InputError(
                f"train_dataset has {len(prompts)} rows, and one generation takes "
                f"{self.prompts_in_generation}. Add rows, or lower the batch size."
            )
        steps: int = generations * args.steps_per_generation * args.num_iterations
        return math.ceil(steps / int(args.gradient_accumulation_steps))


class Settings(RunSettings):
    def check(self) -> None:
        # A run's own rules do not apply: in TRL, a group may span ranks.
        PPOConfig.check(self)

    def engine_config(self) -> EngineConfig:
        config, objective = super().engine_config(), self.policy_loss
        assert isinstance(objective, Objective)
        return replace(config, loss=replace(config.loss, averaging=objective.token_weights))


def run_settings(objective: Objective, model: Any, updates: int, *, has_episodes: bool) -> Settings:
    args, is_grpo = objective.args, isinstance(objective, GRPO)
    config = model.config.get_text_config()
    router_coef = args.router_aux_loss_coef
    if router_coef is None and hasattr(config, "output_router_logits"):
        router_coef = getattr(config, "router_aux_loss_coef", None)
    settings = Settings(
        output_dir=args.output_dir,
        seed=args.seed,
        iterations=updates,
        batch_size=args.per_device_train_batch_size * Batches(args).steps_in_iteration,
        mini_batch_size=args.per_device_train_batch_size,
        gradient_accumulation_steps=args.gradient_accumulation_steps,
        ppo_epochs=args.num_iterations,
        samples_per_prompt=args.num_generations,
        eval_samples_per_prompt=args.num_generations_eval or args.num_generations,
        learning_rate=args.learning_rate,
        max_grad_norm=args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
        advantage_estimator=objective.estimate,
        policy_loss=objective,
        router_aux_loss_coef=router_coef,
        ratio_threshold=math.inf,
        use_score_scaling=False,
        use_reference=bool(args.beta),
        init_kl_coef=args.beta - getattr(objective, "uncorrected_beta", 0.0),
        adap_kl_ctrl=False,
        kl_penalty="k3" if is_grpo else "kl",
        kl_in_loss=is_grpo,
        max_prompt_tokens=args.max_prompt_length,
        max_new_tokens=args.max_completion_length,
        temperature=args.temperature,
        generation_kwargs=_sampling_options(args),
        chat=False,
        reward_retries=0,
        torch_compile=args.torch_compile or None,
        checkpoint_minutes=0,
        keep_checkpoints=None,
        allow_changed_inputs=True,
        progress=False,
        **_server_settings(args),
        **(_episode_settings(args) if has_episodes else {}),
    )
    settings.world_size = args.world_size
    return settings


def _sampling_options(args: Any) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("top_p", "min_p", "repetition_penalty")}
    # vLLM turns top-k off with -1.
    options |= {"top_k": max(args.top_k or 0, 0), **(args.generation_kwargs or {})}
    if args.use_vllm:
        # Responses are token ids, so they always include the stop string.
        options.pop("include_stop_str_in_output", None)
        options = {_VLLMS_OPTIONS.get(name, name): value for name, value in options.items()}
    return {name: value for name, value in options.items() if value is not None}


def _episode_settings(args: Any) -> dict[str, Any]:
    rounds = getattr(args, "max_tool_calling_iterations", None)
    turns = _NO_LIMIT if rounds is None else rounds + 1
    return {"max_turns": turns, "max_observation_chars": _NO_LIMIT, "tool_timeout": _NO_LIMIT}


def _server_settings(args: Any) -> dict[str, Any]:
    if not args.use_vllm or args.vllm_mode != "server":
        return {}
    host = "127.0.0.1" if args.vllm_server_host == "0.0.0.0" else args.vllm_server_host
    return {
        "sampler_url": args.vllm_server_base_url or f"http://{host}:{args.vllm_server_port}",
        "sampler_timeout": max(args.vllm_server_timeout, RunSettings.sampler_timeout),
        "max_importance_weight": getattr(args, "vllm_importance_sampling_clip_max", 3) or math.inf,
    }


class _RowReader(RowReader):
    """To TRL, every column but the prompt is the rewards' own, whatever its name."""

    def __call__(self, row: Any, folder: Path = Path()) -> Prompt:
        if not isinstance(row, Mapping) or not ("prompt" in row or self.environment_reads):
            found = f"the columns {list(row)}" if isinstance(row, Mapping) else "no columns"
            raise InputError(f"the row has {found}. Give it a column named prompt.")
        own = {"prompt": [{"role": "user", "content": ""}]}
        # A last turn of the assistant's is the start of the response.
        reader = replace(self, continue_final_message=True)
        prompt = RowReader.__call__(
            reader, own | {n: row[n] for n in _READ_BY_THE_MODEL if n in row}, folder
        )
        if "completions" in row:
            raise InputError("a column is named completions, as the responses are. Rename it.")
        columns = {name: x for name, x in row.items() if name not in ("prompt", "completion_ids")}
        return replace(prompt, columns=columns)


def has_images(dataset: Any) -> bool:
    """Judged by its columns and its first row, unless looking would use that up."""
    if dataset is None or isinstance(dataset, Iterator | str | os.PathLike):
        return False
    with suppress(InputError, OSError, StopIteration):
        first = next(iter(dataset))
        if images.images_in(_RowReader()(first).content):
            return True
        if first.keys() & {*images.COLUMNS} and not is_stream(dataset):
            return any(map(images.listed_images, dataset))
    return False


def row_reader(args: Any, environments: Environments | None) -> RowReader:
    reads = environments.reads if environments and environments.has_instances else None
    return _RowReader(chat_template_kwargs=args.chat_template_kwargs or {}, environment_reads=reads)


def training_prompts(dataset: Any, args: Any, reader: RowReader) -> PromptSet:
    seed = args.seed if args.data_seed is None else args.data_seed
    if is_stream(dataset):
        can_shuffle = args.shuffle_dataset and hasattr(dataset, "shuffle")
        dataset, seed, step = dataset.shuffle(seed=seed) if can_shuffle else dataset, None, 1
    else:
        seed, step = seed if args.shuffle_dataset else None, Batches(args).prompts_in_generation
    prompts = PromptSet.load(dataset, "train_dataset", reader)
    return replace(prompts, order=partial(_order, seed, step))


def _order(seed: int | None, step: int, size: int, _: int, epoch: int) -> Sequence[int]:
    """The order of TRL's sampler, which leaves out the rows that would not fill a generation."""
    order = torch.arange(size)
    if seed is not None:
        generator = torch.Generator().manual_seed(seed)
        for _ in range(epoch + 1):
            order = torch.randperm(size, generator=generator)
    return order[: size - size % step].tolist()


def require_resumable_saves(args: Any, updates: int) -> None:
    """The best model comes back from its checkpoint's state, which is taken between iterations."""
    name = {"steps": "save_steps", "best": "eval_steps"}.get(args.save_strategy)
    every, size = name and getattr(args, name), Batches(args).updates_in_iteration
    if every and (math.ceil(every * updates) if every < 1 else every) % size:
        raise InputError(
            f"With load_best_model_at_end, {name} must be a multiple of the {size} steps that "
            "train on one generation. Change it."
        )


def card_settings(objective: Objective) -> dict[str, Any]:
    args = objective.args
    return {
        "seed": args.seed,
        "advantage_estimator": type(objective).__name__.lower(),
        "policy_loss": getattr(args, "loss_type", "rloo"),
        "samples_per_prompt": args.num_generations,
        "batch_size": args.generation_batch_size,
        "ppo_epochs": args.num_iterations,
        "optimizer": OptimizerNames(args.optim).value,
        "learning_rate": args.learning_rate,
        "schedule": SchedulerType(args.lr_scheduler_type).value,
        "max_new_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "cliprange": args.epsilon,
        "init_kl_coef": args.beta,
    }
