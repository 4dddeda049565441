"""The loop of a run: sample, score, train and log, and now and then evaluate and checkpoint."""

import logging
import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ppotune import interrupts
from ppotune.core import set_seed
from ppotune.errors import warn
from ppotune.rollouts import Rollout, mean_trained_tokens
from ppotune.run import scoring
from ppotune.run.checkpoints import Checkpoints, Progress
from ppotune.run.components import RunComponents
from ppotune.run.evaluation.held_out import evaluate, score_again
from ppotune.run.events import Iteration, Listener
from ppotune.run.logger import RunLogger
from ppotune.run.logs import Record
from ppotune.run.records import reward_metrics
from ppotune.run.worker import Job, RolloutWorker
from ppotune.stopwatch import Stopwatch
from ppotune.training.engine import Engine
from ppotune.types import Metrics

# torchrun and most job schedulers follow SIGTERM with SIGKILL after 30 seconds.
_SECONDS_TO_FINISH_AN_ITERATION = 10
_SCORE_ROUNDING = 1e-4


@dataclass
class TrainLoop:
    """Every rank runs it, and all hold the same rollouts and the same progress."""

    parts: RunComponents
    engine: Engine
    worker: RolloutWorker
    logger: RunLogger
    checkpoints: Checkpoints
    listeners: Sequence[Listener]
    progress: Progress

    def __post_init__(self) -> None:
        self.settings, self.comm = self.parts.settings, self.engine.comm
        self._groups = self.settings.prompts_per_iteration
        self._next_job: Job | None = None
        self._is_called_off = False
        self._waiting = partial(self.checkpoints.saving_if_stuck, self.progress)

    def run(self) -> None:
        progress, settings = self.progress, self.settings
        if progress.global_step and progress.global_step >= settings.length:
            self._say(
                f"The run has done all its {settings.length} iterations, so nothing is left to "
                "train. To go on, ask for more."
            )
        elif progress.best_turns:
            self._score_best_again()
        self._evaluate_if_due()
        while not self._is_done:
            record = self._iterate()
            interrupts.raise_pending()
            record = record | {f"eval/{name}": x for name, x in self._evaluate_if_due().items()}
            self._is_called_off |= any(each.ends_run(record) for each in self.listeners)
            if self._is_done:
                self._evaluate_if_due()
            else:
                self.checkpoints.write_if_due(progress)
        if self.parts.saves_final_model:
            self.checkpoints.finish(progress)
        if progress.global_step < settings.length:
            self._say(f"The run ended at iteration {progress.global_step}: {self._early_end}.")

    def _iterate(self) -> Record:
        progress, settings = self.progress, self.settings
        # Seed each iteration by its number, so that an interrupted one repeats exactly.
        seed = np.random.SeedSequence([settings.seed, progress.iterations]).generate_state(1)[0]
        set_seed(self.comm.rank_seed(int(seed)))
        timed = Stopwatch("sample", "reward", *["sync"] * bool(settings.sampler_url))

        if self._next_job is None:
            self._sync(timed)
        job, self._next_job = self._next_job or self._submit(0, self._groups, timed), None
        rollouts = self._collect(job, timed)
        metrics = reward_metrics(rollouts)
        rollouts, replaced = self._select(rollouts, timed)
        if settings.overlap and progress.global_step + 1 < settings.length:
            self._sync(timed)
            self._next_job = self._submit(self._groups + replaced, self._groups, timed)

        self.logger.begin()
        with self.checkpoints.changing_state():
            with timed("train"):
                metrics |= self._train(rollouts)
            progress.iterations += 1
            progress.replaced_groups += replaced
            if not progress.counts_updates:
                self._end_global_step()
            tokens = sum(each.trained_tokens for each in rollouts)
            metrics |= timed.metrics("time") | {"tokens_per_second": tokens / timed.total}
            metrics |= {"replaced_groups": replaced} if settings.dynamic_sampling else {}
            record = self.logger.log_iteration(progress.stamp, metrics, rollouts)

        iteration = Iteration(progress.global_step, record, metrics, rollouts)
        for listener in self.listeners:
            listener.on_iteration(iteration)
        return record

    def _sync(self, timed: Stopwatch) -> None:
        with timed("sample"), timed("sync") if self.settings.sampler_url else nullcontext():
            self.worker.sync()

    def _submit(self, skipped: int, count: int, timed: Stopwatch) -> Job:
        """Start sampling a group for each of `count` prompts, skipping the next `skipped` ones."""
        progress, settings = self.progress, self.settings
        start = progress.iterations * self._groups + progress.replaced_groups + skipped
        with timed("sample"):
            with interrupts.allowed():
                prompts = self.parts.prompts.draw(start, count, settings.seed)
            self.comm.all_gather("the next iteration", None)
            rows = [prompt for prompt in prompts for _ in range(settings.group_size)]
            return self.worker.submit(rows, is_training=True)

    def _collect(self, job: Job, timed: Stopwatch) -> list[Rollout]:
        """The job's rollouts, with their scores."""
        with timed("sample"):
            rollouts = self.worker.result(job)
        with timed("reward"):
            step = self.progress.global_step
            return scoring.compute_rewards(
                self.parts, self.comm, rollouts, step, is_training=True, waiting=self._waiting
            )

    def _select(self, rollouts: list[Rollout], timed: Stopwatch) -> tuple[list[Rollout], int]:
        """What to train on, and how many groups `dynamic_sampling` has replaced."""
        settings, replaced = self.settings, 0
        if not self.parts.masks_unscored:
            return rollouts, replaced
        groups = scoring.trainable_groups(rollouts, settings)
        for _ in range(settings.dynamic_sampling_rounds if settings.dynamic_sampling else 0):
            places = [place for place, group in enumerate(groups) if scoring.has_no_signal(group)]
            if not places:
                break
            more = self._collect(self._submit(self._groups + replaced, len(places), timed), timed)
            for place, group in zip(places, scoring.trainable_groups(more, settings), strict=True):
                groups[place] = group
            replaced += len(places)
        rollouts = [rollout for group in groups for rollout in group]
        scoring.warn_if_untrainable(rollouts, self.logger.history, self.engine.notices)
        return rollouts, replaced

    def _train(self, rollouts: list[Rollout]) -> Metrics:
        for listener in self.listeners:
            listener.on_rollouts(rollouts)
        if not (tokens := mean_trained_tokens(rollouts)):
            return {}
        steering = self.parts.scheduler if self.settings.steers_rate else None
        with self.engine.step(*scoring.local_rows(self.parts, self.comm, rollouts)) as step:
            for listener in self.listeners:
                listener.on_batch(step)
            for _ in step.updates:
                self.progress.updates += 1
                if self.progress.counts_updates:
                    with self.checkpoints.postponing_failures():
                        self._end_global_step()
                        self._evaluate_if_due()
                if self._is_out_of_time() or self._is_done:
                    break
                if steering:
                    steering.after_update(step, tokens)
        return step.metrics | (steering.after_step(step, tokens) if steering else {})

    def _end_global_step(self) -> None:
        with warnings.catch_warnings():
            # torch warns if no optimizer step came first, but such an iteration counts too.
            warnings.filterwarnings("ignore", "Detected call of")
            self.parts.scheduler.step()
        for listener in self.listeners:
            self._is_called_off |= bool(listener.on_step(self.progress.global_step))

    def _evaluate_if_due(self) -> Record:
        progress, step, timed = self.progress, self.progress.global_step, Stopwatch()
        is_due = step % self.settings.eval_every == 0 or self._is_done
        if self.parts.eval_prompts is None or not is_due or progress.evaluated_at == step:
            return {}
        if self._next_job:
            # The server must finish with the old weights before it gets the new ones.
            self.worker.result(self._next_job)
        metrics, rollouts, *_ = evaluate(
            self.parts, self.worker, self.parts.eval_prompts, step, waiting=self._waiting
        )
        self.logger.begin()
        best = -math.inf if progress.best_reward is None else progress.best_reward
        if metrics["reward"] > best:
            self.checkpoints.save_best()
            progress.best_reward, progress.best_at = metrics["reward"], step
            progress.best_turns = [each.turns for each in rollouts]
        metrics["time/evaluate"] = timed.total
        with self.checkpoints.changing_state():
            self.logger.log_evaluation(progress.stamp, metrics, rollouts)
            progress.evaluated_at = step
        for listener in self.listeners:
            listener.on_evaluation(step, metrics)
        return metrics

    def _score_best_again(self) -> None:
        """The reward may have been edited while the run was stopped, and scores must compare."""
        progress, prompts = self.progress, self.parts.eval_prompts
        if prompts is None or (before := progress.best_reward) is None:
            return
        if self.parts.teacher and self.parts.teacher.is_the_reward:
            return
        parts = replace(self.parts, teacher=None)
        now = score_again(parts, self.worker, prompts, progress.best_at, progress.best_turns)
        if not math.isclose(now, before, rel_tol=_SCORE_ROUNDING):
            progress.best_reward = None if math.isnan(now) else now
            self.engine.moments.clear()
            self._say(
                f"The reward has changed, or is random: the best evaluation's responses scored "
                f"{before:.4g}, and now score {now:.4g}. Later evaluations are compared with that."
            )

    def _say(self, message: str) -> None:
        if self.comm.is_main:
            logging.getLogger(__name__).warning(message)

    def _is_out_of_time(self) -> bool:
        is_late = interrupts.seconds_since_terminated() > _SECONDS_TO_FINISH_AN_ITERATION
        if is_late := any(self.comm.all_gather("the next update", is_late)):
            warn("To be saved before a SIGKILL, this iteration leaves out any further updates.")
        return is_late

    @property
    def _is_done(self) -> bool:
        return self.progress.global_step >= self.settings.length or self._early_end is not None

    @property
    def _early_end(self) -> str | None:
        """Why the run ends before its full length, if it does."""
        goal, best = self.settings.stop_at_reward, self.progress.best_reward
        if goal is not None and best is not None and best >= goal:
            return f"an evaluation's reward of {best:.4g} has reached stop_at_reward"
        return "a callback has asked for that" if self._is_called_off else None
