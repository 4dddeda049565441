"""Pushes the model to the Hub whenever it has earned its best mean score."""

import inspect
import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ppotune.config import PPOConfig
from ppotune.distributed.comm import Comm
from ppotune.errors import InputError, warn
from ppotune.models.hub import PushError
from ppotune.models.wrappers import PreTrainedModelWrapper


@dataclass
class BestPublisher:
    config: PPOConfig
    model: PreTrainedModelWrapper
    comm: Comm
    best_score: float = -math.inf
    _unpushed: tuple[float, Path] | None = field(default=None, init=False)
    """The score and the folder of the best model that a failed push left on disk."""

    def __post_init__(self) -> None:
        if options := self.config.push_to_hub_if_best_kwargs:
            try:
                inspect.signature(self.model.push_to_hub).bind(**options)
            except TypeError as mismatch:
                raise InputError(
                    f"push_to_hub_if_best_kwargs must be arguments of push_to_hub: {mismatch}."
                ) from None

    def consider(self, steps_done: int, mean_score: float) -> None:
        """Call it before the update, while the weights are those that earned the score."""
        options: dict[str, Any] = self.config.push_to_hub_if_best_kwargs
        if not options or steps_done % self.config.compare_steps or mean_score <= self.best_score:
            return
        if all(self.comm.on_each_rank("a push", lambda: self._pushed(options, mean_score))):
            self.best_score = mean_score

    def _pushed(self, options: dict[str, Any], score: float) -> bool:
        try:
            self.model.push_to_hub(**options)
        except OSError as failure:
            if isinstance(failure, PushError):
                best = self._keep_the_better(score, failure.folder)
                failure = PushError(failure.repo_id, failure.reason, best)
            warn(f"{failure}\nTraining goes on.")
            return False
        if self._unpushed is not None and self._unpushed[0] <= score:
            shutil.rmtree(self._unpushed[1], ignore_errors=True)
            self._unpushed = None
        return True

    def _keep_the_better(self, score: float, folder: Path) -> Path:
        """Keep only the best unpushed model, so that a bad Hub token cannot fill the disk."""
        copies = [self._unpushed, (score, folder)] if self._unpushed else [(score, folder)]
        *worse, self._unpushed = sorted(copies, key=lambda copy: copy[0])
        for _, path in worse:
            shutil.rmtree(path, ignore_errors=True)
        return self._unpushed[1]
