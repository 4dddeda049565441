"""Changes to a model's modules that last only while the engine runs it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ppotune.devices import Hardware
from ppotune.forward.attention import KEYWORD
from ppotune.forward.compiler import Compiler
from ppotune.models.model_utils import LanguageModel, block_stacks, input_device

# These classes spell out the tanh approximation of GELU in several operations.
_UNFUSED_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu")


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    # accelerate's device hooks also set `forward` on the instance, so restore theirs afterwards.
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
def mixed_in(module: nn.Module, mixin: Any, **attributes: Any) -> Iterator[None]:
    """Like `replaced_forward`, for modules within a compiled block.

    Swaps the class, since a `forward` set on each instance would make every block recompile.
    """
    own: Any = type(module)
    module.__class__ = _subclass(mixin, own)
    vars(module).update(attributes)
    try:
        yield
    finally:
        module.__class__ = own
        for name in attributes:
            del vars(module)[name]


@cache
def _subclass(mixin: type, own: type) -> Any:
    return type(own.__name__, (mixin, own), {})


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))  # noqa: SLF001


@contextmanager
def fused_activations(model: LanguageModel) -> Iterator[None]:
    gelu = partial(nn.functional.gelu, approximate="tanh")
    with ExitStack() as patches:
        for module in model.modules():
            if type(module).__name__ in _UNFUSED_GELUS:
                patches.enter_context(replaced_forward(module, gelu))
        yield


@contextmanager
def fp32_residuals(model: LanguageModel) -> Iterator[None]:
    """Upcast the embeddings, so that under autocast half-precision weights match fp32 copies."""

    def upcast(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.float() if takes_fp32 else output

    # Only CUDA's autocast lets a norm take fp32 inputs beside half-precision weights.
    has_half_norms = any(p.ndim == 1 and p.itemsize == 2 for p in model.parameters())
    takes_fp32 = Hardware.of(input_device(model)).is_cuda or not has_half_norms
    with model.get_input_embeddings().register_forward_hook(upcast):
        yield


def has_mixer(module: nn.Module) -> bool:
    """Whether a layer within it carries a state along the row. All such layers convolve."""
    return any(isinstance(part, nn.Conv1d) for part in module.modules())


@contextmanager
def compiled_blocks(model: LanguageModel, compiler: Compiler) -> Iterator[None]:
    """All blocks share one compiled function, so a deep model compiles as fast as a shallow one."""

    def run(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get(KEYWORD), "compiles", False):
            return compiler.run(_run_block, block, *args, **kwargs)
        return _run_block(block, *args, **kwargs)

    with ExitStack() as patches:
        for block in block_stacks(model)[-1]:
            # A mixer looks its state up by its number, so each would be compiled anew.
            if "forward" not in vars(block) and not has_mixer(block):
                patches.enter_context(replaced_forward(block, partial(run, block)))
                for module in list(block.modules())[1:]:
                    patches.enter_context(_without_transformers_hooks(module))
        yield


@contextmanager
def _without_transformers_hooks(module: nn.Module) -> Iterator[None]:
    """Remove transformers' hooks, which collect unused attention weights and cannot be compiled."""
    hooks = module._forward_hooks  # noqa: SLF001
    theirs = [key for key, hook in hooks.items() if is_hook_of("transformers", hook)]
    taken = {key: hooks.pop(key) for key in theirs}
    try:
        yield
    finally:
        hooks.update(taken)


def is_hook_of(package: str, hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(f"{package}.")


def _run_block(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


@contextmanager
def nonzero_adapters(models: Iterable[LanguageModel]) -> Iterator[None]:
    """Temporarily randomise all-zero adapter weights, which would hide faults from a probe."""
    zeros = [
        p.data
        for model in models
        for name, p in model.named_parameters()
        if not getattr(model, "peft_config", {}).keys().isdisjoint(name.split("."))
        and not p.is_meta
        and not p.any()
    ]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            weight.copy_(0.02 * torch.randn(weight.shape, generator=generator))
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def feed_forward_of(block: nn.Module) -> nn.Module | None:
    return getattr(block, "mlp", None) or getattr(block, "feed_forward", None)


@contextmanager
def lean_block(block: nn.Module, shape: tuple[int, int], wanted: Tensor) -> Iterator[None]:
    """Run the last block's MLP only on the `wanted` tokens of a flattened grid of this shape."""
    part = feed_forward_of(block)
    # Not if checkpointed (it must recompute identically) or compiled (all blocks share the code).
    if part is None or "forward" in vars(block):
        yield
        return
    forward = part.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        if args[0].shape[:2] != shape:
            return forward(*args, **kwargs)
        indices = wanted.to(args[0].device)
        chosen = (grid.flatten(0, 1).index_select(0, indices)[None] for grid in args)
        output = forward(*chosen, **kwargs)[0]
        # Rows that share a prompt repeat an index. Keep the last copy: a mean in bf16 would drift.
        order, size = torch.arange(len(indices), device=indices.device), shape[0] * shape[1]
        is_last = order.new_zeros(size).scatter_reduce(0, indices, order, "amax")[indices] == order
        grid = output.new_zeros(size, output.shape[-1])
        return grid.index_add(0, indices, output * is_last[:, None]).view(*shape, -1)

    with replaced_forward(part, run):
        yield


@contextmanager
def checkpointed_blocks(model: LanguageModel) -> Iterator[None]:
    """Gradient checkpointing in eval mode. transformers' own needs train mode, and so dropout."""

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
