"""The engine: it samples trajectories and trains on them. Every interface goes through it."""

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ppotune.algorithm.kl import AdaptiveKLController, FixedKLController
from ppotune.algorithm.scores import RunningMoments, scaled_scores
from ppotune.config import FastPath, PPOConfig
from ppotune.core import release_device_memory, set_seed
from ppotune.distributed.runtime import Runtime
from ppotune.errors import Notices
from ppotune.models.card import TrainingNotes
from ppotune.models.value_head import Standardisation, ValueHead
from ppotune.sampling.params import Request, SamplingParams
from ppotune.tracking.publishing import BestPublisher
from ppotune.tracking.reporter import Tracking, public_settings, tracker_names
from ppotune.training import measuring, metrics, prepare_models, state
from ppotune.training.batch import gathered, joined_batch, own_rows, require_finite
from ppotune.training.checkpoint import Checkpoint
from ppotune.training.guard import Guard
from ppotune.training.optimizer import add_value_layers, check_optimizer, default_optimizer
from ppotune.training.sampler import Samplers
from ppotune.training.stages import Stages, StepPlan
from ppotune.training.step import Updater
from ppotune.types import Metrics, TrainBatch, Trajectory


class Engine:
    """See `PPOTrainer` for the arguments. `planned_steps` tells whether compiling will repay."""

    def __init__(
        self,
        config: PPOConfig,
        model: nn.Module,
        ref_model: nn.Module | None = None,
        tokenizer: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
        *,
        value_model: nn.Module | None = None,
        num_shared_layers: int | None = None,
        planned_steps: int | None = None,
    ) -> None:
        model = prepare_models.checked_policy(config, model, ref_model, value_model)
        check_optimizer(config, optimizer, scheduler, model, value_model)
        runtime = Runtime(config, tracker_names(config))
        self.accelerator, self.comm, self.device = runtime.accelerator, runtime.comm, runtime.device
        set_seed(self.comm.own_seed(config.seed))
        self.config, self.model, self.tokenizer = config, model, tokenizer
        self.scheduler = scheduler
        config.world_size = self.comm.world_size
        config.gradient_checkpointing |= model.wants_gradient_checkpointing
        config.is_peft_model = model.is_peft_model
        config.is_encoder_decoder = model.is_encoder_decoder

        learner = prepare_models.assembled(
            config, runtime, model, ref_model, value_model, num_shared_layers
        )
        if optimizer is None:
            optimizer = default_optimizer(config, model, learner.critic)
        elif config.num_value_layers and learner.critic is not None:
            add_value_layers(optimizer, model, learner.critic)
        self.backend = runtime.backend(learner, optimizer)
        self.models = prepare_models.chosen_models(config, self.backend, runtime.autocast)
        self.notices = Notices()
        self._samplers = Samplers(config, self.models, self.backend, planned_steps)
        self.backend.settle()

        self.kl_controller: AdaptiveKLController | FixedKLController = (
            AdaptiveKLController(config.init_kl_coef, config.target, config.horizon)
            if config.adap_kl_ctrl
            else FixedKLController(config.init_kl_coef)
        )
        self.moments = RunningMoments()
        self.steps, self._mean_score = 0, 0.0
        self.version = 0
        """Of the policy's weights."""
        self.tracking = Tracking(config, self.accelerator, self.notices)
        self._shuffler = torch.Generator().manual_seed(config.seed)
        self._guard = Guard(self.models, may_skip=not self.backend.shards_weights)
        self._publisher = BestPublisher(config, model, self.comm)
        self._has_left_reference = False
        model.training_notes = TrainingNotes(tokenizer, public_settings(config))

    @property
    def fast_paths(self) -> list[FastPath]:
        """Those that are on for the policy."""
        paths = set(self.models.policy.paths | self._samplers.policy.runner.paths)
        if self.backend.bare_optimizer.defaults.get("fused"):
            paths.add(FastPath.FUSED_OPTIMIZER)
        rows, kl_coef = self.config.global_batch_size, self.kl_controller.value
        if not self._stages.needs_old_policy(rows, kl_coef, is_off_policy=False):
            paths.add(FastPath.SINGLE_PASS)
        if self._stages.skips_zero_advantages(kl_coef) and not self.backend.shards_weights:
            paths.add(FastPath.ZERO_ADVANTAGE)
        return [path for path in FastPath if path in paths]

    @property
    def reasons_for_paths_off(self) -> dict[FastPath, str]:
        """For those that the policy itself or its device rules out."""
        return {**self.models.policy.reasons, **self._samplers.policy.runner.reasons}

    # The sampler's buffers outlive the call, and outside that mode they could not be written.
    @torch.inference_mode(False)
    def sample(
        self, requests: Sequence[Request], params: SamplingParams, *, from_reference: bool = False
    ) -> list[Trajectory]:
        """Where weights are sharded, every rank must call this, with at least one request."""
        self._samplers.consider_compiling(max(request.max_new_tokens for request in requests))
        sampler = self._samplers.reference if from_reference else self._samplers.at(self.version)
        with self.sharing_sampling_failures():
            return sampler.sample(requests, params)

    def train_on(
        self,
        trajectories: Sequence[Trajectory],
        scores: Sequence[Sequence[float]],
        groups: Sequence[Hashable],
        *,
        stages: Stages | None = None,
        after_update: Callable[[], bool] = lambda: True,
        on_forecast: Callable[[float], None] | None = None,
    ) -> Metrics:
        """One step, on every rank at once. A call that is refused changes nothing.

        Args:
            scores: For each trajectory, one number, or one for each token of its response.
            groups: Trajectories that have this in common are compared, across ranks too.
            after_update: Called after each optimizer update. False ends the step there.
            on_forecast: Given the step's KL as its first update foretells it, if more are to come.
                It may change the learning rate, and the new one is logged.
        """
        config, comm, stages = self.config, self.comm, stages or self._stages
        rate, timed = self._rate, metrics.Stopwatch()
        with comm.sharing_failures(may_block_others=False):
            prepare_models.require_unchanged(config, self.models, self.backend.learner)
            config.check_kl_coef(self.kl_controller.value, "kl_ctl.value")
            dated = [each.as_of(self.version) for each in trajectories]
            batch, totals = joined_batch(config, dated, scores, groups, comm)
        self.tracking.note_scores(totals[comm.rank], list(chain(*totals)))
        self._samplers.before_training(longest_response=batch.mask.shape[1])
        self.models.budget.make_room_for(batch.longest_row)

        with comm.sharing_failures():
            with timed("forward_pass"):
                step = self._next_step(stages, batch)
                batch = self._with_log_probs(batch.to(self.device), stages, step)
                if step.has_old_logprobs:
                    batch = self._with_checked_kl(batch, step)
                if config.standardises_value_head:
                    measuring.standardise_value_head(self.models, self.backend, batch)
            with timed("compute_rewards"):
                batch, rewards = stages.compute_rewards(self._scored(batch), step.kl_coef)
            with timed("compute_advantages"):
                batch = stages.with_importance(stages.compute_advantages(batch, rewards))
            with timed("optimize_step"):
                updater = Updater(
                    config, stages, self.backend, self._shuffler, step, self._is_at_reference
                )
                goes_on = partial(self._after_update, after_update)
                updates = updater.run(batch, goes_on, on_forecast)
            with timed("calc_stats"):
                found = self._batch_metrics(batch, updater, updates)
                found |= metrics.update_metrics(updates)
        self._finish_step(found.get("objective/kl"), len(batch.trajectories))
        return found | {"ppo/learning_rate": self._rate if on_forecast else rate} | timed.metrics()

    def advance_schedule(self) -> None:
        if isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.scheduler.step(self._mean_score * (1 if self.scheduler.mode == "max" else -1))
        elif self.scheduler is not None:
            self.scheduler.step()

    def release_sampler_memory(self) -> None:
        """Drop cached prefixes, so that rounding does not depend on earlier calls."""
        self._samplers.policy.release_memory()

    def note_new_weights(self) -> None:
        """What was computed with the policy's earlier weights no longer holds."""
        self.version += 1

    def sharing_sampling_failures(self) -> AbstractContextManager[None]:
        """Only ranks that hold shards of the weights sample together."""
        return self.comm.sharing_failures() if self.backend.shards_weights else nullcontext()

    @property
    def _rate(self) -> float:
        return float(self.backend.bare_optimizer.param_groups[0]["lr"])

    @cached_property
    def _stages(self) -> Stages:
        return Stages(self.config, self.models)

    def _next_step(self, stages: Stages, batch: TrainBatch) -> StepPlan:
        kl_coef, warm_up = self.kl_controller.value, self.config.critic_warmup_steps
        rows, is_off_policy = len(batch.trajectories), bool(batch.off_policy().any())
        has_old = stages.needs_old_policy(rows, kl_coef, is_off_policy=is_off_policy)
        return StepPlan(kl_coef, has_old, self.steps < warm_up, self._is_at_reference())

    def _with_log_probs(self, batch: TrainBatch, stages: Stages, step: StepPlan) -> TrainBatch:
        models, backend, own = self.models, self.backend, None
        (rows,) = own_rows(batch, stages, self.comm, list(range(len(batch.trajectories))))
        heads = [part for part in backend.learner.modules() if isinstance(part, ValueHead)]
        whole = nn.ModuleList([*heads, *filter(None, [models.value_head])])
        with backend.reading([runner.model for runner in models.runners.values()], [whole]):
            # On the whole batch, since a rank may be dealt any row.
            if not self._guard.passes(batch, self._samplers.policy.runner):
                batch = batch.without_states()
                self._samplers.fall_back()
            if rows:
                own = batch.of_rows(rows)
                work = partial(stages.compute_log_probs, own, with_old_policy=step.has_old_logprobs)
                with models.active():
                    own = models.budget.within_memory(
                        work, own.longest_row, trains=False, may_repeat=not backend.shards_weights
                    )
        batch = gathered(batch, rows, own, self.comm)
        require_finite(batch)
        return batch

    def _is_at_reference(self) -> bool:
        """Whether the weights equal the reference's, or there is none. Every rank must call it."""
        if self.config.has_reference and not self._has_left_reference:
            is_same = prepare_models.is_at_reference(self.backend)
            self._has_left_reference = not all(self.comm.all_gather("comparing weights", is_same))
        return not self._has_left_reference

    def _with_checked_kl(self, batch: TrainBatch, step: StepPlan) -> TrainBatch:
        if step.starts_at_reference:
            # What differs is rounding, which Adam would blow up into a step of full size.
            zeros = torch.zeros_like(batch.penalties)
            batch = replace(batch, ref_logprobs=batch.logprobs, penalties=zeros)
        metrics.warn_of_biased_sampling(batch, self.notices)
        return batch

    def _scored(self, batch: TrainBatch) -> TrainBatch:
        """Notes the scores as they were given, then scales and clips them."""
        config, scores = self.config, batch.scores
        self._mean_score = scores.sum(1).mean().item()
        self._publisher.consider(self.steps, self._mean_score)
        if config.use_score_scaling:
            self.moments = self.moments.merged(scores.sum(1))
            scores = scaled_scores(scores, batch.mask, self.moments, centre=config.use_score_norm)
        if config.score_clip is not None:
            scores = scores.clamp(-config.score_clip, config.score_clip)
        return replace(batch, scores=scores)

    def _batch_metrics(
        self, batch: TrainBatch, updater: Updater, updates: list[metrics.Update]
    ) -> Metrics:
        step, record = updater.step, updater.token_record(self.device)
        if not step.has_old_logprobs:
            # With one update, the old log-probs are those that the update computed.
            logprobs = batch.logprobs.index_put((record.rows, record.columns), record.logprobs)
            batch = updater.stages.with_penalties(replace(batch, logprobs=logprobs))
            require_finite(batch)
            batch = self._with_checked_kl(batch, step)
        found = metrics.batch_metrics(self.config, batch, record, step.kl_coef)
        if self.config.steers_rate and measuring.tells_of_rate(batch, step, updates):
            found |= measuring.step_kl(self.models, self.backend, batch)
        return found

    def _after_update(self, callback: Callable[[], bool]) -> bool:
        self.note_new_weights()
        return callback()

    def _finish_step(self, kl: float | None, rows: int) -> None:
        self.steps += 1
        if self.steps == self.config.critic_warmup_steps:
            self.backend.end_warm_up()
        results = {"PPO steps": self.steps, "Mean reward": round(self._mean_score, 4)}
        if kl is not None:
            self.kl_controller.update(kl, rows)
            results["KL from the reference"] = round(kl, 4)
        self.model.training_notes.results = results
        if self.config.optimize_device_cache or self.config.optimize_cuda_cache:
            release_device_memory()

    def state_dict(self) -> dict[str, Any]:
        """What is the same on all ranks, apart from the weights and the optimizer."""
        return {name: part.state_dict() for name, part in self._stateful_parts().items()} | {
            "kl_coef": float(self.kl_controller.value),
            "moments": asdict(self.moments),
            "shuffler": self._shuffler.get_state(),
            "steps": self.steps,
            "log_entries": self.tracking.entries,
            "best_score": self._publisher.best_score,
            "results": self.model.training_notes.results,
            "value_head": list(self.model.v_head.standardisation or ()),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, part in self._stateful_parts().items():
            if name in saved:
                part.load_state_dict(saved[name])
        self.kl_controller.value = saved["kl_coef"]
        self.moments = RunningMoments(**saved["moments"])
        self._shuffler.set_state(saved["shuffler"])
        self.steps, self.tracking.entries = saved["steps"], saved["log_entries"]
        self._publisher.best_score = saved["best_score"]
        self.model.training_notes.results = saved["results"]
        stored = [each.to(self.device) for each in saved.get("value_head", ())]
        self.model.v_head.standardisation = Standardisation(*stored) if stored else None

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"scheduler": self.scheduler, "scaler": self.accelerator.scaler}
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def save_checkpoint(
        self, directory: str | os.PathLike[str], extra: Any = None, loader: Any = None
    ) -> None:
        """Every rank must call it. `extra` may differ between them."""
        self.comm.require_all("save_checkpoint", "Each process has a state of its own")
        shared = self.state_dict()
        if hasattr(loader, "state_dict"):
            shared["loader"] = loader.state_dict()
        state.capture(self.backend, self.scheduler, shared, extra).write(Path(directory), self.comm)

    def load_checkpoint(self, directory: str | os.PathLike[str], loader: Any = None) -> Any:
        """Gives back `extra`."""
        with self.comm.sharing_failures(may_block_others=False):
            checkpoint = Checkpoint.read(Path(directory), self.comm)
            state.check_fit(self.backend, self.scheduler, checkpoint)
        self.comm.all_gather("load_checkpoint", None)
        state.restore(self.backend, checkpoint)
        self.load_state_dict(checkpoint.state)
        if "loader" in checkpoint.state and hasattr(loader, "load_state_dict"):
            loader.load_state_dict(checkpoint.state["loader"])
        self.note_new_weights()
        self._samplers.forget_reference()
        self._has_left_reference = False
        return checkpoint.own["extra"]
