"""Runs a model's own forward, with the attention and the head that were chosen for it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.devices import without_cudnn_attention
from ppotune.engine_config import FastPath
from ppotune.forward import cpu, patches
from ppotune.forward.attention import (
    IMPLEMENTATION,
    KEYWORD,
    AttentionLayer,
    FlashSegments,
    PaddedSegments,
)
from ppotune.forward.compiler import Compiler
from ppotune.forward.head import ChunkedHead, Head, PlainHead
from ppotune.forward.lora import fused_adapters
from ppotune.forward.mixers import Mixer
from ppotune.forward.packing import (
    Layout,
    MicroBatch,
    Segmenter,
    packed_layout,
    padded_layout,
    split,
)
from ppotune.forward.recompute import recomputing_activations
from ppotune.forward.trunk import Trunk, keep_hidden_states
from ppotune.forward.vision import Vision
from ppotune.models.model_utils import (
    LanguageModel,
    block_stacks,
    decoder_of,
    decoder_start,
    evaluating,
    input_device,
    last_hidden_state,
    text_config,
)
from ppotune.models.precision import set_four_bit_dtype
from ppotune.types import Tokens, Trajectory, TrunkStates


@dataclass(frozen=True)
class ForwardOutput:
    """The outputs of a forward pass, at the tokens that `Layout.predictors` selects."""

    states: Tensor
    """Last hidden states, for the value head."""
    features: Tensor
    """What `head` turns into logits."""
    head: Head
    trunk: Sequence[Tensor] = ()
    """The frozen blocks' output at every token, for each stack, if they ran."""

    def logits(self, tokens: slice = slice(None)) -> Tensor:
        return self.head.logits(self.features[tokens])

    def log_probs(
        self, batch: MicroBatch, *, trains_entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log-prob of each response token, and the entropy of its distribution."""
        device = self.features.device
        columns = self.features, batch.targets(device), batch.temperatures(device)
        return self.head.log_probs(*columns, trains_entropy=trains_entropy)


@dataclass(frozen=True)
class ModelRunner:
    """A model, and the fast paths that it takes. With none, it reads one row at a time."""

    model: LanguageModel
    autocast: torch.dtype | None
    plain_attention: str
    """The `attn_implementation` for rows that are not packed."""
    vision: Vision
    paths: frozenset[FastPath] = frozenset()
    trunk: Trunk | None = None
    layers: Sequence[AttentionLayer] = ()
    """Empty if the model cannot use our attention."""
    mixers: Sequence[Mixer] = ()
    """A hybrid's recurrent layers, if the decode loop can hold their states."""
    length_limit: int | None = None
    """Beyond this length the model changes its attention or RoPE in ways that packing misses."""
    compiler: Compiler = field(default_factory=Compiler)
    reasons: Mapping[FastPath, str] = field(default_factory=dict)
    """Why each path that was wanted is off."""

    @classmethod
    def of(cls, model: LanguageModel, autocast: torch.dtype | None = None) -> "ModelRunner":
        if autocast is not None:
            set_four_bit_dtype(model, autocast)
        own = _attention_of(model)
        # A flash kernel takes no fp32.
        is_fp32 = autocast is None and model.dtype == torch.float32
        return cls(
            model, autocast, "sdpa" if is_fp32 and "flash" in str(own) else own, Vision.of(model)
        )

    @cached_property
    def device(self) -> torch.device:
        return input_device(self.model)

    def segments(self, prompts: Sequence[Tokens]) -> Segmenter:
        """Flash attention is causal throughout."""
        may_flash = FastPath.FLASH_ATTENTION in self.paths and not self.vision.is_bidirectional(
            prompts
        )
        return FlashSegments.of if may_flash else PaddedSegments.of

    def plain(self) -> "ModelRunner":
        return ModelRunner(self.model, self.autocast, self.plain_attention, self.vision)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Patch the model. Wrap every forward pass, and every backward, which may rerun blocks."""
        with ExitStack() as contexts:
            enter = contexts.enter_context
            enter(evaluating(self.model))
            enter(without_cudnn_attention())
            contexts.callback(self._use_attention, _attention_of(self.model))
            self._use_attention(self.plain_attention)
            if self.autocast is not None:
                # Cached casts would outlive a change of the weights, or a captured graph.
                enter(torch.autocast(self.device.type, self.autocast, cache_enabled=False))
                enter(patches.fp32_residuals(self.model))
            if FastPath.FUSED_ADAPTERS in self.paths:
                enter(fused_adapters(self.model))
            if FastPath.FUSED_ACTIVATIONS in self.paths:
                enter(patches.fused_activations(self.model))
            if self.compiler.is_on:
                enter(self.compiler.active())
                enter(patches.compiled_blocks(self.model, self.compiler))
            elif FastPath.CPU_MATMUL in self.paths and self.autocast is None:
                enter(cpu.onednn_layers(self.model))
            yield

    def split(
        self, rows: Mapping[int, Trajectory], budget: int, *others: "ModelRunner | None"
    ) -> list[MicroBatch]:
        """Split the rows into micro-batches that this runner and the `others` can all run."""
        runners = [self, *filter(None, others)]
        paths = frozenset.intersection(*(runner.paths for runner in runners))
        limit = min(filter(None, (runner.length_limit for runner in runners)), default=None)
        packs = FastPath.PACKING in paths
        return split(rows, budget if packs or FastPath.BATCHING in paths else 0, limit, packs=packs)

    def forward(self, batch: MicroBatch) -> ForwardOutput:
        """Run a micro-batch, skipping the frozen blocks if every row carries their output."""
        layout = self.layout(batch)
        known = [each.trunk for each in batch.trajectories if each.trunk is not None]
        if self.trunk is None or len(known) < len(batch.rows):
            return self.run(layout)
        by_stack = zip(layout.placements, zip(*known, strict=True), strict=True)
        with self.trunk.replaying([placement.spread(states) for placement, states in by_stack]):
            return self._run(layout)

    def forward_keeping_trunks(self, batch: MicroBatch) -> tuple[ForwardOutput, list[TrunkStates]]:
        """Run a micro-batch, and also return each row's trunk output (empty without a trunk)."""
        layout = self.layout(batch)
        output = self.run(layout)
        stacks = [p.collect(grid) for p, grid in zip(layout.placements, output.trunk, strict=False)]
        return output, [tuple(stack[i] for stack in stacks) for i in range(len(batch.rows))]

    def run(self, layout: Layout) -> ForwardOutput:
        if self.trunk is None:
            return self._run(layout)
        with self.trunk.recording() as outputs:
            return replace(self._run(layout), trunk=outputs)

    def layout(self, batch: MicroBatch) -> Layout:
        prompts = [each.prompt for each in batch.trajectories]
        if batch.is_packed:
            layout = packed_layout(batch.trajectories, self.device, self.segments(prompts))
        else:
            layout = padded_layout(batch.trajectories, self.device, decoder_start(self.model))
        grid = layout.placements[-1]
        return layout.with_images(self.vision.placed(prompts, grid.indices, grid.shape))

    def _run(self, layout: Layout) -> ForwardOutput:
        # Not reset after this pass, since checkpointing may rerun blocks in the backward pass.
        self._use_attention(IMPLEMENTATION if KEYWORD in layout.inputs else self.plain_attention)
        inputs = self._constant_inputs | layout.inputs
        images = nullcontext() if layout.images is None else layout.images.shown_to(self.model)
        with self._lean_last_block(layout), self._saving_memory(), images:
            if self.model.get_output_embeddings() is None:
                # The body of a classifier that serves as a critic.
                states = _at_predictors(self.model(**inputs).last_hidden_state, layout)
                return ForwardOutput(states, states, PlainHead())
            if self.paths & {FastPath.RESPONSE_HEAD, FastPath.CHUNKED_HEAD}:
                return self._run_up_to_head(layout, inputs)
            output = self.model(**inputs, output_hidden_states=True)
        states = _at_predictors(last_hidden_state(output), layout)
        return ForwardOutput(states, _at_predictors(output.logits, layout), PlainHead())

    def _run_up_to_head(self, layout: Layout, inputs: dict[str, Any]) -> ForwardOutput:
        """Give the model's LM head only the needed tokens, or none if `ChunkedHead` replaces it."""
        head = self._chunked_head
        states: list[Tensor] = []
        features: list[Tensor] = []

        def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            features.append(_at_predictors(args[0], layout))
            return features[0][None, :0].detach() if head else features[0][None]

        with (
            decoder_of(self.model).register_forward_hook(partial(keep_hidden_states, states)),
            self.model.get_output_embeddings().register_forward_pre_hook(intercept),
        ):
            logits = self.model(**inputs).logits
        last = _at_predictors(states[0], layout)
        return ForwardOutput(last, features[0] if head else logits[0], head or PlainHead())

    @cached_property
    def _chunked_head(self) -> ChunkedHead | None:
        if FastPath.CHUNKED_HEAD not in self.paths:
            return None
        uses_onednn = FastPath.CPU_MATMUL in self.paths
        return ChunkedHead.of(
            self.model,
            linear=cpu.linear if uses_onednn else nn.functional.linear,
            add_product=cpu.add_product if uses_onednn else Tensor.addmm_,
            adds_in_place=FastPath.IN_PLACE_GRADIENTS in self.paths,
            compiler=self.compiler,
        )

    def _lean_last_block(self, layout: Layout) -> AbstractContextManager[None]:
        shape, wanted = layout.placements[-1].shape, layout.predictors
        if FastPath.LEAN_LAST_BLOCK not in self.paths or wanted is None:
            return nullcontext()
        if len(wanted) >= math.prod(shape):
            return nullcontext()
        return patches.lean_block(self._last_block, shape, wanted)

    def _saving_memory(self) -> AbstractContextManager[None]:
        """Not part of `active`, since autograd's hooks would reach the other models too."""
        is_on = FastPath.RECOMPUTED_ACTIVATIONS in self.paths and not self.compiler.is_on
        return recomputing_activations() if is_on else nullcontext()

    @cached_property
    def _last_block(self) -> nn.Module:
        return block_stacks(self.model)[-1][-1]

    @cached_property
    def _constant_inputs(self) -> dict[str, Any]:
        inputs = {"use_cache": False, "return_dict": True}
        if getattr(text_config(self.model), "output_router_logits", False):
            inputs["output_router_logits"] = False
        return inputs

    def _use_attention(self, name: str) -> None:
        if name != _attention_of(self.model):
            text_config(self.model)._attn_implementation = name  # noqa: SLF001


def _attention_of(model: LanguageModel) -> str:
    name: str = text_config(model)._attn_implementation  # noqa: SLF001
    return name


def _at_predictors(grid: Tensor, layout: Layout) -> Tensor:
    _, width = layout.placements[-1].shape
    # Prompt tuning puts virtual tokens in front.
    flat = (grid if grid.shape[1] == width else grid[:, -width:]).flatten(0, 1)
    if layout.predictors is None:
        return flat
    return flat.index_select(0, layout.predictors.to(grid.device))
