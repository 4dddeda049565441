"""Turns a prompt's images into tokens, with the model's own processor."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from PIL import Image

from ppotune.data.images import image_key
from ppotune.errors import InputError
from ppotune.types import ImageToken, ProcessedImage


class ImageTokenizer:
    """Each image is processed alone, and once for as long as any rollout holds it."""

    def __init__(self, processor: Any, token_id: int) -> None:
        self._processor, self._token_id = processor, token_id
        self._in_use = WeakValueDictionary[str, ProcessedImage]()

    def processed(self, image: Image.Image) -> ProcessedImage:
        if (known := self._in_use.get(key := image_key(image))) is not None:
            return known
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            inputs = self._processor(
                text=[self._processor.image_token], images=[[image]], **options
            )
        except (ValueError, TypeError) as refusal:
            raise InputError(
                f"The model's processor refuses an image of {image.width} by {image.height} "
                f"pixels: {refusal}. Resize it, or remove the row."
            ) from refusal
        self._in_use[key] = processed = ProcessedImage(key, dict(inputs))
        return processed

    def expanded(self, text: str, images: Sequence[ProcessedImage]) -> str:
        """A rendered chat, with the text that the processor writes in place of each image."""
        first, *others = text.split(mark := self._processor.image_token)
        if len(others) != len(images):
            raise InputError(
                f"A prompt has {len(images)} images, and its rendered chat has {len(others)} of "
                f"the token {mark}. Take that token out of the text, and put images in user turns."
            )
        decode = self._processor.tokenizer.decode
        texts = (decode(each.ids, clean_up_tokenization_spaces=False) for each in images)
        return first + "".join(own + after for own, after in zip(texts, others, strict=True))

    def marked(self, ids: list[int], images: Sequence[ProcessedImage]) -> list[int]:
        """The ids of an expanded text, in which each image's tokens know that image."""
        tokens: list[int] = []
        for image in images:
            tokens += [ImageToken(self._token_id, image)] * image.ids.count(self._token_id)
        if len(tokens) != ids.count(self._token_id):
            raise InputError("A prompt's text holds the model's image token. Take it out.")
        waiting = iter(tokens)
        return [next(waiting) if each == self._token_id else each for each in ids]
