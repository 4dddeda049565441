"""When a run saves its model and its checkpoints, what those hold, and how it resumes."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from threading import Event
from typing import Any

from ppotune import interrupts, upgrade
from ppotune.devices import on_device
from ppotune.distributed.comm import is_known_to_all
from ppotune.errors import InputError, warn
from ppotune.models.saving import saved_parameters, without_progress_bars
from ppotune.run import inputs
from ppotune.run.components import RunComponents
from ppotune.run.inputs import Identity
from ppotune.run.logger import RunLogger
from ppotune.run.logs import METRICS, Record
from ppotune.run.optimizers import move_schedule
from ppotune.run.output_dir import OutputDir, remove_state, state_of
from ppotune.tracking.reporter import Reporter
from ppotune.training.checkpoint import DamagedCheckpointError
from ppotune.training.engine import Engine
from ppotune.user_code.concurrency import in_background

_DEFAULT_AUTOSAVE_SECONDS = 300
_LARGEST_SHARE_OF_TIME = 0.1
_SECONDS_UNTIL_STUCK = 20.0
_LARGEST_KEPT_OPTIMIZER_BYTES = 2**30
_ADAM_BYTES_A_WEIGHT = 8
_NEVER_RESTORED = {"counts_updates", "prompts_checksum"}


@dataclass
class Progress:
    """How far a run has come. The names are keys in its checkpoints."""

    prompts_checksum: int
    inputs: Identity
    counts_updates: bool = False
    iterations: int = 0
    updates: int = 0
    replaced_groups: int = 0
    """Extra prompts that dynamic sampling drew, plus an offset if the number of ranks changed."""
    evaluated_at: int | None = None
    best_reward: float | None = None
    best_at: int = 0
    best_turns: list[list[list[int]]] = field(default_factory=list)
    """The ids of each turn of each response in the best evaluation, to score them again."""
    log_sizes: dict[str, int] = field(default_factory=dict)
    autosave_at: int | None = None
    """The global step of the autosave: a checkpoint against crashes, which the next replaces."""

    @property
    def global_step(self) -> int:
        return self.updates if self.counts_updates else self.iterations

    @property
    def stamp(self) -> Record:
        """What each line of the logs begins with."""
        return {"iteration": self.iterations, "updates": self.updates}


class Checkpoints:
    """Saves and restores a run. Every rank must make each call."""

    def __init__(
        self,
        parts: RunComponents,
        output: OutputDir,
        engine: Engine,
        reporter: Reporter,
        logger: RunLogger,
    ) -> None:
        self._parts, self._settings, self._output = parts, parts.settings, output
        self._engine, self._comm = engine, engine.comm
        self._reporter, self._logger = reporter, logger
        self._written_at, self._seconds_to_write = time.monotonic(), 0.0
        self._last_step, self._saved_step, self._is_consistent = 0, 0, True

    def write_if_due(self, progress: Progress) -> None:
        """Call after an iteration. A checkpoint is named after the step at which it fell due."""
        every, step = self._settings.checkpoint_every, progress.global_step
        before, self._last_step = self._last_step, step
        if every and step // every > before // every:
            self.write(progress, step - step % every)
        elif self._is_autosave_due():
            self._autosave(progress)

    def finish(self, progress: Progress) -> None:
        """Save the final model after a checkpoint, which can extend the run or repeat the save."""
        steps = self._comm.on_main("the end", self._output.checkpoints)
        if self._settings.checkpoint_every or set(steps) - {progress.autosave_at}:
            self.write(progress, progress.global_step)
        else:
            size = _ADAM_BYTES_A_WEIGHT * self._engine.trained_weights
            self._autosave(progress, is_whole=size <= _LARGEST_KEPT_OPTIMIZER_BYTES)
        try:
            self._save_model(self._output.path)
        except OSError as failure:
            if not self._is_in_the_models_way(progress, failure):
                raise
            self._remove_autosave(progress)
            self._save_model(self._output.path)
            warn("The disk had no room for both, so the last checkpoint gave way to the model.")

    def _is_in_the_models_way(self, progress: Progress, failure: OSError) -> bool:
        """Whether the disk is full, and deleting the autosave would make room for the model."""
        if progress.autosave_at is None or not re.search("(?i)no space|quota", str(failure)):
            return False
        files = state_of(self._output.checkpoint(progress.autosave_at)).glob("*")
        freed = self._comm.on_main("the end", lambda: sum(file.stat().st_size for file in files))
        saved = saved_parameters(self._parts.policy)
        return freed >= sum(getattr(p, "ds_numel", p.numel()) * p.itemsize for p in saved)

    @contextmanager
    def saving_if_stuck(self, progress: Progress) -> Iterator[None]:
        """If this block takes long, as when a reward hangs, autosave from another thread."""
        started, comm = time.monotonic(), self._comm

        def watch(has_ended: Event) -> None:
            # The block itself sends no messages, so this thread may, until every rank has left it.
            while not all(comm.all_gather("waiting", has_ended.wait(_SECONDS_UNTIL_STUCK / 10))):
                patience = max(
                    _SECONDS_UNTIL_STUCK, self._seconds_to_write / _LARGEST_SHARE_OF_TIME
                )
                if comm.all_gather("the clock", time.monotonic() - started > patience)[0]:
                    with on_device(self._engine.device):
                        return self._autosave(progress)
            return None

        is_at_risk = self._is_consistent and progress.global_step > self._saved_step
        with in_background(watch) if is_at_risk else nullcontext():
            yield

    def save_best(self) -> None:
        if self._settings.keep_best:
            self._save_model(self._output.best)

    @contextmanager
    def changing_state(self) -> Iterator[None]:
        """In this block weights, progress and logs disagree, so a failure saves no checkpoint."""
        was_consistent, self._is_consistent = self._is_consistent, False
        yield
        self._is_consistent = was_consistent

    @contextmanager
    def postponing_failures(self) -> Iterator[None]:
        """Inside `changing_state`, defer an error or a signal until the run can be saved."""
        try:
            with self._comm.sharing_failures(may_block_others=False):
                yield
                self._comm.all_gather("the end of a global step", None)
        except interrupts.Aborted:
            raise
        except BaseException as stop:
            if self._comm.world_size > 1 and not is_known_to_all(stop):
                raise
            interrupts.postpone(stop)

    @contextmanager
    def saving_on_failure(self, progress: Progress) -> Iterator[None]:
        """Whatever stops the run, its finished iterations are saved, and the error says so."""
        try:
            yield
        except BaseException as stop:
            is_saved, has_model, trouble, output = False, False, None, self._output
            model_folder = output.model_at(progress.global_step)
            if self._can_save(stop, progress):
                try:
                    self.write(progress, progress.global_step)
                    is_saved = self._parts.writes_checkpoints
                except (OSError, InputError) as failure:
                    trouble = failure
                try:
                    # Also without a checkpoint: a disk may have room for the model alone.
                    self._save_model(model_folder)
                    has_model = True
                except (OSError, InputError) as failure:
                    trouble = trouble or failure
            if is_saved:
                stop.add_note(
                    f"All {progress.iterations} finished iterations are saved in {output.path}. "
                    f"To go on, run again with {output.resume_option}."
                )
            elif self._logger.has_begun and (steps := output.checkpoints()):
                stop.add_note(f"Resuming goes on from {output.checkpoint(steps[0])}.")
            if has_model and not is_saved:
                stop.add_note(f"The model as trained so far is saved in {model_folder}.")
            if trouble is not None and not isinstance(stop, OSError):
                stop.add_note(str(trouble))
            raise

    def _can_save(self, stop: BaseException, progress: Progress) -> bool:
        if isinstance(stop, interrupts.Aborted):
            return False
        if self._comm.world_size > 1 and not is_known_to_all(stop):
            return False
        is_ready = self._is_consistent and self._logger.has_begun
        done = self._comm.all_gather("stopping", progress.iterations if is_ready else 0)
        return 0 < min(done) == max(done)

    def _save_model(self, folder: Path) -> None:
        with without_progress_bars():
            self._comm.on_each_rank("saving", lambda: self._parts.policy.save_pretrained(folder))

    def write(
        self, progress: Progress, step: int, *, is_autosave: bool = False, is_whole: bool = True
    ) -> None:
        if not self._parts.writes_checkpoints:
            return
        output, started = self._output, time.monotonic()
        stored: dict[str, Any] = asdict(progress) | {
            "log_sizes": self._comm.on_main("logs", output.synced_log_sizes),
            "inputs": progress.inputs | {"trained": inputs.model_identity(self._parts)},
            "autosave_at": step if is_autosave else None,
            "prompts_an_iteration": self._settings.prompts_per_iteration,
            "prompts_version": upgrade.PROMPTS_VERSION,
        }
        for listener in self._parts.listeners:
            stored |= listener.state_dict()
        try:
            folder = state_of(output.checkpoint(step))
            self._engine.save_checkpoint(
                folder, self._reporter.state_dict(), stored, is_whole=is_whole
            )
        finally:
            self._written_at = time.monotonic()
            self._seconds_to_write = self._written_at - started
        self._saved_step = progress.global_step
        if progress.autosave_at != step:
            self._remove_autosave(progress)
        progress.autosave_at = step if is_autosave else None
        if not is_autosave:
            self._comm.on_main(
                "pruning", lambda: output.prune(step, self._settings.keep_checkpoints)
            )

    def _autosave(self, progress: Progress, *, is_whole: bool = True) -> None:
        """The user did not ask for autosaves, so a failure, such as a full disk, only warns."""
        if self._settings.checkpoint_minutes == 0:
            return
        try:
            self.write(progress, progress.global_step, is_autosave=True, is_whole=is_whole)
        except (OSError, InputError) as failure:
            warn(f"{failure} The run goes on, but a crash would lose what it has done since.")

    def _remove_autosave(self, progress: Progress) -> None:
        if (step := progress.autosave_at) is not None:
            self._comm.on_main("pruning", lambda: remove_state(self._output.checkpoint(step)))
        progress.autosave_at = None

    def _is_autosave_due(self) -> bool:
        """The main rank's clock decides, so that all ranks agree."""
        seconds = max(_DEFAULT_AUTOSAVE_SECONDS, self._seconds_to_write / _LARGEST_SHARE_OF_TIME)
        if self._settings.checkpoint_minutes is not None:
            seconds = 60 * self._settings.checkpoint_minutes
        return self._comm.on_main(
            "the clock", lambda: time.monotonic() - self._written_at > seconds
        )

    def restore(self, fresh: Progress) -> Progress:
        """Load the checkpoint that the run goes on from. Without one, it gives `fresh` back."""
        if self._parts.resume_from is not None:
            return self._load(self._parts.resume_from, fresh)
        if not self._settings.resume:
            return fresh
        steps = self._comm.on_main("resuming", self._output.checkpoints)
        for step in steps:
            try:
                return self._load(self._output.checkpoint(step), fresh)
            except DamagedCheckpointError as damage:
                if step == steps[-1]:
                    raise
                warn(f"{damage} Going on from the checkpoint before it.")
        warn(f"There is no checkpoint in {self._output.path} to resume, so the run starts anew.")
        return fresh

    def _follow_schedule(self, progress: Progress, shared: dict[str, Any], origin: Path) -> None:
        """Set the rate anew, since the run may now be longer, or have lost its optimizer state."""
        if "lacks_optimizer" in shared and progress.global_step < self._settings.length:
            warn(
                f"The optimizer's state was too large to keep in {origin}. The run goes on from "
                "its weights with a new optimizer, and keeps its first reference."
            )
        if not progress.counts_updates:
            move_schedule(self._parts.scheduler, progress.global_step)

    def _load(self, checkpoint: Path, fresh: Progress) -> Progress:
        shared, stored = self._engine.load_checkpoint(state_of(checkpoint))
        log = self._output.path / METRICS
        stored = upgrade.run_state(stored, asdict(fresh), self._settings, self._parts.prompts, log)
        self._reporter.load_state_dict(shared)
        for listener in self._parts.listeners:
            listener.load_state_dict(stored)
        may_change = self._settings.allow_changed_inputs
        # An environment's tasks include columns, and those may be corrected like any other.
        is_excused = may_change and self._parts.prompts.reader.environment_reads
        if stored["prompts_checksum"] != fresh.prompts_checksum and not is_excused:
            raise InputError(
                f"The prompts are not those of the run in {checkpoint}. Resume with the same ones, "
                "or start anew in another folder."
            )
        kept = stored.keys() & {each.name for each in fields(Progress)} - _NEVER_RESTORED
        progress = replace(fresh, **{name: stored[name] for name in kept})
        # If the number of ranks has changed, keep the place in the order of the prompts.
        now = self._settings.prompts_per_iteration
        progress.replaced_groups += progress.iterations * (
            stored.get("prompts_an_iteration", now) - now
        )

        has_new_reward = self._comm.on_main(
            "resuming",
            lambda: inputs.compare(progress.inputs, fresh.inputs, checkpoint, may_change),
        )
        if has_new_reward:
            # Scores of the old reward say nothing about which model is best under the new one.
            progress.best_reward, progress.best_turns = None, []
            self._engine.moments.clear()
        # Keep the starting model's checksum, since the given model may have been trained in place.
        began_with = {} if may_change else progress.inputs
        progress.inputs = fresh.inputs | began_with | {"reward": fresh.inputs["reward"]}
        if checkpoint.resolve().parent != self._output.path.resolve():
            progress.autosave_at = None
        self._last_step = self._saved_step = progress.global_step
        self._follow_schedule(progress, shared, checkpoint)
        return progress
