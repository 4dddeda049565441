"""`GRPOConfig` and `RLOOConfig`: the fields of TRL 1.20, and those that it has dropped.

docs/grpo.md says what each does here.
"""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from transformers import TrainingArguments

from ppotune.errors import InputError

_RENAMED = {
    "warmup_ratio": "warmup_steps",
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "wandb_log_unique_prompts": "log_unique_prompts",
    "vllm_importance_sampling_cap": "vllm_importance_sampling_clip_max",
}
_REFUSED = {
    **dict.fromkeys(
        (
            *("entropy_coef", "use_adaptive_entropy", "top_entropy_quantile", "sync_ref_model"),
            *("off_policy_mask_threshold", "log_completions_hub_repo", "neftune_noise_alpha"),
            *("vllm_structured_outputs_regex", "vllm_guided_decoding_regex", "ignore_data_skip"),
            *("parallelism_config", "save_on_each_node", "auto_find_batch_size"),
        ),
        "Leave it out, or run the script with TRL itself.",
    ),
    "vllm_sampling_params": "Use the fields top_p, top_k, min_p and generation_kwargs.",
    "fsdp": "Choose FSDP2 in an accelerate config, such as examples/accelerate_configs/fsdp2.yaml.",
}
_CHOICES = {
    "loss_type": ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo"),
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
    "vllm_mode": ("colocate", "server"),
    "hub_strategy": ("every_save", "end"),
}
# These need calls from the trainer beside `step`.
_REFUSED_KINDS = {
    "optim": ("layerwise", "lomo", "schedule_free"),
    "lr_scheduler_type": ("plateau", "greedy"),
}


@dataclass(repr=False)
class OnlineConfig(TrainingArguments):
    """What GRPO and RLOO have in common."""

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [  # type: ignore[misc]
        *TrainingArguments._VALID_DICT_FIELDS,  # noqa: SLF001
        *("model_init_kwargs", "generation_kwargs", "chat_template_kwargs"),
    ]

    learning_rate: float = 1e-6
    logging_steps: float = 10
    gradient_checkpointing: bool | None = None
    bf16: bool | None = None  # type: ignore[assignment]
    remove_unused_columns: bool = False
    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None

    num_generations: int = 8
    num_generations_eval: int | None = None
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    num_iterations: int = 1
    shuffle_dataset: bool = True

    max_prompt_length: int | None = None
    max_completion_length: int = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | str | None = None
    chat_template_kwargs: dict[str, Any] | str | None = None

    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    reward_weights: list[float] | None = None
    mask_truncated_completions: bool = False

    log_completions: bool = False
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    logging_dir: str | None = None

    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "127.0.0.1"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0

    # Old names.
    warmup_ratio: float | None = None
    evaluation_strategy: str | None = None
    no_cuda: bool = False
    wandb_log_unique_prompts: bool | None = None

    # These choose means and not results, and ppotune chooses its own.
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_max_model_len: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_device: str | None = None
    vllm_dtype: str | None = None
    vllm_enable_prefix_caching: bool | None = None
    use_liger_loss: bool | None = None
    use_transformers_paged: bool = False
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None
    cache_implementation: str | None = None
    ds3_gather_for_generation: bool = True
    pad_to_multiple_of: int | str | None = "auto"
    disable_dropout: bool = False
    log_multimodal: bool = True
    overwrite_output_dir: bool = False
    save_safetensors: bool = True
    group_by_length: bool = False

    # Refused, with the fields that only they would read.
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    vllm_structured_outputs_regex: str | None = None
    vllm_guided_decoding_regex: str | None = None
    vllm_sampling_params: str | None = None

    def __post_init__(self) -> None:
        settle_fields(self)
        wants_bf16 = not self.fp16 if self.bf16 is None else self.bf16
        # transformers raises where the hardware lacks bf16. ppotune then chooses another dtype.
        has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
        self.bf16 = wants_bf16 and has_bf16 and not self.use_cpu
        super().__post_init__()  # type: ignore[no-untyped-call]
        self.bf16 = wants_bf16
        self._settle_batch_sizes()

    def _settle_batch_sizes(self) -> None:
        step, rows = self.per_device_train_batch_size * self.world_size, self.generation_batch_size
        steps = self.steps_per_generation or (rows or 0) // step or self.gradient_accumulation_steps
        if rows not in (None, step * steps):
            raise InputError(
                f"generation_batch_size ({rows}) must be steps_per_generation times the {step} "
                "rows of one step on all processes. Give a multiple of that, and only one of them."
            )
        self.steps_per_generation, self.generation_batch_size = steps, step * steps
        if self.num_generations < 2:
            raise InputError("num_generations must be 2 or more, since responses are compared.")
        if step * steps % self.num_generations:
            raise InputError(
                f"A generation has {step * steps} responses, which num_generations "
                f"({self.num_generations}) does not divide. Batch sizes count responses: if yours "
                "counts prompts, multiply per_device_train_batch_size by num_generations."
            )


@dataclass(repr=False)
class GRPOConfig(OnlineConfig):
    """The settings of a `GRPOTrainer`, with TRL's names, defaults and meanings."""

    loss_type: str = "dapo"
    scale_rewards: str = "group"
    multi_objective_aggregation: str = "sum_then_normalize"
    importance_sampling_level: str = "token"
    delta: float | None = None
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    use_bias_correction_kl: bool = True
    max_tool_calling_iterations: int | None = None
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_cap: float | None = None

    # Means.
    cast_lm_head_to_fp32: bool = False
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_min: float | None = None

    # Refused, with the fields that only they would read.
    top_entropy_quantile: float = 1.0
    off_policy_mask_threshold: float | None = None
    log_completions_hub_repo: str | None = None
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0


@dataclass(repr=False)
class RLOOConfig(OnlineConfig):
    """The settings of an `RLOOTrainer`, with TRL's names, defaults and meanings."""

    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: tuple[float, float] | None = None


def settle_fields(args: Any) -> None:
    """Translate old names, and refuse what cannot work. Scripts edit fields, so this runs twice."""
    for old, new in _RENAMED.items():
        # An explicit count of warm-up steps has always won over the ratio.
        if getattr(args, old, None) and not (new == "warmup_steps" and args.warmup_steps):
            setattr(args, new, getattr(args, old))
    if args.warmup_ratio == 1 == args.warmup_steps:
        # transformers would read 1 as one step.
        args.warmup_steps = 1 - 1e-12
    # It was once a boolean, which a command line gives as text.
    if scale := {"true": "group", "false": "none"}.get(
        str(getattr(args, "scale_rewards", "")).lower()
    ):
        args.scale_rewards = scale
    given = {f.name for f in fields(args) if getattr(args, f.name) not in (f.default, [], "")}
    for name in sorted(given & _REFUSED.keys()):
        raise InputError(f"ppotune does not support {name}. {_REFUSED[name]}")
    for name in sorted(given & _CHOICES.keys()):
        if (value := getattr(args, name)) not in _CHOICES[name]:
            raise InputError(
                f"ppotune does not support {name}={value!r}. Choose one of "
                f"{', '.join(_CHOICES[name])}."
            )
    for name, kinds in _REFUSED_KINDS.items():
        value = str(getattr(getattr(args, name), "value", getattr(args, name)))
        if any(kind in value for kind in kinds):
            raise InputError(f"ppotune does not support {name}={value!r}. Choose another.")
    if not args.max_completion_length:
        raise InputError("max_completion_length is not set. Give a number of tokens.")
