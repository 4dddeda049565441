"""Starts this process's runtime, and an engine on it, from flat settings."""

from typing import Any

from ppotune.config import PPOConfig
from ppotune.distributed.runtime import Runtime
from ppotune.errors import InputError, warn
from ppotune.training.engine import Engine

_SAME_ON_ALL_RANKS = ("batch_size", "backward_batch_size", "ppo_epochs")


def start_runtime(config: PPOConfig, trackers: list[Any] | None = None) -> Runtime:
    """Connect to the other ranks, and write the shared seed and the world size into `config`."""
    config.check_each_field()
    options = {"log_with": trackers or None} | config.accelerator_kwargs
    runtime = Runtime(options, config.project_kwargs)
    own = {name: getattr(config, name) for name in _SAME_ON_ALL_RANKS}
    own["advantage_estimator"] = config.estimator_name
    (seed, first), *others = runtime.comm.all_gather("building a trainer", (config.seed, own))
    for name in own:
        if any(other[name] != first[name] for _, other in others):
            raise InputError(f"The processes differ in {name}. Give all of them the same settings.")
    # All ranks must shuffle alike. Each derives a seed of its own from this one for sampling.
    config.seed, config.world_size = seed, runtime.comm.world_size
    config.gradient_checkpointing |= runtime.wants_checkpointing
    return runtime


def build_engine(config: PPOConfig, runtime: Runtime, model: Any, **others: Any) -> Engine:
    """Check `config` and build the engine. `others` are passed on to `Engine`."""
    config.check()
    for sentence in config.idle_settings():
        warn(sentence)
    config.gradient_checkpointing |= getattr(model, "wants_gradient_checkpointing", False)
    engine = Engine(config.engine_config(), runtime, model, **others)
    config.is_peft_model = engine.model.is_peft_model
    config.is_encoder_decoder = engine.model.is_encoder_decoder
    return engine
