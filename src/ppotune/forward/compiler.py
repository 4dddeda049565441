"""Uses `torch.compile` when it saves time overall, and falls back to eager mode if it fails."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

import torch

from ppotune.errors import warn

logger = logging.getLogger("ppotune")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_BACKEND = "inductor"
_SETTINGS: dict[str, dict[str, Any]] = {
    # Each kind of block (policy, reference, sampler) counts as a recompile of one function.
    "torch._dynamo.config": {
        "recompile_limit": 64,
        "specialize_float": True,
        "optimize_ddp": False,
    },
    # Compile the backward early, so that it fails in the forward pass, which can be rerun eagerly.
    "torch._functorch.config": {"force_non_lazy_backward_lowering": True},
    # Sizes that are equal by chance would be taken as always equal, and compiled again later.
    "torch.fx.experimental._config": {"use_duck_shape": False},
}
# Compiling takes about a minute, and saves about 0.13 ms for each block in each decode step,
# the update's share included.
_BLOCK_STEPS_THAT_REPAY = 450_000
_FEWEST_PARAMETERS = 10**8


def repays_compiling(steps: int, longest_response: int, blocks: int, parameters: int) -> bool:
    """Decided from sizes, not timings, so that a seeded run makes the same choice every time."""
    is_long = steps * longest_response * blocks >= _BLOCK_STEPS_THAT_REPAY
    return is_long and parameters >= _FEWEST_PARAMETERS


class Compiler:
    """Runs functions compiled after `turn_on`, and eagerly otherwise. `turn_off` is permanent."""

    def __init__(self) -> None:
        self.is_on = self._was_wrong = False
        self.failed: set[Callable[..., Any]] = set()
        """Only these fall back to eager: a checkpointed block must recompute the way it ran."""

    def turn_on(self, *, announce: bool) -> None:
        self.is_on = not self._was_wrong
        if self.is_on and announce:
            logger.warning(
                "ppotune is compiling the model, which adds about a minute to the first step. "
                "torch_compile=False turns that off."
            )

    def turn_off(self) -> None:
        self.is_on, self._was_wrong = False, True

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as patches:
            for module, settings in _SETTINGS.items():
                patches.enter_context(import_module(module).patch(settings))
            yield

    def run(
        self,
        function: Callable[Arguments, Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        if not self.is_on or function in self.failed:
            return function(*args, **kwargs)
        try:
            result: Result = _compiled(function, _BACKEND)(*args, **kwargs)
            return result
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as failure:
            reason = str(failure).strip().partition("\n\n")[0][:400]
        # If the error was the function's and not the compiler's, this raises it again.
        result = function(*args, **kwargs)
        if not self.failed:
            warn(f"torch.compile failed, so the run goes on more slowly: {reason}")
        self.failed.add(function)
        return result


def fix_width(matrix: torch.Tensor) -> None:
    """While compiling, mark the matrix's width as static, which allows faster kernels."""
    if torch.compiler.is_compiling():
        torch._dynamo.mark_static(matrix, 1)  # noqa: SLF001


@cache
def _compiled(function: Callable[..., Any], backend: Any) -> Any:
    return torch.compile(function, dynamic=True, backend=backend)
