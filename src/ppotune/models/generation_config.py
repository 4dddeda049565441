"""Saves a model's stop tokens, so that it stops elsewhere where it stopped in training."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from ppotune.models.card import TrainingNotes, as_token
from ppotune.models.model_utils import LanguageModel, vocabulary_size, without_peft
from ppotune.models.source import Source

_FILE = "generation_config.json"


def token_ids(given: Any) -> list[int]:
    """One id, several or None, as a list."""
    return [] if given is None else torch.as_tensor(given, dtype=torch.long).flatten().tolist()


def stop_tokens(model: LanguageModel, notes: TrainingNotes, tokenizer: Any) -> list[int]:
    """The ids at which responses ended in training, the model's own first."""
    own = token_ids(model.generation_config.eos_token_id)
    ids = list(notes.stop_ids) or own + token_ids(getattr(tokenizer, "eos_token_id", None))
    # transformers' own stop_strings cannot be saved: `pipeline` fails on a config that has them.
    ids += [each for text in notes.stop_strings for each in as_token(text, tokenizer)]
    known = {each for each in ids if 0 <= each < vocabulary_size(model)}
    return sorted(known, key=lambda each: (own.index(each) if each in own else len(own), each))


def write_stop_tokens(folder: Path, model: LanguageModel, ids: list[int]) -> bool:
    """Write them if they are not those that loading `folder` would give. Says whether it did."""
    base, found = without_peft(model), None
    with suppress(OSError, ValueError):
        place = folder if (folder / _FILE).is_file() else base.name_or_path
        found = GenerationConfig.from_pretrained(place, local_files_only=True).eos_token_id
    if not ids or {*ids} == {*token_ids(found)}:
        return False
    config = copy.deepcopy(base.generation_config)
    config.eos_token_id = ids
    # Or transformers would build it again from the model's config.
    config._from_model_config = False  # noqa: SLF001
    config.to_json_file(folder / _FILE)
    return True


def read_stop_tokens(model: LanguageModel, adapter: Source) -> None:
    """transformers and PEFT read only the base model's generation config, never an adapter's."""
    if (file := adapter.file(_FILE)) and (ids := json.loads(file.read_bytes()).get("eos_token_id")):
        model.generation_config.eos_token_id = ids
