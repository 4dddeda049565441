"""The reference model: the policy as it was at the start."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from ppotune.errors import InputError
from ppotune.models.model_utils import (
    LanguageModel,
    adapter_state,
    block_stacks,
    parameters_below,
    text_config,
    without_peft,
)
from ppotune.models.wrappers import language_model
from ppotune.validation import Whole, check_value

Model = TypeVar("Model", bound=nn.Module)


def create_reference_model(
    model: Model, num_shared_layers: int | None = None, pattern: str | None = None
) -> Model:
    """A frozen copy of `model`. Weights that do not train are shared with it, not copied.

    So the reference of a LoRA policy costs one more adapter.

    Args:
        num_shared_layers: First freeze the embeddings and this many blocks of `model`. In an
            encoder-decoder model these are the decoder's blocks, and the encoder is frozen too.
        pattern: The blocks' names, such as `"transformer.h.{layer}"`. Usually detected without it.
    """
    if num_shared_layers is not None:
        freeze_lower_layers(language_model(model), num_shared_layers, pattern)
    elif pattern is not None:
        raise InputError("pattern names the layers to share. Give num_shared_layers with it.")
    return frozen_copy(model, shares_memory=False)


def frozen_copy(model: Model, *, shares_memory: bool) -> Model:
    """With `shares_memory` the copy aliases the weights: safe only if both are sharded next."""
    memo = {
        id(p): nn.Parameter(p.data) for p in model.parameters() if shares_memory and p.requires_grad
    }
    memo |= {id(part): part for part in _frozen_parts(model)}
    return copy.deepcopy(model, memo).requires_grad_(False).eval()


def has_same_weights(
    policy: LanguageModel, reference: LanguageModel, part_of: Callable[[Tensor], Tensor]
) -> bool:
    """Whether both models compute the same function, comparing only `part_of` each weight."""
    ours, theirs = _by_base_name(policy), _by_base_name(reference)
    is_same_class = type(without_peft(policy)) is type(without_peft(reference))
    if not is_same_class or theirs.keys() - ours.keys():
        return False
    for name, weight in ours.items():
        if name not in theirs:
            # A new LoRA adapter has lora_B at zero, so it does not change the output.
            is_same = ".lora_A." in name or (".lora_B." in name and not part_of(weight).any())
        else:
            is_same = weight is theirs[name] or _are_equal(part_of(weight), part_of(theirs[name]))
        if not is_same:
            return False
    if ours.keys() == theirs.keys() and adapter_state(policy) != adapter_state(reference):
        return False
    return _settings(policy) == _settings(reference)


def _by_base_name(model: LanguageModel) -> dict[str, Tensor]:
    return {n.replace(".base_layer", ""): p for n, p in without_peft(model).named_parameters()}


def _are_equal(first: Tensor, second: Tensor) -> bool:
    is_comparable = first.shape == second.shape and not (first.is_meta or second.is_meta)
    return is_comparable and bool((first == second.to(first.device)).all())


def _settings(model: LanguageModel) -> dict[str, Any]:
    ignored = ("_name_or_path", "dtype", "use_cache", "architectures", "pad_token_id")
    return {k: v for k, v in text_config(model).to_dict().items() if k not in ignored}


def freeze_lower_layers(model: LanguageModel, count: int, pattern: str | None = None) -> None:
    """Freeze the embeddings and the first `count` blocks."""
    check_value("num_shared_layers", count, Whole)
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
    # Quantized and offloaded layers keep weights in attributes too, so share the whole layer.
    for layer in model.modules():
        weights = list(layer.parameters(recurse=False))
        is_special = any(p.is_meta or type(p) is not nn.Parameter for p in weights)
        if is_special and not list(layer.children()) and not any(p.requires_grad for p in weights):
            parts.append(layer)
    return parts
