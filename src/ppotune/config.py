"""The settings of PPO and their checks. Imports no torch, so the command line can read it."""

import copy
import math
import sys
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from ppotune.errors import InputError
from ppotune.validation import (
    POSITIVE,
    Count,
    Fraction,
    Limit,
    Options,
    Positive,
    Seed,
    Switch,
    Weight,
    Whole,
    check_fields,
    one_of,
)

KLPenalty = Literal["kl", "abs", "mse", "k3", "full"]
AdvantageEstimator = Literal["gae", "grpo", "rloo", "reinforce++"]
PolicyLoss = Literal["ppo", "gspo", "cispo"]
LossAveraging = Literal["token", "sequence", "constant"]
NF4: dict[str, Any] = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
"""What `load_in_4bit` means, as in the QLoRA paper."""
FP4: dict[str, Any] = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}
"""What it means to transformers, and so in what ppotune stored up to 0.2."""
_LARGEST_DEFAULT_MINI_BATCH = 128
_DEFAULT_LOSS_LENGTH = 256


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


# Stored settings may name these, whose code is gone.
_FAST_PATH_NAMES = [*FastPath, "tiled_attention", "packed_prefill"]
_NEED_A_CRITIC = ("critic_warmup_steps", "value_learning_rate", "num_value_layers")
_READ_BY = {
    "lam": ("gae",),
    "vf_coef": ("gae",),
    "cliprange_value": ("gae",),
    "gamma": ("gae", "reinforce++"),
    "whiten_rewards": ("gae", "reinforce++"),
    "scale_by_group_std": ("grpo",),
}


def _script_name() -> str:
    return Path(sys.argv[0]).stem if sys.argv else ""


@dataclass(kw_only=True)
class PPOConfig:
    """The settings of a `PPOTrainer`."""

    batch_size: Count = 128
    """Rows in one PPO step, on each process."""
    mini_batch_size: Count | None = None
    """Rows in one optimizer update, before accumulation. Unset: the largest size up to 128 that
    fits the batch evenly."""
    gradient_accumulation_steps: Count = 1
    """Minibatches in one optimizer update."""
    ppo_epochs: Count = 4
    """Passes over each batch."""
    forward_batch_size: Count | None = None
    """The old name of mini_batch_size."""
    steps: Annotated[int, POSITIVE] = 20000
    """Rows to train on in all."""

    learning_rate: Weight = 1.41e-5
    """The rate of the default optimizer, Adam."""
    advantage_estimator: AdvantageEstimator = "gae"
    """gae trains a critic. grpo and rloo compare responses to the same prompt, and reinforce++
    compares across the batch."""
    scale_by_group_std: Switch = True
    """Under grpo, divide each advantage by its group's standard deviation."""
    gamma: Fraction = 1.0
    """The discount for each token."""
    lam: Fraction = 0.95
    """The lambda of generalised advantage estimation."""
    policy_loss: PolicyLoss = "ppo"
    """ppo clips each token's probability ratio, and gspo one ratio for the response. cispo caps the
    ratio and uses it as a weight, so every token keeps a gradient."""
    cliprange: Limit = 0.2
    """How far a token's probability ratio may move from 1 and still earn."""
    cliprange_high: Limit | None = None
    """The same for ratios above 1. Unset: cliprange."""
    cliprange_value: Limit = 0.2
    """How far a value may move from its old estimate and still earn."""
    vf_coef: Weight = 0.1
    """The weight of the value loss."""
    entropy_coef: Weight = 0.0
    """The weight of a bonus for the policy's entropy."""
    router_aux_loss_coef: Weight | None = None
    """The weight of the loss that balances a mixture of experts. Unset: the model's own, if its
    config asks for router logits."""
    loss_averaging: LossAveraging = "token"
    """What counts equally in the loss: each token, or each response. constant divides each
    response's sum by loss_length, as Dr. GRPO does."""
    loss_length: Count | None = None
    """The divisor of loss_averaging constant. Unset: max_new_tokens, or 256 in your own loop."""
    max_importance_weight: Limit = 2.0
    """The most that a token may weigh when step is given sampling_logprobs."""
    max_grad_norm: Limit | None = None
    """Clip the gradient of every update to this norm."""
    ratio_threshold: Limit = 10.0
    """Skip an update whose mean probability ratio is above this. Under a steered rate, a token
    whose ratio is clipped out of the loss counts as 1."""
    whiten_rewards: Switch = False
    """Scale the per-token rewards to unit variance, keeping their mean."""
    temperature: Positive | None = None
    """The temperature to sample at where a call names none, and to score responses at that were
    sampled elsewhere."""

    critic_warmup_steps: Whole = 0
    """Steps at the start in which only the critic trains."""
    value_learning_rate: Positive | None = None
    """The rate of the critic's own weights. Unset: learning_rate, but a run chooses one for a
    standardised value head, and for a value_model if learning_rate is unset too."""
    num_value_layers: Whole = 0
    """Give the critic its own copy of this many top blocks."""

    use_reference: Switch | None = None
    """Build the reference and measure KL against it. False needs an init_kl_coef of 0. Unset: in a
    run, unless that is 0, and in your own loop always."""
    adap_kl_ctrl: Switch = True
    """Steer the KL coefficient so that KL approaches target."""
    init_kl_coef: Weight = 0.2
    """The KL coefficient at the start."""
    kl_penalty: KLPenalty = "kl"
    """The penalty for each token: the log-ratio to the reference, its size, half its square, the
    k3 estimator, or the exact KL over the vocabulary."""
    kl_in_loss: Switch | None = None
    """Add the penalty to the loss instead of taking it off the reward. Unset: only under grpo."""
    target: Positive = 6.0
    """The KL of a response that the adaptive controller aims at."""
    horizon: Positive = 10000.0
    """Rows over which the adaptive controller moves the coefficient by about a fifth."""
    early_stopping: Switch = False
    """End a step's epochs once KL from the old policy is above 1.5 times target_kl."""
    target_kl: Limit = 1.0
    """The KL of a token that early stopping allows."""

    use_score_scaling: Switch = False
    """Divide scores by their running standard deviation."""
    use_score_norm: Switch = False
    """With use_score_scaling, subtract the running mean too."""
    score_clip: Limit | None = None
    """Clamp scores to plus or minus this, after scaling."""

    token_budget: Count | None = None
    """Tokens in one forward pass: it sets peak memory and leaves the update as it is. Unset: 768
    on a CPU, and on a GPU what keeps it busy and fits its free memory."""
    gradient_checkpointing: Switch = False
    """Recompute each block in the backward pass instead of keeping its activations. It comes
    on by itself for rows that would not fit otherwise."""
    optimize_device_cache: Switch = False
    """Hand cached device memory back after each step."""
    optimize_cuda_cache: bool | None = None
    """The old name of optimize_device_cache."""
    fast_paths: Switch = True
    """Use every optimisation that passes its probe on this model."""
    disabled_fast_paths: list[Annotated[str, one_of(_FAST_PATH_NAMES)]] = field(
        default_factory=list
    )
    """Names of single optimisations to leave off."""
    torch_compile: Switch | None = None
    """Compile the model's blocks, its head and the choice of tokens. Unset: on a GPU, if the run is
    long enough to repay the minute that it takes."""

    log_with: str | None = None
    """An accelerate tracker, such as tensorboard or wandb."""
    tracker_project_name: str = "ppotune"
    """The project that the tracker files the run under."""
    tracker_kwargs: Options = field(default_factory=dict)
    """Options for starting each tracker, by tracker name."""
    project_kwargs: Options = field(default_factory=dict)
    """Options of accelerate's ProjectConfiguration, such as logging_dir."""
    accelerator_kwargs: Options = field(default_factory=dict)
    """Options of accelerate's Accelerator."""
    exp_name: str = field(default_factory=_script_name)
    """The experiment's name, logged with the settings."""
    task_name: str | None = None
    """The task's name, logged with the settings."""

    push_to_hub_if_best_kwargs: Options = field(default_factory=dict)
    """Push to the Hub with these options whenever the mean score is the best so far."""
    compare_steps: Count = 1
    """Steps between those comparisons."""

    seed: Seed = 0
    """Seeds Python, NumPy and torch when the trainer is built."""
    model_name: str | None = "gpt2"
    """For a script's own use."""
    query_dataset: str | None = "imdb"
    """For a script's own use."""
    reward_model: str | None = "sentiment-analysis:lvwerra/distilbert-imdb"
    """For a script's own use."""
    dataset_num_proc: int | None = None
    """For a script's own use."""
    remove_unused_columns: bool = True
    """For a script's own use. The trainer's loader keeps every column."""

    # The trainer fills these in.
    world_size: int = field(default=1, init=False)
    is_peft_model: bool | None = field(default=None, init=False)
    is_encoder_decoder: bool | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.check_each_field()
        if self.forward_batch_size is not None:
            if self.mini_batch_size not in (None, self.forward_batch_size):
                raise InputError(
                    "forward_batch_size is the old name of mini_batch_size, and the two differ. "
                    "Give mini_batch_size alone."
                )
            self.mini_batch_size = self.forward_batch_size
        if self.optimize_cuda_cache:
            self.optimize_device_cache = True
        if self.mini_batch_size is None:
            self.mini_batch_size = self._default_mini_batch_size()
        if self.batch_size % self.backward_batch_size:
            raise InputError(
                f"batch_size ({self.batch_size}) must be a multiple of mini_batch_size "
                f"({self.mini_batch_size}) times gradient_accumulation_steps "
                f"({self.gradient_accumulation_steps}). Change one of the three."
            )
        self.check()

    def check(self) -> None:
        """Raise if a setting is out of range. Scripts set fields late, so the trainer calls it."""
        self.check_each_field()
        self.check_horizon(self.global_batch_size)
        if self.use_score_norm and not self.use_score_scaling:
            raise InputError(
                "use_score_norm works only with use_score_scaling. Turn that on, or this off."
            )
        if self.kl_in_loss and self.kl_penalty == "full":
            raise InputError('kl_in_loss needs a sampled penalty, not "full". Use kl_penalty="k3".')
        self.check_kl_coef(self.init_kl_coef, "init_kl_coef")
        for name in _NEED_A_CRITIC:
            if getattr(self, name) and not self.has_critic:
                raise InputError(
                    f'{name} needs a critic, and advantage_estimator="{self.advantage_estimator}" '
                    'has none. Leave it out, or use "gae".'
                )

    def idle_settings(self) -> list[str]:
        """A sentence on the settings that were changed, but have no effect beside the others."""
        names = (*_READ_BY, "target_kl", "cliprange")
        changed = {name for name in names if getattr(self, name) != getattr(type(self), name)}
        estimator, sentences = self.advantage_estimator, []
        if unread := [n for n in _READ_BY if n in changed and estimator not in _READ_BY[n]]:
            sentences.append(
                f'advantage_estimator="{estimator}" does not use {", ".join(unread)}. Leave those '
                "at their defaults."
            )
        if "target_kl" in changed and not self.early_stopping:
            sentences.append(
                "target_kl has no effect without early_stopping=True. The KL that the adaptive "
                "controller aims at is named target."
            )
        if "cliprange" in changed and self.policy_loss == "cispo" and self.cliprange_high:
            sentences.append('Under policy_loss="cispo", cliprange_high alone has an effect.')
        if self.loss_length and self.loss_averaging != "constant":
            sentences.append('loss_length has no effect without loss_averaging="constant".')
        return sentences

    def check_each_field(self) -> None:
        """The checks that hold for a field whatever the others are."""
        check_fields(self)

    def check_kl_coef(self, value: float, name: str) -> None:
        if value and not self.has_reference:
            raise InputError(
                f"{name} is {value:g}, and without a reference there is no KL for it to weigh. "
                "Set it to 0, or use_reference to True."
            )

    def check_horizon(self, rows: int) -> None:
        """Raise if one step on this many rows could take the KL coefficient to zero or below."""
        if self.adap_kl_ctrl and self.horizon <= 0.2 * rows:
            raise InputError(
                f"horizon ({self.horizon:g}) is so short that a step on {rows} rows could make "
                f"the KL coefficient negative. Set it above {0.2 * rows:g}."
            )

    def _default_mini_batch_size(self) -> int:
        rows = max(1, self.batch_size // self.gradient_accumulation_steps)
        return max(size for size in range(1, _LARGEST_DEFAULT_MINI_BATCH + 1) if rows % size == 0)

    @property
    def wanted_paths(self) -> frozenset[FastPath]:
        return frozenset(
            p for p in FastPath if self.fast_paths and p not in self.disabled_fast_paths
        )

    @property
    def clip_range(self) -> tuple[float, float]:
        """How far below and above 1 a probability ratio may move."""
        return self.cliprange, self.cliprange_high or self.cliprange

    @property
    def constant_length(self) -> int:
        """What `loss_averaging="constant"` divides by."""
        return self.loss_length or _DEFAULT_LOSS_LENGTH

    @property
    def has_critic(self) -> bool:
        return self.advantage_estimator == "gae"

    @property
    def steers_rate(self) -> bool:
        """Only a run can be left without a rate."""
        return self.learning_rate is None

    @property
    def standardises_value_head(self) -> bool:
        return False

    @property
    def has_reference(self) -> bool:
        return self.use_reference is None or bool(self.use_reference)

    @property
    def compares_in_groups(self) -> bool:
        return self.advantage_estimator in ("grpo", "rloo")

    @property
    def penalises_in_loss(self) -> bool:
        if not self.has_reference:
            return False
        if self.kl_in_loss is not None:
            return self.kl_in_loss
        # In the reward, the group's deviation would blow KL up wherever scores are equal.
        return self.advantage_estimator == "grpo" and self.kl_penalty != "full"

    @property
    def backward_batch_size(self) -> int:
        """Rows in one optimizer update."""
        size = self.mini_batch_size or self._default_mini_batch_size()
        return size * self.gradient_accumulation_steps

    @property
    def total_ppo_epochs(self) -> int:
        """PPO steps that it takes to see `steps` rows."""
        return math.ceil(self.steps / self.batch_size)

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def global_backward_batch_size(self) -> int:
        return self.backward_batch_size * self.world_size

    def to_dict(self) -> dict[str, Any]:
        """The settings, such that `PPOConfig(**config.to_dict())` has the same ones."""
        return {f.name: copy.copy(getattr(self, f.name)) for f in fields(self) if f.init}
