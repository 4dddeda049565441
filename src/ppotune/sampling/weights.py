"""Half-precision copies of the weights, for sampling.

Decoding reads every weight for every token. Without the copies, autocast would read each in fp32,
then write and read it again in half precision.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.models.model_utils import LanguageModel, adapter_state
from ppotune.sampling.fusion import fused_layers


def matrices_to_cast(model: LanguageModel, dtype: torch.dtype) -> list[nn.Parameter]:
    """The matrices that autocast would cast. Embeddings count only if tied to the output head."""
    lookups = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    lookups -= set(model.get_output_embeddings().parameters())
    others = {torch.float32, torch.float16, torch.bfloat16} - {dtype}
    return [
        p
        for p in model.parameters()
        if p.ndim > 1 and p.dtype in others and type(p) is nn.Parameter and p not in lookups
    ]


class StandIns:
    """Tensors that take the place of some of a model's parameters for a while."""

    def __init__(self, model: nn.Module, copies: Mapping[Any, Tensor]) -> None:
        stand_ins = {p: nn.Parameter(copy, p.requires_grad) for p, copy in copies.items()}
        self._swaps = [
            (module, name, weight, stand_ins[weight])
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight in stand_ins
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Swaps whole parameters, since giving `.data` another dtype detaches DDP's hooks."""
        try:
            for module, name, _, stand_in in self._swaps:
                setattr(module, name, stand_in)
            yield
        finally:
            for module, name, original, _ in self._swaps:
                setattr(module, name, original)


class HalfWeights:
    """The model as the sampler reads it: in the autocast dtype, with its linear layers fused."""

    def __init__(self, model: LanguageModel, dtype: torch.dtype) -> None:
        self._fused = fused_layers(model, dtype)
        self._copies = {p: copy for each in self._fused for p, copy in each.copies.items()}
        biases = [m.bias for m in model.modules() if type(m) is nn.Linear and m.bias is not None]
        for weight in {*matrices_to_cast(model, dtype), *biases} - self._copies.keys():
            if weight.dtype != dtype:
                self._copies[weight] = torch.empty_like(weight.data, dtype=dtype)
        self._stand_ins, self._signature = StandIns(model, self._copies), _signature(model)
        self.refresh()

    def fits(self, model: LanguageModel) -> bool:
        """Whether the model still has the tensors and the adapters that this was built from."""
        return self._signature == _signature(model)

    def refresh(self) -> None:
        """Copy the current weights in place, so that captured CUDA graphs see them."""
        if self._copies:
            torch._foreach_copy_(list(self._copies.values()), [p.data for p in self._copies])

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as contexts:
            contexts.enter_context(self._stand_ins.in_use())
            for each in self._fused:
                contexts.enter_context(each.in_use())
            yield


def _signature(model: LanguageModel) -> tuple[Any, ...]:
    return [(id(p), p.data_ptr()) for p in model.parameters()], adapter_state(model)
