"""Writes a run's logs, and keeps their history for the report and the terminal."""

from collections.abc import Mapping, Sequence

from ppotune.distributed.comm import Comm
from ppotune.rollouts import Rollout
from ppotune.run.history import History
from ppotune.run.logs import EVALUATIONS, METRICS, SAMPLES, Record
from ppotune.run.output_dir import OutputDir
from ppotune.run.records import sample_records
from ppotune.run.settings import RunSettings
from ppotune.types import Metrics


class RunLogger:
    """Every rank keeps the history, and the main one writes the files."""

    def __init__(self, output: OutputDir, settings: RunSettings, comm: Comm) -> None:
        self.output, self.settings, self.comm = output, settings, comm
        self.history, self.has_begun = History(), False

    def begin(self, log_sizes: Mapping[str, int] | None = None) -> None:
        """Take over the output folder, unless that is done. A resumed run gives `log_sizes`.

        A new run calls this only once its reward has scored a batch, so that a mistake in the
        reward does not overwrite an earlier run.
        """

        def begin() -> History:
            self.output.begin(self.settings, log_sizes or {})
            return History.read(self.output.path)

        if not self.has_begun:
            self.history, self.has_begun = self.comm.on_main("the folder", begin), True

    def log_iteration(self, stamp: Record, metrics: Metrics, rollouts: Sequence[Rollout]) -> Record:
        record = stamp | {name: x for name, x in metrics.items() if isinstance(x, int | float)}
        if not self.settings.has_reference:
            # The log has this key even where there is no reference to measure it against.
            record["objective/kl"] = float("nan")
        self._log(METRICS, record, stamp | {"stage": "train"}, rollouts)
        self.history.metrics.append(record)
        return record

    def log_evaluation(self, stamp: Record, metrics: Record, rollouts: Sequence[Rollout]) -> None:
        self._log(EVALUATIONS, stamp | metrics, stamp | {"stage": "eval"}, rollouts)
        self.history.evaluations.append(stamp | metrics)

    def _log(self, name: str, record: Record, stamp: Record, rollouts: Sequence[Rollout]) -> None:
        samples = [stamp | each for each in sample_records(rollouts)]
        if self.comm.is_main:
            self.output.append(SAMPLES, samples)
            self.output.append(name, [record])
        self.history.add_texts(samples)
