"""The reference model: the policy as it was at the start."""

import copy
from typing import Any, TypeVar

from torch import nn

from ppotune.errors import InputError
from ppotune.models.anatomy import LanguageModel, block_stacks, parameters_below
from ppotune.models.wrappers import language_model
from ppotune.rules import WHOLE

Model = TypeVar("Model", bound=nn.Module)


def create_reference_model(
    model: Model, num_shared_layers: int | None = None, pattern: str | None = None
) -> Model:
    """A frozen copy of `model`. Weights that do not train are shared with it, not copied.

    So the reference of a LoRA policy costs one more adapter.

    Args:
        num_shared_layers: First freeze the embeddings and this many blocks of `model`. In an
            encoder-decoder model these are the decoder's blocks, and the encoder is frozen too.
        pattern: The blocks' names, such as `"transformer.h.{layer}"`. Found without it, as a rule.
    """
    if num_shared_layers is not None:
        freeze_lower_layers(language_model(model), num_shared_layers, pattern)
    elif pattern is not None:
        raise InputError("pattern names the layers to share. Give num_shared_layers with it.")
    shared = {id(part): part for part in _frozen_parts(model)}
    reference = copy.deepcopy(model, shared)
    return reference.requires_grad_(False).eval()


def freeze_lower_layers(model: LanguageModel, count: int, pattern: str | None = None) -> None:
    """Freeze the embeddings and the first `count` blocks."""
    WHOLE.enforce("num_shared_layers", count)
    blocks = block_stacks(model)[-1] if pattern is None else _blocks_named(model, pattern)
    if not blocks:
        raise InputError(
            f"Found no list of blocks in {type(model).__name__}. Name them to "
            'create_reference_model, as in pattern="transformer.h.{layer}".'
        )
    if count > len(blocks):
        raise InputError(
            f"num_shared_layers is {count}, but the model has {len(blocks)} blocks. Share fewer."
        )
    for parameter in parameters_below(model, blocks, count):
        parameter.requires_grad_(False)


def _blocks_named(model: LanguageModel, pattern: str) -> nn.ModuleList:
    ending = pattern.partition(".{layer}")[0].removeprefix("pretrained_model.")
    lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList)}
    for name, blocks in lists.items():
        if f".{name}".endswith(f".{ending}"):
            return blocks
    choices = ", ".join(f"{name}.{{layer}}" for name in list(lists)[:3])
    raise InputError(f"pattern {pattern!r} matches no blocks of the model. It has: {choices}.")


def _frozen_parts(model: nn.Module) -> list[Any]:
    parts: list[Any] = [p for p in model.parameters() if not p.requires_grad]
    # Quantised and offloaded layers keep their weights in attributes too, so they are shared whole.
    for layer in model.modules():
        weights = list(layer.parameters(recurse=False))
        is_special = any(p.is_meta or type(p) is not nn.Parameter for p in weights)
        if is_special and not list(layer.children()) and not any(p.requires_grad for p in weights):
            parts.append(layer)
    return parts
