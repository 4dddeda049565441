"""Fine-tune Hugging Face language models with PPO against any reward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppotune.compat.grpo.config import GRPOConfig, RLOOConfig
    from ppotune.compat.grpo.trainer import GRPOTrainer, RLOOTrainer
    from ppotune.config import PPOConfig
    from ppotune.core import set_seed
    from ppotune.errors import InputError, PPOWarning
    from ppotune.models.reference import create_reference_model
    from ppotune.models.wrappers import (
        SUPPORTED_ARCHITECTURES,
        AutoModelForCausalLMWithValueHead,
        AutoModelForSeq2SeqLMWithValueHead,
        PreTrainedModelWrapper,
    )
    from ppotune.rewards.judge import Judge
    from ppotune.rewards.reward_model import RewardModel
    from ppotune.run.api import TrainResult, train
    from ppotune.run.evaluation.api import evaluate
    from ppotune.trainer import PPOTrainer

__all__ = [
    "SUPPORTED_ARCHITECTURES",
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "GRPOConfig",
    "GRPOTrainer",
    "InputError",
    "Judge",
    "PPOConfig",
    "PPOTrainer",
    "PPOWarning",
    "PreTrainedModelWrapper",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardModel",
    "TrainResult",
    "create_reference_model",
    "evaluate",
    "set_seed",
    "train",
]

# Imported on first use, since torch takes seconds to load and `ppotune --help` must be quick.
_HOMES = {
    "SUPPORTED_ARCHITECTURES": "models.wrappers",
    "AutoModelForCausalLMWithValueHead": "models.wrappers",
    "AutoModelForSeq2SeqLMWithValueHead": "models.wrappers",
    "GRPOConfig": "compat.grpo.config",
    "GRPOTrainer": "compat.grpo.trainer",
    "RLOOConfig": "compat.grpo.config",
    "RLOOTrainer": "compat.grpo.trainer",
    "InputError": "errors",
    "PPOWarning": "errors",
    "TrainResult": "run.api",
    "PPOConfig": "config",
    "PPOTrainer": "trainer",
    "PreTrainedModelWrapper": "models.wrappers",
    "Judge": "rewards.judge",
    "RewardModel": "rewards.reward_model",
    "create_reference_model": "models.reference",
    "evaluate": "run.evaluation.api",
    "set_seed": "core",
    "train": "run.api",
}


def __getattr__(name: str) -> Any:
    if name in ("core", "rewards"):
        return import_module(f"ppotune.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ppotune' has no attribute {name!r}")
    return getattr(import_module(f"ppotune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
