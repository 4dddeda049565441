"""Opens a model by name or folder: full or adapter, with or without a value head."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from accelerate.utils import patch_environment
from peft import PeftModel
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers.integrations import deepspeed

from ppotune import upgrade
from ppotune.engine_config import NF4, ModelClass
from ppotune.errors import InputError
from ppotune.models.adapters import load_adapter
from ppotune.models.manifest import MANIFEST_FILE
from ppotune.models.model_utils import LanguageModel
from ppotune.models.multimodal import keep_processor_files, needs_multimodal_class
from ppotune.models.options import (
    leaves_quantization_open,
    translate_legacy_options,
    with_default_dtype,
)
from ppotune.models.placement import is_fsdp_launch, mark_if_placed, own_device
from ppotune.models.precision import upcast_when_sharded
from ppotune.models.saved_head import INLINE_HEAD, Weights, read_head, read_inline_head
from ppotune.models.source import Source, note_source, sources_of
from ppotune.validation import check_value

_UNTRUSTED = {"trust_remote_code": False}
_PART_OF_MULTIMODAL = re.compile(r"\.(language_model|text_model|visual|vision_\w+)\.")


def load_model(
    auto_class: Any, name: str | os.PathLike[str], options: dict[str, Any], *, is_trainable: bool
) -> tuple[LanguageModel, Weights | None]:
    """The model, and its value head's weights if it was saved with any."""
    source = Source.of(name, options)
    head = read_head(source)
    options = translate_legacy_options(with_default_quantization(name, options))
    # Under FSDP2, load in the stored dtype: weights then stay memory-mapped until they are sharded.
    if is_upcast_later := is_fsdp_launch() and with_default_dtype(options) is not options:
        options["dtype"] = "auto"
    with held_load_reports() as reports:
        model, loading_info = load_pretrained(
            auto_class, source, options, is_trainable=is_trainable
        )
        inline_head = {key for key in loading_info["unexpected_keys"] if INLINE_HEAD in key}
        if not any(set(keys) - inline_head for keys in loading_info.values()):
            reports.clear()
    if is_upcast_later:
        upcast_when_sharded(model)
    if head is None and (inline_head or isinstance(model, PeftModel)):
        head = read_inline_head(source)
    return model, head


def with_default_quantization(name: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`load_in_4bit` defaults to NF4, or to the quantization that an adapter was trained with."""
    if not leaves_quantization_open(options):
        return options
    source = Source.of(name, options) if isinstance(name, str | os.PathLike) else None
    manifest = source.file(MANIFEST_FILE) if source and source.is_adapter() else None
    trained_on = upgrade.model_quantization(json.loads(manifest.read_bytes())) if manifest else None
    return (trained_on or NF4) | options


def load_pretrained(
    auto_class: Any, source: Source, options: dict[str, Any], *, is_trainable: bool
) -> tuple[Any, dict[str, Any]]:
    """Load a full model, or an adapter on its base. Also return transformers' loading info."""
    options = _UNTRUSTED | with_default_dtype(translate_legacy_options(options))
    model_class = options.pop("model_class", "checkpoint")
    check_value("model_class", model_class, ModelClass)
    with unsharded():
        if not source.is_adapter():
            return _load_full(auto_class, source, options, model_class)
        base, loading_info = _load_full(auto_class, source.base(), options, base_class(source))
        folder = options.get("offload_folder")
        model = load_adapter(base, source, is_trainable=is_trainable, offload_folder=folder)
    return model, loading_info


def base_class(adapter: Source) -> str:
    """The `model_class` that an adapter was made on, as the names of its weights show."""
    is_of_whole_model = any(map(_PART_OF_MULTIMODAL.search, adapter.adapter_weights()))
    return "checkpoint" if is_of_whole_model else "causal_lm"


def model_config(name: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """The config of a model, or of an adapter's base model."""
    source = Source.of(name, options)
    source = source.base() if source.is_adapter() else source
    trusted = options.get("trust_remote_code", False)
    return AutoConfig.from_pretrained(source.name, trust_remote_code=trusted, **source.hub_options)


def named_tokenizer(name: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """A model's tokenizer. An adapter that was saved without one uses its base model's."""
    source = Source.of(name, options)
    if source.is_adapter() and not source.has_tokenizer():
        source = source.base()
    loaded = AutoTokenizer.from_pretrained(source.name, **source.locate(options))
    tokenizer = with_chat_template(loaded)
    if not source.file("chat_template.jinja") and (file := source.file("chat_template.json")):
        # Older multimodal models keep theirs with the processor. The tokenizer's may lack images.
        tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    # transformers makes an empty tokenizer for a folder that holds none.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{source.name} holds no tokenizer. Save one into it, or pass tokenizer.")
    return tokenizer


def with_chat_template(tokenizer: Any) -> Any:
    """mistral-common's tokenizer has code in place of a template. transformers can convert it."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    return convert_tekken_tokenizer(str(tokenizer._tokenizer_path))  # noqa: SLF001


def own_tokenizer(model: LanguageModel) -> Any:
    """The tokenizer that came with the model, if it is on this machine."""
    for source in reversed(sources_of(model)):
        with suppress(OSError, ValueError):
            if source.has_tokenizer():
                return named_tokenizer(source.name, source.hub_options | _UNTRUSTED)
    return None


def silence_8bit_casts() -> None:
    """bitsandbytes logs a line for every 8-bit matmul whose input is not fp16."""
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_no_cast_notice)


def _is_no_cast_notice(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("MatMul8bitLt: inputs will be cast")


@contextmanager
def explained_failures(what: str) -> Iterator[None]:
    """Turn the many ways in which loading by name fails into one error."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as failure:
        reason = str(failure).strip().partition("\n")[0][:400]
        raise InputError(
            f"Cannot load {what}. Give a Hub name, such as distilbert/distilgpt2, or a model's "
            f"folder. The cause: {reason}"
        ) from failure


@contextmanager
def unsharded() -> Iterator[None]:
    """Load unsharded models, even if a script has set transformers up for ZeRO 3 or FSDP."""
    reference = deepspeed._hf_deepspeed_config_weak_ref  # noqa: SLF001
    settings = None if reference is None else reference()
    deepspeed.unset_hf_deepspeed_config()
    try:
        with patch_environment(fsdp_cpu_ram_efficient_loading="false"):
            yield
    finally:
        if settings is not None:
            deepspeed.set_hf_deepspeed_config(settings)


def _load_full(
    auto_class: Any, source: Source, options: dict[str, Any], model_class: str
) -> tuple[Any, Any]:
    options = source.locate(options)
    config, _ = PreTrainedConfig.get_config_dict(source.name, **source.hub_options)
    if auto_class is AutoModelForCausalLM and needs_multimodal_class(config, model_class):
        auto_class = AutoModelForImageTextToText
    is_quantized = options.get("quantization_config") or config.get("quantization_config")
    if is_quantized and options.get("device_map") is None:
        # A quantized model cannot be moved later, and until accelerate starts all ranks pick GPU 0.
        options["device_map"] = {"": own_device()}
    model, loading_info = auto_class.from_pretrained(
        source.name, output_loading_info=True, **options
    )
    mark_if_placed(model, options)
    note_source(model, source)
    keep_processor_files(model, source)
    silence_8bit_casts()
    return model, loading_info


@contextmanager
def held_load_reports() -> Iterator[list[logging.LogRecord]]:
    """Delay transformers' report of unexpected keys, so that the caller can drop a false alarm."""
    logger = logging.getLogger("transformers.modeling_utils")
    reports: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        if is_report := "LOAD REPORT" in record.getMessage():
            reports.append(record)
        return not is_report

    logger.addFilter(hold)
    try:
        yield reports
    finally:
        logger.removeFilter(hold)
        for record in reports:
            logger.handle(record)
