"""Runs a model's own forward, with the fast paths that are on."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from ppotune.config import FastPath
from ppotune.forward.batching import MicroBatch, split
from ppotune.forward.head import ChunkedHead, Head, PlainHead
from ppotune.forward.packing import Layout, packed_layout, padded_layout
from ppotune.forward.patches import fused_activations, lean_block
from ppotune.forward.trunk import Trunk, keep_hidden_states
from ppotune.models.anatomy import (
    LanguageModel,
    attention_reach,
    block_stacks,
    decoder_start,
    evaluating,
    input_device,
    last_hidden_state,
    without_peft,
)
from ppotune.types import Row


@dataclass(frozen=True)
class ForwardOutput:
    """A forward pass, seen at its layout's predictors: each tensor has one entry for each."""

    states: Tensor
    """Last hidden states, for the value head."""
    features: Tensor
    """What `head` turns into logits."""
    head: Head
    output: Any
    """The model's own output, for its cache."""

    def logits(self, tokens: slice = slice(None)) -> Tensor:
        return self.head.logits(self.features[tokens])


@dataclass(frozen=True)
class ModelRunner:
    """A model, and the fast paths that it may take."""

    model: LanguageModel
    paths: frozenset[FastPath] = frozenset()
    trunk: Trunk | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Encloses every use, and any backward pass, which may run blocks again."""
        fuse = FastPath.FUSED_ACTIVATIONS in self.paths
        with evaluating(self.model), fused_activations(self.model) if fuse else nullcontext():
            yield

    def split(
        self, rows: dict[int, Row], budget: int, *others: "ModelRunner | None"
    ) -> list[MicroBatch]:
        """Groups that suit the `others` too."""
        readers = [self, *filter(None, others)]
        paths = frozenset.intersection(*(reader.paths for reader in readers))
        reach = min(attention_reach(reader.model) or budget for reader in readers)
        return split(rows, paths, budget, reach)

    def layout(self, group: MicroBatch) -> Layout:
        device = input_device(self.model)
        if not group.packed:
            return padded_layout(group.rows, device, decoder_start(self.model))
        tiled = FastPath.TILED_ATTENTION in self.paths
        return packed_layout(group.rows, device, self.model.dtype, tiled=tiled)

    def read(self, layout: Layout, rows: Sequence[Row] = ()) -> ForwardOutput:
        """One forward pass. If all the layout's `rows` know their trunk states, it starts there."""
        inputs = {"use_cache": False, "return_dict": True} | layout.inputs
        with self._replaying_trunk(layout, rows), self._lean_last_block(layout):
            if self.model.get_output_embeddings() is None:
                return self._read_without_head(layout, inputs)
            if self.paths & {FastPath.RESPONSE_HEAD, FastPath.CHUNKED_HEAD}:
                return self._read_before_head(layout, inputs)
            output = self.model(**inputs, output_hidden_states=True)
        states = _at_predictors(last_hidden_state(output), layout)
        return ForwardOutput(states, _at_predictors(output.logits, layout), PlainHead(), output)

    def read_keeping_trunk(self, layout: Layout) -> tuple[ForwardOutput, list[Tensor]]:
        """One forward pass, and the trunk's output for each stack, if there is a trunk."""
        if self.trunk is None:
            return self.read(layout), []
        with self.trunk.recording() as outputs:
            return self.read(layout), outputs

    def _replaying_trunk(self, layout: Layout, rows: Sequence[Row]) -> Any:
        known = [row.trunk for row in rows if row.trunk is not None]
        if self.trunk is None or not known or len(known) < len(rows):
            return nullcontext()
        by_stack = zip(layout.placements, zip(*known, strict=True), strict=True)
        return self.trunk.replaying([placement.spread(states) for placement, states in by_stack])

    def _lean_last_block(self, layout: Layout) -> Any:
        shape = layout.placements[-1].shape
        if FastPath.LEAN_LAST_BLOCK not in self.paths or len(layout.predictors) >= math.prod(shape):
            return nullcontext()
        return lean_block(self._last_block, shape, layout.predictors)

    @cached_property
    def _last_block(self) -> nn.Module:
        return block_stacks(self.model)[-1][-1]

    def _read_without_head(self, layout: Layout, inputs: dict[str, Any]) -> ForwardOutput:
        """The body of a classifier that serves as a critic."""
        output = self.model(**inputs)
        states = _at_predictors(output.last_hidden_state, layout)
        return ForwardOutput(states, states, PlainHead(), output)

    def _read_before_head(self, layout: Layout, inputs: dict[str, Any]) -> ForwardOutput:
        """The model's own head gets the predictors alone, or nothing if ours takes over."""
        chunked = (
            ChunkedHead.of(self.model, self.paths) if FastPath.CHUNKED_HEAD in self.paths else None
        )
        states: list[Tensor] = []
        features: list[Tensor] = []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            features.append(_at_predictors(args[0], layout))
            return features[0][None, :0].detach() if chunked else features[0][None]

        decoder, head = without_peft(self.model).get_decoder(), self.model.get_output_embeddings()
        with ExitStack() as hooks:
            hooks.enter_context(decoder.register_forward_hook(partial(keep_hidden_states, states)))
            hooks.enter_context(head.register_forward_pre_hook(intercept))
            output = self.model(**inputs)
        last = _at_predictors(states[0], layout)
        if chunked:
            return ForwardOutput(last, features[0], chunked, output)
        return ForwardOutput(last, output.logits[0], PlainHead(), output)


def _at_predictors(grid: Tensor, layout: Layout) -> Tensor:
    _, width = layout.placements[-1].shape
    # Prompt tuning puts virtual tokens in front.
    return grid[:, -width:].flatten(0, 1).index_select(0, layout.predictors.to(grid.device))
