"""accelerate's trackers, each with what it needs to start, to be written to and to end."""

import html
import os
import re
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from ppotune.errors import InputError
from ppotune.types import Metrics

Table = dict[str, list[Any]]
_TABLE = "game_log"
_LONGEST_MLFLOW_NAME = 240


class Tracker:
    """The base class, for a tracker that takes only scalars."""

    is_global = False
    """Whether its library has one current run per process, which a later trainer must end."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        """accelerate's tracker object, once it has started."""

    def prepare(self) -> dict[str, Any]:
        """Called before accelerate starts it. Gives defaults for its options."""
        return {}

    def write(self, step: int, scalars: Metrics, arrays: Metrics, table: Table) -> None:
        self.inner.log(scalars, step=step)

    def end(self, has_failed: bool) -> None:
        self.inner.finish()


class TensorBoard(Tracker):
    def write(self, step: int, scalars: Metrics, arrays: Metrics, table: Table) -> None:
        for name, values in arrays.items():
            self.inner.writer.add_histogram(name, values, step)
        if table:
            # TensorBoard renders Markdown, which leaves the inside of an HTML block alone.
            rows = [list(table), *_rows(table)]
            lines = "</tr><tr>".join("".join(f"<td>{_escaped(c)}</td>" for c in r) for r in rows)
            self.inner.writer.add_text(_TABLE, f"<table><tr>{lines}</tr></table>", step)
        self.inner.log(scalars, step=step)


class Wandb(Tracker):
    is_global = True
    _scripts_run: Any = None
    _has_ended = False

    def prepare(self) -> dict[str, Any]:
        import wandb

        self._scripts_run = wandb.run
        return {}

    def write(self, step: int, scalars: Metrics, arrays: Metrics, table: Table) -> None:
        import wandb

        if self._has_ended:
            # A later trainer ended this run, but this trainer is still logging, so reopen it.
            again = {"id": self.inner.run.id, "resume": "allow", "reinit": "create_new"}
            self.inner.run = wandb.init(
                project=self.inner.run_name, **self.inner.init_kwargs | again
            )
            self._has_ended = False
        rich: Metrics = {
            name: wandb.Histogram(values.astype(np.float64)) for name, values in arrays.items()
        }
        if table:
            rich[_TABLE] = wandb.Table(columns=list(table), rows=_rows(table))
        # wandb counts steps itself, and drops an entry whose step is behind a script's own logging.
        self.inner.log(scalars | rich)

    def end(self, has_failed: bool) -> None:
        # If the script had started the run itself, leave it to the script to end it.
        if self.inner.run is not self._scripts_run:
            self.inner.run.finish(exit_code=int(has_failed))
            self._has_ended = True


class MLflow(Tracker):
    is_global = True

    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self._names: dict[str, str] = {}

    def prepare(self) -> dict[str, Any]:
        import mlflow

        # MLflow uses a folder as its store only with this opt-in, which choosing one implies.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        try:
            mlflow.MlflowClient()
        except (mlflow.MlflowException, ImportError) as refusal:
            raise InputError(
                "MLflow cannot open its store. Check MLFLOW_TRACKING_URI, and install the extra "
                f"ppotune[mlflow]. The cause: {refusal}"
            ) from refusal
        return {"nested_run": mlflow.active_run() is not None}

    def write(self, step: int, scalars: Metrics, arrays: Metrics, table: Table) -> None:
        metrics = {self._name(name): float(scalars[name]) for name in sorted(scalars)}
        self.inner.log(metrics, step=step, run_id=self.inner.active_run.info.run_id)

    def _name(self, metric: str) -> str:
        """A name for the metric that MLflow accepts and that no other metric has."""
        if metric not in self._names:
            name = re.sub(r"[^\w/.: -]", "_", metric.replace("@", "_at_"))[:_LONGEST_MLFLOW_NAME]
            name = "/".join(part if part.strip(".") else "_" for part in name.split("/"))
            taken = set(self._names.values())
            # A file store keeps each metric in a file of its name, which cannot be a folder too.
            files = taken if _is_file_store() else set()
            for file in sorted(files):
                if name.startswith(f"{file}/"):
                    name = name.replace(f"{file}/", f"{file}_", 1)
            while name in taken or any(file.startswith(f"{name}/") for file in files):
                name += "_"
            self._names[metric] = name
        return self._names[metric]

    def end(self, has_failed: bool) -> None:
        import mlflow

        active = mlflow.active_run()
        if active is not None and active.info.run_id == self.inner.active_run.info.run_id:
            mlflow.end_run("FAILED" if has_failed else "FINISHED")


def tracker_for(name: str, inner: Any = None) -> Tracker:
    kinds = {"wandb": Wandb, "tensorboard": TensorBoard, "mlflow": MLflow}
    return kinds.get(name, Tracker)(inner)


def _is_file_store() -> bool:
    import mlflow

    store = mlflow.get_tracking_uri()
    return store != "databricks" and urlsplit(store).scheme in ("", "file")


def _rows(table: Table) -> list[Any]:
    return [list(row) for row in zip(*table.values(), strict=True)]


def _escaped(cell: Any) -> str:
    return html.escape(str(cell)).replace("\n", "<br>")
