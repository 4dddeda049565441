"""Gets a run ready for prompts with images."""

import os
from dataclasses import replace
from typing import Any

from transformers import ProcessorMixin

from ppotune.data.image_tokens import ImageTokenizer
from ppotune.errors import InputError
from ppotune.models.model_utils import LanguageModel, without_peft
from ppotune.models.processor import load_processor
from ppotune.run.components import RunComponents
from ppotune.run.settings import RunSettings
from ppotune.run.worker import prompt_encoder


def with_processor(parts: RunComponents, tokenizer: Any, model: Any) -> RunComponents:
    """Add the processor if any prompt has an image, and try it on the largest of each shape.

    `tokenizer` and `model` are as the user gave them.
    """
    settings, policy = parts.settings, parts.policy.pretrained_model
    sets = [each for each in (parts.prompts, parts.eval_prompts) if each and each.rows_with_images]
    if not sets:
        if settings.processor_kwargs or settings.train_vision:
            name = "train_vision" if settings.train_vision else "processor_kwargs"
            raise InputError(f"{name} has no effect, since no prompt has an image. Leave it out.")
        return parts
    if settings.sampler_url:
        raise InputError("Images cannot be sampled on a server. Leave sampler_url out.")
    processor = processor_for(settings, policy, tokenizer, model)
    images = ImageTokenizer(processor, without_peft(policy).config.image_token_id)
    parts = replace(parts, image_tokenizer=images)
    encoder = prompt_encoder(parts)
    for prompts in sets:
        prompts.try_images(encoder)
    return parts


def processor_for(
    settings: RunSettings, policy: LanguageModel, tokenizer: Any, model: Any, **hub: Any
) -> Any:
    sources = (x for x in (tokenizer, model) if isinstance(x, ProcessorMixin | str | os.PathLike))
    given = next(sources, None) or without_peft(policy).name_or_path
    if not given:
        raise InputError("This model does not say where its processor is. Pass that as tokenizer.")
    hub |= {"trust_remote_code": settings.trust_remote_code}
    hub |= {"revision": settings.revision} if given is model and settings.revision else {}
    return load_processor(given, policy, settings.processor_kwargs, hub)
