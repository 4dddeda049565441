"""A run's checkpoints: what they hold beside the engine's state, and how a run resumes."""

import time
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path

from ppotune.errors import InputError, warn
from ppotune.run import inputs
from ppotune.run.components import RunComponents
from ppotune.run.inputs import Identity
from ppotune.run.logs import METRICS
from ppotune.run.output_dir import OutputDir, remove_state, state_of
from ppotune.training.checkpoint import DamagedCheckpointError
from ppotune.training.engine import Engine

_DEFAULT_SECONDS_BETWEEN = 300
_LARGEST_SHARE_OF_TIME = 0.1


@dataclass
class Progress:
    """How far a run has come. The names are keys in its checkpoints."""

    prompts_checksum: int
    inputs: Identity = field(default_factory=dict)
    prompts_version: int = 1
    iterations: int = 0
    updates: int = 0
    replaced_groups: int = 0
    """Each has taken one more prompt. It also makes up for a change in the processes' number."""
    evaluated_at: int | None = None
    best_reward: float | None = None
    log_sizes: dict[str, int] = field(default_factory=dict)
    spare_at: int | None = None
    """The position of the checkpoint that only guards against a crash. The next one replaces it."""


class Checkpoints:
    def __init__(self, plan: RunComponents, folder: OutputDir, engine: Engine) -> None:
        self._plan, self._settings, self._folder = plan, plan.settings, folder
        self._engine, self._comm = engine, engine.comm
        self._written_at, self._seconds_to_write = time.monotonic(), 0.0
        self._prompts_an_iteration = plan.settings.global_batch_size // plan.settings.group_size

    def write(self, progress: Progress, position: int, *, is_spare: bool = False) -> None:
        if not self._plan.hooks.writes_checkpoints:
            return
        folder, started = self._folder, time.monotonic()
        own = {
            "log_sizes": self._comm.on_main("logs", folder.synced_log_sizes),
            "inputs": progress.inputs | {"trained": inputs.model_identity(self._plan)},
            "spare_at": position if is_spare else None,
            "prompts_an_iteration": self._prompts_an_iteration,
        }
        try:
            extra = asdict(progress) | own | self._plan.hooks.state_dict()
            self._engine.save_checkpoint(state_of(folder.checkpoint(position)), extra)
        finally:
            self._written_at = time.monotonic()
            self._seconds_to_write = self._written_at - started
        if progress.spare_at != position:
            self.remove_spare(progress)
        progress.spare_at = position if is_spare else None
        if not is_spare:
            keep = self._settings.keep_checkpoints
            self._comm.on_main("pruning", lambda: folder.prune(position, keep))

    def write_spare(self, progress: Progress, position: int) -> None:
        """Nobody asked for this one, so a run that has no room for it goes on without."""
        if self._settings.checkpoint_minutes == 0:
            return
        try:
            self.write(progress, position, is_spare=True)
        except (OSError, InputError) as failure:
            warn(f"{failure} The run goes on, but a crash would lose what it has done since.")

    def remove_spare(self, progress: Progress) -> None:
        if (position := progress.spare_at) is not None:
            self._comm.on_main("pruning", lambda: remove_state(self._folder.checkpoint(position)))
        progress.spare_at = None

    def is_spare_due(self) -> bool:
        """By the main rank's clock."""
        seconds = max(_DEFAULT_SECONDS_BETWEEN, self._seconds_to_write / _LARGEST_SHARE_OF_TIME)
        if self._settings.checkpoint_minutes is not None:
            seconds = 60 * self._settings.checkpoint_minutes
        return self._comm.on_main(
            "the clock", lambda: time.monotonic() - self._written_at > seconds
        )

    def are_kept(self, progress: Progress) -> bool:
        """Whether the run has checkpoints that outlast it, in which case it ends with one."""
        positions = self._comm.on_main("the end", self._folder.checkpoints)
        return bool(self._settings.checkpoint_every or set(positions) - {progress.spare_at})

    def restore(self, fresh: Progress) -> Progress:
        """Load the checkpoint that the run goes on from. Without one, it gives `fresh` back."""
        if (chosen := self._plan.hooks.starting_checkpoint()) is not None:
            return self._load(chosen, fresh)
        if not self._settings.resume:
            return fresh
        positions = self._comm.on_main("resuming", self._folder.checkpoints)
        for position in positions:
            try:
                return self._load(self._folder.checkpoint(position), fresh)
            except DamagedCheckpointError as damage:
                if position == positions[-1]:
                    raise
                warn(f"{damage} Going on from the checkpoint before it.")
        warn(f"There is no run in {self._folder.path} to resume, so a new one starts.")
        return fresh

    def _load(self, checkpoint: Path, fresh: Progress) -> Progress:
        stored = self._engine.load_checkpoint(state_of(checkpoint))
        own = stored.keys() & {each.name for each in fields(Progress)}
        progress = Progress(**{name: stored[name] for name in own})
        # With another number of processes, the prompts must still go on where they stood.
        now = self._prompts_an_iteration
        surplus = stored.get("prompts_an_iteration", now) - now
        progress.replaced_groups += progress.iterations * surplus
        self._plan.hooks.load_state_dict(stored)
        self._plan.prompts.check_same(
            progress.prompts_checksum, progress.prompts_version, checkpoint
        )
        progress.prompts_checksum, progress.prompts_version = (
            fresh.prompts_checksum,
            fresh.prompts_version,
        )
        compare = partial(self._has_new_reward, progress, fresh, checkpoint)
        if self._comm.on_main("resuming", compare):
            # Scores of the old reward say nothing about which model is best under the new one.
            progress.best_reward = None
        # A model that has been trained in place must not pass for the one that the run began with.
        began_with = {} if self._settings.allow_changed_inputs else progress.inputs
        progress.inputs = fresh.inputs | began_with | {"reward": fresh.inputs["reward"]}
        if checkpoint.resolve().parent != self._folder.path.resolve():
            progress.spare_at = None
        return progress

    def _has_new_reward(self, progress: Progress, fresh: Progress, checkpoint: Path) -> bool:
        """Raises if the inputs have changed unasked."""
        stored = progress.inputs or {"reward": self._logged_rewards() or fresh.inputs["reward"]}
        inputs.require_same_reference(stored, fresh.inputs, checkpoint)
        if not self._settings.allow_changed_inputs:
            inputs.require_same_inputs(stored, fresh.inputs, checkpoint)
        return not inputs.is_same_reward(stored, fresh.inputs)

    def _logged_rewards(self) -> list[Identity]:
        """Checkpoints of earlier versions do not describe the reward, but the log names it."""
        try:
            first = next(self._folder.read(METRICS), {}) if self._settings.resume else {}
        except (OSError, ValueError):
            return []
        return [{"name": key[len("reward/") :]} for key in first if key.startswith("reward/")]
