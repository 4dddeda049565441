"""Loads a saved PEFT adapter onto its base model."""

from dataclasses import fields
from functools import partial
from typing import Any

from peft import (
    PeftConfig,
    PeftModel,
    PrefixTuningConfig,
    PromptEncoderConfig,
    PromptLearningConfig,
    PromptTuningConfig,
)

from ppotune.errors import InputError, warn
from ppotune.models.generation_config import read_stop_tokens
from ppotune.models.multimodal import keep_processor_files
from ppotune.models.residual_init import unrepeatable_init
from ppotune.models.saved_head import INLINE_HEAD
from ppotune.models.source import Source, note_source

# A value head is read apart, and PEFT stores a wrapped embedding under its inner names too.
_NOT_NEEDED = (INLINE_HEAD, ".modules_to_save.", ".original_module.", ".token_adapter.base_layer.")
_WRAPPINGS = ("", ".base_layer", ".original_module", ".token_adapter.base_layer")


def load_adapter(
    base: Any, adapter: Source, *, is_trainable: bool, offload_folder: Any = None
) -> PeftModel:
    """Raises if a weight of the adapter finds no place in the base."""
    results: list[Any] = []
    # PEFT drops torch's list of the keys that it did not expect, which a hook gets to see.
    with base.register_load_state_dict_post_hook(lambda _, keys: results.append(keys)):
        model = _loaded(base, adapter, is_trainable, offload_folder)
    unexpected = (key for each in results for key in each.unexpected_keys)
    if lost := [key for key in unexpected if not any(mark in key for mark in _NOT_NEEDED)]:
        raise InputError(
            f"{len(lost)} weights of the adapter {adapter.name}, such as {lost[0]}, have no place "
            f"in {type(base).__name__}. Check that {base.name_or_path} is its base."
        )
    if init := unrepeatable_init(model.active_peft_config):
        warn(
            f'{adapter.name} was made with init_lora_weights="{init}", on a changed base that '
            "cannot be rebuilt exactly, so this is not the model that was trained."
        )
    note_source(model, adapter)
    read_stop_tokens(model, adapter)
    keep_processor_files(model, adapter)
    return model


def _loaded(base: Any, adapter: Source, is_trainable: bool, offload_folder: Any) -> PeftModel:
    _fit_vocabulary(base, adapter)
    config = adapter.adapter_config()
    is_prompt = config.is_prompt_learning
    # By default PEFT loads onto GPU 0 on every rank, and re-dispatches an offloaded model.
    places: dict[str, Any] = {"torch_device": "cpu"}
    if device_map := getattr(base, "hf_device_map", None):
        prefix = "base_model" if is_prompt else "base_model.model"
        places["device_map"] = {f"{prefix}.{part}": place for part, place in device_map.items()}
        places["offload_folder"] = offload_folder
    load = partial(PeftModel.from_pretrained, base, adapter.name, **places, **adapter.hub_options)
    if not (is_prompt and is_trainable):
        return load(is_trainable=is_trainable).eval()
    # PEFT saves only the final prompt embeddings, and loads them frozen. Unfreeze them to train.
    model = load(config=_without_encoder(config))
    model.active_peft_config.inference_mode = False
    model.prompt_encoder.requires_grad_(True)
    return model.eval()


def _without_encoder(config: PeftConfig) -> PeftConfig:
    """Drop the prompt encoder of P-tuning or of a projected prefix, and keep the embeddings."""
    if isinstance(config, PromptEncoderConfig):
        shared = (each.name for each in fields(PromptLearningConfig) if each.init)
        return PromptTuningConfig(**{key: getattr(config, key) for key in shared})
    if isinstance(config, PrefixTuningConfig):
        config.prefix_projection = False
    return config


def _fit_vocabulary(base: Any, adapter: Source) -> None:
    """Resize the base model's embeddings if the adapter was trained with added tokens."""
    embeddings = base.get_input_embeddings()
    layers = (embeddings, base.get_output_embeddings())
    parts = [part for part, module in base.named_modules() if module in layers]
    endings = tuple(f".{part}{wrapping}.weight" for part in parts for wrapping in _WRAPPINGS)
    weights = adapter.adapter_weights()
    sizes = [len(weight) for key, weight in weights.items() if key.endswith(endings)]
    if sizes and len(embeddings.weight) not in sizes:
        base.resize_token_embeddings(sizes[0], mean_resizing=False)
