"""The LM head, applied only to the tokens that need logits, one chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ppotune.core import entropy_from_logits, logprobs_from_logits
from ppotune.devices import Hardware
from ppotune.forward.compiler import Compiler, fix_width
from ppotune.models.model_utils import LanguageModel, text_config

_LOGITS_PER_CHUNK = 2**24
_MAX_LOGITS_PER_CHUNK = 2**30
_LOGITS_PER_CPU_CHUNK = 2**25
_LOGITS_PER_CPU_BLOCK = 2**18


def logits_per_chunk(device: torch.device) -> int:
    """How many logits the head holds at once.

    On a large GPU that usually covers a micro-batch, so the backward pass need not recompute them.
    On a small GPU the logits take a sixteenth of the memory, in half precision.
    """
    hardware = Hardware.of(device)
    if not hardware.is_cuda:
        return _LOGITS_PER_CPU_CHUNK
    return min(hardware.memory // 32, _MAX_LOGITS_PER_CHUNK)


def _logits_per_block(device: torch.device) -> int:
    """Limits eager elementwise work, which makes several fp32 temporaries of this size."""
    if Hardware.of(device).is_cpu:
        return _LOGITS_PER_CPU_BLOCK
    return max(logits_per_chunk(device) // 16, _LOGITS_PER_CHUNK)


def chunks(tokens: int, vocabulary: int, most_logits: int = _LOGITS_PER_CHUNK) -> list[slice]:
    """Even slices of the tokens, each small enough that its logits are cheap to hold."""
    count = -(-tokens * vocabulary // most_logits)
    size = -(-tokens // count)
    return [slice(start, start + size) for start in range(0, tokens, size)]


class Head(Protocol):
    """Turns (tokens, features) into distributions over the vocabulary."""

    def logits(self, features: Tensor) -> Tensor:
        """(tokens, vocabulary), perhaps in half precision."""

    def log_probs(
        self, features: Tensor, targets: Tensor, temperatures: Tensor, *, trains_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-prob, and each distribution's entropy."""


class PlainHead:
    """Used when the model has already computed the logits: the features are those logits."""

    def logits(self, features: Tensor) -> Tensor:
        return features

    def log_probs(
        self, features: Tensor, targets: Tensor, temperatures: Tensor, *, trains_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        logits = features.float() / temperatures[:, None]
        entropy = entropy_from_logits(logits if trains_entropy else logits.detach())
        return logprobs_from_logits(logits, targets), entropy


@dataclass(frozen=True)
class ChunkedHead:
    """A linear layer, then the scale and the soft cap that some models put on their logits."""

    layer: nn.Linear
    scale: float
    cap: float | None
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = nn.functional.linear
    add_product: Callable[[Tensor, Tensor, Tensor], Tensor] = Tensor.addmm_
    adds_in_place: bool = False
    """Accumulate straight into `weight.grad`, which saves a temporary as large as the weight."""
    compiler: Compiler = field(default_factory=Compiler)

    @classmethod
    def of(cls, model: LanguageModel, **options: Any) -> "ChunkedHead":
        config = text_config(model)
        scale = getattr(config, "logit_scale", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(model.get_output_embeddings(), scale, cap, **options)

    def finish(self, outputs: Tensor) -> Tensor:
        """Apply the scale and the soft cap to the linear layer's outputs."""
        is_plain = self.scale == 1 and not self.cap
        return outputs if is_plain else _logits(outputs, self.scale, self.cap)

    def logits(self, features: Tensor) -> Tensor:
        # Calling `forward` skips the layer's hooks, but uses any faster forward patched onto it.
        return self.finish(self.layer.forward(features))

    def log_probs(
        self, features: Tensor, targets: Tensor, temperatures: Tensor, *, trains_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        device = self.layer.weight.device
        autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if autocast else self.layer.weight.dtype
        weight = self.layer.weight.to(dtype)
        bias = None if self.layer.bias is None else self.layer.bias.to(dtype)
        rest = targets.to(device), temperatures.to(device), self
        with torch.autocast(device.type, enabled=False):
            logprobs, entropy = _LogProbs.apply(features.to(device, dtype), weight, bias, *rest)  # type: ignore[no-untyped-call]
        return logprobs, entropy if trains_entropy else entropy.detach()

    def blocks(self, outputs: Tensor) -> list[slice]:
        if self.compiler.is_on and not self.compiler.failed:
            return [slice(None)]
        return chunks(len(outputs), outputs.shape[1], _logits_per_block(outputs.device))


def _logits(outputs: Tensor, scale: float, cap: float | None) -> Tensor:
    fix_width(outputs)
    logits = outputs.float() if scale == 1 else outputs.float() * scale
    return (logits / cap).tanh() * cap if cap else logits


def _statistics(
    outputs: Tensor, targets: Tensor, temperatures: Tensor, scale: float, cap: float | None
) -> Tensor:
    """(3, tokens): each target's log-prob, the entropy, and the log of the partition sum."""
    logits = _logits(outputs, scale, cap)
    top = logits.amax(1, keepdim=True)
    shifted = (logits - top).div_(temperatures[:, None])
    weights = shifted.exp()
    total = weights.sum(1)
    entropy = total.log() - (weights * shifted).sum(1) / total
    logprobs = shifted.gather(1, targets[:, None])[:, 0] - total.log()
    return torch.stack([logprobs, entropy, total.log() + top[:, 0] / temperatures])


def _write_gradient(
    outputs: Tensor,
    targets: Tensor,
    temperatures: Tensor,
    log_totals: Tensor,
    entropy: Tensor,
    grad: Tensor,
    grad_entropy: Tensor | None,
    scale: float,
    cap: float | None,
) -> None:
    """Overwrite the linear layer's outputs with their gradient."""
    logits = _logits(outputs, scale, cap)
    logprobs = (logits / temperatures[:, None]).sub_(log_totals[:, None])
    # d(log-prob)/d(logits) is one-hot - p, and d(entropy)/d(logits) is -p (log p + H).
    grad = (grad * scale / temperatures)[:, None]
    pull = grad
    if grad_entropy is not None:
        pull = grad + (grad_entropy * scale / temperatures)[:, None] * (logprobs + entropy[:, None])
    gradient = logprobs.exp_().mul_(-pull)
    if torch.compiler.is_compiling():
        # A scatter would break kernel fusion.
        is_target = torch.arange(outputs.shape[1], device=outputs.device) == targets[:, None]
        gradient = gradient + is_target * grad
    else:
        gradient.scatter_add_(1, targets[:, None], grad)
    outputs.copy_(gradient * (1 - (logits / cap).square()) if cap else gradient)


class _LogProbs(torch.autograd.Function):
    """Holds one chunk's logits at a time. The backward pass starts from the chunk that the forward
    pass ended on, and computes the others again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperatures: Tensor,
        head: ChunkedHead,
    ) -> tuple[Tensor, Tensor]:
        ctx.head, parts = head, []
        ctx.chunks = chunks(len(features), len(weight), logits_per_chunk(features.device))
        for chunk in ctx.chunks:
            ctx.last = None  # So that two chunks are never held at once.
            ctx.last = head.linear(features[chunk], weight, bias)
            for rows in head.blocks(ctx.last):
                columns = ctx.last[rows], targets[chunk][rows], temperatures[chunk][rows]
                parts.append(head.compiler.run(_statistics, *columns, head.scale, head.cap))
            del columns
        logprobs, entropy, log_totals = torch.cat(parts, 1)
        ctx.save_for_backward(features, weight, bias, targets, temperatures, log_totals, entropy)
        ctx.set_materialize_grads(False)
        return logprobs.clone(), entropy.clone()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        head, (features, weight, bias, *by_token) = ctx.head, ctx.saved_tensors
        by_token += [torch.zeros_like(by_token[-1]) if grad is None else grad, grad_entropy]
        _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        own = head.layer.weight
        is_held = head.adds_in_place and wants_weight and own.dtype == weight.dtype
        held = own.grad if is_held and not own._backward_hooks else None  # noqa: SLF001
        grad_features, grad_weight = torch.empty_like(features), held
        grad_bias = torch.zeros_like(bias) if wants_bias else None
        for chunk in reversed(ctx.chunks):
            outputs, ctx.last = ctx.last, None
            if outputs is None:
                outputs = head.linear(features[chunk], weight, bias)
            for rows in head.blocks(outputs):
                columns = (None if x is None else x[chunk][rows] for x in by_token)
                head.compiler.run(_write_gradient, outputs[rows], *columns, head.scale, head.cap)
            grad_features[chunk] = head.linear(outputs, weight.T, None)
            if grad_weight is not None:
                head.add_product(grad_weight, outputs.T, features[chunk])
            elif wants_weight:
                grad_weight = outputs.T @ features[chunk]
            if grad_bias is not None:
                grad_bias += outputs.sum(0)
        grad_weight = None if grad_weight is held else grad_weight
        return grad_features, grad_weight, grad_bias, None, None, None
