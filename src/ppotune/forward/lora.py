"""A faster forward for LoRA layers: one `addmm` applies B, scales and adds.

That saves two passes over each layer's output, and rounds as the sampler's fused layers do.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear

from ppotune.forward.patches import is_hooked, mixed_in

# PEFT's classes whose forward is base(x) + scaling * B(A(x)).
_PLAIN_LAYERS = ("Linear", "Linear4bit", "Linear8bitLt")


def plain_adapter(layer: Any) -> str | None:
    """The name of the layer's LoRA adapter, if exactly one is active and it is plain LoRA."""
    if not isinstance(layer, LoraLayer) or type(layer).__name__ not in _PLAIN_LAYERS:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or names[0] in layer.lora_variant:
        return None
    down, up = layer.lora_A[names[0]], layer.lora_B[names[0]]
    is_plain = type(down) is type(up) is nn.Linear and up.bias is None
    return names[0] if is_plain and not any(map(is_hooked, (down, up, layer.base_layer))) else None


class _FusedLora(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        name = self.fused_adapter
        rows, add = x.flatten(0, -2), Tensor.addmm_
        if torch.is_autocast_enabled(x.device.type):
            # Autocast passes over operations that work in place.
            rows, add = rows.to(torch.get_autocast_dtype(x.device.type)), Tensor.addmm
        base, low_rank = self.base_layer(rows), linear(rows, self.lora_A[name].weight)
        outputs = add(base, low_rank, self.lora_B[name].weight.T, alpha=self.scaling[name])
        return outputs.view(*x.shape[:-1], outputs.shape[-1])


@contextmanager
def fused_adapters(model: nn.Module) -> Iterator[None]:
    with ExitStack() as patches:
        for layer in model.modules():
            if (name := plain_adapter(layer)) and not isinstance(layer, _FusedLora):
                patches.enter_context(mixed_in(layer, _FusedLora, fused_adapter=name))
        yield
