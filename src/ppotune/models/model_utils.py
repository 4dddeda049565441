"""Finds the parts of any transformers model, with no table of architectures."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ppotune.errors import InputError

LanguageModel = Any
"""A transformers model with an output head, or a PEFT model around one."""


def without_peft(model: LanguageModel) -> LanguageModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def adapter_state(model: nn.Module) -> list[Any]:
    """Each PEFT layer's state: disabled, merged, its active adapters and their scaling."""
    return [
        (m.disable_adapters, m.merged, *m.active_adapters, dict(getattr(m, "scaling", {})))
        for m in model.modules()
        if isinstance(m, BaseTunerLayer)
    ]


def text_config(model: LanguageModel) -> Any:
    config = without_peft(model).config
    return config if config.is_encoder_decoder else config.get_text_config()


def input_device(model: LanguageModel) -> torch.device:
    # Under ZeRO 3, reading `.weight` in a forward pass would start an all-gather on one rank only.
    device: torch.device = next(model.get_input_embeddings().parameters()).device
    # Weights that a device_map has offloaded are on "meta", and hooks move the inputs.
    return torch.device("cpu") if device.type == "meta" else device


def is_sharded(model: nn.Module) -> bool:
    """Whether ZeRO stage 3 or FSDP2 has sharded the model's weights."""
    return any(hasattr(p, "ds_id") or hasattr(p, "device_mesh") for p in model.parameters())


def vocabulary_size(model: LanguageModel) -> int:
    weight = model.get_input_embeddings().weight
    # Under ZeRO stage 3 the weight itself is an empty stub.
    return int(getattr(weight, "ds_shape", weight.shape)[0])


def hidden_size(model: LanguageModel) -> int:
    """The width of the last hidden state, which some models project before the output head."""
    return int(getattr(_plain_head(model), "in_features", None) or text_config(model).hidden_size)


def output_size(model: LanguageModel) -> int | None:
    return getattr(_plain_head(model), "out_features", None)


def _plain_head(model: LanguageModel) -> Any:
    # Under ensure_weight_tying, PEFT's trainable copy has in_features and out_features swapped.
    head = model.get_output_embeddings()
    return getattr(head, "original_module", head)


def context_length(model: LanguageModel) -> int | None:
    """The most tokens that the model reads at once, if it has a limit."""
    length = getattr(text_config(model), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def decoder_start(model: LanguageModel) -> int | None:
    """The token that an encoder-decoder model's output begins with. A causal model has none."""
    config = text_config(model)
    if not config.is_encoder_decoder:
        return None
    for name in ("decoder_start_token_id", "bos_token_id"):
        for source in (model.generation_config, config):
            if (token := getattr(source, name, None)) is not None:
                return int(token)
    raise InputError("This encoder-decoder model needs decoder_start_token_id in its config.")


def forward_arguments(model: LanguageModel) -> frozenset[str]:
    return frozenset(inspect.signature(type(without_peft(model)).forward).parameters)


def last_hidden_state(output: Any) -> Tensor:
    """The value head's input, from a forward pass made with `output_hidden_states`."""
    states: Tensor = (output.get("decoder_hidden_states") or output.hidden_states)[-1]
    return states


def decoder_of(model: LanguageModel) -> nn.Module:
    """The module whose output is the last hidden state."""
    base = without_peft(model)
    decoder: nn.Module = base.get_decoder()
    # For Llama 4, get_decoder() returns the whole model.
    return getattr(base, "model", base) if decoder is base else decoder


def block_stacks(model: LanguageModel) -> list[nn.ModuleList]:
    """The lists of blocks in the order that they run: any encoder's, then the decoder's."""
    base = without_peft(model)
    parts = [base.get_encoder()] if base.config.is_encoder_decoder else []
    return [_largest_list(part) for part in [*parts, decoder_of(model)]]


def _largest_list(part: nn.Module) -> nn.ModuleList:
    lists = [module for module in part.modules() if isinstance(module, nn.ModuleList)]
    return max(
        lists, key=lambda blocks: sum(1 for _ in blocks.parameters()), default=nn.ModuleList()
    )


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Put the models in eval mode, and restore each module's own mode afterwards."""
    training = [module for model in models for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def dummy_forward(model: LanguageModel) -> Any:
    """Run a dummy forward pass on two tokens, to trigger the model's hooks."""
    tokens = torch.ones(1, 2, dtype=torch.long, device=input_device(model))
    inputs = {"input_ids": tokens, "attention_mask": tokens}
    if text_config(model).is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    with torch.no_grad(), evaluating(model):
        return model(**inputs, use_cache=False)


def parameters_below(model: LanguageModel, blocks: nn.ModuleList, depth: int) -> set[nn.Parameter]:
    """The parameters of the first `depth` blocks and of every module that runs before the blocks.

    This goes by execution order, since registration order misleads: OPT registers its final norm
    ahead of its blocks.
    """
    ran: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: ran.append(m)))
        dummy_forward(model)
    feeding = ran[: ran.index(blocks[0])]
    below = {p for module in feeding for p in module.parameters(recurse=False)}
    return below | set(blocks[:depth].parameters())


def fingerprint(model: nn.Module, part_of: Callable[[Tensor], Tensor]) -> list[Any]:
    """A value that changes when `part_of` a weight does, or the model's active adapters."""
    parts = [part for part in map(part_of, model.parameters()) if part.numel() and not part.is_meta]
    return [checksum(parts), adapter_state(model)]


def checksum(weights: Sequence[Tensor]) -> list[int]:
    """Detects changed weights, even after an edit through `.data`, which version counters miss."""
    parts = []
    for weight in weights:
        flat = weight.detach().reshape(-1)
        # Sum as int32 where possible: a narrower dtype would be upcast into a much larger copy.
        is_in_words = flat.nbytes % 4 == 0 and flat.storage_offset() * flat.itemsize % 4 == 0
        bits = flat.view(torch.int32 if is_in_words else torch.uint8)
        # An even number of sign flips cancels in an overflowing sum, so record the last entry too.
        parts += [bits.sum(dtype=torch.int32), bits[-1].int()]
    return torch.stack([part.to(parts[0].device) for part in parts]).tolist() if parts else []
