"""Fine-tune Hugging Face language models with PPO against any reward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppotune.config import PPOConfig
    from ppotune.core import set_seed
    from ppotune.models.reference import create_reference_model
    from ppotune.models.wrappers import AutoModelForCausalLMWithValueHead, PreTrainedModelWrapper
    from ppotune.trainer.trainer import PPOTrainer

__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "PPOConfig",
    "PPOTrainer",
    "PreTrainedModelWrapper",
    "create_reference_model",
    "set_seed",
]

# Names are imported on first use, since torch takes seconds and `ppotune --help` must not.
_HOMES = {
    "AutoModelForCausalLMWithValueHead": "models.wrappers",
    "PPOConfig": "config",
    "PPOTrainer": "trainer.trainer",
    "PreTrainedModelWrapper": "models.wrappers",
    "create_reference_model": "models.reference",
    "set_seed": "core",
}


def __getattr__(name: str) -> Any:
    if name == "core":
        return import_module("ppotune.core")
    if name not in _HOMES:
        raise AttributeError(f"module 'ppotune' has no attribute {name!r}")
    return getattr(import_module(f"ppotune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
