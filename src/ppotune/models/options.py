"""The keyword arguments that `from_pretrained` is given."""

from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from ppotune.engine_config import NF4
from ppotune.errors import InputError, optional_import
from ppotune.models.precision import four_bit_layers


def translate_legacy_options(options: dict[str, Any]) -> dict[str, Any]:
    """Translate transformers 4's loading options to those of transformers 5."""
    options = dict(options)
    options.pop("resume_download", None)  # Downloads always resume.
    for old, new in (("torch_dtype", "dtype"), ("use_auth_token", "token")):
        if (value := options.pop(old, None)) is not None:
            options.setdefault(new, value)
    if options.pop("use_flash_attention_2", False):
        options.setdefault("attn_implementation", "flash_attention_2")
    names = [key for key in options if key.startswith(("load_in_", "bnb_4bit_", "llm_int8_"))]
    quantization = {key: options.pop(key) for key in names}
    bits = [key for key in ("load_in_8bit", "load_in_4bit") if quantization.get(key)]
    if bits:
        optional_import("bitsandbytes", "quantization", bits[0])
    if bits and options.get("quantization_config") is None:
        options["quantization_config"] = BitsAndBytesConfig(**quantization)
    elif bits and not getattr(options["quantization_config"], bits[0], False):
        raise InputError(f"{bits[0]}=True contradicts quantization_config. Give one of the two.")
    return options


def leaves_quantization_open(options: dict[str, Any]) -> bool:
    """Whether the options ask for 4 bits without fully specifying the quantization."""
    is_given = options.get("quantization_config") or NF4.keys() <= options.keys()
    return bool(options.get("load_in_4bit")) and not is_given


def four_bit_options(model: nn.Module) -> dict[str, Any]:
    """The `bnb_4bit_*` options that reproduce this model's quantization. Empty if not 4-bit."""
    weights = [layer.weight for layer in four_bit_layers(model)]
    values = [weights[0].quant_type, bool(weights[0].compress_statistics)] if weights else []
    return dict(zip(NF4, values, strict=False))


def with_default_dtype(options: dict[str, Any]) -> dict[str, Any]:
    on_cpu = not torch.accelerator.is_available() or options.get("device_map") == "cpu"
    if on_cpu and options.get("dtype") is None:
        return options | {"dtype": torch.float32}
    return options
