"""The loop of a run: sample, judge, learn; now and then evaluate and checkpoint."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from ppotune import interrupts
from ppotune.core import set_seed
from ppotune.data.prompt_set import PROMPTS_VERSION
from ppotune.distributed.comm import is_known_to_all
from ppotune.errors import InputError, warn
from ppotune.rewards.combined import RewardOutput
from ppotune.rollouts import Batch
from ppotune.run import inputs
from ppotune.run.checkpoints import Checkpoints, Progress
from ppotune.run.components import RunComponents
from ppotune.run.evaluation.held_out import evaluate
from ppotune.run.logger import RunLogger
from ppotune.run.output_dir import OutputDir
from ppotune.run.records import reward_metrics, text_records
from ppotune.run.report.history import History
from ppotune.run.report.terminal import without_other_bars
from ppotune.run.supply import Supply
from ppotune.run.worker import RolloutWorker, prompt_encoder
from ppotune.training.engine import Engine
from ppotune.training.measuring import STEP_KL
from ppotune.types import Metrics
from ppotune.user_code.loading import described
from ppotune.user_code.retries import call_with_retries

# torchrun and most job schedulers follow SIGTERM with SIGKILL after 30 seconds.
_SECONDS_TO_FINISH_AN_ITERATION = 10
_MOST_UNSCORED_ITERATIONS = 20
_logger = logging.getLogger(__name__)


class Run:
    """Its public members, apart from `run`, are for the plan's hooks."""

    def __init__(self, plan: RunComponents, folder: OutputDir) -> None:
        self.plan, self.folder, self._settings = plan, folder, plan.settings
        # Before the engine, which may shard the weights.
        self.progress = Progress(plan.prompts.checksum(), inputs.identity(plan), PROMPTS_VERSION)
        self._input_paths = inputs.input_paths(plan.settings, inputs.loaded_sources(plan))
        self._input_paths += inputs.adapter_origins(plan, folder.model_folders())
        self._encoder = prompt_encoder(plan)
        self.engine = Engine(
            plan.settings,
            plan.policy,
            plan.ref_model,
            tokenizer=plan.tokenizer,
            optimizer=plan.optimizer,
            scheduler=plan.scheduler,
            value_model=plan.value_model,
            planned_steps=plan.settings.length,
        )
        self._comm, self._collector = (
            self.engine.comm,
            RolloutWorker(plan, self._encoder, self.engine),
        )
        self._supply = Supply(plan, self._collector, self.engine)
        self._journal = RunLogger(folder, plan.settings, writes=self._comm.is_main)
        self._checkpoints = Checkpoints(plan, folder, self.engine)
        self._requested_checkpoint: int | None = None
        self._is_called_off = False
        self._is_consistent = True
        """Whether the weights, the progress and the logs agree, so that they can be saved."""

    @property
    def position(self) -> int:
        """In the unit of `settings.length`: iterations, unless the hooks count otherwise."""
        return self.plan.hooks.position(self)

    @property
    def _is_done(self) -> bool:
        return self.position >= self._settings.length or self._early_end is not None

    @property
    def _early_end(self) -> str | None:
        """Why the run ends whatever its length, if it does."""
        goal, best = self._settings.stop_at_reward, self.progress.best_reward
        if goal is not None and best is not None and best >= goal:
            return f"an evaluation's reward of {best:.4g} has reached stop_at_reward"
        return "a callback returned True" if self._is_called_off else None

    def run(self) -> History:
        with self.engine.tracking.ending(), ExitStack() as lock:
            self._comm.on_main("the folder", lambda: self._claim_folder(lock))
            self.progress = self._checkpoints.restore(self.progress)
            if self.position > self._settings.length:
                raise InputError(
                    f"The checkpoint is at {self.position}, past this run's length of "
                    f"{self._settings.length}. Give a greater length."
                )
            lock.enter_context(self._collector.using_server(self.folder.path))
            self._comm.together("a dry run", self._collector.dry_run)
            with interrupts.caught(), self._journal.open(self.position):
                try:
                    with self._comm.sharing_failures(may_block_others=False):
                        self._train()
                except BaseException as stop:
                    self._save_what_is_finished(stop)
                    raise
                finally:
                    self._encoder.report_cuts()
        if self._comm.is_main and self.position < self._settings.length:
            _logger.warning("The run ended at iteration %d: %s.", self.position, self._early_end)
        return self._journal.history

    def _claim_folder(self, lock: ExitStack) -> None:
        lock.enter_context(self.folder.locked())
        is_adapter = self.plan.policy.is_peft_model
        self.folder.check(self._settings, self._input_paths, saves_configs=not is_adapter)

    def _begin_writing(self) -> None:
        """A new run waits with this until its reward has worked, so a slip costs no older run."""

        def begin() -> History:
            self.folder.begin(self._settings, self.progress.log_sizes)
            return History.read(self.folder)

        if not self._journal.has_begun:
            self._journal.begin(self._comm.on_main("the folder", begin))

    def _train(self) -> None:
        checkpoints, progress = self._checkpoints, self.progress
        if self.position:
            self._begin_writing()
        self.evaluate_if_due()
        while not self._is_done:
            self._iterate()
            if self.plan.callbacks:
                self._is_called_off = self._comm.on_main("the callbacks", self._call_back)
            interrupts.raise_pending()
            self.evaluate_if_due()
            if self._is_done:
                break
            if self._requested_checkpoint is not None:
                checkpoints.write(progress, self._requested_checkpoint)
                self._requested_checkpoint = None
            elif checkpoints.is_spare_due():
                # It guards against a crash, and the next checkpoint replaces it.
                checkpoints.write_spare(progress, self.position)
        # With a checkpoint first, resuming can repeat a save that is killed.
        if checkpoints.are_kept(progress):
            checkpoints.write(progress, self.position)
        else:
            checkpoints.write_spare(progress, self.position)
        self.save_model(self.folder.path)
        checkpoints.remove_spare(progress)

    def _iterate(self) -> None:
        plan, settings, progress = self.plan, self._settings, self.progress
        # An iteration's randomness follows from its number, so a broken one can be run again.
        seed = np.random.SeedSequence([settings.seed, progress.iterations]).generate_state(1)[0]
        set_seed(self._comm.own_seed(int(seed)))
        started = time.perf_counter()
        chosen = self._supply.take(progress, self.position)
        batch, rewards, judged_at = chosen.batch, chosen.rewards, time.perf_counter()
        if not rewards.scored_rows:
            self._note_unscored_batch()
        elif not chosen.has_trained_token:
            self.engine.notices.warn(
                "unfinished",
                "Every response of an iteration was cut off, so mask_unfinished left it without an "
                "update. Raise max_new_tokens.",
            )
        self._begin_writing()

        with self._changing_state():
            stats = self._learn(batch, rewards) if chosen.has_trained_token else {}
            ended = time.perf_counter()
            progress.iterations += 1
            progress.replaced_groups += chosen.replaced_groups
            tokens = batch.mean_trained_tokens
            if STEP_KL in stats:
                plan.scheduler.steer(stats[STEP_KL], tokens)
            plan.hooks.after_iteration(self)
            metrics = reward_metrics(*chosen.unfiltered) | {
                "tokens_per_second": tokens * len(batch.samples) / (ended - started),
                **self._supply.seconds,
                "time/train": ended - judged_at,
            }
            if settings.dynamic_sampling:
                metrics["replaced_groups"] = chosen.replaced_groups
            texts = text_records(batch, rewards)
            scalars = {name: value for name, value in stats.items() if isinstance(value, float)}
            if not settings.has_reference:
                # Programs that read the log expect this key.
                scalars["objective/kl"] = float("nan")
            self._journal.log_iteration(self._stamp(), metrics | scalars, texts)
        if texts := [texts[row] for row in rewards.scored_rows]:
            table = {"query": [t["prompt"] for t in texts], "response": [t["reply"] for t in texts]}
            totals = [t["reward"] for t in texts]
            self.engine.tracking.log(stats | metrics, table, totals, list(table))
        self._journal.show_iteration(self.position)

    def _call_back(self) -> bool:
        """Whether one ends the run. Only True does, since `file.write` returns something too."""
        ends = False
        for callback in self.plan.callbacks:
            name = f"The callback {getattr(callback, '__name__', type(callback).__name__)}"
            call = partial(callback, dict(self._journal.history.metrics[-1]))
            if isinstance(result := call_with_retries({name: call})[name], Exception):
                raise InputError(f"{name} raised {described(result)}.") from result
            ends |= (result.item() if getattr(result, "ndim", None) == 0 else result) is True
        return ends

    def _note_unscored_batch(self) -> None:
        recent = self._journal.history.series("reward")[-_MOST_UNSCORED_ITERATIONS:]
        if sum(map(math.isnan, recent)) == _MOST_UNSCORED_ITERATIONS:
            raise InputError(
                f"Every reward has given None for all samples of over {len(recent)} iterations in "
                "a row, so there is nothing to learn from. Check the rewards and their columns."
            )
        self.engine.notices.warn(
            "unscored", "Every reward gave None for a whole batch. Such an iteration has no update."
        )

    def _learn(self, batch: Batch, rewards: RewardOutput) -> Metrics:
        scored, rows = rewards.scored_rows, [sample.trajectory for sample in batch.samples]
        shaped = self.plan.hooks.shape_scores([rewards.scores[row] for row in scored])
        scores = dict(zip(scored, shaped, strict=True))
        own = range(len(rows))[self._comm.share(len(rows))]
        scheduler, on_forecast = self.plan.scheduler, None
        if self._settings.steers_rate and not scheduler.measurements:
            on_forecast = partial(scheduler.leave_start, tokens=batch.mean_trained_tokens)
        return self.engine.train_on(
            [rows[row] for row in own],
            # `select` has masked the rows without a score, so their zero is never read.
            [scores[row].tolist() if row in scores else [0.0] for row in own],
            # By place, since rows with equal prompts may differ in the columns that a reward reads.
            groups=[row // self._settings.group_size for row in own],
            after_update=self._after_update,
            on_forecast=on_forecast,
        )

    @contextmanager
    def _changing_state(self) -> Iterator[None]:
        """After a failure in here, there is no state that a checkpoint could hold."""
        was_consistent, self._is_consistent = self._is_consistent, False
        yield
        self._is_consistent = was_consistent

    def _after_update(self) -> bool:
        """Whether the iteration's updates go on."""
        self.progress.updates += 1
        self.plan.hooks.after_update(self)
        is_late = interrupts.seconds_since_terminated() > _SECONDS_TO_FINISH_AN_ITERATION
        if any(self._comm.all_gather("the next update", is_late)):
            warn("To be saved before a SIGKILL, this iteration leaves out any further updates.")
            return False
        return not self._is_done

    @contextmanager
    def postponing_failures(self) -> Iterator[None]:
        """For work inside an iteration: what stops the run waits until that can be saved."""
        try:
            with self._comm.sharing_failures(may_block_others=False):
                yield
                self._comm.all_gather("the end of a hook", None)
        except interrupts.Aborted:
            raise
        except (InputError, OSError, KeyboardInterrupt, SystemExit) as stop:
            interrupts.postpone(stop)

    def _stamp(self) -> dict[str, int]:
        return {"iteration": self.progress.iterations, "updates": self.progress.updates}

    def evaluate_if_due(self) -> None:
        prompts, progress = self.plan.eval_prompts, self.progress
        is_due = self.position % self._settings.eval_every == 0 or self._is_done
        if prompts is None or not is_due or progress.evaluated_at == self.position:
            return
        started = time.perf_counter()
        self._supply.wait()
        self.engine.release_sampler_memory()
        metrics, batch, rewards = evaluate(self.plan, self._collector, prompts, self.position)
        self._begin_writing()
        if metrics["reward"] > (
            -math.inf if progress.best_reward is None else progress.best_reward
        ):
            if self._settings.keep_best:
                self.save_model(self.folder.best)
            progress.best_reward = metrics["reward"]
        metrics["time/evaluate"] = time.perf_counter() - started
        with self._changing_state():
            self._journal.log_evaluation(self._stamp(), metrics, text_records(batch, rewards))
            progress.evaluated_at = self.position
        self.engine.tracking.log_beside({f"eval/{name}": x for name, x in metrics.items()})
        self._journal.show_evaluation(self.position)

    def request_checkpoint_if_due(self) -> bool:
        """Says whether one is due. It is written once the iteration has ended."""
        every = self._settings.checkpoint_every
        if every and (self.position % every == 0 or self._is_done):
            self._requested_checkpoint = self.position
            return True
        return False

    def save_model(self, folder: Path) -> None:
        with without_other_bars():
            self._comm.together("saving", lambda: self.plan.policy.save_pretrained(folder))

    def _save_what_is_finished(self, stop: BaseException) -> None:
        is_saved, trouble = False, None
        if self._can_save(stop):
            if isinstance(stop, InputError):
                self.progress.inputs = inputs.open_to_mending(self.progress.inputs)
            try:
                self._checkpoints.write(self.progress, self.position)
                is_saved = self.plan.hooks.writes_checkpoints
                self.save_model(self.folder.path)
            except (OSError, InputError) as failure:
                trouble = failure
        if is_saved:
            stop.add_note(
                f"All {self.progress.iterations} finished iterations are saved in "
                f"{self.folder.path}. To go on, run again with --resume (resume=True)."
            )
        elif self._journal.has_begun and (positions := self.folder.checkpoints()):
            stop.add_note(f"Resuming goes on from {self.folder.checkpoint(positions[0])}.")
        if trouble is not None and not isinstance(stop, OSError):
            stop.add_note(str(trouble))

    def _can_save(self, stop: BaseException) -> bool:
        if isinstance(stop, interrupts.Aborted):
            return False
        if self._comm.world_size > 1 and not is_known_to_all(stop):
            return False
        is_ready = self._is_consistent and self._journal.has_begun
        done = self._comm.all_gather("stopping", self.progress.iterations if is_ready else 0)
        return 0 < min(done) == max(done)
