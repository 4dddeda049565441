"""Fuses linear layers for decoding, where a small kernel costs about as much as a large one.

Layers that read the same input, such as q, k and v, become one matmul, and their LoRA adapters two
more. Adapters are not merged into the base weights: half precision would round small updates away.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ppotune.forward.lora import plain_adapter
from ppotune.forward.patches import mixed_in
from ppotune.models.model_utils import LanguageModel, block_stacks, dummy_forward


class FusedLinear(nn.Module):
    """Computes the concatenated outputs of several linear layers that share an input."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    down: nn.Parameter | None
    up: nn.Parameter | None

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.layers, self.dtype = list(layers), dtype
        self.bases: list[Any] = [
            layer if type(layer) is nn.Linear else layer.base_layer for layer in layers
        ]
        self.sizes = [layer.out_features for layer in layers]
        self.copies: dict[nn.Parameter, Tensor] = {}
        """Maps a model parameter to the slice of a fused tensor that holds its copy."""
        self.weight = self.bias = self.down = self.up = None
        # Quantised layers have their own matmul, so their base weights are not fused.
        if all(type(base) is nn.Linear for base in self.bases):
            weights = [base.weight for base in self.bases]
            is_ready = all(weight.dtype == dtype for weight in weights)
            self.weight = _fixed(_as_one(weights)) if is_ready else self._stacked(weights)
            if self.bases[0].bias is not None:
                self.bias = self._stacked([base.bias for base in self.bases])
        self.scaling = 1.0
        if any(map(plain_adapter, layers)):
            self._stack_adapters()
        self.outputs: list[Tensor] = []

    def _stack_adapters(self) -> None:
        adapted = [(layer, name) for layer in self.layers if (name := plain_adapter(layer))]
        self.down = self._stacked([layer.lora_A[name].weight for layer, name in adapted])
        # Block-diagonal, so that each adapter reaches only its own layer's outputs.
        self.up = _fixed(self.down.new_zeros(sum(self.sizes), len(self.down)))
        rows, start = dict(zip(self.layers, self.up.data.split(self.sizes), strict=True)), 0
        for layer, name in adapted:
            weight, self.scaling = layer.lora_B[name].weight, layer.scaling[name]
            self.copies[weight] = rows[layer][:, start : start + weight.shape[1]]
            start += weight.shape[1]

    def _stacked(self, weights: Sequence[nn.Parameter]) -> nn.Parameter:
        sizes = [len(weight) for weight in weights]
        whole = weights[0].new_empty(sum(sizes), *weights[0].shape[1:], dtype=self.dtype)
        self.copies.update(zip(weights, whole.split(sizes), strict=True))
        return _fixed(whole)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).to(self.dtype)
        if self.weight is not None:
            outputs = linear(rows, self.weight, self.bias)
        else:
            parts = [base(rows) for base in self.bases]
            outputs = torch.cat(parts, 1) if parts[1:] else parts[0]
        if self.down is not None and self.up is not None:
            outputs.addmm_(linear(rows, self.down), self.up.T, alpha=self.scaling)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1])

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as patches:
            for place, layer in enumerate(self.layers):
                patches.enter_context(mixed_in(layer, _PartOfFused, fused=self, is_first=not place))
            yield


class _PartOfFused(nn.Module):
    """Replaces a layer's forward: the first layer of a group computes the outputs of all."""

    fused: FusedLinear
    is_first: bool

    def forward(self, input: Tensor) -> Tensor:
        fused = self.fused
        if self.is_first:
            fused.outputs = list(fused(input).split(fused.sizes, -1))
        output, *fused.outputs = fused.outputs
        return output


def _fixed(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _as_one(weights: Sequence[nn.Parameter]) -> Tensor:
    """Concatenate the weights, and make them views of the result so that memory does not grow."""
    first, sizes = weights[0].data, [len(weight) for weight in weights]
    is_one = all(weight.is_contiguous() for weight in weights) and all(
        after.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and after.storage_offset() == before.storage_offset() + before.numel()
        for before, after in pairwise(weights)
    )
    if is_one:
        return first.as_strided((sum(sizes), first.shape[1]), first.stride())
    whole = torch.cat([weight.data for weight in weights])
    for weight, part in zip(weights, whole.split(sizes), strict=True):
        weight.data = part
    return whole


def fused_layers(model: LanguageModel, dtype: torch.dtype) -> list[FusedLinear]:
    """One `FusedLinear` per group of sibling layers that are called with the same tensor."""
    calls: list[tuple[nn.Module, Any, Tensor]] = []

    def note(parent: nn.Module, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        calls.append((parent, layer, args[0]))

    with ExitStack() as hooks:
        for parent in block_stacks(model)[-1].modules():
            # A ModuleList holds MoE experts, which do not all run for every token.
            for layer in () if isinstance(parent, nn.ModuleList) else parent.children():
                if (type(layer) is nn.Linear or plain_adapter(layer)) and "forward" not in vars(
                    layer
                ):
                    hooks.enter_context(layer.register_forward_pre_hook(partial(note, parent)))
        dummy_forward(model)
    if len({layer for _, layer, _ in calls}) < len(calls):
        return []
    siblings = defaultdict(list)
    for parent, layer, inputs in calls:
        siblings[parent, id(inputs), layer.bias is None].append(layer)
    groups = [group for layers in siblings.values() for group in _by_scaling(layers)]
    return [FusedLinear(each, dtype) for each in groups if each[1:] or plain_adapter(each[0])]


def _by_scaling(layers: list[Any]) -> list[list[Any]]:
    """Split up a group whose LoRA scalings differ (`alpha_pattern`): a fused layer has just one."""
    scalings = {layer.scaling[name] for layer in layers if (name := plain_adapter(layer))}
    return [[layer] for layer in layers] if len(scalings) > 1 else [layers]
