"""Merges an adapter into its base, and saves a folder that needs neither PEFT nor ppotune."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import nn

from ppotune.errors import InputError
from ppotune.models import folders, manifest
from ppotune.models.adapters import load_adapter
from ppotune.models.generation_config import token_ids, write_stop_tokens
from ppotune.models.loading import base_class, explained_failures, load_pretrained, model_config
from ppotune.models.model_utils import LanguageModel, dummy_forward
from ppotune.models.multimodal import keep_processor_files, write_processor_files
from ppotune.models.source import Source
from ppotune.models.wrappers import wrapper_for
from ppotune.run.output_dir import OutputDir, check_losses, model_files
from ppotune.run.policy import check_loading, load_tokenizer, loading_options
from ppotune.run.resume import holds_run
from ppotune.run.settings import RunSettings

_LANGUAGE_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
# Relative to the largest logit. Rounding in fp32 stays far below it.
_TOLERANCE = 1e-3


def merge(settings: RunSettings, base_name: str | None = None) -> None:
    """The adapter is `settings.model`, and `settings.dtype` is what the result is saved in."""
    name, folder = str(settings.model), OutputDir(Path(str(settings.output_dir)))
    check_loading(name, settings)
    # In half precision, the sum would round most of a small change away.
    options = loading_options(replace(settings, dtype="float32"))
    with explained_failures(f"the adapter {name}"):
        adapter = Source.of(name, options)
        _require_mergeable(adapter)
        base = Source.of(base_name, options, located=False) if base_name else adapter.base()
    words = Source.of(settings.tokenizer, {}) if settings.tokenizer else adapter
    words = words if settings.tokenizer or adapter.has_tokenizer() else base
    if folder.path.is_file():
        raise InputError(f"{folder.path} is a file. Give a folder as output_dir.")
    with folder.locked():
        _check_folder(folder.path, [Path(each.name) for each in (adapter, base, words)], settings)
        with explained_failures(f"the base model {base.name}, which --base can replace"):
            config = model_config(base.name, options | {"revision": None} | base.hub_options)
            kind = wrapper_for(is_encoder_decoder=config.is_encoder_decoder)
            model, _ = load_pretrained(
                kind.transformers_parent_class,
                base,
                options | {"model_class": base_class(adapter)},
                is_trainable=False,
            )
        is_trusted = settings.trust_remote_code
        tokenizer = load_tokenizer(words.name, None, is_trusted, **words.hub_options)
        model = _merged(_dequantized(model), adapter)
        keep_processor_files(model, adapter)
        dtype = config.dtype if settings.dtype == "auto" else getattr(torch, str(settings.dtype))
        with folders.replacing_model(folder.path) as scratch:
            model.to(dtype or torch.float32).save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            write_processor_files(scratch, model)
            write_stop_tokens(scratch, model, token_ids(model.generation_config.eos_token_id))
            # safetensors makes its files private.
            for file in scratch.glob("*.safetensors"):
                shutil.copymode(scratch / "config.json", file)
            manifest.write_manifest(scratch)


def _require_mergeable(adapter: Source) -> None:
    if not adapter.is_adapter():
        raise InputError(
            f"There is no adapter in {adapter.name}, so there is nothing to merge. Check the name. "
            "A run that trains no adapter saves a whole model, which transformers opens as it is."
        )
    config = adapter.adapter_config()
    if config.task_type not in _LANGUAGE_TASKS:
        raise InputError(f"{adapter.name} is for {config.task_type}. Give a language model's.")
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise InputError(
            f"{adapter.name} adds virtual tokens, which no weights can hold. Use it through PEFT."
        )


def _check_folder(folder: Path, inputs: list[Path], settings: RunSettings) -> None:
    real = folder.resolve()
    ours = set(model_files(folder))
    present = {path for path in folder.iterdir() if manifest.MODEL_FILE.fullmatch(path.name)}
    check_losses(folder, filter(Path.is_dir, inputs), ours | present, present - ours)
    if holds_run(real) or (real.name == "best" and holds_run(real.parent)):
        raise InputError(f"{folder} belongs to a run. Choose another output_dir.")
    if ours and not settings.overwrite:
        raise InputError(f"{folder} already holds a model. Set --overwrite, or choose another.")


def _dequantized(model: LanguageModel) -> LanguageModel:
    """Quantised weights would round the adapter's change away."""
    if not getattr(model, "is_quantized", False):
        return model
    try:
        model = model.dequantize().to("cpu", torch.float32)
    except NotImplementedError as refusal:
        raise InputError(
            "transformers cannot undo this base's quantisation. Give the original as --base."
        ) from refusal
    # transformers before 5.24 keeps the quantiser's conversions, and fails to undo them on saving.
    model.__dict__.pop("_weight_conversions", None)
    return model


def _merged(base: LanguageModel, adapter: Source) -> LanguageModel:
    try:
        model = load_adapter(base, adapter, is_trainable=False)
        expected = dummy_forward(model).logits
        _untie_adapted_weights(model)
        merged = model.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError, SafetensorError) as refusal:
        raise InputError(
            f"PEFT cannot merge {adapter.name} into {base.name_or_path}. Check that this is its "
            f"base. The cause: {str(refusal)[:400]}"
        ) from refusal
    if (dummy_forward(merged).logits - expected).abs().max() > _TOLERANCE * expected.abs().max():
        raise InputError(f"Merging changes what {adapter.name} computes. Use it through PEFT.")
    return merged


def _untie_adapted_weights(model: LanguageModel) -> None:
    """A change to the output head must not reach the embeddings that share its weight."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if any(hasattr(layer, "base_layer") for layer in ends):
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = nn.Parameter(head.weight.clone())
