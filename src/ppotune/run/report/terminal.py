"""Shows a run in the terminal. Users' texts are never read as markup or as control codes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from ppotune.run.events import Iteration, Listener
from ppotune.run.history import History, diagnose
from ppotune.run.logger import RunLogger
from ppotune.run.logs import Record
from ppotune.run.output_dir import REPORT_FILE
from ppotune.run.settings import RunSettings
from ppotune.text import encodable

_COLUMNS = ("Prompt", "Before", "After")
_SAMPLES_SHOWN = 6
_PROMPT_CHARACTERS_SHOWN = 200


class Terminal(Listener):
    def __init__(self, logger: RunLogger, opening: list[str]) -> None:
        self._opening, self._noted = opening, set[str]()
        self._logger, is_shown = logger, logger.settings.progress and logger.comm.is_main
        self._console = Console(quiet=not is_shown, markup=False, highlight=False, emoji=False)
        self._is_live = is_shown and self._console.is_terminal
        self._bar = Progress(
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            # No background redraws, which would overwrite the question if a reward asks a person.
            auto_refresh=False,
            speed_estimate_period=3600,
        )
        self._task = self._bar.add_task("starting", total=logger.settings.length)

    @contextmanager
    def during_run(self, global_step: int) -> Iterator[None]:
        for line in self._opening:
            self._console.print(self._shown(line), soft_wrap=True)
        self._bar.reset(self._task, completed=global_step)
        self._bar.advance(self._task, 0)
        if self._is_live:
            self._bar.start()
        try:
            yield
        finally:
            # A terminal that has been closed must not hide why the run stopped.
            with suppress(OSError):
                if self._is_live:
                    self._bar.stop()
        self._summarise(self._logger.history, self._logger.settings, self._logger.output.path)

    def on_iteration(self, iteration: Iteration) -> None:
        step, record = iteration.global_step, iteration.record
        status = self._shown(_status(record))
        self._bar.update(self._task, completed=step, description=status, refresh=self._is_live)
        if not self._is_live:
            task = self._bar.tasks[0]
            left = TimeRemainingColumn().render(task).plain
            self._console.print(f"{step}/{task.total:.0f}  {status}  {left} left", soft_wrap=True)
        for finding in diagnose(self._logger.history, self._logger.settings):
            # A note is said once, although its figures change.
            if (topic := finding.partition("(")[0]) not in self._noted:
                self._noted.add(topic)
                self._console.print(f"Note: {finding}", style="yellow")

    def on_evaluation(self, global_step: int, metrics: Record) -> None:
        names = [name for name in metrics if name == "reward" or name.startswith("metrics/")]
        shown = "  ".join(f"{name.removeprefix('metrics/')} {metrics[name]:.3f}" for name in names)
        line = f"Evaluation at {global_step}/{self._bar.tasks[0].total:.0f}: {shown}"
        self._console.print(self._shown(line), soft_wrap=True)

    def _summarise(self, history: History, settings: RunSettings, folder: Path) -> None:
        if pairs := history.before_and_after(_SAMPLES_SHOWN):
            table = Table(*(Column(name, overflow="fold") for name in _COLUMNS), show_lines=True)
            for before, after in pairs:
                prompt = before["prompt"][-_PROMPT_CHARACTERS_SHOWN:]
                table.add_row(
                    Text(self._shown(prompt)), self._response(before), self._response(after)
                )
            self._console.print(table)
        for finding in diagnose(history, settings):
            self._console.print(f"Note: {finding}", style="yellow")
        where = f"The model is in {folder}. The report is {folder / REPORT_FILE}."
        self._console.print(self._shown(where), soft_wrap=True)

    def _response(self, record: Record) -> Text:
        text = self._shown(record["reply"]).strip()
        return Text.assemble(text, (f"\nreward {record['reward']:.2f}", "dim"))

    def _shown(self, text: str) -> str:
        return encodable(text, self._console.encoding)


def _status(record: Record) -> str:
    parts = [
        f"{n.removeprefix('reward/')} {x:.3g}" for n, x in record.items() if n.startswith("reward/")
    ]
    kl = record.get("objective/kl", math.nan)
    figures = [
        f"reward {record['reward']:.3f}" + f" ({', '.join(parts)})" * (len(parts) > 1),
        *([] if math.isnan(kl) else [f"KL {kl:z.2f}"]),
        f"length {record['reply_tokens']:.0f}",
        f"cut off {record['unfinished']:.0%}",
        f"{record['tokens_per_second']:.0f} tokens/s",
    ]
    return "  ".join(figures)
