"""What scripts expect of any transformers `Trainer`: callbacks, a state and an optimizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from accelerate import DistributedType
from transformers import Trainer, TrainerControl, TrainerState
from transformers.integrations.integration_utils import (
    TensorBoardCallback,
    get_reporting_integration_callbacks,
)
from transformers.trainer_callback import CallbackHandler

from ppotune.errors import InputError

_TRLS_METHODS = (
    *("_generate", "_generate_single_turn", "_generate_and_score_completions", "_compute_loss"),
    *("_calculate_rewards", "_tokenize_prompts", "_tool_call_loop", "_get_tool_suffix_ids"),
    *("_get_per_token_logps", "_get_per_token_logps_and_entropies", "_get_last_hidden_state"),
    *("_move_model_to_vllm", "compute_liger_loss", "get_high_entropy_mask", "get_off_policy_mask"),
)
_COPIED_FROM_ARGS = (
    *("beta", "epsilon_high", "loss_type", "scale_rewards", "num_generations"),
    *("num_iterations", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("max_prompt_length", "max_completion_length", "generation_kwargs", "use_vllm"),
    "hub_model_id",
)
_NOT_SETTABLE = (*_COPIED_FROM_ARGS, "epsilon_low", "generation_config", "ref_model")
_OF_THE_OPTIMIZER = (
    "optim",
    "optim_args",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
# These read only `args`, `state`, `model` and the callbacks, so transformers' own serve.
_BORROWED = (
    *("add_callback", "pop_callback", "remove_callback", "_determine_best_metric"),
    *("log", "log_metrics", "metrics_format", "save_metrics", "save_state"),
    *("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"),
    *("get_optimizer_cls_and_kwargs", "get_decay_parameter_names", "get_learning_rates"),
    *("get_num_trainable_parameters", "is_local_process_zero", "is_world_process_zero"),
)
_TrainerMethods: Any = type("TrainerMethods", (), {name: vars(Trainer)[name] for name in _BORROWED})


class BaseTrainer(_TrainerMethods):  # type: ignore[misc]
    """A subclass first sets `args`, `model`, `processing_class` and `accelerator`."""

    def __init__(self, callbacks: Sequence[Any] | None, optimizers: tuple[Any, Any]) -> None:
        args = self.args
        self.optimizer, self.lr_scheduler = optimizers
        self.optimizer_cls_and_kwargs, self._created_lr_scheduler = None, False
        self._optimizer_fields: dict[str, Any] = {}
        self._initial_num_input_tokens_seen = 0
        shown = transformers.PrinterCallback if args.disable_tqdm else transformers.ProgressCallback
        reporting = get_reporting_integration_callbacks(args.report_to)
        every = [transformers.DefaultFlowCallback, *reporting, *(callbacks or ()), shown]
        self.callback_handler = CallbackHandler(
            every, self.model, self.processing_class, *optimizers
        )
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback) and args.logging_dir:
                callback.logging_dir = args.logging_dir
        if args.should_save:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
        self.state = self._new_state()
        self.control = self.callback_handler.on_init_end(args, self.state, TrainerControl())

    @property
    def is_fsdp_enabled(self) -> bool:
        return bool(self.accelerator.distributed_type == DistributedType.FSDP)

    @property
    def is_deepspeed_enabled(self) -> bool:
        return bool(self.accelerator.distributed_type == DistributedType.DEEPSPEED)

    def __getattr__(self, name: str) -> Any:
        if name in _COPIED_FROM_ARGS:
            return getattr(self.args, name)
        raise AttributeError(f"ppotune's {type(self).__name__} has no {name}. See docs/grpo.md.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_SETTABLE and value != getattr(vars(self).get("args"), name, None):
            raise InputError(f"Setting trainer.{name} would have no effect. Set it in the config.")
        super().__setattr__(name, value)

    def _prepare_optimizer(self, updates: int) -> None:
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        self._follow_optimizer_fields()
        self.create_optimizer_and_scheduler(num_training_steps=updates)
        handler = self.callback_handler
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler

    def _follow_optimizer_fields(self) -> None:
        """The optimizer outlives a call, and the script may have edited the config since."""
        now = {name: getattr(self.args, name) for name in ("learning_rate", *_OF_THE_OPTIMIZER)}
        then = self._optimizer_fields if self.optimizer else {}
        for name in (name for name in then if then[name] != now[name]):
            if name != "learning_rate" or not then[name]:
                raise InputError(
                    f"{name} was changed after the optimizer was built. Set it earlier."
                )
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"] = group["initial_lr"] * now[name] / then[name]
        if then or not self.optimizer:
            self._optimizer_fields = now

    def _new_state(self) -> TrainerState:
        return TrainerState(
            train_batch_size=self.args.per_device_train_batch_size,
            is_local_process_zero=self.is_local_process_zero(),
            is_world_process_zero=self.is_world_process_zero(),
        )

    def _refuse_overrides(self, ours: type) -> None:
        """Raise if the trainer has a method of TRL's trainers that our class lacks."""
        theirs = {*_TRLS_METHODS, *(n for n, each in vars(Trainer).items() if callable(each))}
        for name in sorted(theirs.intersection(dir(self)).difference(dir(ours))):
            raise InputError(
                f"{type(self).__name__} overrides {name}, which ppotune never calls. Move that "
                "work into a reward or a callback, or run the script with TRL itself."
            )
