"""What one call of the decode loop keeps for the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ppotune.forward.cpu import PackedWeights
from ppotune.forward.packing import common_prefix_length
from ppotune.types import Tokens


@dataclass
class Kept:
    """Packed weights, and the latest prompt as the model has read it."""

    packed: PackedWeights = field(default_factory=PackedWeights)
    tokens: Tokens = ()
    keys_and_values: list[Tensor] = field(default_factory=list)
    """For each layer in turn, each as (1, heads, tokens, size)."""
    trunk: Tensor | None = None

    def shared_with(self, prompts: Sequence[Tokens]) -> int:
        """Tokens that all prompts can take from here. Each must still read its own last one."""
        return min(common_prefix_length(self.tokens, prompt[:-1]) for prompt in prompts)

    def after_a_change(self) -> "Kept":
        """What still holds once weights have changed."""
        self.packed.drop_trained()
        return Kept(self.packed)
