"""Gradients of the embeddings and of the output head, kept in one buffer each.

Autograd would make a vocabulary-sized temporary for each in every pass, and a CPU spends long on
touching that much fresh memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from ppotune.models.anatomy import LanguageModel


@contextmanager
def in_place_gradients(model: LanguageModel) -> Iterator[Callable[[], None]]:
    """Gives a function that puts zeroed buffers in place, to be called before each update."""
    embeddings = model.get_input_embeddings()
    layers = [m for m in (embeddings, model.get_output_embeddings()) if _is_suitable(m)]
    # NumPy asks for huge pages, which are quicker to touch for the first time.
    buffers = {m.weight: torch.from_numpy(np.empty(m.weight.shape, np.float32)) for m in layers}

    def install() -> None:
        for weight, buffer in buffers.items():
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


def _is_suitable(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Embedding | nn.Linear):
        return False
    weight = layer.weight
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and not weight._backward_hooks
    return weight.requires_grad and is_plain
