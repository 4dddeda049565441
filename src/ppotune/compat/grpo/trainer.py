"""`GRPOTrainer` and `RLOOTrainer`."""

import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import torch
import transformers
from transformers import TrainerControl
from transformers.trainer_utils import TrainOutput, speed_metrics

from ppotune.compat.grpo import translation
from ppotune.compat.grpo.base import BaseTrainer
from ppotune.compat.grpo.config import GRPOConfig, OnlineConfig, RLOOConfig, settle_fields
from ppotune.compat.grpo.flow import Flow
from ppotune.compat.grpo.metrics import generation_metrics
from ppotune.compat.grpo.objectives import GRPO, RLOO, Objective
from ppotune.compat.grpo.output import TrainerDir
from ppotune.compat.grpo.rewards import loaded_rewards, name_of
from ppotune.compat.grpo.saving import Saving
from ppotune.compat.grpo.setup import Setup
from ppotune.data.prompt_set import PromptSet
from ppotune.engine_config import FastPath
from ppotune.envs.environments import Environments
from ppotune.errors import InputError
from ppotune.run.evaluation.held_out import evaluate
from ppotune.run.output_dir import REPORT_FILE, state_of
from ppotune.run.start import Run
from ppotune.run.worker import RolloutWorker, prompt_encoder

_MEANS = (
    *("use_liger_kernel", "use_liger_loss", "gradient_checkpointing", "cast_lm_head_to_fp32"),
    *("use_transformers_paged", "use_transformers_continuous_batching", "cache_implementation"),
)
_logger = logging.getLogger("ppotune")


class OnlineTrainer(Saving, BaseTrainer):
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
        self._refuse_overrides(OnlineTrainer)
        transformers.set_seed(args.seed, deterministic=args.full_determinism)
        self._runtime = translation.start_runtime(args)
        self.accelerator = self._runtime.accelerator
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        environments = Environments.build(tools or [], environment_factory, None)
        given = tokenizer if processing_class is None else processing_class
        self._setup = Setup(self, model, given, environments, quantization_config, peft_config)
        self.processing_class = self._setup.processing_class
        self.reward_funcs = loaded_rewards(reward_funcs, reward_processing_classes, args)
        self._flow: Flow | None = None
        self._configured_weights: list[float] | None = None
        super().__init__(callbacks, optimizers)

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def model(self) -> Any:
        return self._setup.policy.pretrained_model

    @model.setter
    def model(self, model: Any) -> None:
        """Another model, such as the merged one, starts with a new optimizer and engine."""
        if model is self.model:
            return
        if self._flow and self._flow.is_training:
            raise InputError("trainer.model cannot be replaced during training. Do it afterwards.")
        self._setup.replace_model(model)
        self.callback_handler.model = self.model
        if self._flow:
            self._flow = self.optimizer = self.lr_scheduler = None

    model_wrapped = model

    @property
    def reward_func_names(self) -> list[str]:
        return list(map(name_of, self.reward_funcs))

    @property
    def reward_weights(self) -> torch.Tensor:
        """Each batch reads them anew. They start over if those of the config change."""
        given = self.args.reward_weights
        configured = [1.0] * len(self.reward_funcs) if given is None else list(map(float, given))
        if configured != self._configured_weights:
            self._configured_weights = configured
            self._weights = torch.tensor(configured, dtype=torch.float64)
        return self._weights

    @reward_weights.setter
    def reward_weights(self, weights: Any) -> None:
        if len(weights) != (count := len(self.reward_funcs)):
            raise InputError(
                f"reward_weights has {len(weights)} entries. Give {count}, one a reward."
            )
        # Reading the old ones takes in any change of the config, which would override these later.
        self._weights = torch.as_tensor(weights, dtype=self.reward_weights.dtype)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Train, from the start or from a checkpoint. True means the latest in `output_dir`."""
        args, started = self.args, time.time()
        if args.eval_strategy != "no" and self.eval_dataset is None:
            raise InputError("eval_strategy is set, but eval_dataset is missing. Give one.")
        flow = self._prepare(resume_from_checkpoint)
        # A fault in the evaluation's rows should not show only hours into the run.
        self._evaluation_sets = self._setup.evaluation_sets(self.eval_dataset)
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
        sets = self._evaluation_sets if is_usual else self._setup.evaluation_sets(given)
        if not sets:
            raise InputError("There is nothing to evaluate. Give eval_dataset.")
        flow = self._flow or self._prepare(None, next(iter(sets.values())))
        run, found = flow.run, dict[str, float]()
        if not flow.is_training:
            settle_fields(self.args)
            flow.objective.args = self.args
            # The script may have changed the weights, of which the sampler keeps copies.
            run.engine.models.version += 1
        for name, prompts in sets.items():
            started, prefix = time.time(), metric_key_prefix + name
            if flow.is_training:
                parts = self._setup.with_images(replace(run.parts, eval_prompts=prompts))
            else:
                parts = self._setup.components(flow.objective, prompts, run.parts.settings.length)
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

    def _prepare(self, resume: Any, stand_in: PromptSet | None = None) -> Flow:
        """Build a run from the attributes as they are now. One to evaluate may use `stand_in`."""
        args, earlier, setup = self.args, self._flow, self._setup
        settle_fields(args)
        self._refuse_overrides(OnlineTrainer)
        output = TrainerDir(args.output_dir, resume)
        prompts, in_epoch = setup.training_prompts() or (stand_in, 1)
        if prompts is None:
            raise InputError("train_dataset is missing. Give one, or an environment and max_steps.")
        updates = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_epoch)
        )
        if args.load_best_model_at_end:
            translation.require_resumable_saves(args, updates)

        objective = earlier.objective if earlier else self._objective_class(args)
        objective.args = args
        parts = setup.components(objective, prompts, updates)
        self._prepare_optimizer(updates)
        flow, notes = Flow(self, objective, in_epoch), setup.policy.training_notes
        parts = replace(
            parts,
            optimizer=self.optimizer,
            scheduler=self.lr_scheduler,
            listeners=(flow,),
            resume_from=output.resume_from,
        )
        if earlier:
            earlier.run.engine.reconfigure(parts.settings.engine_config())
            earlier.run.engine.models.version += 1
        flow.run = Run(parts, self._runtime, output, earlier.run.engine if earlier else None)
        # The run's own settings do not name TRL's choices.
        setup.policy.training_notes = replace(notes, settings=translation.card_settings(objective))
        self._flow = flow
        return flow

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
