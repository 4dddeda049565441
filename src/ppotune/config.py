"""`PPOConfig`: TRL's flat settings, and their translation into the engine's configuration.

It does not import torch, so that the command line starts at once.
"""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ppotune.engine_config import (
    AdvantageConfig,
    CriticConfig,
    EngineConfig,
    FastPath,
    KLConfig,
    KLPenalty,
    LossAveraging,
    LossConfig,
    OptimizerConfig,
    PerformanceConfig,
    ScoreConfig,
    UpdateConfig,
)
from ppotune.errors import InputError
from ppotune.user_code.loading import load_function, names_function
from ppotune.validation import (
    Count,
    Fraction,
    Limit,
    Options,
    Positive,
    Seed,
    Weight,
    Whole,
    check_fields,
    check_value,
)

# Argument parsers read the annotations at run time, and cannot parse a callable.
if TYPE_CHECKING:
    NameOrFunction = str | Callable[..., Any]
else:
    NameOrFunction = str

BUILT_IN_FUNCTIONS = {
    "advantage_estimator": ("gae", "grpo", "rloo", "reinforce++"),
    "policy_loss": ("ppo", "gspo", "cispo"),
}
_LARGEST_DEFAULT_MINI_BATCH = 128
_DEFAULT_LOSS_LENGTH = 256
# Scripts put values of other types than the annotated ones into these.
_LOOSELY_TYPED = (
    *BUILT_IN_FUNCTIONS,
    *("steps", "log_with", "tracker_project_name", "exp_name", "task_name", "model_name"),
    *("query_dataset", "reward_model", "dataset_num_proc", "remove_unused_columns"),
)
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
    steps: int = 20000
    """Rows to train on in all."""

    learning_rate: Weight = 1.41e-5
    """The rate of the default optimizer, Adam."""
    advantage_estimator: NameOrFunction = "gae"
    """gae trains a critic. grpo and rloo compare responses to the same prompt, and reinforce++
    compares across the batch. Or your own function, or FILE.py:FUNCTION."""
    scale_by_group_std: bool = True
    """Under grpo, divide each advantage by its group's standard deviation."""
    gamma: Fraction = 1.0
    """The discount for each token."""
    lam: Fraction = 0.95
    """The lambda of generalised advantage estimation."""
    policy_loss: NameOrFunction = "ppo"
    """ppo clips each token's probability ratio, and gspo one ratio for the response. cispo caps the
    ratio and uses it as a weight, so every token keeps a gradient. Or your own function, or
    FILE.py:FUNCTION."""
    cliprange: Limit = 0.2
    """How far a token's probability ratio may move from 1 before it is clipped."""
    cliprange_high: Limit | None = None
    """The same for ratios above 1. Unset: cliprange."""
    cliprange_value: Limit = 0.2
    """How far a value may move from its old estimate before it is clipped."""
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
    whiten_rewards: bool = False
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

    use_reference: bool | None = None
    """Build the reference and measure KL against it. False needs an init_kl_coef of 0. Unset: in a
    run, unless that is 0, and in your own loop always."""
    adap_kl_ctrl: bool = True
    """Steer the KL coefficient so that KL approaches target."""
    init_kl_coef: Weight = 0.2
    """The KL coefficient at the start."""
    kl_penalty: KLPenalty = "kl"
    """The penalty for each token: the log-ratio to the reference, its size, half its square, the
    k3 estimator, or the exact KL over the vocabulary."""
    kl_in_loss: bool | None = None
    """Add the penalty to the loss instead of taking it off the reward. Unset: only under grpo."""
    target: Positive = 6.0
    """The KL of a response that the adaptive controller aims at."""
    horizon: Positive = 10000.0
    """Rows over which the adaptive controller moves the coefficient by about a fifth."""
    early_stopping: bool = False
    """End a step's epochs once KL from the old policy is above 1.5 times target_kl."""
    target_kl: Limit = 1.0
    """The KL of a token that early stopping allows."""

    use_score_scaling: bool = False
    """Divide scores by their running standard deviation."""
    use_score_norm: bool = False
    """With use_score_scaling, subtract the running mean too."""
    score_clip: Limit | None = None
    """Clamp scores to plus or minus this, after scaling."""

    token_budget: Count | None = None
    """Tokens in one forward pass: it sets peak memory and leaves the update as it is. Unset: 768
    on a CPU, and on a GPU what keeps it busy and fits its free memory."""
    gradient_checkpointing: bool = False
    """Recompute each block in the backward pass instead of keeping its activations. It comes
    on by itself for rows that would not fit otherwise."""
    optimize_device_cache: bool = False
    """Hand cached device memory back after each step."""
    optimize_cuda_cache: bool | None = None
    """The old name of optimize_device_cache."""
    fast_paths: bool = True
    """Use every optimisation that passes its probe on this model."""
    disabled_fast_paths: list[str] = field(default_factory=list)
    """Names of single optimisations to leave off."""
    torch_compile: bool | None = None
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
        """Raise if a setting is invalid. The trainer calls this again, as scripts edit fields."""
        self.check_each_field()
        if self.use_score_norm and not self.use_score_scaling:
            raise InputError(
                "use_score_norm works only with use_score_scaling. Turn that on, or this off."
            )
        if self.kl_in_loss and self.kl_penalty == "full":
            raise InputError('kl_in_loss needs a sampled penalty, not "full". Use kl_penalty="k3".')
        kl = self._kl_config()
        kl.check_horizon(self.global_batch_size)
        kl.check_coef(self.init_kl_coef, "init_kl_coef")
        for name in _NEED_A_CRITIC:
            if getattr(self, name) and not self.has_critic:
                raise InputError(
                    f'{name} needs a critic, and advantage_estimator="{self.estimator_name}" '
                    'has none. Leave it out, or use "gae".'
                )

    def idle_settings(self) -> list[str]:
        """A warning for each setting that was given, but has no effect given the other settings."""
        names = (*_READ_BY, "target_kl", "cliprange")
        changed = {name for name in names if getattr(self, name) != getattr(type(self), name)}
        estimator, sentences = self.advantage_estimator, []
        unread = [n for n in _READ_BY if n in changed and estimator not in _READ_BY[n]]
        if unread and estimator in BUILT_IN_FUNCTIONS["advantage_estimator"]:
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
        if unknown := [name for name in self.disabled_fast_paths if name not in [*FastPath]]:
            sentences.append(
                f"disabled_fast_paths names {unknown[0]}, which is no fast path. These exist: "
                f"{', '.join(FastPath)}."
            )
        return sentences

    def check_each_field(self) -> None:
        """Check each field on its own, regardless of the others."""
        check_fields(self, unchecked=_LOOSELY_TYPED)
        check_value("steps", self.steps, Positive)
        for name, choices in BUILT_IN_FUNCTIONS.items():
            value = getattr(self, name)
            is_reference = isinstance(value, str) and names_function(value)
            is_default = value == getattr(type(self), name)
            if not (value in choices or callable(value) or is_reference or is_default):
                raise InputError(
                    f"{name} must be one of {', '.join(choices)}, a function or FILE.py:FUNCTION, "
                    f"but is {value!r}."
                )

    def engine_config(self) -> EngineConfig:
        """These settings as they are now, with everything that was left unset decided."""
        critic = CriticConfig(
            loss_coef=self.vf_coef,
            clip=self.cliprange_value,
            warmup_steps=self.critic_warmup_steps,
            own_layers=self.num_value_layers,
            standardise=False,
        )
        return EngineConfig(
            scores=ScoreConfig(
                scale=self.use_score_scaling, centre=self.use_score_norm, clip=self.score_clip
            ),
            advantages=AdvantageConfig(
                estimator=self._function("advantage_estimator"),
                gamma=self.gamma,
                lam=self.lam,
                whiten_rewards=self.whiten_rewards,
                scale_by_group_std=self.scale_by_group_std,
                max_importance_weight=self.max_importance_weight,
            ),
            loss=LossConfig(
                policy_loss=self._function("policy_loss"),
                clip_low=self.cliprange,
                clip_high=self.cliprange_high or self.cliprange,
                entropy_coef=self.entropy_coef,
                router_coef=self.router_aux_loss_coef,
                averaging=self.loss_averaging,
                length=self.loss_length or _DEFAULT_LOSS_LENGTH,
            ),
            critic=critic if self.has_critic else None,
            kl=self._kl_config(),
            update=UpdateConfig(
                batch_size=self.batch_size,
                minibatch_size=self.backward_batch_size,
                epochs=self.ppo_epochs,
                target_kl=self.target_kl if self.early_stopping else None,
                max_grad_norm=self.max_grad_norm,
                max_ratio=self.ratio_threshold,
                max_ratio_ignores_clipped=False,
            ),
            optimizer=OptimizerConfig(
                name="adam",
                learning_rate=self.learning_rate,
                critic_learning_rate=self.value_learning_rate,
                options={},
            ),
            performance=PerformanceConfig(
                token_budget=self.token_budget,
                gradient_checkpointing=self.gradient_checkpointing,
                empty_cache=bool(self.optimize_device_cache or self.optimize_cuda_cache),
                fast_paths=self.wanted_paths,
                compile=self.torch_compile,
                planned_steps=self.total_ppo_epochs,
            ),
            seed=self.seed,
        )

    def _kl_config(self) -> KLConfig:
        in_loss = self.kl_in_loss
        if in_loss is None:
            # In the reward, GRPO's division by the group's std would blow KL up at equal scores.
            in_loss = self.advantage_estimator == "grpo" and self.kl_penalty != "full"
        return KLConfig(
            has_reference=self.has_reference,
            penalty=self.kl_penalty,
            in_loss=in_loss and self.has_reference,
            initial_coef=self.init_kl_coef,
            target=self.target if self.adap_kl_ctrl else None,
            horizon=self.horizon,
        )

    def _function(self, name: str) -> Any:
        """The estimator or loss. Its file is loaded once, so an edit cannot change a live run."""
        value, loaded = getattr(self, name), vars(self).setdefault("_loaded_functions", {})
        if callable(value) or value in BUILT_IN_FUNCTIONS[name]:
            return value
        if value not in loaded:
            loaded[value] = load_function(value)
        return loaded[value]

    def _default_mini_batch_size(self) -> int:
        rows = max(1, self.batch_size // self.gradient_accumulation_steps)
        return max(size for size in range(1, _LARGEST_DEFAULT_MINI_BATCH + 1) if rows % size == 0)

    @property
    def wanted_paths(self) -> frozenset[FastPath]:
        return frozenset(
            p for p in FastPath if self.fast_paths and p not in self.disabled_fast_paths
        )

    @property
    def estimator_name(self) -> str:
        return function_name(self.advantage_estimator)

    @property
    def has_critic(self) -> bool:
        estimator = self._function("advantage_estimator")
        return bool(getattr(estimator, "needs_critic", estimator == "gae"))

    @property
    def has_reference(self) -> bool:
        return self.use_reference is None or bool(self.use_reference)

    @property
    def compares_in_groups(self) -> bool:
        """Whether the estimator uses groups. A custom one is assumed to, unless it has a critic."""
        return not self.has_critic and self.advantage_estimator != "reinforce++"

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


def function_name(function: Any) -> str:
    """The text that stands for a function in saved settings. A string stays as it is."""
    if isinstance(function, str):
        return function
    return f"<function {getattr(function, '__name__', type(function).__name__)}>"
