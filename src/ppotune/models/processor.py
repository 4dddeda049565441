"""Loads the processor that prepares a model's images, and has it saved with the model."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoProcessor, ProcessorMixin

from ppotune.errors import InputError
from ppotune.models.loading import explained_failures
from ppotune.models.model_utils import LanguageModel, without_peft
from ppotune.models.multimodal import processor_files, tower_parameters
from ppotune.models.source import Source


def load_processor(
    given: Any, model: LanguageModel, options: Mapping[str, Any], hub_options: Mapping[str, Any]
) -> Any:
    """`given` is a processor, or the name or folder of one. `options` are its image settings."""
    base = without_peft(model)
    if not tower_parameters(model) or getattr(base.config, "image_token_id", None) is None:
        raise InputError(
            f"The prompts have images, and {type(base).__name__} cannot read any. Use a vision "
            "model, or rename the column if only the reward needs it."
        )
    if isinstance(given, ProcessorMixin):
        if options:
            raise InputError("processor_kwargs has no effect on a loaded processor. Leave it out.")
        processor = given
    else:
        with explained_failures(f"the processor of {given}"):
            source = Source.of(given, dict(hub_options))
            if source.is_adapter() and not source.file("processor_config.json"):
                source = source if source.file("preprocessor_config.json") else source.base()
            loading = source.locate(dict(hub_options)) | dict(options)
            processor = _kind_for(base.config).from_pretrained(source.name, **loading)
        known = {*vars(processor), *processor.image_processor.valid_kwargs.__annotations__}
        for name in sorted(options.keys() - known):
            raise InputError(
                f"processor_kwargs has {name}, which this processor lacks. Correct it."
            )
    if options or given is processor:
        _keep_settings(model, processor)
    return processor


def _kind_for(config: Any) -> Any:
    """The family's processor without its part for videos, which would need torchvision."""
    kind: Any = PROCESSOR_MAPPING.get(type(config), None)
    if kind is None:
        return AutoProcessor
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})


def _keep_settings(model: LanguageModel, processor: Any) -> None:
    """Lay the processor's settings over the files that the model came with."""
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        own = json.loads(Path(folder, "processor_config.json").read_bytes())
    files = processor_files(model)
    earlier = json.loads(files.get("processor_config.json", "{}"))
    files["processor_config.json"] = json.dumps(earlier | own, indent=2).encode()
    files["preprocessor_config.json"] = processor.image_processor.to_json_string().encode()
