"""The listeners that pass a run's events on to trackers and to the user's callbacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ppotune.distributed.comm import Comm
from ppotune.errors import InputError
from ppotune.run.events import Iteration, Listener
from ppotune.run.logs import Record
from ppotune.tracking.reporter import Reporter
from ppotune.training.step import Step
from ppotune.user_code.loading import described, load_function
from ppotune.user_code.retries import call_with_retries


@dataclass
class Trackers(Listener):
    reporter: Reporter

    def on_batch(self, step: Step) -> None:
        self.reporter.on_batch(step)

    def on_iteration(self, iteration: Iteration) -> None:
        if scored := [each for each in iteration.rollouts if not math.isnan(each.reward)]:
            table = {"query": [r.prompt for r in scored], "response": [r.response for r in scored]}
            self.reporter.log(iteration.metrics, table, [r.reward for r in scored], list(table))

    def on_evaluation(self, global_step: int, metrics: Record) -> None:
        self.reporter.log_beside({f"eval/{name}": value for name, value in metrics.items()})


@dataclass
class Callbacks(Listener):
    """The functions of the setting `callbacks`. Only the main rank calls them."""

    functions: Sequence[Callable[[Record], Any]]
    comm: Comm

    @classmethod
    def load(cls, given: Any, comm: Comm) -> "Callbacks":
        listed = given if isinstance(given, list | tuple) else [given]
        functions = [load_function(each) if isinstance(each, str) else each for each in listed]
        for each in functions:
            if not callable(each):
                raise InputError(f"callbacks holds {each!r}. Give functions that take the metrics.")
        return cls(functions, comm)

    def ends_run(self, metrics: Record) -> bool:
        return self.comm.on_main("the callbacks", partial(self._call_all, metrics))

    def _call_all(self, record: Record) -> bool:
        """Only True ends the run: a callback may return a truthy value, as `file.write` does."""
        ends = False
        for function in self.functions:
            name = f"The callback {getattr(function, '__name__', type(function).__name__)}"
            result = call_with_retries({name: partial(function, dict(record))})[name]
            if isinstance(result, SystemExit):
                # Unlike a reward, a callback runs no code of the model's, so it means to exit.
                raise result
            if isinstance(result, Exception):
                raise InputError(f"{name} raised {described(result)}.") from result
            ends |= (result.item() if getattr(result, "ndim", None) == 0 else result) is True
        return ends
