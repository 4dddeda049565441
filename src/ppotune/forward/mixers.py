"""Mixers: the recurrent or convolutional layers that a hybrid model has beside its attention.

transformers keeps their states in its cache classes. ppotune only moves tensors in and out of
those, and the layer's own forward does the arithmetic, with any fast kernels that are installed.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from ppotune.forward.patches import has_mixer, replaced_forward
from ppotune.models.model_utils import LanguageModel, block_stacks, text_config

_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")

Forward = Callable[[Tensor], Tensor]
"""A mixer's own forward, bound to its cache. It maps (rows, tokens, hidden) to the same."""


@dataclass(eq=False)
class Mixer:
    module: Any
    cache: DynamicCache
    """Shared by the model's mixers. Between calls it holds tensors of no rows."""
    empty: list[Tensor] = field(default_factory=list)
    """For each of the layer's states, a tensor of its dtype and shape, but with no rows."""
    resumes: bool = False
    """Whether it reads its states when it is given several tokens. Mamba 1 starts afresh then."""

    def survey(self, forward: Forward, hidden: Tensor) -> Tensor:
        """Run from no state, so that the cache allocates the states and shows their shapes."""
        output = forward(hidden)
        if output.shape == hidden.shape:
            self.empty = [held[key][:0].clone() for held, key in self._places()]
            self.resumes = all(self._reads(state, forward, hidden) for state in self.empty)
        return output

    def run(
        self, forward: Forward, hidden: Tensor, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Continue each row from its states, which are zero at its start. Gives the new ones."""
        self._exchange(states)
        return forward(hidden), self._exchange(self.empty)

    def _reads(self, one: Tensor, forward: Forward, hidden: Tensor) -> bool:
        """Whether a NaN that is planted in one of the states reaches the output."""
        states = [s.new_full((1, *s.shape[1:]), math.nan if s is one else 0) for s in self.empty]
        return bool(self.run(forward, hidden, states)[0].isnan().any())

    def _exchange(self, states: Sequence[Tensor]) -> list[Tensor]:
        before = []
        for (held, key), state in zip(self._places(), states, strict=True):
            before.append(held[key])
            held[key] = state
        return before

    def _places(self) -> list[tuple[dict[int, Tensor], int]]:
        layer: Any = self.cache.layers[self.module.layer_idx]
        kinds = layer.conv_states, layer.recurrent_states
        return [(held, key) for held in kinds for key in held if held[key] is not None]


def find_mixers(model: LanguageModel) -> tuple[list[Mixer], int]:
    """The model's mixers, not yet surveyed, and how many attention layers it should have."""
    blocks = block_stacks(model)[-1]
    if not has_mixer(blocks):
        return [], len(blocks)
    cache = DynamicCache(config=text_config(model))
    # A block may know its number too, but the mixer within it comes later.
    numbered: dict[Any, Any] = {
        m.layer_idx: m for m in blocks.modules() if hasattr(m, "layer_idx") and has_mixer(m)
    }
    mixers = [
        Mixer(numbered[number], cache)
        for number, layer in enumerate(cache.layers)
        if isinstance(layer, LinearAttentionCacheLayerMixin) and has_mixer(blocks[number])
    ]
    if len(mixers) != sum(map(has_mixer, blocks)):
        raise LookupError("A block convolves, but has no state in the cache.")
    return mixers, sum(isinstance(layer, CacheLayerMixin) for layer in cache.layers)


@contextmanager
def rerouted(
    mixers: Sequence[Mixer], route: Callable[[Mixer, Forward, Tensor], Tensor]
) -> Iterator[None]:
    """Have the model call `route` in place of each mixer."""

    def call(mixer: Mixer, own: Forward, /, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return route(mixer, own, hidden_states)

    with ExitStack() as patches:
        for mixer in mixers:
            taken = inspect.signature(type(mixer.module).forward).parameters
            cache = {name: mixer.cache for name in _CACHE_KEYWORDS if name in taken}
            own = partial(mixer.module.forward, **cache)
            patches.enter_context(replaced_forward(mixer.module, partial(call, mixer, own)))
        yield
