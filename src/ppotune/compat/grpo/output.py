"""A trainer's `output_dir`, and the responses that `log_completions` shows."""

import sys
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from transformers.trainer_utils import get_last_checkpoint

from ppotune.errors import InputError
from ppotune.rollouts import Rollout
from ppotune.run.logs import METRICS, read_log
from ppotune.run.output_dir import RUN_FILES, OutputDir, state_of
from ppotune.run.settings import RunSettings
from ppotune.text import encodable
from ppotune.training.checkpoint_files import holds_checkpoint


class TrainerDir(OutputDir):
    """Scripts run again in the same folder, so an earlier run's logs are set aside, not refused."""

    checkpoint_prefix = "checkpoint-"
    resume_option = "train(resume_from_checkpoint=True)"

    def __init__(self, path: str, resume: str | Path | bool | None) -> None:
        super().__init__(Path(path), "best")
        self.check_writable()
        self.resume_from = self._checkpoint_named(resume) if resume else None

    def _checkpoint_named(self, resume: str | Path | bool) -> Path:
        if resume is True:
            steps = self.checkpoints()
            last = self.path.is_dir() and get_last_checkpoint(self.path)
            if not (resume := self.checkpoint(steps[0]) if steps else last):
                raise InputError(f"There is no checkpoint in {self.path} to resume from.")
        if not (folder := Path(str(resume))).is_dir():
            raise InputError(f"resume_from_checkpoint is {folder}, which is no folder. Correct it.")
        if not holds_checkpoint(state_of(folder)):
            raise InputError(
                f"{folder} has no state of ppotune's to resume from: TRL wrote it, or "
                "save_only_model was set. To train on from its weights, give it as the model."
            )
        return folder

    def checkpoints(self) -> list[int]:
        """Those past the end of the log are an earlier run's, and count only if no other exists."""
        every, log = super().checkpoints(), self.path / METRICS
        reached = max((line["updates"] for line in read_log(log)), default=0) if log.exists() else 0
        return [step for step in every if step <= reached] or every

    def model_at(self, step: int) -> Path:
        return self.checkpoint(step)

    def check(self, settings: RunSettings, inputs: Sequence[Path], *, saves_configs: bool) -> None:
        pass

    def begin(self, settings: RunSettings, log_sizes: Mapping[str, int]) -> None:
        if not (self.resume_from and self.resume_from.parent.samefile(self.path)):
            aside = next(p for n in count(1) if not (p := self.path / f"earlier_run_{n}").exists())
            for file in filter(Path.exists, [self.path / name for name in RUN_FILES]):
                aside.mkdir(exist_ok=True)
                file.rename(aside / file.name)
        super().begin(settings, log_sizes)


def show_completions(rollouts: Sequence[Rollout], args: Any, step: int) -> None:
    if args.log_unique_prompts:
        rollouts = list({each.prompt: each for each in reversed(rollouts)}.values())[::-1]
    scores = [{**each.score.by_reward, **each.score.extras} for each in rollouts]
    columns = ["prompt", "completion", *scores[0]]
    rows = [
        [r.prompt, r.response, *map(s.get, scores[0])]
        for r, s in zip(rollouts, scores, strict=True)
    ]
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table(*columns, title=f"Step {step}", show_lines=True)
    for row in rows[: args.num_completions_to_print]:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        table.add_row(*(encodable(cell, console.encoding) for cell in cells))
    console.print(table)
    for tracker in (sys.modules[name] for name in ("wandb", "trackio") if name in args.report_to):
        data = [[step, *row] for row in rows]
        tracker.log({"completions": tracker.Table(columns=["step", *columns], data=data)})
