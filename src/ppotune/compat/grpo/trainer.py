"""`GRPOTrainer` and `RLOOTrainer`."""

import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import transformers
from accelerate import DistributedType
from transformers import Trainer, TrainerControl, TrainerState
from transformers.integrations.integration_utils import (
    TensorBoardCallback,
    get_reporting_integration_callbacks,
)
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput, speed_metrics

from ppotune.compat.grpo import translation
from ppotune.compat.grpo.config import GRPOConfig, OnlineConfig, RLOOConfig, settle_fields
from ppotune.compat.grpo.flow import Flow
from ppotune.compat.grpo.metrics import generation_metrics
from ppotune.compat.grpo.objectives import GRPO, RLOO, Objective
from ppotune.compat.grpo.output import TrainerDir
from ppotune.compat.grpo.rewards import build_reward, loaded_rewards, name_of
from ppotune.data.chat_checks import check_chats
from ppotune.data.prompt_set import PromptSet
from ppotune.engine_config import FastPath
from ppotune.envs.environments import Environments
from ppotune.errors import InputError, warn
from ppotune.models.card import card_text
from ppotune.models.manifest import CARD_FILE, is_user_card
from ppotune.models.saving import without_progress_bars
from ppotune.run.components import RunComponents
from ppotune.run.evaluation.held_out import evaluate
from ppotune.run.images import processor_for, with_processor
from ppotune.run.output_dir import REPORT_FILE, state_of
from ppotune.run.policy import load_policy, load_tokenizer
from ppotune.run.settings import RunSettings
from ppotune.run.setup import check_episodes
from ppotune.run.start import Run
from ppotune.run.stop_tokens import stop_at_end_of_turn
from ppotune.run.worker import RolloutWorker, prompt_encoder

_TRLS_METHODS = (
    *("_generate", "_generate_single_turn", "_generate_and_score_completions", "_compute_loss"),
    *("_calculate_rewards", "_tokenize_prompts", "_tool_call_loop", "_get_tool_suffix_ids"),
    *("_get_per_token_logps", "_get_per_token_logps_and_entropies", "_get_last_hidden_state"),
    *("_move_model_to_vllm", "compute_liger_loss", "get_high_entropy_mask", "get_off_policy_mask"),
)
_COPIED_FROM_ARGS = (
    *("beta", "epsilon_high", "loss_type", "scale_rewards", "reward_weights", "num_generations"),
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
_MEANS = (
    *("use_liger_kernel", "use_liger_loss", "gradient_checkpointing", "cast_lm_head_to_fp32"),
    *("use_transformers_paged", "use_transformers_continuous_batching", "cache_implementation"),
)
_logger = logging.getLogger("ppotune")


# These read only `args`, `state`, `model` and the callbacks, so transformers' own serve.
_BORROWED = (
    *("add_callback", "pop_callback", "remove_callback", "_determine_best_metric"),
    *("log", "log_metrics", "metrics_format", "save_metrics", "save_state"),
    *("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"),
    *("get_optimizer_cls_and_kwargs", "get_decay_parameter_names", "get_learning_rates"),
    *("get_num_trainable_parameters", "is_local_process_zero", "is_world_process_zero"),
)
_TrainerMethods: Any = type("TrainerMethods", (), {name: vars(Trainer)[name] for name in _BORROWED})


class OnlineTrainer(_TrainerMethods):  # type: ignore[misc]
    """What the two trainers have in common. The arguments mean what they do in TRL."""

    _config_class: ClassVar[type[OnlineConfig]]
    _objective_class: ClassVar[type[Objective]]

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Any] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        *,
        tokenizer: Any = None,
    ) -> None:
        by_name = isinstance(model, str | os.PathLike)
        name = Path(model if by_name else getattr(model, "name_or_path", "")).name
        method = self._objective_class.__name__
        self.args: Any = args or self._config_class(f"{name}-{method}")
        args = self.args
        if self._config_class not in type(args).__mro__:
            raise InputError(
                f"args is a {type(args).__module__}.{type(args).__name__}. Give ppotune's "
                f"{self._config_class.__name__}."
            )
        if rollout_func is not None:
            raise InputError("ppotune does not support rollout_func. See environment_factory.")
        self._refuse_overrides()
        transformers.set_seed(args.seed, deterministic=args.full_determinism)
        self._runtime = translation.start_runtime(args)
        self.accelerator = self._runtime.accelerator
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._environments = Environments.build(tools or [], environment_factory, None)

        options = translation.loading_options(args, quantization_config)
        if not by_name and (args.model_init_kwargs or quantization_config):
            warn("model_init_kwargs and quantization_config have no effect on a loaded model.")
        given = tokenizer if processing_class is None else processing_class
        hub = {k: v for k, v in options.items() if by_name and k in ("revision", "token")}
        own = load_tokenizer(given, model, args.trust_remote_code, **hub)
        if given is None:
            own.padding_side = "left"
        own.pad_token = own.pad_token or own.eos_token
        self._tokenizer, self.processing_class = own, own if given is None else given
        # As in TRL, a tower that reads images trains unless the script keeps it out.
        self._loading = RunSettings(train_vision=translation.has_images(train_dataset))
        self._given = model, given
        self._policy = load_policy(model, self._loading, peft_config, **options if by_name else {})
        self._policy.training_notes.tokenizer = own
        self._policy.training_notes.has_value_head = False
        if given is None and self._loading.train_vision:
            trusting = RunSettings(trust_remote_code=args.trust_remote_code)
            processor = processor_for(trusting, self.model, given, model, **hub)
            self.processing_class, processor.tokenizer = processor, own
        self.reward_funcs = loaded_rewards(reward_funcs, reward_processing_classes, args)

        self.optimizer, self.lr_scheduler = optimizers
        self.optimizer_cls_and_kwargs, self._created_lr_scheduler = None, False
        self._flow: Flow | None = None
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
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def model(self) -> Any:
        return self._policy.pretrained_model

    @model.setter
    def model(self, model: Any) -> None:
        """Another model, such as the merged one, starts with a new optimizer and engine."""
        if model is self.model:
            return
        if self._flow and self._flow.is_training:
            raise InputError("trainer.model cannot be replaced during training. Do it afterwards.")
        notes, self._policy = self._policy.training_notes, load_policy(model, self._loading, None)
        self._policy.training_notes, self.callback_handler.model = notes, self.model
        if self._flow:
            self._flow = self.optimizer = self.lr_scheduler = None

    model_wrapped = model

    @property
    def reward_func_names(self) -> list[str]:
        return list(map(name_of, self.reward_funcs))

    @property
    def is_fsdp_enabled(self) -> bool:
        return bool(self.accelerator.distributed_type == DistributedType.FSDP)

    @property
    def is_deepspeed_enabled(self) -> bool:
        return bool(self.accelerator.distributed_type == DistributedType.DEEPSPEED)

    def __getattr__(self, name: str) -> Any:
        if name in _COPIED_FROM_ARGS:
            value = getattr(self.args, name)
            # A change in place would have no effect, so it must fail.
            return tuple(value) if isinstance(value, list) else value
        raise AttributeError(f"ppotune's {type(self).__name__} has no {name}. See docs/grpo.md.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_SETTABLE and value != getattr(vars(self).get("args"), name, None):
            raise InputError(f"Setting trainer.{name} would have no effect. Set it in the config.")
        super().__setattr__(name, value)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Train, from the start or from a checkpoint. True means the latest in `output_dir`."""
        args, started = self.args, time.time()
        if args.eval_strategy != "no" and self.eval_dataset is None:
            raise InputError("eval_strategy is set, but eval_dataset is missing. Give one.")
        flow = self._prepare(self.train_dataset, resume_from_checkpoint)
        # A fault in the evaluation's rows should not show only hours into the run.
        self._evaluation_sets = self._read_for_evaluation(self.eval_dataset, "")
        self.state, self.control = self._new_state(), TrainerControl()
        self._say_what_was_chosen(flow.run)
        flow.run.train()

        steps, state = len(flow.losses), self.state
        rows = steps * flow.run.parts.settings.global_backward_batch_size
        metrics = speed_metrics("train", started, num_samples=rows, num_steps=steps)
        metrics |= {"total_flos": 0.0, "train_loss": fmean(flow.losses or [0.0])}
        self.log(metrics)
        if args.load_best_model_at_end and state.best_model_checkpoint:
            flow.run.engine.load_checkpoint(state_of(Path(state.best_model_checkpoint)))
        self.control = self.callback_handler.on_train_end(args, state, self.control)
        if state.is_world_process_zero:
            _logger.warning("The report is %s.", Path(args.output_dir, REPORT_FILE))
        return TrainOutput(state.global_step, metrics["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Sample and score a data set, or a dict of them. `eval_loss` is minus the reward."""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        is_usual = eval_dataset is None and self._flow is not None and self._flow.is_training
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        sets = self._evaluation_sets if is_usual else self._read_for_evaluation(given, "")
        if not sets:
            raise InputError("There is nothing to evaluate. Give eval_dataset.")
        flow = self._flow or self._prepare(self.train_dataset, None, next(iter(sets.values())))
        run, found = flow.run, dict[str, float]()
        if not flow.is_training:
            # The script may have changed the weights, of which the sampler keeps copies.
            run.engine.models.version += 1
        for name, prompts in sets.items():
            started, prefix = time.time(), metric_key_prefix + name
            parts = replace(run.parts, eval_prompts=prompts)
            parts = parts if parts.image_tokenizer else self._with_processor(parts)
            size = translation.Batches(self.args).prompts_in_generation
            chunks = [range(len(prompts))[at : at + size] for at in range(0, len(prompts), size)]
            worker = RolloutWorker(parts, prompt_encoder(parts), run.engine.sampler)
            ours, rollouts, *_ = evaluate(parts, worker, prompts, self.state.global_step, chunks)
            if is_usual and not found:
                run.logger.begin()
                run.logger.log_evaluation(run.progress.stamp, ours, rollouts)
            group = parts.settings.eval_samples_per_prompt
            own = generation_metrics(rollouts, flow.truncated(rollouts), group)
            metrics = {f"{prefix}_{k}": x for k, x in ({"loss": -own["reward"]} | own).items()}
            metrics |= speed_metrics(prefix, started, len(prompts), len(chunks))
            self.log(metrics)
            handler = self.callback_handler
            self.control = handler.on_evaluate(self.args, self.state, self.control, metrics)
            found |= metrics
        return found

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or its adapter, and the tokenizer. Call it on every rank."""
        with without_progress_bars():
            self._policy.save_pretrained(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self._upload("Save the model")

    def push_to_hub(
        self, commit_message: str = "End of training", blocking: bool = True, **options: Any
    ) -> str:
        """Save the model and upload it. It takes `create_model_card`'s options too."""
        own = {name: options.pop(name, None) for name in ("token", "revision", "private")}
        self.create_model_card(**options)
        self.save_model(_internal_call=True)
        return self._upload(commit_message, **own)

    def _upload(
        self, message: str, token: Any = None, revision: Any = None, private: bool | None = None
    ) -> str:
        """Upload the model alone, without the logs and the checkpoints beside it."""
        args = self.args
        return self._policy.push_to_hub(
            args.hub_model_id or Path(args.output_dir).resolve().name,
            token=token or args.hub_token,
            private=args.hub_private_repo if private is None else private,
            commit_message=message,
            branch=revision or args.hub_revision,
        )

    def create_model_card(
        self, model_name: str | None = None, dataset_name: Any = None, tags: Any = None
    ) -> None:
        """Write README.md, unless it is one of your own. Later saves keep these facts."""
        notes, folder = self._policy.training_notes, Path(self.args.output_dir)
        notes.title = model_name or notes.title
        notes.datasets = _words(dataset_name) or notes.datasets
        notes.tags = _words(tags) or notes.tags
        if self.is_world_process_zero() and not is_user_card(folder / CARD_FILE):
            card = card_text(self.model, notes, folder.resolve().name, str(folder))
            (folder / CARD_FILE).write_text(card, encoding="utf-8")

    def _prepare(self, dataset: Any, resume: Any, stand_in: PromptSet | None = None) -> Flow:
        """Build a run from the trainer's attributes as they are now."""
        args, environments, earlier = self.args, self._environments, self._flow
        settle_fields(args)
        self._refuse_overrides()
        output, batches = TrainerDir(args.output_dir, resume), translation.Batches(args)
        if dataset is None and environments and environments.has_instances and args.max_steps > 0:
            dataset = [
                {"prompt": [{"role": "user", "content": ""}]}
            ] * batches.prompts_in_generation
        if dataset is not None:
            prompts = translation.training_prompts(dataset, args, self._reader)
            in_epoch = batches.updates_in_epoch(dataset, prompts)
        elif stand_in is not None:
            prompts, in_epoch = stand_in, 1
        else:
            raise InputError("train_dataset is missing. Give one, or an environment and max_steps.")
        self._check(prompts)
        updates = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_epoch)
        )
        if args.load_best_model_at_end:
            translation.require_resumable_saves(args, updates)

        objective = earlier.objective if earlier else self._objective_class(args)
        objective.args = args
        settings = translation.run_settings(
            objective, self.model, updates, has_episodes=bool(environments)
        )
        reward = build_reward(self, settings, prompts.columns, environments)
        objective.reward_weights = [part.weight for part in reward.parts]
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        self._follow_optimizer_fields()
        self.create_optimizer_and_scheduler(num_training_steps=updates)
        handler = self.callback_handler
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler

        flow, notes = Flow(self, objective, in_epoch), self._policy.training_notes
        parts = RunComponents(
            settings=settings,
            policy=self._policy,
            tokenizer=self._tokenizer,
            prompts=prompts,
            eval_prompts=None,
            reward=reward,
            metric_fn=None,
            optimizer=self.optimizer,
            scheduler=self.lr_scheduler,
            environments=environments,
            is_chat=prompts.holds_messages,
            listeners=(flow,),
            counts_updates=True,
            max_response_tokens=args.max_completion_length,
            masks_unscored=False,
            saves_final_model=False,
            writes_checkpoints=not args.save_only_model or args.load_best_model_at_end,
            resume_from=output.resume_from,
        )
        parts = self._with_processor(parts)
        stop_at_end_of_turn(parts)
        if earlier:
            earlier.run.engine.reconfigure(settings.engine_config())
            earlier.run.engine.models.version += 1
        flow.run = Run(parts, self._runtime, output, earlier.run.engine if earlier else None)
        # The run's own settings do not name TRL's choices.
        self._policy.training_notes = replace(notes, settings=translation.card_settings(objective))
        self._flow = flow
        return flow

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

    def _with_processor(self, parts: RunComponents) -> RunComponents:
        model, given = self._given
        return with_processor(parts, given, model)

    @property
    def _reader(self) -> Any:
        return translation.row_reader(self.args, self._environments)

    def _read_for_evaluation(self, given: Any, name: str) -> dict[str, PromptSet]:
        """Each data set, by what its metrics' prefix ends with."""
        if isinstance(given, Mapping):
            each = (self._read_for_evaluation(x, f"_{key}") for key, x in given.items())
            return {key: prompts for sets in each for key, prompts in sets.items()}
        if given is None:
            return {}
        return {name: self._check(PromptSet.load_for_evaluation(given, self._reader))}

    def _check(self, prompts: PromptSet) -> PromptSet:
        check_chats(prompts, None, lambda: self._tokenizer)
        if self._environments:
            check_episodes(self._environments, [prompts], lambda: self._tokenizer)
        return prompts

    def _new_state(self) -> TrainerState:
        return TrainerState(
            train_batch_size=self.args.per_device_train_batch_size,
            is_local_process_zero=self.is_local_process_zero(),
            is_world_process_zero=self.is_world_process_zero(),
        )

    def _refuse_overrides(self) -> None:
        for name in _NEVER_CALLED:
            if name in vars(self) or hasattr(type(self), name):
                raise InputError(
                    f"{type(self).__name__} overrides {name}, which ppotune never calls. Move that "
                    "work into a reward or a callback, or run the script with TRL itself."
                )

    def _say_what_was_chosen(self, run: Run) -> None:
        args, engine, is_served = self.args, run.engine, bool(run.parts.settings.sampler_url)
        is_own = FastPath.DECODE_LOOP in engine.fast_paths
        sampler = "a vLLM server" if is_served else "its own sampler" if is_own else "generate"
        dtype = engine.backend.autocast or self.model.get_input_embeddings().weight.dtype
        asked = ["use_vllm"] * (args.use_vllm and not is_served)
        asked += [name for name in _MEANS if getattr(args, name, None)]
        if self.is_world_process_zero():
            _logger.warning(
                "ppotune trains in %s on %s, and samples with %s.%s",
                *(str(dtype).removeprefix("torch."), engine.device, sampler),
                f" It has its own means in place of {', '.join(asked)}." if asked else "",
            )


class GRPOTrainer(OnlineTrainer):
    """TRL's `GRPOTrainer`, on ppotune's engine."""

    _config_class, _objective_class = GRPOConfig, GRPO


class RLOOTrainer(OnlineTrainer):
    """TRL's `RLOOTrainer`, on ppotune's engine."""

    _config_class, _objective_class = RLOOConfig, RLOO


def _words(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


_NEVER_CALLED = sorted(
    {*_TRLS_METHODS, *(name for name, each in vars(Trainer).items() if callable(each))}
    - set(dir(OnlineTrainer))
)
