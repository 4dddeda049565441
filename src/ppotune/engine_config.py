"""The engine's configuration, with one small part for each concern.

Users do not build it. `PPOConfig`, the settings of `train` and trlX's config are translated into
it, so it has no defaults, no old aliases and no unset options. It does not import torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from ppotune.errors import InputError

KLPenalty = Literal["kl", "abs", "mse", "k3", "full"]
LossAveraging = Literal["token", "sequence", "constant"]
ModelClass = Literal["checkpoint", "causal_lm"]
OptimizerName = Literal["adam", "adamw", "adam_8bit", "adamw_8bit", "lion", "sgd"]
NF4: dict[str, Any] = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
"""What `load_in_4bit` means, as in the QLoRA paper."""


class FastPath(StrEnum):
    """The optimisations. Each gives the plain path's result up to rounding."""

    BATCHING = "batching"
    PACKING = "packing"
    FLASH_ATTENTION = "flash_attention"
    RESPONSE_HEAD = "response_head"
    CHUNKED_HEAD = "chunked_head"
    FROZEN_TRUNK = "frozen_trunk"
    LEAN_LAST_BLOCK = "lean_last_block"
    CPU_MATMUL = "cpu_products"
    IN_PLACE_GRADIENTS = "in_place_gradients"
    RECOMPUTED_ACTIVATIONS = "recomputed_activations"
    FUSED_ACTIVATIONS = "fused_activations"
    FUSED_ADAPTERS = "fused_adapters"
    DECODE_LOOP = "decode_loop"
    HALF_WEIGHTS = "half_weights"
    GATHERED_WEIGHTS = "gathered_weights"
    DECODE_KERNEL = "decode_kernel"
    CUDA_GRAPHS = "cuda_graphs"
    KEPT_PREFIX = "kept_prefix"
    SAMPLE_REUSE = "sample_reuse"
    SINGLE_PASS = "single_pass"
    ZERO_ADVANTAGE = "zero_advantage"
    FUSED_OPTIMIZER = "fused_optimizer"


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    """What is done to the reward's scores before they become advantages."""

    scale: bool
    """Divide by the running standard deviation."""
    centre: bool
    clip: float | None
    ignores_wild_batches: bool = False
    """Whether the running moments leave out a batch that has a score far beyond all others."""


@dataclass(frozen=True, kw_only=True)
class AdvantageConfig:
    estimator: str | Callable[..., Any]
    """A name in `algorithm.estimators.ESTIMATORS`, or a function with their signature."""
    gamma: float
    lam: float
    whiten_rewards: bool
    scale_by_group_std: bool
    max_importance_weight: float
    teacher_coef: float = 1.0
    """For trajectories that have a teacher's log-probs."""

    @property
    def needs_groups(self) -> bool:
        """Whether a response with no other in its group is an error."""
        return self.estimator in ("grpo", "rloo")


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    policy_loss: str | Callable[..., Any]
    """A name in `algorithm.losses.POLICY_LOSSES`, or a function with their signature."""
    clip_low: float
    clip_high: float
    """How far below and above 1 a probability ratio may move."""
    entropy_coef: float
    router_coef: float | None
    """The weight of a mixture of experts' load-balancing loss. None means the model's own."""
    averaging: LossAveraging | Callable[..., Any]
    """Or a function from a minibatch's mask and row numbers to each token's weight in the loss."""
    length: int
    """The divisor of each response's summed loss when `averaging` is "constant"."""


@dataclass(frozen=True, kw_only=True)
class CriticConfig:
    loss_coef: float
    clip: float
    warmup_steps: int
    """Steps at the start in which only the critic trains."""
    own_layers: int
    """How many of the policy's top blocks the critic gets its own copy of."""
    standardise: bool
    """Whether the value head reads standardised hidden states."""


@dataclass(frozen=True, kw_only=True)
class KLConfig:
    has_reference: bool
    penalty: KLPenalty
    in_loss: bool
    """Whether the penalty is a term of the loss. If not, it is taken off the reward."""
    initial_coef: float
    target: float | None
    """The KL that the adaptive controller aims at. None keeps the coefficient fixed."""
    horizon: float

    def check_coef(self, value: float, name: str) -> None:
        if value and not self.has_reference:
            raise InputError(
                f"{name} is {value:g}, and without a reference there is no KL for it to weigh. "
                "Set it to 0, or use_reference to True."
            )

    def check_horizon(self, rows: int) -> None:
        """Raise if one step on this many rows could take the coefficient to zero or below."""
        if self.initial_coef and self.target is not None and self.horizon <= 0.2 * rows:
            raise InputError(
                f"horizon ({self.horizon:g}) is so short that a step on {rows} rows could make "
                f"the KL coefficient negative. Set it above {0.2 * rows:g}."
            )


@dataclass(frozen=True, kw_only=True)
class UpdateConfig:
    """How a batch is turned into optimizer updates. Sizes are rows on each rank."""

    batch_size: int
    minibatch_size: int
    epochs: int
    target_kl: float | None
    """End the epochs early once the KL per token from the old policy exceeds 1.5 times this."""
    max_grad_norm: float | None
    max_ratio: float
    """Skip an update whose mean probability ratio is above this."""
    max_ratio_ignores_clipped: bool
    """Count a clipped token's ratio as 1 in that mean, since it gives no gradient."""


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: OptimizerName
    learning_rate: float | None
    """None where the caller builds the optimizer."""
    critic_learning_rate: float | None
    options: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class PerformanceConfig:
    """Memory and speed. None of it changes the update beyond rounding."""

    token_budget: int | None
    gradient_checkpointing: bool
    empty_cache: bool
    fast_paths: frozenset[FastPath]
    """The allowed optimisations. Each still has to suit the model and pass its probe."""
    compile: bool | None
    planned_steps: int
    """Decides whether compiling pays, if `compile` is None."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    scores: ScoreConfig
    advantages: AdvantageConfig
    loss: LossConfig
    critic: CriticConfig | None
    kl: KLConfig
    update: UpdateConfig
    optimizer: OptimizerConfig
    performance: PerformanceConfig
    seed: int
