"""trlX's habits in the loop. Its step is one optimizer update, where ours is a whole iteration."""

from pathlib import Path
from typing import Any

import numpy as np

from ppotune.compat.trlx.configs import TRLConfig
from ppotune.rewards.combined import Scores
from ppotune.run.components import Hooks
from ppotune.run.loop import Run


class TrlxSchedule(Hooks):
    def __init__(self, config: TRLConfig, resume_from: str | None) -> None:
        self._method, self._resume_from = config.method, resume_from
        self._ref_std: float | None = None
        self.eval_generation_kwargs = config.method.gen_kwargs | {
            "batch_size": config.method.chunk_size
        }
        self.writes_checkpoints = config.train.save_optimizer

    def position(self, run: Run) -> int:
        return run.progress.updates

    def starting_checkpoint(self) -> Path | None:
        return None if self._resume_from is None else Path(self._resume_from)

    def shape_scores(self, scores: list[Scores]) -> list[Scores]:
        """Clip, then divide by the reference deviation. The trainer divides by the running one."""
        if limit := self._method.cliprange_reward:
            scores = [row.clip(-limit, limit) for row in scores]
        if self._method.scale_reward != "ref":
            return scores
        if self._ref_std is None:
            totals = [row.sum() for row in scores]
            measured = float(np.std(totals, ddof=1)) if len(totals) > 1 else 0.0
            self._ref_std = self._method.ref_std or (measured if measured > 1e-8 else 1.0)
        return [row / self._ref_std for row in scores]

    def after_update(self, run: Run) -> None:
        run.plan.scheduler.step()
        with run.postponing_failures():
            # The model is saved at its step. The state follows at the end of the iteration.
            if run.request_checkpoint_if_due():
                run.save_model(run.folder.checkpoint(run.position) / "hf_model")
            run.evaluate_if_due()

    def after_iteration(self, run: Run) -> None:
        """All has been done after each update."""

    def state_dict(self) -> dict[str, Any]:
        return {"score_memory": {"ref_std": self._ref_std}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ref_std = state.get("score_memory", {}).get("ref_std")
