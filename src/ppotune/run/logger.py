"""Keeps what a run does in its logs, its report and the terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ppotune.run.logs import EVALUATIONS, METRICS, SAMPLES, Record
from ppotune.run.output_dir import REPORT_FILE, OutputDir
from ppotune.run.report.history import History
from ppotune.run.report.page import render_report
from ppotune.run.report.terminal import Display
from ppotune.run.settings import RunSettings

_SECONDS_BETWEEN_REPORTS = 30
_SHARE_OF_TIME_FOR_REPORTS = 0.02


class RunLogger:
    def __init__(self, folder: OutputDir, settings: RunSettings, *, writes: bool) -> None:
        """Unless it `writes`, it keeps the history in memory and nothing more."""
        self._folder, self._settings, self._writes = folder, settings, writes
        self._display = Display(settings.length, is_shown=settings.progress and writes)
        self._report_due = -float("inf")
        self.history, self.has_begun = History(), False

    def begin(self, history: History) -> None:
        """The folder is ready, and its logs hold this history."""
        self.history, self.has_begun = history, True

    @contextmanager
    def open(self, position: int) -> Iterator[None]:
        """Show the run from `position` on. Once it has begun, the report is written at any end."""
        try:
            with self._display.live(position):
                yield
        except BaseException:
            # A full disk must not hide the error that it caused.
            with suppress(OSError):
                self._write_report("Stopped")
            raise
        self._write_report("Finished")
        self._display.summary(self.history, self._settings, self._folder.path / REPORT_FILE)

    def log_iteration(self, stamp: Record, metrics: Record, texts: list[Record]) -> None:
        self._record(METRICS, self.history.metrics, stamp, metrics, texts)

    def log_evaluation(self, stamp: Record, metrics: Record, texts: list[Record]) -> None:
        self._record(EVALUATIONS, self.history.evaluations, stamp, metrics, texts)

    def show_iteration(self, position: int) -> None:
        """Apart from logging, since a terminal that has gone must not cost the iteration."""
        self._display.iteration(position, self.history.metrics[-1])
        if time.monotonic() > self._report_due:
            self._write_report("Running")

    def show_evaluation(self, position: int) -> None:
        self._display.evaluation(position, self.history.evaluations[-1])

    def _record(
        self, log: str, records: list[Record], stamp: Record, metrics: Record, texts: list[Record]
    ) -> None:
        texts = [stamp | text for text in texts]
        if self._writes:
            self._folder.append(SAMPLES, texts)
            self._folder.append(log, [stamp | metrics])
        records.append(stamp | metrics)
        self.history.add_texts(texts)

    def _write_report(self, status: str) -> None:
        started = time.monotonic()
        if self._writes and self.has_begun:
            self._folder.write(REPORT_FILE, render_report(self.history, self._settings, status))
        pause = (time.monotonic() - started) / _SHARE_OF_TIME_FOR_REPORTS
        self._report_due = started + max(pause, _SECONDS_BETWEEN_REPORTS)
