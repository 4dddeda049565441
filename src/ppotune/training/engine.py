"""The engine: it holds the models and trains them on trajectories. Every interface uses it."""

import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ppotune import upgrade
from ppotune.algorithm.kl import AdaptiveKLController, FixedKLController
from ppotune.algorithm.scores import RunningMoments, scaled_scores, without_wild_batches
from ppotune.core import release_device_memory, set_seed
from ppotune.distributed.runtime import Runtime
from ppotune.engine_config import EngineConfig, FastPath
from ppotune.errors import Notices
from ppotune.models.value_head import Standardisation, ValueHead
from ppotune.stopwatch import Stopwatch
from ppotune.training import measuring, metrics, prepare_models, state
from ppotune.training.batch import gathered, joined_batch, local_rows, require_finite
from ppotune.training.checkpoint import Checkpoint
from ppotune.training.guard import Guard
from ppotune.training.optimizer import add_value_layers, build_optimizer, check_optimizer
from ppotune.training.sampler import PolicySampler
from ppotune.training.stages import Stages, StepPlan
from ppotune.training.step import Step
from ppotune.types import Metrics, TrainBatch, Trajectory

_MOST_BATCHES_REMEMBERED = 1000


class Engine:
    """The arguments mean what they do for `PPOTrainer`. It never advances the scheduler."""

    def __init__(
        self,
        config: EngineConfig,
        runtime: Runtime,
        model: nn.Module,
        *,
        ref_model: nn.Module | None = None,
        value_model: nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
        num_shared_layers: int | None = None,
    ) -> None:
        self.model = model = prepare_models.checked_policy(config, model, ref_model, value_model)
        check_optimizer(config, optimizer, scheduler, model, value_model)
        self.config, self.scheduler, self.notices = config, scheduler, Notices()
        self.accelerator, self.comm, self.device = runtime.accelerator, runtime.comm, runtime.device
        if self.comm.is_main:
            prepare_models.mention_dropout(model)
        set_seed(self.comm.rank_seed(config.seed))

        learner = prepare_models.build_learner(
            config, runtime, model, ref_model, value_model, num_shared_layers
        )
        if optimizer is None:
            optimizer = build_optimizer(config, model, learner.critic)
        elif value_model is None and learner.critic is not None:
            add_value_layers(optimizer, model, learner.critic)
        self.backend = runtime.backend(config, learner, optimizer)
        self.models = prepare_models.build_models(config, self.backend, runtime.autocast)
        self.sampler = PolicySampler(config.performance, self.models, self.comm, self.backend)
        self.backend.drop_gathered_weights()

        kl = config.kl
        self.kl_controller: AdaptiveKLController | FixedKLController = (
            FixedKLController(kl.initial_coef)
            if kl.target is None
            else AdaptiveKLController(kl.initial_coef, kl.target, kl.horizon)
        )
        self.steps = 0
        self.moments: list[RunningMoments] = []
        """The scores' moments: each batch's, or one for all where no batch is ever left out."""
        self._shuffler = torch.Generator().manual_seed(config.seed)
        self._guard = Guard(self.models, may_skip=not self.backend.shards_weights)
        self._reference_match = prepare_models.ReferenceMatch(self.backend)

    def reconfigure(self, config: EngineConfig) -> None:
        """Use `config` from now on. The next step raises if the change needs different models."""
        self.config = self.backend.config = config
        self.sampler.config = self.models.budget.config = config.performance

    @contextmanager
    def step(
        self,
        trajectories: Sequence[Trajectory],
        scores: Sequence[Sequence[float]],
        groups: Sequence[Hashable],
        stages: Stages | None = None,
    ) -> Iterator[Step]:
        """Train on a batch, on every rank at once. A call that is refused changes nothing.

        Entering the block computes the advantages. Inside it, the caller iterates over
        `step.updates`. Leaving it fills in `step.metrics`.

        Args:
            scores: For each trajectory, one number, or one for each token of its response.
            groups: Each trajectory's group. Those in one group are compared, across ranks too.
        """
        config, comm, stages = self.config, self.comm, stages or self._stages
        rate, timed = self.learning_rate, Stopwatch()
        with comm.sharing_failures(may_block_others=False):
            prepare_models.require_unchanged(config, self.models, self.backend.learner)
            config.kl.check_coef(self.kl_controller.value, "kl_ctl.value")
            dated = [each.as_of(self.models.version) for each in trajectories]
            batch, scores_by_rank = joined_batch(config, dated, scores, groups, comm)
        self.sampler.before_training(longest_response=batch.mask.shape[1])
        self.models.budget.make_room_for(batch.longest_row)
        mean_score = batch.scores.sum(1).mean().item()

        with comm.sharing_failures():
            with timed("forward_pass"):
                plan = self._plan(stages, batch)
                batch = self._with_log_probs(batch.to(self.device), stages, plan)
            with timed("compute_rewards"):
                batch, rewards = stages.compute_rewards(
                    self._with_scaled_scores(batch), plan.kl_coef
                )
            with timed("compute_advantages"):
                batch = stages.with_importance(stages.compute_advantages(batch, rewards))
            tools = stages, self.backend, self._shuffler, self._reference_match
            step = Step(batch, mean_score, scores_by_rank, plan, *tools)
            with timed("optimize_step"), closing(step.updates):
                yield step
            with timed("calc_stats"):
                step.metrics = self._metrics(step) | {"ppo/learning_rate": rate}
        self._finish(step)
        step.metrics |= timed.metrics("time/ppo") | {"time/ppo/total": timed.total}

    @property
    def learning_rate(self) -> float:
        return float(self.backend.bare_optimizer.param_groups[0]["lr"])

    @property
    def trained_weights(self) -> int:
        learner = self.backend.learner
        parts = nn.ModuleList(filter(None, [learner.policy, learner.critic]))
        trained = (p for p in parts.parameters() if p.requires_grad)
        return sum(getattr(p, "ds_numel", p.numel()) for p in trained)

    @property
    def fast_paths(self) -> list[FastPath]:
        """The fast paths that are on for the policy."""
        paths = set(self.models.policy.paths | self.sampler.runner.paths)
        if self.backend.bare_optimizer.defaults.get("fused"):
            paths.add(FastPath.FUSED_OPTIMIZER)
        rows, kl_coef = (
            self.config.update.batch_size * self.comm.world_size,
            self.kl_controller.value,
        )
        if not self._stages.needs_old_policy(rows, kl_coef, is_off_policy=False):
            paths.add(FastPath.SINGLE_PASS)
        if self._stages.skips_zero_advantages(kl_coef) and not self.backend.shards_weights:
            paths.add(FastPath.ZERO_ADVANTAGE)
        return [path for path in FastPath if path in paths]

    @property
    def reasons_for_paths_off(self) -> dict[FastPath, str]:
        """Why each fast path is off, for those that the policy or its device rules out."""
        return {**self.models.policy.reasons, **self.sampler.runner.reasons}

    @property
    def _stages(self) -> Stages:
        return Stages(self.config, self.models, self.comm)

    def _plan(self, stages: Stages, batch: TrainBatch) -> StepPlan:
        kl_coef, critic = self.kl_controller.value, self.config.critic
        rows, is_off_policy = len(batch.trajectories), bool(batch.off_policy().any())
        return StepPlan(
            kl_coef=kl_coef,
            has_old_logprobs=stages.needs_old_policy(rows, kl_coef, is_off_policy=is_off_policy),
            is_warming_up=critic is not None and self.steps < critic.warmup_steps,
            starts_at_reference=self._reference_match.holds(),
        )

    def _with_log_probs(self, batch: TrainBatch, stages: Stages, plan: StepPlan) -> TrainBatch:
        """The passes without gradient. Each rank makes them on its share of the rows."""
        models, backend, own = self.models, self.backend, None
        (rows,) = local_rows(batch, stages, self.comm, list(range(len(batch.trajectories))))
        heads = [part for part in backend.learner.modules() if isinstance(part, ValueHead)]
        whole = nn.ModuleList([*heads, *filter(None, [models.value_head])])
        with backend.reading([runner.model for runner in models.runners.values()], [whole]):
            # The guard sees the whole batch, since a rank may be assigned any row.
            if not self._guard.passes(batch, self.sampler.runner):
                batch = batch.without_states()
                self.sampler.fall_back()
            if rows:
                own = batch.of_rows(rows)
                work = partial(stages.compute_log_probs, own, with_old_policy=plan.has_old_logprobs)
                with models.active():
                    own = models.budget.within_memory(
                        work, own.longest_row, trains=False, may_repeat=not backend.shards_weights
                    )
        batch = gathered(batch, rows, own, self.comm)
        require_finite(batch)
        if self.config.critic and self.config.critic.standardise:
            measuring.standardise_value_head(models, backend, batch)
        return self._with_checked_kl(batch, plan) if plan.has_old_logprobs else batch

    def _with_checked_kl(self, batch: TrainBatch, plan: StepPlan) -> TrainBatch:
        if plan.starts_at_reference:
            # The policy equals the reference, so any KL is rounding, which Adam would amplify.
            zeros = torch.zeros_like(batch.penalties)
            batch = replace(batch, ref_logprobs=batch.logprobs, penalties=zeros)
        metrics.warn_of_biased_sampling(batch, self.notices)
        return batch

    def _with_scaled_scores(self, batch: TrainBatch) -> TrainBatch:
        config, scores = self.config.scores, batch.scores
        if config.scale:
            if config.ignores_wild_batches:
                self.moments.append(RunningMoments().merged(scores.sum(1)))
                del self.moments[:-_MOST_BATCHES_REMEMBERED]
            else:
                self.moments = [sum(self.moments, RunningMoments()).merged(scores.sum(1))]
            moments = without_wild_batches(self.moments)
            scores = scaled_scores(scores, batch.mask, moments, centre=config.centre)
        if config.clip is not None:
            scores = scores.clamp(-config.clip, config.clip)
        return replace(batch, scores=scores)

    def _metrics(self, step: Step) -> Metrics:
        record = step.token_record()
        if not step.plan.has_old_logprobs:
            # With one update, the old log-probs are those that the update computed.
            logprobs = step.batch.logprobs.index_put((record.rows, record.columns), record.logprobs)
            batch = step.stages.with_penalties(replace(step.batch, logprobs=logprobs))
            require_finite(batch)
            step.batch = self._with_checked_kl(batch, step.plan)
        of_batch = metrics.batch_metrics(self.config, step.batch, record, step.plan.kl_coef)
        return of_batch | metrics.update_metrics(step.taken)

    def _finish(self, step: Step) -> None:
        self.steps += 1
        if self.config.critic and self.steps == self.config.critic.warmup_steps:
            self.backend.end_warm_up()
        rows, notes = len(step.batch.trajectories), self.model.training_notes
        before = notes.results.get("Responses", (self.steps - 1) * rows) if self.steps > 1 else 0
        results: Metrics = {"Steps": self.steps, "Responses": before + rows}
        results["Mean reward of the last step"] = round(step.mean_score, 4)
        if (kl := step.metrics.get("objective/kl")) is not None:
            self.kl_controller.update(kl, rows)
            results["KL from the reference"] = round(kl, 4)
        notes.results = results
        if self.config.performance.empty_cache:
            release_device_memory()

    def save_checkpoint(
        self,
        directory: str | os.PathLike[str],
        shared: dict[str, Any],
        extra: Any,
        *,
        is_whole: bool = True,
    ) -> None:
        """Every rank must call it. Of the caller's own state, only `extra` may differ by rank.

        Args:
            is_whole: False leaves out the optimizer, the scheduler and the reference's weights.
        """
        self.comm.require_all("save_checkpoint", "Each process has a state of its own")
        parts = self._stateful_parts() if is_whole else {}
        shared = shared | {name: part.state_dict() for name, part in parts.items()}
        shared |= {
            "kl_coef": float(self.kl_controller.value),
            "moments": list(map(asdict, self.moments)),
            "shuffler": self._shuffler.get_state(),
            "steps": self.steps,
            "results": self.model.training_notes.results,
            "value_head": list(self.model.v_head.standardisation or ()),
        }
        checkpoint = state.capture(self.backend, self.scheduler, shared, extra, is_whole=is_whole)
        checkpoint.write(Path(directory), self.comm)

    def load_checkpoint(self, directory: str | os.PathLike[str]) -> tuple[dict[str, Any], Any]:
        """Gives back the shared state, and `extra`."""
        with self.comm.sharing_failures(may_block_others=False):
            checkpoint = Checkpoint.read(Path(directory), self.comm)
            state.check_fit(self.backend, self.scheduler, checkpoint)
        self.comm.all_gather("load_checkpoint", None)
        state.restore(self.backend, checkpoint)
        saved = checkpoint.state
        for name, part in self._stateful_parts().items():
            if name in saved:
                part.load_state_dict(saved[name])
        self.kl_controller.value, self.steps = saved["kl_coef"], saved["steps"]
        self.moments = [RunningMoments(**each) for each in upgrade.score_moments(saved["moments"])]
        self._shuffler.set_state(saved["shuffler"])
        self.model.training_notes.results = saved["results"]
        stored = [each.to(self.device) for each in saved.get("value_head", ())]
        self.model.v_head.standardisation = Standardisation(*stored) if stored else None
        self.models.version += 1
        self.sampler.forget_reference()
        self._reference_match = prepare_models.ReferenceMatch(self.backend)
        return saved, checkpoint.own["extra"]

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"scheduler": self.scheduler, "scaler": self.accelerator.scaler}
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}
