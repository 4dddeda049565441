"""Loads the models of a run, and chooses which of the policy's weights train."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, get_peft_config
from transformers import AutoModelForSequenceClassification, ProcessorMixin

from ppotune.errors import InputError
from ppotune.models.loading import (
    explained_failures,
    load_model,
    load_pretrained,
    model_config,
    named_tokenizer,
    with_chat_template,
    with_default_quantization,
)
from ppotune.models.model_utils import LanguageModel, block_stacks
from ppotune.models.reference import freeze_lower_layers
from ppotune.models.source import Source
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model, wrapper_for
from ppotune.run.settings import RunSettings

Adapter = PeftConfig | dict[str, Any] | None


def load_policy(
    model: Any, settings: RunSettings, peft_config: Adapter, **options: Any
) -> PreTrainedModelWrapper:
    check_loading(model, settings)
    if isinstance(model, PreTrainedModelWrapper):
        if settings.lora or peft_config:
            raise InputError(
                "This model is wrapped already. Give peft_config to its from_pretrained."
            )
        policy = model
    elif isinstance(model, str | os.PathLike):
        options = loading_options(settings) | options
        with explained_failures(f"the model {model}"):
            is_seq2seq = model_config(model, options).is_encoder_decoder
            is_quantized = settings.load_in_4bit or settings.load_in_8bit
            trains_base = options.get("is_trainable", True) and not (settings.lora or peft_config)
            if is_quantized and trains_base and not Source.of(model, options).is_adapter():
                raise InputError("Quantised weights cannot train. Add lora=True (--lora).")
            policy = _wrapped(model, is_seq2seq, settings, peft_config, options)
    else:
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        policy = _wrapped(model, is_seq2seq, settings, peft_config, options)
    _freeze_below(policy, settings.num_layers_unfrozen)
    return policy


def check_loading(model: Any, settings: RunSettings) -> None:
    """Raise if a setting for loading cannot act on this model."""
    if not isinstance(model, str | os.PathLike):
        for name in settings.loading:
            raise InputError(
                f"{name} has no effect on a model that is loaded already. Give it where the model "
                "is loaded, or give the model's name."
            )
    elif settings.revision and Path(model).is_dir():
        raise InputError(f"revision is for a model on the Hub, and {model} is a folder. Drop it.")


def loading_options(settings: RunSettings) -> dict[str, Any]:
    """The options for transformers' `from_pretrained`."""
    options = settings.loading | {"trust_remote_code": settings.trust_remote_code}
    options["model_class"] = settings.model_class
    if settings.load_in_4bit and settings.dtype not in (None, "auto"):
        options["bnb_4bit_compute_dtype"] = settings.dtype
    return with_default_quantization(settings.model, options)


def _wrapped(
    model: Any,
    is_seq2seq: bool,
    settings: RunSettings,
    peft_config: Adapter,
    options: dict[str, Any],
) -> PreTrainedModelWrapper:
    adapter = new_adapter(settings, peft_config, is_seq2seq=is_seq2seq)
    if settings.revision and isinstance(adapter, PeftConfig):
        # The saved adapter must find the base that it was trained on.
        adapter = replace(adapter, revision=settings.revision)
    kind = wrapper_for(is_encoder_decoder=is_seq2seq)
    with explained_targets():
        freezes = settings.model_class == "checkpoint" and not settings.train_vision
        policy = kind.from_pretrained(model, peft_config=adapter, freeze_towers=freezes, **options)
    for target in set(settings.lora_targets) - {"all-linear"}:
        tuner = policy.pretrained_model
        # Experts hold gate_proj and up_proj as one parameter, which PEFT adapts in their place.
        fused = re.sub(r"^(gate_proj|up_proj|w1|w3)$", "gate_up_proj", target.rpartition(".")[2])
        endings = f".{target}", f".{fused}", *[".down_proj"] * (target == "w2")
        # PEFT raises only if none of the targets matches.
        adapted = (*tuner.targeted_module_names, *tuner.targeted_parameter_names)
        if not any(f".{name}".endswith(endings) for name in adapted):
            raise InputError(f"lora_targets names {target}, which the model lacks. Correct it.")
    return policy


def new_adapter(settings: RunSettings, given: Adapter, *, is_seq2seq: bool) -> PeftConfig | None:
    task_type = "SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM"
    if settings.lora and given:
        raise InputError("lora and peft_config each add an adapter. Give one of them.")
    if settings.lora:
        alpha, targets = settings.lora_alpha or 2 * settings.lora_rank, list(settings.lora_targets)
        return LoraConfig(
            r=settings.lora_rank,
            lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,  # type: ignore[arg-type]
            target_modules="all-linear" if targets in ([], ["all-linear"]) else targets,
            task_type=task_type,
        )
    if not isinstance(given, dict):
        return given
    if not given:
        return None
    try:
        return get_peft_config({"peft_type": "LORA", "task_type": task_type} | given)
    except (KeyError, TypeError, ValueError) as refusal:
        raise InputError(f"PEFT refused peft_config: {refusal!r}. Correct it.") from refusal


@contextmanager
def explained_targets() -> Iterator[None]:
    try:
        yield
    except ValueError as failure:
        if "target module" not in str(failure).lower().replace("_", " "):
            raise
        raise InputError(
            "The adapter does not fit the model. Name the model's own layers in lora_targets, or "
            f"in peft_config's target_modules. The cause: {str(failure)[:400]}"
        ) from failure


def peft_settings(config: PeftConfig) -> dict[str, Any]:
    """The config as plain values. Defaults are left out, so a new PEFT field changes nothing."""
    defaults = {
        f.name: f.default_factory() if callable(f.default_factory) else f.default
        for f in fields(config)
        if f.name not in ("peft_type", "task_type")
    }
    values = {k: v for k, v in config.to_dict().items() if k not in defaults or v != defaults[k]}
    values.pop("peft_version", None)
    text = json.dumps(values, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
    return dict(json.loads(text))


def _freeze_below(policy: PreTrainedModelWrapper, unfrozen: int | None) -> None:
    if unfrozen is None:
        return
    blocks = len(block_stacks(policy.pretrained_model)[-1])
    if unfrozen > blocks:
        raise InputError(f"num_layers_unfrozen is {unfrozen}, but the model has {blocks} blocks.")
    freeze_lower_layers(policy.pretrained_model, blocks - unfrozen)


def load_reference(
    model: Any, settings: RunSettings, tokenizer: Any, role: str = "ref_model"
) -> LanguageModel:
    """A reference or a teacher that is given by name is loaded in the policy's precision."""
    if model is None:
        return None
    _require_same_tokens(tokenizer, model, settings, role)
    if not isinstance(model, str | os.PathLike):
        return model
    options = loading_options(settings) | {"revision": None}
    with explained_failures(f"the {'reference' if role == 'ref_model' else 'teacher'} {model}"):
        kind = wrapper_for(is_encoder_decoder=model_config(model, options).is_encoder_decoder)
        auto_class = kind.transformers_parent_class
        reference, _ = load_model(auto_class, model, options, is_trainable=False)
    return reference.requires_grad_(False)


def _require_same_tokens(tokenizer: Any, reference: Any, settings: RunSettings, role: str) -> None:
    """Compare vocabularies, not just sizes. Added tokens may differ, as chat models rename them."""
    try:
        other = load_tokenizer(None, reference, settings.trust_remote_code)
    except InputError:
        return
    added = {*tokenizer.added_tokens_decoder, *other.added_tokens_decoder}
    ours, theirs = (
        {token: n for token, n in each.get_vocab().items() if n not in added}
        for each in (tokenizer, other)
    )
    if ours != theirs:
        raise InputError(
            f"{role} has another vocabulary than the model, so KL between the two would mean "
            f"nothing. Give a model with the same tokenizer, or leave {role} out."
        )


def load_value_model(model: Any, settings: RunSettings) -> Any:
    """Load a critic by name. A classifier keeps its score layer, and an LM gets a value head."""
    if not isinstance(model, str | os.PathLike):
        return model
    options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
    with explained_failures(f"the value model {model}"):
        config = model_config(model, options)
        if not any("SequenceClassification" in name for name in config.architectures or ()):
            kind = wrapper_for(is_encoder_decoder=config.is_encoder_decoder)
            # A critic is never saved as a model, so it needs no tower.
            return kind.from_pretrained(model, model_class="causal_lm", **options)
        source = Source.of(model, options)
        classifier, _ = load_pretrained(
            AutoModelForSequenceClassification, source, options, is_trainable=True
        )
        return classifier


def tokenizer_for(model: Any, tokenizer: Any, settings: RunSettings) -> Any:
    """`revision` refers to the model, so it applies only to the model's own tokenizer."""
    revision = settings.revision if tokenizer is None or tokenizer == model else None
    return load_tokenizer(tokenizer, model, settings.trust_remote_code, revision=revision)


def load_tokenizer(tokenizer: Any, model: Any, trust_remote_code: bool, **options: Any) -> Any:
    """The tokenizer that was given, loaded or by name, or else the model's own."""
    if isinstance(tokenizer, ProcessorMixin):
        own = vars(tokenizer)["tokenizer"]
        own.chat_template = tokenizer.chat_template or own.chat_template
        return own
    if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
        return with_chat_template(tokenizer)
    name = tokenizer or model
    if not isinstance(name, str | os.PathLike):
        name = getattr(language_model(model), "name_or_path", None)
    if not name:
        raise InputError("This model does not say where its tokenizer is. Pass tokenizer.")
    with explained_failures(f"the tokenizer of {name}"):
        return named_tokenizer(name, {"trust_remote_code": trust_remote_code} | options)
