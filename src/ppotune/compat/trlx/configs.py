"""trlX's configuration classes. docs/migrating.md says what each field does here."""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Self, get_type_hints

from ppotune.errors import InputError
from ppotune.run.settings_file import read_yaml, require_known

Options = dict[str, Any]


@dataclass
class _Section:
    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        require_known(config, [f.name for f in fields(cls)], f"{cls.__name__} has")
        required = (f.name for f in fields(cls) if f.default is f.default_factory is MISSING)
        if missing := [name for name in required if name not in config]:
            raise InputError(f"{cls.__name__} lacks {', '.join(missing)}. Give each a value.")
        return cls(**config)


@dataclass
class TrainConfig(_Section):
    """The run's length, intervals, folders and tracker."""

    total_steps: int
    seq_length: int
    epochs: int
    batch_size: int
    checkpoint_interval: int
    eval_interval: int
    pipeline: str
    trainer: str
    trainer_kwargs: Options = field(default_factory=dict)
    project_name: str = "trlx"
    run_name: str | None = None
    entity_name: str | None = None
    group_name: str | None = None
    checkpoint_dir: str = "ckpts"
    rollout_logging_dir: str | None = None
    save_best: bool = True
    save_optimizer: bool = True
    resume_from_checkpoint: str | None = None
    tracker: str | None = "wandb"
    logging_dir: str | None = None
    tags: list[str] | None = field(default_factory=list)
    seed: int = 1000
    minibatch_size: int | None = None


@dataclass
class ModelConfig(_Section):
    """The model, and which of its parts are trained."""

    model_path: Any
    """A name, a folder, or a transformers config for a model with random weights."""
    model_arch_type: str = "causal"
    num_layers_unfrozen: int = -1
    peft_config: Any = None
    model_extra_configs: Options = field(default_factory=dict)


@dataclass
class TokenizerConfig(_Section):
    """The tokenizer, and the side on which prompts are truncated."""

    tokenizer_path: str | None
    padding_side: str = "left"
    truncation_side: str = "right"
    tokenizer_extra_configs: Options = field(default_factory=dict)


@dataclass
class OptimizerConfig(_Section):
    """The optimizer's name and arguments."""

    name: str
    kwargs: Options = field(default_factory=dict)


@dataclass
class SchedulerConfig(_Section):
    """The schedule's name and arguments."""

    name: str
    kwargs: Options = field(default_factory=dict)


@dataclass
class PPOConfig(_Section):
    """PPO's settings, under trlX's names."""

    name: str
    ppo_epochs: int
    num_rollouts: int
    chunk_size: int
    init_kl_coef: float
    target: float | None
    horizon: int | None
    gamma: float
    lam: float
    cliprange: float
    cliprange_value: float
    vf_coef: float
    scale_reward: str | bool | None
    ref_mean: float | None
    ref_std: float | None
    cliprange_reward: float | None
    gen_kwargs: Options
    gen_experience_kwargs: Options | None = None
    num_value_layers_unfrozen: int = 0

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        require_ppo(config.get("name", "ppoconfig"))
        return super().from_dict(config)


def require_ppo(method_name: Any) -> None:
    if str(method_name).lower() != "ppoconfig":
        raise InputError(
            f"method.name is {method_name!r}, and ppotune does PPO alone. Use PPOConfig; for "
            "offline methods such as SFT, see today's TRL."
        )


@dataclass
class TRLConfig:
    """All sections of a trlX config."""

    train: TrainConfig
    model: ModelConfig
    tokenizer: TokenizerConfig
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    method: PPOConfig

    @classmethod
    def load_yaml(cls, yml_fp: str | os.PathLike[str]) -> Self:
        return cls.from_dict(read_yaml(yml_fp))

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        sections = get_type_hints(cls)
        require_known(config, list(sections), "TRLConfig has")
        if missing := [name for name in sections if not isinstance(config.get(name), Mapping)]:
            raise InputError(f"The config lacks the section {missing[0]}. Add it.")
        copied = copy.deepcopy(config)
        return cls(**{name: kind.from_dict(copied[name]) for name, kind in sections.items()})

    def to_dict(self) -> dict[str, Options]:
        # Field by field, since asdict would take a PEFT config apart.
        return {name: copy.deepcopy(vars(section)) for name, section in vars(self).items()}

    def evolve(self, **sections: Options) -> Self:
        """A copy with these values merged in."""
        return self.from_dict(_merged(self.to_dict(), sections))

    @classmethod
    def update(cls, baseconfig: "TRLConfig | Mapping[str, Any]", config: Mapping[str, Any]) -> Self:
        """A copy of `baseconfig` with values that are named like "train.seed"."""
        merged = baseconfig.to_dict() if isinstance(baseconfig, TRLConfig) else dict(baseconfig)
        for path, value in config.items():
            for name in reversed(path.split(".")):
                value = {name: value}
            merged = _merged(merged, value)
        return cls.from_dict(merged)

    def __str__(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)


def _merged(base: Options, changes: Mapping[str, Any]) -> Options:
    merged = dict(base)
    for name, value in changes.items():
        is_nested = isinstance(value, Mapping) and isinstance(base.get(name), dict)
        merged[name] = _merged(base[name], value) if is_nested else value
    return merged


def default_ppo_config() -> TRLConfig:
    """trlX's defaults: GPT-2 on film reviews, with its top two blocks training."""
    return TRLConfig(
        TrainConfig(
            total_steps=10_000,
            seq_length=1024,
            epochs=100,
            batch_size=32,
            checkpoint_interval=10_000,
            eval_interval=100,
            pipeline="PromptPipeline",
            trainer="AcceleratePPOTrainer",
        ),
        ModelConfig("lvwerra/gpt2-imdb", num_layers_unfrozen=2),
        TokenizerConfig("gpt2"),
        OptimizerConfig(
            "adamw", {"lr": 3e-5, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 1e-6}
        ),
        # A cosine that ends where it starts is a constant rate.
        SchedulerConfig("cosine_annealing", {"T_max": 1e12, "eta_min": 3e-5}),
        PPOConfig(
            name="PPOConfig",
            ppo_epochs=4,
            num_rollouts=128,
            chunk_size=128,
            init_kl_coef=0.001,
            target=None,
            horizon=10_000,
            gamma=1,
            lam=0.95,
            cliprange=0.2,
            cliprange_value=0.2,
            vf_coef=1,
            scale_reward=None,
            ref_mean=None,
            ref_std=None,
            cliprange_reward=10,
            gen_kwargs={"max_new_tokens": 40, "do_sample": True, "top_k": 0, "top_p": 1.0},
        ),
    )
