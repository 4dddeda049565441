"""Pushes the model to the Hub whenever it has earned its best mean score."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

from ppotune.config import PPOConfig
from ppotune.distributed.comm import Comm
from ppotune.errors import InputError, warn
from ppotune.models.wrappers import PreTrainedModelWrapper


@dataclass
class BestPublisher:
    config: PPOConfig
    model: PreTrainedModelWrapper
    comm: Comm
    best_score: float = -math.inf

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
        if all(self.comm.together("a push", lambda: self._pushed(options))):
            self.best_score = mean_score

    def _pushed(self, options: dict[str, Any]) -> bool:
        try:
            self.model.push_to_hub(**options)
        except OSError as failure:
            warn(f"{failure}\nTraining goes on.")
            return False
        return True
