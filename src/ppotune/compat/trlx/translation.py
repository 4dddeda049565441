"""From a trlX config to the settings of a run. Each field takes effect or is refused by name."""

import math
import netrc
import os
from collections.abc import Sequence
from dataclasses import fields
from importlib.util import find_spec
from typing import Any, Literal
from urllib.parse import urlsplit

import torch

from ppotune.compat.trlx.configs import PPOConfig, TrainConfig, TRLConfig, require_ppo
from ppotune.errors import InputError, warn
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import build_settings, require_known
from ppotune.validation import Count, Positive, check_value

_OPTIMIZERS = {
    "adam": "adam",
    "adamw": "adamw",
    "adam_8bit_bnb": "adam_8bit",
    "adamw_8bit_bnb": "adamw_8bit",
    "sgd": "sgd",
}
_SCHEDULERS = {
    "cosine_annealing": torch.optim.lr_scheduler.CosineAnnealingLR,
    "linear": torch.optim.lr_scheduler.LinearLR,
}
_TORCH_DEFAULT_RATE = 1e-3
_FROM_TRAINER_KWARGS = (
    "overwrite",
    "resume",
    "allow_changed_inputs",
    "checkpoint_minutes",
    "progress",
    "keep_checkpoints",
    "token_budget",
    "max_grad_norm",
    "gradient_checkpointing",
    "fast_paths",
    "disabled_fast_paths",
    "torch_compile",
    "unfinished_penalty",
)


def run_settings(config: TRLConfig, stop_sequences: Sequence[str]) -> RunSettings:
    _check(config)
    train, method = config.train, config.method
    sampling = dict(method.gen_experience_kwargs or method.gen_kwargs)
    new_tokens = sampling.pop("max_new_tokens", None) or method.gen_kwargs["max_new_tokens"]
    if sampling.pop("max_length", None):
        warn("method.gen_kwargs.max_length has no effect beside max_new_tokens. Leave it out.")
    longest = max(new_tokens, method.gen_kwargs["max_new_tokens"])
    if train.seq_length <= longest:
        raise InputError(
            f"train.seq_length ({train.seq_length}) leaves no room for a prompt beside "
            f"max_new_tokens ({longest}). Raise it."
        )
    optimizer_kwargs = dict(config.optimizer.kwargs)
    updates = train.epochs * method.ppo_epochs * math.ceil(method.num_rollouts / train.batch_size)
    unfrozen = config.model.num_layers_unfrozen
    values = {
        "model": config.model.model_path if isinstance(config.model.model_path, str) else None,
        "output_dir": os.fspath(train.checkpoint_dir),
        "seed": train.seed,
        "iterations": min(int(train.total_steps), updates),
        "eval_every": train.eval_interval,
        "checkpoint_every": train.checkpoint_interval,
        "keep_checkpoints": None,
        "keep_best": train.save_best,
        "batch_size": method.num_rollouts,
        "max_new_tokens": new_tokens,
        "generation_kwargs": sampling | {"batch_size": method.chunk_size},
        "stop_sequences": [stop_sequences]
        if isinstance(stop_sequences, str)
        else list(stop_sequences),
        "max_prompt_tokens": train.seq_length - longest,
        "truncation_side": config.tokenizer.truncation_side,
        "num_layers_unfrozen": None if unfrozen == -1 else unfrozen,
        "optimizer": _OPTIMIZERS[config.optimizer.name.lower()],
        "learning_rate": optimizer_kwargs.pop("lr", _TORCH_DEFAULT_RATE),
        "optimizer_kwargs": optimizer_kwargs,
        "use_score_scaling": method.scale_reward == "running",
        "use_score_norm": False,
        "num_value_layers": method.num_value_layers_unfrozen,
        "reward_on_main": True,
        # trlX never skips an update.
        "ratio_threshold": math.inf,
        # trlX always measures KL, and has no load-balancing loss for MoE models.
        "use_reference": True,
        "model_class": "causal_lm",
        "chat": False,
        "advantage_estimator": "gae",
        "router_aux_loss_coef": 0.0,
        "standardise_value_head": False,
    }
    same = ("ppo_epochs", "init_kl_coef", "gamma", "lam", "cliprange", "cliprange_value", "vf_coef")
    values |= {name: getattr(method, name) for name in same}
    settings = build_settings(values | _controller(method) | _tracker(train) | train.trainer_kwargs)
    # Set after validation, which would refuse the smaller last mini-batch that trlX allows.
    settings.mini_batch_size = min(train.batch_size, method.num_rollouts)
    return settings


def _check(config: TRLConfig) -> None:
    require_ppo(config.method.name)
    for name, section in vars(config).items():
        require_known(vars(section), [f.name for f in fields(section)], f"config.{name} has")
    train, method = config.train, config.method
    if (train.trainer, train.pipeline) != ("AcceleratePPOTrainer", "PromptPipeline"):
        raise InputError(
            f"train.trainer is {train.trainer!r} and train.pipeline {train.pipeline!r}, but only "
            'PPO runs on ppotune\'s engine. Use "AcceleratePPOTrainer" and "PromptPipeline".'
        )
    require_known(train.trainer_kwargs, list(_FROM_TRAINER_KWARGS), "train.trainer_kwargs has")
    for name in ("seq_length", "epochs", "batch_size", "checkpoint_interval", "eval_interval"):
        check_value(f"train.{name}", getattr(train, name), Count)
    for name in ("num_rollouts", "chunk_size", "ppo_epochs"):
        check_value(f"method.{name}", getattr(method, name), Count)
    check_value("train.total_steps", train.total_steps, Positive)
    check_value("train.minibatch_size", train.minibatch_size, Count | None)
    check_value("method.gen_kwargs.max_new_tokens", method.gen_kwargs.get("max_new_tokens"), Count)
    check_value("method.ref_std", method.ref_std, Positive | None)
    check_value("method.cliprange_reward", method.cliprange_reward or None, Positive | None)
    check_value("optimizer.name", config.optimizer.name.lower(), Literal[*_OPTIMIZERS])
    check_value("scheduler.name", config.scheduler.name.lower(), Literal[*_SCHEDULERS])
    check_value("model.model_arch_type", config.model.model_arch_type, Literal["causal", "seq2seq"])
    check_value("tokenizer.padding_side", config.tokenizer.padding_side, Literal["left", "right"])
    for name, value in (method.gen_kwargs | (method.gen_experience_kwargs or {})).items():
        if isinstance(value, list) and name in ("temperature", "top_k", "top_p", "beta"):
            raise InputError(f"method.gen_kwargs.{name} is a list of values to sweep. Give one.")
    if method.ref_mean is not None:
        warn("method.ref_mean has no effect on training, here or in trlX: scores are not centred.")


def _controller(method: PPOConfig) -> dict[str, Any]:
    if method.target is None:
        # The horizon is unused, but a stored run has this one, and must find it again.
        return {"adap_kl_ctrl": False, "horizon": 2000.0}
    check_value("With a target, method.horizon", method.horizon, Positive)
    return {"target": method.target, "horizon": method.horizon}


def _tracker(train: TrainConfig) -> dict[str, Any]:
    if train.tracker is None:
        return {}
    if train.tracker == "wandb" and (obstacle := _obstacle_to_wandb()):
        warn(f"wandb is {obstacle}, so this run logs to {train.checkpoint_dir} alone.")
        return {}
    run = {
        "name": train.run_name,
        "entity": train.entity_name,
        "group": train.group_name,
        "tags": train.tags,
        "dir": train.logging_dir,
    }
    return {
        "log_with": train.tracker,
        "tracker_project_name": train.project_name,
        "exp_name": train.run_name or train.project_name,
        "tracker_kwargs": {"wandb": {name: value for name, value in run.items() if value}},
        "project_kwargs": {"logging_dir": os.fspath(train.logging_dir or train.checkpoint_dir)},
    }


def _obstacle_to_wandb() -> str | None:
    spec = find_spec("wandb")
    # A wandb/ log folder in the working directory looks like a namespace package.
    if spec is None or spec.origin is None:
        return "not installed"
    if os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        return None
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        stored = netrc.netrc(os.environ.get("NETRC")).authenticators(host)
    except (OSError, netrc.NetrcParseError):
        stored = None
    has_key = stored or {"WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"} & os.environ.keys()
    return None if has_key else "logged out"


def scheduler(config: TRLConfig, optimizer: torch.optim.Optimizer) -> Any:
    try:
        return _SCHEDULERS[config.scheduler.name.lower()](optimizer, **config.scheduler.kwargs)
    except (TypeError, ValueError) as refusal:
        raise InputError(f"scheduler.kwargs were refused: {refusal}") from refusal
