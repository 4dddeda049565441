"""Saves memory in the update, by computing cheap activations again in the backward pass.

Autograd keeps the result of an activation function or of a product, although it also keeps the
operands. In a Llama block, such results are two fifths of all that is kept.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import gelu, silu

# Each computes an operation's result from what its node in the autograd graph has saved.
_RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "SiluBackward0": lambda node: silu(node._saved_self),  # noqa: SLF001
    "GeluBackward0": lambda node: gelu(node._saved_self, approximate=node._saved_approximate),  # noqa: SLF001
    "MulBackward0": lambda node: node._saved_self * node._saved_other,  # noqa: SLF001
}
_LONGEST_CHAIN = 3


def recomputing_activations() -> AbstractContextManager[Any]:
    return saved_tensors_hooks(_getter, lambda get: get())


def _getter(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base  # noqa: SLF001
    node = whole.grad_fn
    if node is None or whole._version or not 0 < _chain(node, _LONGEST_CHAIN + 1) <= _LONGEST_CHAIN:  # noqa: SLF001
        return tensor.detach().detach
    return partial(_recomputed, node, tensor.shape, tensor.stride(), tensor.storage_offset())


def _chain(node: Any, most: int) -> int:
    """How many operations in a row, up to `most`, would run again to give the node's result."""
    operands = [edge for edge, _ in node.next_functions] if node.name() in _RECIPES else [None]
    # A product saves each factor only if the other one needs a gradient.
    return 1 + max(_chain(each, most - 1) for each in operands) if most and all(operands) else 0


def _recomputed(node: Any, *view: Any) -> Tensor:
    """The node still has its operands, since it runs after every node that uses its result."""
    return _RECIPES[node.name()](node).as_strided(*view)
