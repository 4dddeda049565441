"""CPU-only optimisations: oneDNN's matmul, and gradients that reuse their memory.

The choice of matmul follows from the shapes and the CPU's maker. Timing the candidates here would
make the rounding, and so a seeded run, differ from one start to the next.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.pytorch_utils import Conv1D

from ppotune.devices import Hardware
from ppotune.forward.lora import plain_adapter
from ppotune.forward.patches import is_hooked, mixed_in, replaced_forward
from ppotune.models.model_utils import LanguageModel, checksum

# On Intel's own CPUs torch's default, MKL, is the faster for up to three rows. With GPT-2's
# transposed weights that holds for one row only, a loss too small for a rule of its own.
_ROWS_LEFT_TO_MKL = 3 if "Intel" in torch.cpu.get_capabilities().get("cpu_name", "") else 0
# Without AVX-512, MKL is a quarter faster with a transposed weight of more outputs than this.
_WIDEST_TRANSPOSED = math.inf if torch.backends.cpu.get_cpu_capability() == "AVX512" else 640
_LARGEST_TEMPORARY = 2**20
_SMALLEST_WEIGHT = 2**16
MOST_PACKED_WEIGHTS = 2**29
_PASSES_THAT_PAY_FOR_A_COPY = 32
_TYPICAL_ROWS = 16

# Each number of rows gets kernels of its own, up to a megabyte for each shape of layer. oneDNN and
# torch would both keep the last 1,024, and read these variables when they are first used.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


def is_available(model: LanguageModel) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    is_on_cpu = all(Hardware.of(p.device).is_cpu for p in model.parameters())
    return is_x86 and is_on_cpu and torch.backends.mkldnn.is_available()


@cache
def gives_right_results() -> bool:
    """Tests oneDNN on one small layer, since prepacking a whole model would take seconds."""
    weight = torch.linspace(-1, 1, 2**18).view(512, 512)
    layer = nn.utils.skip_init(nn.Linear, 512, 512, bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    with PackedWeights().in_use(layer, passes=_PASSES_THAT_PAY_FOR_A_COPY, rows=8):
        found = layer(weight[:8]), linear(weight[:8], weight, None)
    return all(torch.allclose(each, weight[:8] @ weight.T, atol=1e-2) for each in found)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear` without gradient, but faster at the shapes where that is slow."""
    is_wide = len(weight) > _WIDEST_TRANSPOSED and not weight.is_contiguous()
    if not _suits(inputs) or weight.numel() < _SMALLEST_WEIGHT or is_wide:
        return nn.functional.linear(inputs, weight, bias)
    return _onednn(inputs.contiguous(), weight, bias)


def _onednn(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(first, second, bias, "none", [], "")  # noqa: SLF001
    return result


def add_product(total: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`total.addmm_(first, second)`. oneDNN cannot add in place, so it makes a slice at a time."""
    rows = max(_LARGEST_TEMPORARY // max(second.shape), 1)
    for part, factor in zip(total.split(rows), first.split(rows), strict=True):
        part += linear(factor, second.T)
    return total


class _Linear(torch.autograd.Function):
    """`linear` with a gradient, for (rows, features) inputs."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs = inputs.contiguous()
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        wants_inputs, wants_weight, wants_bias = ctx.needs_input_grad
        grad, grad_weight = grad.contiguous(), None
        if wants_weight:
            # In the weight's own layout, or autograd would copy it.
            is_plain = weight.is_contiguous()
            grad_weight = linear(grad.T, inputs.T) if is_plain else linear(inputs.T, grad.T).T
        grad_inputs = linear(grad, weight.T) if wants_inputs else None
        return grad_inputs, grad_weight, grad.sum(0) if wants_bias else None


class _OneDnnLayer(nn.Module):
    def forward(self: Any, input: Tensor) -> Tensor:
        if not _suits(input):
            return super().forward(input)  # type: ignore[no-any-return]
        rows = input if input.ndim == 2 else input.reshape(-1, input.shape[-1])
        outputs: Tensor = _Linear.apply(rows, _matrix_of(self), self.bias)  # type: ignore[no-untyped-call]
        return outputs if input.ndim == 2 else outputs.view(*input.shape[:-1], -1)


@contextmanager
def onednn_layers(model: LanguageModel) -> Iterator[None]:
    """Use oneDNN in the large linear layers, forward and backward."""
    with ExitStack() as patches:
        for layer in filter(_is_suitable, model.modules()):
            if not isinstance(layer, _OneDnnLayer):
                patches.enter_context(mixed_in(layer, _OneDnnLayer))
        yield


class PackedWeights:
    """Copies of weights in oneDNN's fastest layout, for decoding. An update needs their memory.

    A copy includes the layer's LoRA adapter, which in fp32 loses no more than any sum does.
    """

    def __init__(self) -> None:
        self._copies: dict[nn.Module, tuple[Any, Tensor]] = {}

    @contextmanager
    def in_use(self, model: LanguageModel, passes: int, rows: int) -> Iterator[None]:
        """Use the copies, if they pay within `passes` no-grad passes of up to `rows` rows."""
        pays = passes >= _PASSES_THAT_PAY_FOR_A_COPY and rows > _ROWS_LEFT_TO_MKL
        room = MOST_PACKED_WEIGHTS if pays else 0
        adapted = {
            m.base_layer: m for m in model.modules() if plain_adapter(m) and not is_hooked(m)
        }
        with ExitStack() as patches:
            for base in filter(_is_suitable, model.modules()):
                if base.weight.numel() <= room:
                    room -= base.weight.numel()
                    layer = adapted.get(base, base)
                    packed = self._copy_of(layer, base)
                    forward = partial(_packed_linear, layer.forward, packed, base.bias)
                    patches.enter_context(replaced_forward(layer, forward))
            yield

    def _copy_of(self, layer: Any, base: nn.Linear | Conv1D) -> Tensor:
        name = plain_adapter(layer)
        scaling = layer.scaling[name] if name else 0
        factors = [layer.lora_B[name].weight, layer.lora_A[name].weight] if name else []
        now = checksum([base.weight, *factors]), scaling
        if layer not in self._copies or self._copies[layer][0] != now:
            matrix = _matrix_of(base).detach()
            if factors:
                matrix = matrix.addmm(*(each.detach().float() for each in factors), alpha=scaling)
            packed = torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_ROWS)  # noqa: SLF001
            self._copies[layer] = now, packed
        return self._copies[layer][1]


def _matrix_of(layer: nn.Linear | Conv1D) -> Tensor:
    """(outputs, inputs). GPT-2's Conv1D stores its weight transposed."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _is_suitable(layer: Any) -> bool:
    is_linear = type(layer) in (nn.Linear, Conv1D) or isinstance(layer, _OneDnnLayer)
    if not is_linear or "forward" in vars(layer):
        return False
    return bool(layer.weight.dtype == torch.float32 and layer.weight.numel() >= _SMALLEST_WEIGHT)


def _packed_linear(
    plain: Callable[[Tensor], Tensor], packed: Tensor, bias: Tensor | None, inputs: Tensor
) -> Tensor:
    return _onednn(inputs.contiguous(), packed, bias) if _suits(inputs) else plain(inputs)


def _suits(inputs: Tensor) -> bool:
    is_fp32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_fp32 and inputs.numel() > _ROWS_LEFT_TO_MKL * inputs.shape[-1]


@contextmanager
def in_place_gradients(model: LanguageModel) -> Iterator[Callable[[], None]]:
    """Keep the gradients of the embeddings and the output head in one buffer each.

    Autograd would make a vocabulary-sized temporary for each in every pass, and a CPU spends long
    on touching that much fresh memory. Call the yielded function before each update.
    """
    embeddings = model.get_input_embeddings()
    layers = [m for m in (embeddings, model.get_output_embeddings()) if _holds_gradient(m)]
    # NumPy asks for huge pages, which are quicker to touch for the first time.
    buffers = {m.weight: torch.from_numpy(np.empty(m.weight.shape, np.float32)) for m in layers}

    def install() -> None:
        for weight, buffer in buffers.items():
            if weight.grad is None:
                weight.grad = buffer.zero_()

    # A sparse gradient is added into a dense one row by row.
    turns_sparse = embeddings in layers and not embeddings.sparse
    if turns_sparse:
        embeddings.sparse = True
    try:
        yield install
    finally:
        if turns_sparse:
            embeddings.sparse = False


def _holds_gradient(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Embedding | nn.Linear):
        return False
    weight = layer.weight
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and not weight._backward_hooks  # noqa: SLF001
    return weight.requires_grad and is_plain
