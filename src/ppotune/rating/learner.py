"""Keeps a model trained on a list of ratings, one update each, in their order.

The ratings alone decide the model. A checkpoint only saves repeating them from the first.
"""

import math
import re
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ppotune.algorithm.estimators import AdvantageInputs
from ppotune.engine_config import AdvantageConfig
from ppotune.errors import warn
from ppotune.models.model_utils import hidden_size
from ppotune.models.saving import without_progress_bars
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.rating.ratings import Rating
from ppotune.training.checkpoint import DamagedCheckpointError
from ppotune.training.checkpoint_files import remove_checkpoint
from ppotune.training.engine import Engine
from ppotune.types import Trajectory

STATE_FOLDER = "rating_state"
_SCORES = {"a": (1.0, -1.0), "b": (-1.0, 1.0), "neither": (-0.5, -0.5)}
_ADAPTER_RATE, _FULL_RATE, _WIDTH_OF_THE_RATES = 3e-4, 1e-5, 768
# Learning for this many times as long as a checkpoint takes makes the next one due.
_LEARNING_PER_CHECKPOINT = 3


def scores_as_advantages(inputs: AdvantageInputs, config: AdvantageConfig) -> Tensor:
    """Taking off the pair's mean would turn "neither" into a tie."""
    return inputs.totals


def default_rate(policy: PreTrainedModelWrapper) -> float:
    """Steering needs a batch to measure, so the rate is fixed."""
    rate = _ADAPTER_RATE if policy.is_peft_model else _FULL_RATE
    return rate * min(1, _WIDTH_OF_THE_RATES / hidden_size(policy.pretrained_model))


class Learner:
    def __init__(self, engine: Engine, folder: Path, ratings: Sequence[Rating]) -> None:
        """`engine` has the model as it was before any rating."""
        self._engine, self._folder, self._states = engine, folder, folder / STATE_FOLDER
        self._rate, self._kl_coef = engine.learning_rate, engine.kl_controller.value
        self._learned: list[Rating] = []
        self._seconds_to_write = self._seconds_at_risk = 0.0
        self.is_saved = False
        if not (ratings and self._checkpoint([]).exists()):
            self._write_checkpoint()
        self._go_back(ratings)

    def lag(self, ratings: Sequence[Rating]) -> float:
        """How many of these are yet to be learned. Infinite if a learned one was taken back."""
        is_prefix = list(ratings[: len(self._learned)]) == self._learned
        return len(ratings) - len(self._learned) if is_prefix else math.inf

    def advance(self, ratings: Sequence[Rating]) -> None:
        """Take one step towards a `lag` of 0."""
        self.is_saved, started = False, time.monotonic()
        if math.isinf(self.lag(ratings)):
            return self._go_back(ratings)
        rating = ratings[len(self._learned)]
        first, second = rating.responses
        if rating.choice == "neither" or (rating.choice != "tie" and first.ids != second.ids):
            # The weights that sampled them are at most one update older, so no weight corrects it.
            rows = [
                Trajectory(each.prompt_ids, each.ids, temperature=rating.temperature)
                for each in rating.responses
            ]
            rows = [replace(row, policy_version=self._engine.models.version) for row in rows]
            with self._engine.step(rows, [[x] for x in _SCORES[rating.choice]], [0, 0]) as step:
                step.run()
        self._learned.append(rating)
        self._seconds_at_risk += time.monotonic() - started
        return None

    def save(self, *, is_last: bool = False) -> None:
        """Save the model, and a checkpoint if one is due. Only the last repeats a failed save."""
        if is_last or not self.is_saved:
            self.is_saved = True
            with without_progress_bars():
                self._engine.model.save_pretrained(self._folder)
        patience = 0 if is_last else _LEARNING_PER_CHECKPOINT * self._seconds_to_write
        if self._seconds_at_risk > patience:
            self._write_checkpoint()

    def _go_back(self, ratings: Sequence[Rating]) -> None:
        """Load the newest checkpoint that has learned nothing but the first of these ratings."""
        for count in self._counts(ratings):
            try:
                self._engine.load_checkpoint(self._checkpoint(ratings[:count]))
            except DamagedCheckpointError as damage:
                remove_checkpoint(self._checkpoint(ratings[:count]))
                if not count:
                    damage.add_note("It is now removed. Start again, and no rating is lost.")
                    raise
                warn(f"{damage} Its ratings are learned again.")
                continue
            # The flags may have changed since.
            self._engine.backend.bare_optimizer.param_groups[0]["lr"] = self._rate
            self._engine.kl_controller.value = self._kl_coef
            self._learned, self._seconds_at_risk = list(ratings[:count]), 0
            return
        raise FileNotFoundError(f"{self._states} was removed. Start again, and no rating is lost.")

    def _write_checkpoint(self) -> None:
        started, learned = time.monotonic(), self._learned
        self._engine.save_checkpoint(self._checkpoint(learned), {}, None)
        self._seconds_to_write, self._seconds_at_risk = time.monotonic() - started, 0
        if learned:
            # The one before the newest is for taking a rating back.
            kept = [self._checkpoint(learned[:n]) for n in (*self._counts(learned)[:2], 0)]
            for path in self._checkpoints().difference(kept):
                remove_checkpoint(path)

    def _counts(self, ratings: Sequence[Rating]) -> list[int]:
        """For each checkpoint on the way through these ratings, how many it has, the most first."""
        counts = {int(path.name.partition("-")[0]) for path in self._checkpoints()}
        found = (n for n in counts if n <= len(ratings) and self._checkpoint(ratings[:n]).exists())
        return sorted(found, reverse=True)

    def _checkpoints(self) -> set[Path]:
        """Also those of which a kill has left only a part."""
        names = (re.search(r"\d+-[\da-f]{8}", path.name) for path in self._states.iterdir())
        return {self._states / name[0] for name in names if name}

    def _checkpoint(self, learned: Sequence[Rating]) -> Path:
        taught = [
            (each.choice, each.temperature, [(x.prompt_ids, x.ids) for x in each.responses])
            for each in learned
        ]
        return self._states / f"{len(learned)}-{zlib.crc32(repr(taught).encode()):08x}"
