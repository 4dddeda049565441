"""Loads the model that a run tunes, and chooses what trains in it."""

import os
from typing import Any

from peft import LoraConfig, PeftConfig
from transformers import AutoModelForSequenceClassification

from ppotune.errors import InputError
from ppotune.models.anatomy import block_stacks
from ppotune.models.loading import (
    Source,
    explained_failures,
    load_pretrained,
    model_config,
    named_tokenizer,
)
from ppotune.models.reference import freeze_lower_layers
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model, wrapper_for
from ppotune.run.settings import RunSettings


def load_policy(
    model: Any, settings: RunSettings, peft_config: PeftConfig | None, **options: Any
) -> PreTrainedModelWrapper:
    if settings.lora and peft_config is not None:
        raise InputError("lora and peft_config each add an adapter. Give one of them.")
    if isinstance(model, PreTrainedModelWrapper):
        if settings.lora or peft_config is not None:
            raise InputError(
                "This model is wrapped already. Give peft_config to its from_pretrained."
            )
        policy = model
    elif isinstance(model, str | os.PathLike):
        options = {"trust_remote_code": settings.trust_remote_code} | options
        with explained_failures(f"the model {model}"):
            is_seq2seq = model_config(model, options).is_encoder_decoder
            policy = _wrapped(model, is_seq2seq, settings, peft_config, options)
    else:
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        policy = _wrapped(model, is_seq2seq, settings, peft_config, options)
    _freeze_below(policy, settings.num_layers_unfrozen)
    return policy


def _wrapped(
    model: Any,
    is_seq2seq: bool,
    settings: RunSettings,
    peft_config: PeftConfig | None,
    options: dict[str, Any],
) -> PreTrainedModelWrapper:
    if settings.lora:
        peft_config = LoraConfig(
            r=settings.lora_rank,
            lora_alpha=2 * settings.lora_rank,
            target_modules="all-linear",
            task_type="SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM",
        )
    kind = wrapper_for(is_encoder_decoder=is_seq2seq)
    return kind.from_pretrained(model, peft_config=peft_config, **options)


def _freeze_below(policy: PreTrainedModelWrapper, unfrozen: int | None) -> None:
    if unfrozen is None:
        return
    blocks = len(block_stacks(policy.pretrained_model)[-1])
    if unfrozen > blocks:
        raise InputError(f"num_layers_unfrozen is {unfrozen}, but the model has {blocks} blocks.")
    freeze_lower_layers(policy.pretrained_model, blocks - unfrozen)


def load_value_model(model: Any, settings: RunSettings) -> Any:
    """By name, a classifier keeps its score layer, and a language model gets a value head."""
    if not isinstance(model, str | os.PathLike):
        return model
    options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    with explained_failures(f"the value model {model}"):
        config = model_config(model, options)
        if not any("SequenceClassification" in name for name in config.architectures or ()):
            kind = wrapper_for(is_encoder_decoder=config.is_encoder_decoder)
            return kind.from_pretrained(model, **options)
        source = Source.of(model, options)
        classifier, _ = load_pretrained(
            AutoModelForSequenceClassification, source, options, is_trainable=True
        )
        return classifier


def load_tokenizer(tokenizer: Any, model: Any, trust_remote_code: bool, **options: Any) -> Any:
    """The tokenizer that was given, loaded or by name, or else the model's own."""
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        return tokenizer
    name = tokenizer or model
    if not isinstance(name, str | os.PathLike):
        name = getattr(language_model(model), "name_or_path", None)
    if not name:
        raise InputError("This model does not say where its tokenizer is. Pass tokenizer.")
    with explained_failures(f"the tokenizer of {name}"):
        return named_tokenizer(name, {"trust_remote_code": trust_remote_code} | options)
