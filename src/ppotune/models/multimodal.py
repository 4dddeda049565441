"""Models with a vision or audio tower: their class, their towers and their processor's files."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from peft import PeftConfig
from torch import nn
from transformers.models.auto import modeling_auto

from ppotune.models.manifest import PROCESSOR_FILES
from ppotune.models.model_utils import LanguageModel, decoder_of, text_config, without_peft
from ppotune.models.source import Source, sources_of

_KEPT_FILES = "ppotune_processor_files"


def needs_multimodal_class(config: Mapping[str, Any], model_class: str) -> bool:
    """Whether to load with AutoModelForImageTextToText in place of AutoModelForCausalLM.

    The latter does not list some models, such as Mistral 3. Of others, such as Qwen3.5, it loads
    only the language model, under other names for the weights.
    """
    kind = str(config.get("model_type"))
    whole = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    if whole is None or "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        return False
    is_named = model_class == "checkpoint" and whole in (config.get("architectures") or ())
    return is_named or kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def towers(model: LanguageModel) -> list[str]:
    """The names of the largest modules that text never passes through."""
    base = without_peft(model)
    if text_config(base) is base.config:
        return []
    ends = decoder_of(base), base.get_input_embeddings(), base.get_output_embeddings()
    on_path = [name for name, module in base.named_modules() if module in ends]
    parents = {name.rsplit(".", n)[0] for name in on_path for n in range(1, name.count(".") + 1)}
    parents = {"", *parents} - {
        n for n in parents for own in on_path if f"{n}.".startswith(f"{own}.")
    }
    return [
        name
        for name, _ in base.named_modules()
        if name.rpartition(".")[0] in parents and name not in (*parents, *on_path)
    ]


def tower_parameters(model: LanguageModel) -> list[nn.Parameter]:
    base = without_peft(model)
    return [p for name in towers(model) for p in base.get_submodule(name).parameters()]


def excluding(adapter: PeftConfig, modules: list[str]) -> PeftConfig:
    """A copy of the config that adapts nothing within these modules, unless it has its own list."""
    config: Any = copy.deepcopy(adapter)
    if modules and getattr(config, "exclude_modules", "") is None:
        config.exclude_modules = rf"({'|'.join(map(re.escape, modules))})(\..*)?"
    return cast(PeftConfig, config)


def keep_processor_files(model: LanguageModel, source: Source) -> None:
    """Read any processor that `source` has, to save it with the model later.

    It is kept as its files, since a processor's class may need libraries that training does not.
    """
    found = {name: source.file(name) for name in PROCESSOR_FILES if towers(model)}
    if files := {name: path.read_bytes() for name, path in found.items() if path}:
        setattr(without_peft(model), _KEPT_FILES, files)


def processor_files(model: LanguageModel) -> dict[str, bytes]:
    """The files that are saved with the model. A change to the result lasts."""
    base = without_peft(model)
    for source in [] if hasattr(base, _KEPT_FILES) else sources_of(base):
        with suppress(OSError, ValueError):
            keep_processor_files(base, source)
    files: dict[str, bytes] = base.__dict__.setdefault(_KEPT_FILES, {})
    return files


def write_processor_files(folder: Path, model: LanguageModel) -> None:
    """Call it once the tokenizer is in the folder."""
    for name, content in processor_files(model).items():
        # The template that the model was trained with must be the only one.
        if name != "chat_template.json" or not (folder / "chat_template.jinja").exists():
            (folder / name).write_bytes(content)
