"""trlX's PPO interface, running on ppotune's training loop."""

from ppotune.compat.trlx.configs import (
    ModelConfig,
    OptimizerConfig,
    PPOConfig,
    SchedulerConfig,
    TokenizerConfig,
    TrainConfig,
    TRLConfig,
    default_ppo_config,
)
from ppotune.compat.trlx.training import train

__all__ = [
    "ModelConfig",
    "OptimizerConfig",
    "PPOConfig",
    "SchedulerConfig",
    "TRLConfig",
    "TokenizerConfig",
    "TrainConfig",
    "default_ppo_config",
    "train",
]
