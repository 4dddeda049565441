"""Listeners for trlX's own behaviour: its score scaling, and saving the model at checkpoints."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppotune.compat.trlx.configs import PPOConfig
from ppotune.distributed.comm import Comm
from ppotune.models.saving import without_progress_bars
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.rollouts import TokenScores
from ppotune.run.events import Listener
from ppotune.run.output_dir import OutputDir
from ppotune.run.settings import RunSettings


@dataclass
class ScoreScaling(Listener):
    method: PPOConfig
    _ref_std: float | None = None

    def __call__(self, scores: list[TokenScores]) -> list[TokenScores]:
        """Clip, then divide by the reference std under "ref". The engine handles "running"."""
        if limit := self.method.cliprange_reward:
            scores = [row.clip(-limit, limit) for row in scores]
        if self.method.scale_reward != "ref":
            return scores
        if self._ref_std is None:
            totals = [row.sum() for row in scores]
            measured = float(np.std(totals, ddof=1)) if len(totals) > 1 else 0.0
            self._ref_std = self.method.ref_std or (measured if measured > 1e-8 else 1.0)
        return [row / self._ref_std for row in scores]

    def state_dict(self) -> dict[str, Any]:
        return {"score_memory": {"ref_std": self._ref_std}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ref_std = state.get("score_memory", {}).get("ref_std")


@dataclass
class ModelAtEachCheckpoint(Listener):
    """Saves the model at the exact checkpoint step. The run's state follows after the iteration."""

    settings: RunSettings
    policy: PreTrainedModelWrapper
    output: OutputDir
    comm: Comm

    def on_step(self, global_step: int) -> None:
        every = self.settings.checkpoint_every
        if every and (global_step % every == 0 or global_step >= self.settings.length):
            folder = self.output.checkpoint(global_step) / "hf_model"
            with without_progress_bars():
                self.comm.on_each_rank("saving", lambda: self.policy.save_pretrained(folder))
