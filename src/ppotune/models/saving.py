"""Writes a model folder: an ordinary transformers or PEFT one, plus the value head."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from peft import PeftModel, get_base_model_state_dict
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from transformers.utils import logging

from ppotune.errors import InputError
from ppotune.models.manifest import VALUE_HEAD_FILE
from ppotune.models.model_utils import LanguageModel, block_stacks, is_sharded
from ppotune.models.residual_init import changes_base, convert_saved_adapter
from ppotune.models.source import sources_of

_PARAMETERS_IN_A_PART = 2**26

Gather = Callable[[Sequence[nn.Parameter]], AbstractContextManager[None]]
"""Returns a context in which the given parameters are all-gathered."""


def no_gather(_: Sequence[nn.Parameter]) -> AbstractContextManager[None]:
    return nullcontext()


def write_model(folder: Path, wrapper: Any, gather: Gather, **options: Any) -> None:
    model, value_head = wrapper.pretrained_model, wrapper.v_head
    if wrapper.first_adapter and options.get("safe_serialization") is False:
        raise InputError("This adapter is saved only as safetensors. Leave safe_serialization out.")
    if isinstance(model, PeftModel):
        # "auto" asks the Hub whether the vocabulary has grown.
        options.setdefault("save_embedding_layers", _embeddings_changed(model))
    # The state_dict and variant options would conflict with writing the model in parts.
    is_plain = not isinstance(model, PeftModel) and not options.keys() & {"state_dict", "variant"}
    if is_plain and is_sharded(model) and len(parts := _parts(model)) > 1:
        _write_in_parts(folder, model, parts, gather, options)
    else:
        with gather(saved_parameters(wrapper)):
            model.save_pretrained(folder, **options)
    if wrapper.first_adapter:
        convert_saved_adapter(folder, wrapper.first_adapter)
    head_file = folder / VALUE_HEAD_FILE
    head_file.parent.mkdir(exist_ok=True)
    with gather(list(value_head.parameters())):
        weights = value_head.folded_state_dict()
        save_file({name: weight.cpu() for name, weight in weights.items()}, head_file)
    # safetensors makes its files owner-only. Apply the umask, read off the new subfolder's mode.
    for file in folder.rglob("*.safetensors"):
        with suppress(OSError):
            file.chmod(head_file.parent.stat().st_mode & 0o666)


def _parts(model: LanguageModel) -> list[dict[str, Any]]:
    """Split the state dict between blocks only, since transformers may fuse weights on saving."""
    left = model.state_dict(keep_vars=True)
    blocks = {block for stack in block_stacks(model) for block in stack}
    prefixes = [f"{name}." for name, module in model.named_modules() if module in blocks]
    parts: list[dict[str, Any]] = [{}]
    for prefix in [*prefixes, ""]:
        # ZeRO leaves an empty stub in a parameter's place.
        size = sum(getattr(each, "ds_numel", each.numel()) for each in parts[-1].values())
        if size >= _PARAMETERS_IN_A_PART:
            parts.append({})
        parts[-1] |= {name: left.pop(name) for name in list(left) if name.startswith(prefix)}
    return parts


def _write_in_parts(
    folder: Path,
    model: LanguageModel,
    parts: list[dict[str, Any]],
    gather: Gather,
    options: dict[str, Any],
) -> None:
    """All-gather one part at a time, write it with `save_pretrained`, then index the files."""
    files: list[Path] = []
    for part in parts:
        with gather(list(dict.fromkeys(p for p in part.values() if isinstance(p, nn.Parameter)))):
            state = {name: each for name, each in model.state_dict().items() if name in part}
            model.save_pretrained(folder, state_dict=state, **options)
            del state
        for file in sorted(folder.glob("model*.safetensors")):
            files.append(file.rename(folder / f"part-{len(files)}"))
    places: dict[str, str] = {}
    size = sum(file.stat().st_size for file in files)
    for number, file in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file.rename(folder / name), "pt") as opened:
            places |= dict.fromkeys(opened.keys(), name)
    index = json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index + "\n", encoding="utf-8")


def write_resized_base(folder: Path, model: LanguageModel, gather: Gather) -> None:
    """Save a resized base beside its adapter, since transformers will not resize one on loading."""
    # A base that the adapter's initialisation has changed would be changed twice on loading.
    is_original = isinstance(model, PeftModel) and not changes_base(model.active_peft_config)
    if is_original and _embeddings_changed(model):
        base: Any = copy.copy(model.get_base_model())
        # A quantized model's save_pretrained ignores its state_dict argument.
        base.state_dict = lambda: get_base_model_state_dict(model)
        with gather(list(model.parameters())):
            base.save_pretrained(folder)


def saved_parameters(wrapper: Any) -> list[nn.Parameter]:
    """The parameters that `write_model` may read. Under PEFT, usually not the base's matrices."""
    model = wrapper.pretrained_model
    if not isinstance(model, PeftModel) or _embeddings_changed(model):
        return list(wrapper.parameters())
    ends = (model.get_input_embeddings(), model.get_output_embeddings(), wrapper.v_head)
    wanted = {p for module in ends for p in module.parameters()}
    # PEFT may save the base model's biases with an adapter, even those of frozen blocks.
    marks = {*model.peft_config, "bias"}
    return [
        p
        for name, p in wrapper.named_parameters()
        if p in wanted or p.requires_grad or not marks.isdisjoint(name.split("."))
    ]


def _embeddings_changed(model: LanguageModel) -> bool:
    """Whether the vocabulary size differs from that in the base model's saved config."""
    config = model.get_base_model().config
    size = config.get_text_config().vocab_size
    for source in sources_of(model)[:1]:
        with suppress(OSError, ValueError):
            original = type(config).from_pretrained(source.name, **source.hub_options)
            return bool(original.get_text_config().vocab_size != size)
    return False


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bar for saving, which would garble the run's own."""
    was_on = logging.is_progress_bar_enabled()
    if was_on:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()
