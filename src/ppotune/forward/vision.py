"""Images in a forward pass.

The model's own forward runs on one image, and is stopped where it calls its language model. What
it would have passed on is kept, and given to the language model wherever that image comes. So a
tower runs once for an image, and the way in which a family encodes one needs no code here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ppotune.devices import to_device
from ppotune.errors import InputError
from ppotune.forward.attention import Indices
from ppotune.models.model_utils import (
    LanguageModel,
    decoder_of,
    input_device,
    text_config,
    without_peft,
)
from ppotune.models.multimodal import tower_parameters
from ppotune.types import ImageToken, ProcessedImage, Tokens

# Qwen3-VL adds further features to the image's tokens after each of its first blocks.
_DEEP, _DEEP_MASK = "deepstack_visual_embeds", "visual_pos_masks"
_UNDERSTOOD = {"inputs_embeds", "attention_mask", "position_ids", "cache_position", _DEEP_MASK}


class Encoded(NamedTuple):
    """What the language model is given for one image."""

    features: Tensor
    """(levels, tokens, hidden): the embeddings, and then any features for deeper blocks."""
    positions: Indices | None
    """(axes, tokens), counted from the image's start. None if positions just count tokens."""
    is_bidirectional: bool
    """Whether each of its tokens attends to the later ones too."""


@dataclass(frozen=True)
class PlacedImages:
    """The images of one forward pass. Indices are into its flattened grid of tokens."""

    indices: Tensor
    features: Tensor | None
    """None if all images lie in a prefix that is cached."""
    positions: Tensor | None
    """(axes, sequences, width), for all tokens."""
    reach: Tensor | None
    """For each token, how many later ones it attends to."""

    def given_to(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The language model's keyword arguments, with the images in them."""
        if self.features is None:
            return inputs
        embeddings = inputs["inputs_embeds"]
        indices, features = self.indices.to(embeddings.device), self.features.to(embeddings)
        filled = embeddings.flatten(0, 1).index_copy(0, indices, features[0])
        inputs = inputs | {"inputs_embeds": filled.view_as(embeddings)}
        if len(features) > 1:
            mask = indices.new_zeros(len(filled), dtype=torch.bool).index_fill(0, indices, True)
            inputs |= {_DEEP: list(features[1:]), _DEEP_MASK: mask.view(embeddings.shape[:2])}
        return inputs

    @contextmanager
    def shown_to(self, model: LanguageModel) -> Iterator[None]:
        def hook(_: nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
            return args, self.given_to(inputs)

        with decoder_of(model).register_forward_pre_hook(hook, with_kwargs=True):
            yield


class _Reached(Exception):
    """The forward pass has come to the language model."""


def has_images(prompt: Tokens) -> bool:
    return ImageToken in set(map(type, prompt))


@dataclass(frozen=True)
class Vision:
    """Call its methods inside `ModelRunner.active()`."""

    model: LanguageModel
    parameters: list[nn.Parameter]
    """The tower's. Models that share them, as a policy and its reference do, share its work."""

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in self.parameters)

    @classmethod
    def of(cls, model: LanguageModel) -> "Vision":
        return cls(model, tower_parameters(model))

    def shift(self, prompt: Tokens) -> int:
        """The position of a token after the prompt, minus its index."""
        spans = (self._kept(image).positions for image, _ in self._images_in(prompt))
        return sum(int(each.max()) + 1 - each.shape[1] for each in spans if each is not None)

    def is_bidirectional(self, prompts: Sequence[Tokens]) -> bool:
        first = next((image for prompt in prompts for image, _ in self._images_in(prompt)), None)
        return first is not None and self._kept(first).is_bidirectional

    def placed(
        self, prompts: Sequence[Tokens], paths: Sequence[Indices], shape: tuple[int, int]
    ) -> PlacedImages | None:
        """None without images. A path has each token's index, or -1 if the pass skips it."""
        rows = [self._images_in(prompt) for prompt in prompts]
        if not any(rows):
            return None
        encode = self._encoded if self.trains else self._kept
        distinct = {image.key: image for row in rows for image, _ in row}
        encoded = {key: encode(image) for key, image in distinct.items()}
        first, size = next(iter(encoded.values())), shape[0] * shape[1]
        # The extra entry takes what the pass does not read.
        positions = np.zeros(
            (1 if first.positions is None else len(first.positions), size + 1), int
        )
        reach, found = np.zeros(size + 1, int), dict[int, tuple[Indices, Tensor]]()
        for row, path in zip(rows, paths, strict=True):
            own = np.tile(np.arange(len(path)), (len(positions), 1))
            for image, places in row:
                features, within, _ = encoded[image.key]
                if within is not None:
                    own[:, places] = own[0, places[0]] + within
                    own[:, places[-1] + 1 :] += within.max() + 1 - len(places)
                for block in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                    reach[path[block]] = block[-1] - block
                if path[places[0]] >= 0:
                    found[path[places[0]]] = path[places], features
            positions[:, path] = own
        ordered, device = [found[start] for start in sorted(found)], input_device(self.model)
        return PlacedImages(
            to_device(np.concatenate([reach[:0], *(places for places, _ in ordered)]), device),
            torch.cat([features for _, features in ordered], 1) if ordered else None,
            None
            if first.positions is None
            else to_device(positions[:, :-1].copy(), device).view(-1, *shape),
            to_device(reach[:-1], device) if first.is_bidirectional else None,
        )

    def _images_in(self, prompt: Tokens) -> list[tuple[ProcessedImage, Indices]]:
        """Each image, with the places of its tokens."""
        if not has_images(prompt):
            return []
        if not self.parameters:
            raise InputError(
                f"The prompts have images, and {type(without_peft(self.model)).__name__} has no "
                "vision tower. Every model of the run must be able to read them."
            )
        tokens = [
            (place, each) for place, each in enumerate(prompt) if isinstance(each, ImageToken)
        ]
        images = []
        while tokens:
            _, first = tokens[0]
            count = first.image.ids.count(int(first))
            images.append((first.image, np.array([place for place, _ in tokens[:count]])))
            del tokens[:count]
        return images

    def _kept(self, image: ProcessedImage) -> Encoded:
        """Its features are those of the weights that the tower had at the first call."""
        if (tower := tuple(map(id, self.parameters))) not in image.encoded:
            with torch.no_grad():
                image.encoded[tower] = self._encoded(image)
        kept: Encoded = image.encoded[tower]
        return kept

    def _encoded(self, image: ProcessedImage) -> Encoded:
        given, base = self._language_inputs(image), without_peft(self.model)
        for name in given.keys() - _UNDERSTOOD:
            if isinstance(given[name], Tensor):
                raise InputError(
                    f"{type(base).__name__} gives its language model {name} beside an image, which "
                    "ppotune does not. docs/images.md lists the families that work."
                )
        places = np.flatnonzero(np.array(image.ids) == base.config.image_token_id)
        features = [given["inputs_embeds"][0, places], *(given.get(_DEEP) or ())]
        positions, masks = given.get("position_ids"), given.get("attention_mask")
        within = None
        if positions is not None and positions.ndim == 3:
            within = positions[:, 0, places].cpu().numpy() - places[0]
        masks = masks.values() if isinstance(masks, dict) else [masks]
        square = (mask for mask in masks if mask is not None and mask.ndim == 4)
        sees_later = len(places) > 1 and any(mask[0, 0, places[0], places[1]] for mask in square)
        return Encoded(torch.stack([each.to(features[0]) for each in features]), within, sees_later)

    def _language_inputs(self, image: ProcessedImage) -> dict[str, Any]:
        given: dict[str, Any] = {}

        def stop(_: nn.Module, __: Any, inputs: dict[str, Any]) -> None:
            given.update(inputs)
            raise _Reached

        config, device = text_config(self.model), input_device(self.model)
        inputs = {name: each.to(device) for name, each in image.inputs.items()}
        # Only for this attention does the model build a mask that shows what each token sees.
        own, config._attn_implementation = config._attn_implementation, "sdpa"  # noqa: SLF001
        try:
            with (
                decoder_of(self.model).register_forward_pre_hook(stop, with_kwargs=True),
                suppress(_Reached),
            ):
                without_peft(self.model)(**inputs, use_cache=False)
        finally:
            config._attn_implementation = own  # noqa: SLF001
        return given

    @contextmanager
    def generating(self, prompt: Tokens, rows: int) -> Iterator[dict[str, Tensor]]:
        """Show a prompt's images to transformers' `generate`. Gives further arguments for that."""
        width = len(prompt)
        paths = list(np.arange(rows * width).reshape(rows, width))
        images = self.placed([prompt] * rows, paths, (rows, width))
        if images is None:
            yield {}
            return
        pending: PlacedImages = images

        def hook(_: nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
            nonlocal pending
            inputs, positions = pending.given_to(inputs), pending.positions
            following = None if positions is None else positions[..., -1:] + 1
            pending = replace(pending, features=None, positions=following)
            return args, inputs if positions is None else inputs | {"position_ids": positions}

        with decoder_of(self.model).register_forward_pre_hook(hook, with_kwargs=True):
            yield {} if images.reach is None else token_types(images, (1, width))


def token_types(images: PlacedImages, shape: tuple[int, int]) -> dict[str, Tensor]:
    """The argument from which a model builds its own bidirectional masks."""
    size = shape[0] * shape[1]
    marks = images.indices.new_zeros(size).index_fill(0, images.indices[images.indices < size], 1)
    return {"token_type_ids": marks.view(shape)}
