"""Keeps report.html up to date while a run goes on."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ppotune.run.events import Iteration, Listener
from ppotune.run.logger import RunLogger
from ppotune.run.output_dir import REPORT_FILE
from ppotune.run.report.page import render_report

_SECONDS_BETWEEN_REPORTS = 30
_SHARE_OF_TIME_FOR_REPORTS = 0.02


class LiveReport(Listener):
    def __init__(self, logger: RunLogger) -> None:
        self._logger, self._due = logger, -math.inf

    @contextmanager
    def during_run(self, global_step: int) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # A full disk must not hide the error that it caused.
            with suppress(OSError):
                self._write("Stopped")
            raise
        self._write("Finished")

    def on_iteration(self, iteration: Iteration) -> None:
        if time.monotonic() > self._due:
            self._write("Running")

    def _write(self, status: str) -> None:
        logger, started = self._logger, time.monotonic()
        if logger.comm.is_main and logger.has_begun:
            name = logger.output.path.resolve().name
            page = render_report(logger.history, logger.settings, status, name)
            logger.output.write(REPORT_FILE, page)
        pause = (time.monotonic() - started) / _SHARE_OF_TIME_FOR_REPORTS
        self._due = started + max(pause, _SECONDS_BETWEEN_REPORTS)
