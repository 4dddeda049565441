"""How many tokens a pass may hold, and whether its blocks are checkpointed to make them fit."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ppotune.devices import Hardware, free_bytes, is_out_of_memory
from ppotune.distributed.backend import Backend
from ppotune.engine_config import PerformanceConfig
from ppotune.errors import InputError, warn
from ppotune.forward.head import logits_per_chunk
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import (
    LanguageModel,
    block_stacks,
    hidden_size,
    text_config,
    vocabulary_size,
)

logger = logging.getLogger("ppotune")
Result = TypeVar("Result")

CPU_TOKEN_BUDGET = 768
ACTIVATIONS_SHARE_OF_FREE_MEMORY = 0.6
# Tokens times hidden size. Beyond this, a larger pass is no faster per token.
_STATES_THAT_FILL_A_GPU = 2**23
_BUDGET_STEP = 256


class RowTooLongError(InputError, torch.OutOfMemoryError):
    """Memory has run out, and there is nothing left that ppotune can do about it."""


@dataclass(frozen=True)
class BlockShape:
    """The sizes that decide what a model's blocks keep for the backward pass."""

    hidden: int
    width: float
    """The inputs and outputs of a block's matrices, for one token."""

    @classmethod
    def of(cls, model: LanguageModel) -> "BlockShape":
        config, blocks = text_config(model), [b for stack in block_stacks(model) for b in stack]
        shapes = [
            _whole_shape(weight)
            for block in blocks
            for name, weight in block.named_parameters()
            if "lora_" not in name
        ]
        # The matrices of a mixture's experts are stacked, and a token meets only some.
        uses = {2: 1, 3: getattr(config, "num_experts_per_tok", 1)}
        width = sum(uses.get(len(shape), 0) * sum(shape[-2:]) for shape in shapes)
        return cls(
            getattr(config, "hidden_size", None) or hidden_size(model), width / max(len(blocks), 1)
        )

    def bytes_per_token(self, blocks: int, size: int, *, is_checkpointed: bool) -> float:
        """Activation memory per token, at `size` bytes a value. Norms and residuals are fp32."""
        per_block = size * self.width + 4 * 6 * self.hidden
        # The block being recomputed needs its activations, and as much again for gradients.
        return 4 * self.hidden * blocks + 2 * per_block if is_checkpointed else per_block * blocks


def _whole_shape(weight: Any) -> Sequence[int]:
    """The true shape of a weight, even if it is packed into 4 bits or is ZeRO's empty stub."""
    shape: Sequence[int] = (getattr(weight, "quant_state", None) or weight).shape
    return getattr(weight, "ds_shape", shape)


@dataclass
class Budget:
    """The token budget. It starts from an estimate, and shrinks if memory still runs out."""

    config: PerformanceConfig
    tokens: int
    """The most tokens in a micro-batch, unless it is a single longer row."""
    checkpointed_tokens: int = 0
    """What `tokens` becomes if the estimate calls for checkpointing."""
    plain_capacity: int = 0
    """The tokens that should fit into memory at once, without gradient checkpointing."""
    checkpointed_capacity: int = 0
    smaller_model: str = ""
    """Advice for the out-of-memory error on how to shrink the model."""
    _needs_checkpointing: bool = False

    @classmethod
    def of(
        cls, config: PerformanceConfig, backend: Backend, trained: Sequence[ModelRunner]
    ) -> "Budget":
        """`trained` holds the models that train, the policy first. Every rank must call it."""
        policy = trained[0]
        # Gradients, Adam's two moments, and half-precision copies for the passes and the sampler.
        # ZeRO 3, which may offload them, leaves empty stubs as parameters, and those do not count.
        counted = [p for p in backend.learner.parameters() if p.requires_grad and p.numel()]
        state = 16 * sum(backend.local_shard(p).numel() for p in counted)
        # Sharded ranks must agree on checkpointing, since a recomputed block gathers its weights.
        free = min(backend.comm.all_gather("planning memory", free_bytes(policy.device) - state))
        room = ACTIVATIONS_SHARE_OF_FREE_MEMORY * free
        plain, checkpointed = (_capacity(trained, room, is_checkpointed=c) for c in (False, True))
        busy = _STATES_THAT_FILL_A_GPU // max(hidden_size(policy.model), 512)
        tokens, checkpointed_tokens = (
            config.token_budget or _default_tokens(policy.device, min(capacity, busy))
            for capacity in (plain, checkpointed)
        )
        return cls(
            config,
            checkpointed_tokens if config.gradient_checkpointing else tokens,
            checkpointed_tokens,
            plain,
            checkpointed,
            _smaller_model(policy.model),
        )

    @property
    def is_checkpointed(self) -> bool:
        return self._needs_checkpointing or self.config.gradient_checkpointing

    def make_room_for(self, longest_row: int) -> None:
        """Turn checkpointing on before a step, since several ranks cannot retry a failed pass."""
        if longest_row > self.plain_capacity and not self.is_checkpointed:
            self._needs_checkpointing, self.tokens = True, self.checkpointed_tokens
            logger.warning(
                "A row of %d tokens is too long to keep its activations, so gradient "
                "checkpointing is now on.",
                longest_row,
            )

    def within_memory(
        self, work: Callable[[], Result], longest_row: int, *, trains: bool, may_repeat: bool
    ) -> Result:
        """Each time memory runs out, repeat the work in smaller passes, or else checkpointed."""
        while True:
            try:
                return work()
            except RuntimeError as failure:
                if not is_out_of_memory(failure):
                    raise
                can_split = self.tokens > longest_row
                can_checkpoint = trains and not self.is_checkpointed
                if not (may_repeat and (can_split or can_checkpoint)):
                    raise self._too_long(longest_row, can_split, can_checkpoint) from failure
            # Outside the except block, the traceback no longer holds the failed pass's tensors.
            gc.collect()
            if can_split:
                self.tokens //= 2
                warn(f"Memory ran out, so token_budget is now {self.tokens}.")
            else:
                self._needs_checkpointing = True
                warn("Memory ran out with a single row, so gradient checkpointing is now on.")

    def _too_long(self, row: int, can_split: bool, can_checkpoint: bool) -> RowTooLongError:
        if can_split or can_checkpoint:
            setting = (
                f"token_budget={self.tokens // 2}" if can_split else "gradient_checkpointing=True"
            )
            return RowTooLongError(
                f"Memory ran out, and with several ranks a pass cannot be repeated. Set {setting}."
            )
        # If the estimate said that this row fits, it is wrong, so suggest half the row.
        fitting = self.checkpointed_capacity if self.checkpointed_capacity < row else row // 2
        shorter = (
            f"Rows of about {fitting} tokens should fit: lower max_new_tokens or max_prompt_tokens."
            if fitting
            else "The weights and the optimizer leave no room for any row."
        )
        return RowTooLongError(
            f"Memory ran out with a single row of {row} tokens. {shorter} {self.smaller_model}"
        )


def _default_tokens(device: torch.device, most: int) -> int:
    # On a CPU the budget ignores free memory, so that a seeded run rounds alike each time.
    if Hardware.of(device).is_cpu:
        return CPU_TOKEN_BUDGET
    return max(most // _BUDGET_STEP, 1) * _BUDGET_STEP


def _capacity(trained: Sequence[ModelRunner], room: float, *, is_checkpointed: bool) -> int:
    policy, per_token = trained[0], 0.0
    size = (policy.autocast or policy.model.get_input_embeddings().weight.dtype).itemsize
    for runner in trained:
        frozen = runner.trunk.depth if runner.trunk else 0
        blocks = sum(map(len, block_stacks(runner.model))) - frozen
        shape = BlockShape.of(runner.model)
        per_token += shape.bytes_per_token(blocks, size, is_checkpointed=is_checkpointed)
    # The logits grow with the tokens until they fill a chunk, and their temporaries take as much.
    logits = 2 * size * vocabulary_size(policy.model)
    chunk = 2 * size * logits_per_chunk(policy.device)
    return int(max(room / (per_token + logits), (room - chunk) / max(per_token, 1), 0))


def _smaller_model(model: LanguageModel) -> str:
    if not hasattr(model, "peft_config"):
        return "To make more room, train an adapter: lora=True."
    if not getattr(model, "is_loaded_in_4bit", False):
        return "To make more room, quantise the base model: load_in_4bit=True."
    return "Longer rows need a smaller model, or more memory."
