"""The loop of a run: sample, judge, step; now and then evaluate and checkpoint."""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ppotune.core import set_seed
from ppotune.data.prompt_set import PROMPTS_VERSION
from ppotune.distributed.comm import is_known_to_all
from ppotune.errors import InputError, warn
from ppotune.run.display import without_other_bars
from ppotune.run.evaluation import evaluate, reward_figures, text_records
from ppotune.run.folder import RunFolder, state_of
from ppotune.run.history import History
from ppotune.run.interrupts import Interrupts
from ppotune.run.journal import Journal
from ppotune.run.plan import Plan
from ppotune.run.run_trainer import RunTrainer
from ppotune.training.checkpoint import DamagedCheckpointError


@dataclass
class Progress:
    """What a checkpoint holds of the run, beside the trainer's own state."""

    prompts_checksum: int
    prompts_version: int = 1
    iterations: int = 0
    updates: int = 0
    evaluated_at: int | None = None
    best_reward: float | None = None
    log_sizes: dict[str, int] = field(default_factory=dict)
    score_memory: dict[str, Any] = field(default_factory=dict)


class Run:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._settings, self._folder = plan, plan.settings, folder
        self.trainer = RunTrainer(plan, self._after_update)
        self._comm = self.trainer.comm
        self.journal = Journal(folder, plan.settings, writes=self._comm.is_main)
        self._progress = Progress(plan.prompts.checksum(), PROMPTS_VERSION)
        self._interrupts = Interrupts()
        self._is_whole = True
        self._checkpoint_due: int | None = None

    @property
    def _count(self) -> int:
        """How far the run is, in the unit of its length and intervals."""
        progress = self._progress
        return progress.updates if self._plan.counts_updates else progress.iterations

    @property
    def _is_done(self) -> bool:
        return self._count >= self._settings.length

    def run(self) -> History:
        self._restore()
        self._comm.together("a dry run", self.trainer.dry_run)
        if self._count:
            self._take_folder()
        with self._interrupts.caught(), self.journal.open(self._count):
            try:
                with self._comm.sharing_failures(may_block_others=False):
                    self._train()
            except BaseException as stop:
                self._save_what_is_finished(stop)
                raise
            finally:
                self.trainer.encoder.report_cuts()
        return self.journal.history

    def _take_folder(self) -> None:
        """A new run waits with this until its reward has worked, so a slip costs no older run."""

        def begin() -> History:
            self._folder.begin(self._settings, self._progress.log_sizes)
            return History.read(self._folder)

        if not self.journal.has_begun:
            with self._interrupts.deferred():
                self.journal.begin(self._comm.on_main("the folder", begin))

    def _train(self) -> None:
        with self._in_company():
            self._evaluate_if_due()
        while not self._is_done:
            with self._in_company():
                self._comm.exchange("the next iteration", None)
                self._iterate()
                self._evaluate_if_due()
                if self._checkpoint_due is not None and not self._is_done:
                    self._checkpoint(self._checkpoint_due)
        with self._interrupts.deferred():
            keeps_checkpoints = self._comm.on_main("the end", self._folder.checkpoints)
            if self._settings.checkpoint_every or keeps_checkpoints:
                self._checkpoint(self._count)
            self._save_model(self._folder.path)

    def _in_company(self) -> AbstractContextManager[None]:
        """A signal reaches each process at another moment, so it must not break into their talk."""
        return self._interrupts.deferred() if self._comm.world_size > 1 else nullcontext()

    def _iterate(self) -> None:
        plan, settings, progress = self._plan, self._settings, self._progress
        # An iteration's randomness follows from its number, so a broken one can be run again.
        seed = np.random.SeedSequence([settings.seed, progress.iterations]).generate_state(1)[0]
        set_seed(self._comm.own_seed(int(seed)))
        size, started = settings.global_batch_size // settings.group_size, time.perf_counter()
        distinct = plan.prompts.draw(progress.iterations * size, size, settings.seed)
        prompts = [prompt for prompt in distinct for _ in range(settings.group_size)]
        batch = self.trainer.sample(prompts, plan.prompts.columns, is_training=True)
        sampled = time.perf_counter()
        judgement = self.trainer.judge(batch)
        judged = time.perf_counter()
        self._take_folder()

        with self._interrupts.deferred():
            self._is_whole = False
            stats = self.trainer.learn(
                batch, plan.shape_scores(judgement.scores, progress.score_memory)
            )
            ended = time.perf_counter()
            progress.iterations += 1
            tokens = sum(len(sample.output_ids) for sample in batch.samples)
            figures = reward_figures(batch, judgement) | {
                "tokens_per_second": tokens / (ended - started),
                "time/sample": sampled - started,
                "time/reward": judged - sampled,
                "time/train": ended - judged,
            }
            texts = text_records(batch, judgement)
            scalars = {name: value for name, value in stats.items() if isinstance(value, float)}
            self.journal.iteration(self._stamp(), figures | scalars, texts, self._count)
            self._is_whole = True
            self.trainer.track(stats | figures, texts)
            if not plan.counts_updates:
                self._note_checkpoint_if_due()

    def _after_update(self) -> bool:
        self._progress.updates += 1
        if not self._plan.counts_updates:
            return True
        try:
            self._note_checkpoint_if_due()
            self._evaluate_if_due()
        except (InputError, OSError) as failure:
            # Midway through an iteration there is no state that a checkpoint could hold.
            self._interrupts.postpone(failure)
        return not self._is_done

    def _stamp(self) -> dict[str, int]:
        return {"iteration": self._progress.iterations, "updates": self._progress.updates}

    def _evaluate_if_due(self) -> None:
        prompts, progress = self._plan.eval_prompts, self._progress
        is_due = self._count % self._settings.eval_every == 0 or self._is_done
        if prompts is None or not is_due or progress.evaluated_at == self._count:
            return
        started = time.perf_counter()
        figures, texts = evaluate(self._plan, self.trainer, prompts)
        self._take_folder()
        with self._interrupts.deferred():
            if progress.best_reward is None or figures["reward"] > progress.best_reward:
                if self._settings.keep_best:
                    self._save_model(self._folder.best)
                progress.best_reward = figures["reward"]
            figures["time/evaluate"] = time.perf_counter() - started
            self.journal.evaluation(self._stamp(), figures, texts, self._count)
            self.trainer.track_evaluation(figures)
            progress.evaluated_at = self._count

    def _note_checkpoint_if_due(self) -> None:
        """The model is saved now; the state waits for the end of the iteration."""
        every = self._settings.checkpoint_every
        if every and (self._count % every == 0 or self._is_done):
            self._checkpoint_due = self._count
            if self._plan.checkpoints_hold_models:
                self._save_model(self._folder.checkpoint(self._count) / "hf_model")

    def _save_model(self, folder: Path) -> None:
        with without_other_bars():
            self._comm.together("saving", lambda: self.trainer.save_pretrained(folder))

    def _checkpoint(self, count: int) -> None:
        self._checkpoint_due = None
        if not self._plan.checkpoints_hold_state:
            return
        with self._interrupts.deferred():
            self._progress.log_sizes = self._comm.on_main("logs", self._folder.synced_log_sizes)
            self.trainer.save_checkpoint(
                state_of(self._folder.checkpoint(count)), asdict(self._progress)
            )
            if self._comm.is_main:
                self._folder.prune(count, self._settings.keep_checkpoints)

    def _save_what_is_finished(self, stop: BaseException) -> None:
        if not self._can_save(stop):
            if self.journal.has_begun and (counts := self._folder.checkpoints()):
                stop.add_note(f"Resuming goes on from {self._folder.checkpoint(counts[0])}.")
            return
        with self._interrupts.deferred():
            self._checkpoint(self._count)
            self._save_model(self._folder.path)
        stop.add_note(
            f"All {self._progress.iterations} finished iterations are saved in "
            f"{self._folder.path}. To go on, run again with --resume (resume=True)."
        )

    def _can_save(self, stop: BaseException) -> bool:
        if self._comm.world_size > 1 and not is_known_to_all(stop):
            return False
        is_ready = self._is_whole and not isinstance(stop, OSError)
        done = self._comm.exchange("stopping", self._progress.iterations if is_ready else 0)
        return 0 < min(done) == max(done)

    def _restore(self) -> None:
        if self._plan.resume_from is not None:
            self._load(Path(self._plan.resume_from))
        elif self._settings.resume:
            counts = self._comm.on_main("resuming", self._folder.checkpoints)
            checkpoints = [self._folder.checkpoint(count) for count in counts]
            for checkpoint in checkpoints:
                try:
                    return self._load(checkpoint)
                except DamagedCheckpointError as damage:
                    if checkpoint is checkpoints[-1]:
                        raise
                    warn(f"{damage} Going on from the checkpoint before it.")
        return None

    def _load(self, checkpoint: Path) -> None:
        progress = Progress(**self.trainer.load_checkpoint(state_of(checkpoint)))
        prompts = self._plan.prompts
        prompts.check_same(progress.prompts_checksum, progress.prompts_version, checkpoint)
        progress.prompts_checksum, progress.prompts_version = prompts.checksum(), PROMPTS_VERSION
        self._progress = progress
        if self._count > self._settings.length:
            raise InputError(
                f"{checkpoint} is at {self._count}, past this run's length of "
                f"{self._settings.length}. Give a greater length."
            )
