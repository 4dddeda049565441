"""Changes to a model's modules that last only while the engine runs it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ppotune.models.anatomy import LanguageModel, block_stacks

# Each spells out the tanh approximation of GELU in several operations.
_UNFUSED_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu")


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    # accelerate's device hooks live in the same instance attribute.
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        if own is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = own


@contextmanager
def fused_activations(model: LanguageModel) -> Iterator[None]:
    gelu = partial(nn.functional.gelu, approximate="tanh")
    with ExitStack() as patches:
        for module in model.modules():
            if type(module).__name__ in _UNFUSED_GELUS:
                patches.enter_context(replaced_forward(module, gelu))
        yield


def feed_forward_of(block: nn.Module) -> nn.Module | None:
    return getattr(block, "mlp", None) or getattr(block, "feed_forward", None)


@contextmanager
def lean_block(block: nn.Module, shape: tuple[int, int], wanted: Tensor) -> Iterator[None]:
    """A last block's feed-forward part reads only the `wanted` slots of a grid of this shape."""
    part = feed_forward_of(block)
    # A block that is checkpointed runs again later, and must then do the same.
    if part is None or "forward" in vars(block):
        yield
        return
    forward = part.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        if args[0].shape[:2] != shape:
            return forward(*args, **kwargs)
        slots = wanted.to(args[0].device)
        chosen = (grid.flatten(0, 1).index_select(0, slots)[None] for grid in args)
        output = forward(*chosen, **kwargs)[0]
        # Rows with a common prefix may want the same slot, which then takes their mean.
        grid = output.new_zeros(shape[0] * shape[1], output.shape[-1]).index_add(0, slots, output)
        counts = grid.new_zeros(len(grid)).index_add(0, slots, grid.new_ones(len(slots)))
        return (grid / counts.clamp(min=1)[:, None]).view(*shape, -1)

    with replaced_forward(part, run):
        yield


@contextmanager
def checkpointed_blocks(model: LanguageModel) -> Iterator[None]:
    """transformers' own checkpointing needs training mode, which would turn dropout on."""

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        bound = partial(forward, **kwargs)
        return checkpoint(bound, *args, use_reentrant=False, preserve_rng_state=False)

    with ExitStack() as patches:
        for blocks in block_stacks(model):
            for block in blocks:
                patches.enter_context(replaced_forward(block, partial(run, block.forward)))
        yield
