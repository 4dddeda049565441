"""Chooses the dtype that the models compute in, and converts their weights to suit it."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.devices import Hardware, free_bytes
from ppotune.distributed.runtime import Runtime
from ppotune.forward.probe import probe_rows
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import LanguageModel, block_stacks
from ppotune.models.precision import (
    cast_to_fp16,
    four_bit_layers,
    has_half_weights,
    tensors_to_upcast,
    trains_in_half_precision,
)
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model

logger = logging.getLogger("ppotune")
# The largest activations hardly depend on the text: SmolLM2's stay within a fifth of each other.
_LARGEST_SAFE_IN_FP16 = 0.75 * torch.finfo(torch.float16).max


def choose_precision(runtime: Runtime, model: PreTrainedModelWrapper) -> None:
    """A half-precision checkpoint computes on a GPU's tensor cores, unless the user has chosen."""
    hardware = Hardware.of(runtime.device)
    if not hardware.is_cuda or runtime.is_precision_chosen:
        return
    if model.compute_dtype is None and has_half_weights(model):
        if hardware.has_bf16:
            model.compute_dtype = torch.bfloat16
        elif _fits_fp16(model.pretrained_model):
            model.compute_dtype = torch.float16
        else:
            logger.warning("This GPU has no bf16, and the model overflows in fp16, so it is slow.")
            model.compute_dtype = torch.float32
    if model.compute_dtype not in (None, torch.float32):
        runtime.autocast = model.compute_dtype


@torch.no_grad()
def _fits_fp16(model: LanguageModel) -> bool:
    """Whether what the blocks compute stays in fp16's range. Their residual stream is in fp32."""
    peaks: list[float] = []

    def note(_: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            peaks.append(output.abs().max().item())

    runner = ModelRunner.of(model)
    with runner.active(), ExitStack() as hooks:
        for stack in block_stacks(model):
            for module in set(stack.modules()) - set(stack):
                hooks.enter_context(module.register_forward_hook(note))
        for batch in runner.split(dict(enumerate(probe_rows(model, None))), 0):
            runner.forward(batch)
    return all(peak < _LARGEST_SAFE_IN_FP16 for peak in peaks)


def convert_weights(
    runtime: Runtime,
    model: PreTrainedModelWrapper,
    reference: nn.Module | None,
    critic: nn.Module | None,
) -> None:
    """Convert whole models, not single weights, so that they still run outside autocast."""
    if trains_in_half_precision(model) or _needs_fp32_base(runtime, model):
        runtime.upcast(model)
        # Under a GPU's autocast, half-precision weights round just as their fp32 copies do.
        rounds_alike = runtime.autocast is not None and Hardware.of(runtime.device).is_cuda
        can_upcast = reference and not getattr(language_model(reference), "is_quantized", False)
        if reference and can_upcast and (not rounds_alike or shares_weights(model, reference)):
            runtime.upcast(reference)
    elif runtime.autocast == torch.float16 and has_half_weights(model) and not runtime.reads_shards:
        # Autocast would copy each frozen bf16 weight for every token, and keep those copies.
        for each in filter(None, (model, reference)):
            cast_to_fp16(each)
    if critic is not None and trains_in_half_precision(critic):
        runtime.upcast(critic)


def _needs_fp32_base(runtime: Runtime, model: PreTrainedModelWrapper) -> bool:
    """Whether to upcast a base that overflows in fp16. If memory is short, it stays in bf16."""
    if model.compute_dtype != torch.float32:
        return False
    growth = sum(p.nbytes for p in model.parameters() if p.itemsize == 2)
    return growth < free_bytes(runtime.device) * 2 / 3


def shares_weights(model: nn.Module, other: nn.Module) -> bool:
    return not set(model.parameters()).isdisjoint(other.parameters())


def computes_in_fp16(model: nn.Module, autocast: torch.dtype | None) -> bool:
    """Whether some of its backward pass is in fp16, where unscaled gradients round to zero."""
    if autocast is not None:
        return autocast == torch.float16
    weights = set(model.parameters()) - tensors_to_upcast(model)
    dtypes = {p.dtype for p in weights} | {each.compute_dtype for each in four_bit_layers(model)}
    return torch.float16 in dtypes
