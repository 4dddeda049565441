"""Keeps trained weights in fp32, so that small updates survive, and kernels differentiable."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.models.model_utils import without_peft

_HALF = (torch.float16, torch.bfloat16)
_UPCASTS = "widens_when_sharded"


def has_half_weights(model: nn.Module) -> bool:
    return any(p.dtype in _HALF for p in model.parameters())


def trains_in_half_precision(model: nn.Module) -> bool:
    return any(p.requires_grad and p.dtype in _HALF for p in model.parameters())


def upcast_to_fp32(model: nn.Module) -> None:
    """Convert in place, so that an optimizer built earlier still holds the right parameters."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in _HALF:
            tensor.data = tensor.data.float()


def cast_to_fp16(model: nn.Module) -> None:
    """Cast bf16 weights to fp16 in place. This is exact except for weights below 1e-5."""
    for weight in model.parameters():
        # Packed 4-bit weights may be stored under any dtype.
        if weight.dtype == torch.bfloat16 and type(weight) is nn.Parameter:
            weight.data = weight.data.half()


def four_bit_layers(model: nn.Module) -> list[Any]:
    """bitsandbytes' 4-bit layers, found without importing it. Skips PEFT's same-named wrappers."""
    return [
        module
        for module in model.modules()
        if type(module).__name__ == "Linear4bit" and hasattr(module, "compute_type_is_set")
    ]


def set_four_bit_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    """bitsandbytes does not follow autocast, and computes in fp32 unless it is told otherwise."""
    for layer in four_bit_layers(model):
        layer.compute_dtype, layer.compute_type_is_set = dtype, True


def upcast_when_sharded(model: nn.Module) -> None:
    """Defer the upcast until FSDP2 shards the model, so that no rank holds it all in fp32."""
    setattr(model, _UPCASTS, True)


def tensors_to_upcast(model: nn.Module) -> set[Tensor]:
    parts = [part for part in model.modules() if vars(part).get(_UPCASTS)]
    return {t for part in parts for t in (*part.parameters(), *part.buffers()) if t.dtype in _HALF}


def has_only_fp32_weights(model: nn.Module) -> bool:
    return all(p.dtype in (torch.float32, torch.float64) for p in model.parameters())


def keep_differentiable(model: nn.Module) -> None:
    """Avoid the inference-only kernels that some libraries pick in eval mode, in which we train."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            # bitsandbytes would repack its 4-bit weights for a CPU kernel that has no backward.
            layer: Any = module
            layer.support_avx512bf16_for_cpu = False
            if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
                functional, weight = import_module("bitsandbytes.functional"), layer.weight
                unpack = functional._convert_weight_packed_for_cpu_inverse  # noqa: SLF001
                weight.data, weight.quant_state = unpack(weight.data, weight.quant_state)
    base = without_peft(model)
    if getattr(base, "use_kernels", False):
        # transformers picks its Hub kernels by the last call of train() or eval().
        modes = {module: module.training for module in base.modules()}
        base.train()
        for module, mode in modes.items():
            module.training = mode
