"""The trunk: a model's frozen lower blocks, whose output is computed once and then reused."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from ppotune.forward.patches import replaced_forward
from ppotune.models.model_utils import LanguageModel, block_stacks, dummy_forward, parameters_below
from ppotune.models.multimodal import tower_parameters


@dataclass(frozen=True)
class _FrozenBlocks:
    """The leading blocks of one stack."""

    blocks: list[nn.Module]
    extras: tuple[Any, ...] | None
    """What a block returned beside its hidden states, or None if it returns a plain tensor."""
    is_whole_stack: bool

    @contextmanager
    def replaying(self, states: Tensor) -> Iterator[None]:
        # T5's first block computes a position bias that it hands to all later ones.
        hands_on = not self.is_whole_stack and any(x is not None for x in self.extras or ())
        extras = self.extras

        def keep_extras(_: nn.Module, __: Any, output: Any) -> Any:
            nonlocal extras
            extras = tuple(output[1:])
            return replay()

        def replay(*_: Any, **__: Any) -> Any:
            return states if extras is None else (states, *extras)

        with ExitStack() as patches:
            if hands_on:
                patches.enter_context(self.blocks[0].register_forward_hook(keep_extras))
            for block in self.blocks[int(hands_on) :]:
                patches.enter_context(replaced_forward(block, replay))
            yield


@dataclass(frozen=True)
class Trunk:
    """Blocks whose output no update can change: any encoder, and the decoder's first `depth`."""

    depth: int
    parameters: set[nn.Parameter]
    stacks: list[_FrozenBlocks]

    @classmethod
    def find(cls, model: LanguageModel) -> "Trunk | None":
        """The deepest trunk in which nothing trains."""
        depth = len(list(takewhile(_is_frozen, block_stacks(model)[-1])))
        trunk = cls.of(model, depth) if depth else None
        return trunk if trunk and trunk.is_frozen() else None

    @classmethod
    def of(cls, model: LanguageModel, depth: int) -> "Trunk":
        *encoders, decoder = block_stacks(model)
        parameters = parameters_below(model, decoder, depth)
        # What a tower trains would reach the blocks through an image.
        parameters.update(tower_parameters(model))
        parameters.update(p for encoder in encoders for p in encoder.parameters())
        stacks = [_frozen_blocks(model, encoder, len(encoder)) for encoder in encoders]
        return cls(depth, parameters, [*stacks, _frozen_blocks(model, decoder, depth)])

    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Yield a list that a forward pass fills with the output of each stack's frozen blocks."""
        outputs: list[Tensor] = []
        with ExitStack() as hooks:
            for stack in self.stacks:
                hook = partial(keep_hidden_states, outputs)
                hooks.enter_context(stack.blocks[-1].register_forward_hook(hook))
            yield outputs

    @contextmanager
    def replaying(self, outputs: Sequence[Tensor]) -> Iterator[None]:
        """Make the frozen blocks return these outputs without computing.

        The blocks stay in their list, since some models pick a block's mask by its index.
        """
        with ExitStack() as patches:
            for stack, states in zip(self.stacks, outputs, strict=True):
                patches.enter_context(stack.replaying(states))
            yield


def keep_hidden_states(kept: list[Tensor], _: nn.Module, __: Any, output: Any) -> None:
    """A forward hook that appends the hidden states to `kept`. Bind `kept` with `partial`."""
    kept.append(output if isinstance(output, Tensor) else output[0])


def _is_frozen(block: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in block.parameters())


def _frozen_blocks(model: LanguageModel, stack: nn.ModuleList, depth: int) -> _FrozenBlocks:
    outputs: list[Any] = []
    with stack[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
        dummy_forward(model)
    extras = None if isinstance(outputs[0], Tensor) else tuple(outputs[0][1:])
    return _FrozenBlocks(list(stack[:depth]), extras, depth == len(stack))
