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
from peft.utils import load_peft_weights

_WRAPPINGS = ("", ".base_layer", ".original_module", ".token_adapter.base_layer")


def load_adapter(
    base: Any, name: str, hub_options: dict[str, Any], *, is_trainable: bool, offload_folder: Any
) -> PeftModel:
    _fit_vocabulary(base, name, hub_options)
    config = PeftConfig.from_pretrained(name, **hub_options)
    is_prompt = config.is_prompt_learning
    # By default PEFT loads onto GPU 0 on every rank, and re-dispatches an offloaded model.
    places: dict[str, Any] = {"torch_device": "cpu"}
    if device_map := getattr(base, "hf_device_map", None):
        prefix = "base_model" if is_prompt else "base_model.model"
        places["device_map"] = {f"{prefix}.{part}": place for part, place in device_map.items()}
        places["offload_folder"] = offload_folder
    load = partial(PeftModel.from_pretrained, base, name, **places, **hub_options)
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


def _fit_vocabulary(base: Any, name: str, hub_options: dict[str, Any]) -> None:
    """Resize the base model's embeddings if the adapter was trained with added tokens."""
    embeddings = base.get_input_embeddings()
    layers = (embeddings, base.get_output_embeddings())
    parts = [part for part, module in base.named_modules() if module in layers]
    endings = tuple(f".{part}{wrapping}.weight" for part in parts for wrapping in _WRAPPINGS)
    weights = load_peft_weights(name, device="cpu", **hub_options)
    sizes = [len(weight) for key, weight in weights.items() if key.endswith(endings)]
    if sizes and len(embeddings.weight) not in sizes:
        base.resize_token_embeddings(sizes[0], mean_resizing=False)
