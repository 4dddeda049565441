"""The output head, applied to chosen tokens and a chunk at a time."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ppotune.config import FastPath
from ppotune.core import entropy_from_logits, logprobs_from_logits
from ppotune.forward.cpu import product
from ppotune.models.anatomy import LanguageModel, text_config

_LOGITS_IN_A_CHUNK = 2**24
_LOGITS_IN_A_CACHE = 2**19


def chunks(tokens: int, vocabulary: int) -> list[slice]:
    """Even slices of the tokens, each small enough that its logits are cheap to hold."""
    count = -(-tokens * vocabulary // _LOGITS_IN_A_CHUNK)
    size = -(-tokens // count)
    return [slice(start, start + size) for start in range(0, tokens, size)]


class Head(Protocol):
    """Turns (tokens, features) into distributions over the vocabulary."""

    def logits(self, features: Tensor) -> Tensor:
        """(tokens, vocabulary), in fp32."""

    def score(
        self, features: Tensor, targets: Tensor, temperatures: Tensor, *, trains_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-prob, and each distribution's entropy."""


class PlainHead:
    """For features that are the model's own logits."""

    def logits(self, features: Tensor) -> Tensor:
        return features.float()

    def score(
        self, features: Tensor, targets: Tensor, temperatures: Tensor, *, trains_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        logits = self.logits(features) / temperatures[:, None]
        entropy = entropy_from_logits(logits if trains_entropy else logits.detach())
        return logprobs_from_logits(logits, targets), entropy


@dataclass(frozen=True)
class ChunkedHead:
    """A linear layer, then the scale and the soft cap that some models put on their logits."""

    layer: nn.Linear
    scale: float
    cap: float | None
    paths: frozenset[FastPath]

    @classmethod
    def of(cls, model: LanguageModel, paths: frozenset[FastPath] = frozenset()) -> "ChunkedHead":
        layer, config = model.get_output_embeddings(), text_config(model)
        if type(layer) is not nn.Linear:
            raise TypeError(f"the output head is a {type(layer).__name__}")
        scale = getattr(config, "logit_scale", None) or 1.0
        scale /= getattr(config, "logits_scaling", None) or 1.0
        return cls(layer, scale, getattr(config, "final_logit_softcapping", None), paths)

    def multiply(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if FastPath.CPU_PRODUCTS in self.paths and not torch.is_grad_enabled():
            return product(features, weight, bias)
        return nn.functional.linear(features, weight, bias)

    def gradient_to_add_to(self) -> Tensor | None:
        """Adding to the weight's own gradient spares a temporary as large as the weight."""
        weight = self.layer.weight
        is_watched = bool(weight._backward_hooks)
        return weight.grad if FastPath.IN_PLACE_GRADIENTS in self.paths and not is_watched else None

    def finish(self, products: Tensor) -> Tensor:
        """From the linear layer's output to logits, in place where it is fp32."""
        logits = products.float()
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits

    def logits(self, features: Tensor) -> Tensor:
        # Not through the layer's hooks, but through any faster forward that it has been given.
        return self.finish(self.layer.forward(features))

    def score(
        self, features: Tensor, targets: Tensor, temperatures: Tensor, *, trains_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        kind = features.device.type
        autocast = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocast else self.layer.weight.dtype
        weight = self.layer.weight.to(dtype)
        bias = None if self.layer.bias is None else self.layer.bias.to(dtype)
        with torch.autocast(kind, enabled=False):
            logprobs, entropy = _Score.apply(  # type: ignore[no-untyped-call]
                features.to(dtype), weight, bias, targets, temperatures, self
            )
        return logprobs, entropy if trains_entropy else entropy.detach()


class _Score(torch.autograd.Function):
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
        logprobs = features.new_empty(len(features), dtype=torch.float32)
        entropy = torch.empty_like(logprobs)
        for chunk in chunks(len(features), len(weight)):
            ctx.last = None
            all_logprobs, slope = _distribution(
                features[chunk], weight, bias, temperatures[chunk], head
            )
            logprobs[chunk] = all_logprobs.gather(1, targets[chunk, None]).squeeze(1)
            entropy[chunk] = _entropy_leaving_probabilities(all_logprobs)
            ctx.last = all_logprobs, slope
            del all_logprobs, slope
        ctx.head = head
        ctx.save_for_backward(features, weight, bias, targets, temperatures, entropy)
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        features, weight, bias, targets, temperatures, entropy = ctx.saved_tensors
        grad = grad * ctx.head.scale / temperatures
        pull = grad
        if grad_entropy is not None:
            grad_entropy = grad_entropy * ctx.head.scale / temperatures
            pull = grad + grad_entropy * entropy
        grad_features = torch.empty_like(features)
        held = ctx.head.gradient_to_add_to() if ctx.needs_input_grad[1] else None
        grad_weight = held if held is not None and held.dtype == weight.dtype else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in reversed(chunks(len(features), len(weight))):
            if ctx.last is None:
                probabilities, slope = _distribution(
                    features[chunk], weight, bias, temperatures[chunk], ctx.head
                )
                probabilities.exp_()
            else:
                (probabilities, slope), ctx.last = ctx.last, None
            # By the logits, a log-prob's derivative is one-hot - p, and entropy's -p (log p + H).
            if grad_entropy is None:
                grad_logits = probabilities.mul_(-pull[chunk, None])
            else:
                grad_logits = probabilities.xlogy(probabilities).mul_(-grad_entropy[chunk, None])
                grad_logits.addcmul_(probabilities, -pull[chunk, None])
            grad_logits.scatter_add_(1, targets[chunk, None], grad[chunk, None])
            if slope is not None:
                grad_logits.mul_(slope)
            grad_logits = grad_logits.to(weight.dtype)
            torch.mm(grad_logits, weight, out=grad_features[chunk])
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, features[chunk])
            elif ctx.needs_input_grad[1]:
                grad_weight = grad_logits.T @ features[chunk]
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        return (
            grad_features,
            None if grad_weight is held else grad_weight,
            grad_bias,
            None,
            None,
            None,
        )


def _entropy_leaving_probabilities(logprobs: Tensor) -> Tensor:
    """In place. A CPU takes a few rows at a time, since fresh memory is slow to touch there."""
    rows = max(1, _LOGITS_IN_A_CACHE // logprobs.shape[1]) if logprobs.is_cpu else len(logprobs)
    entropies = []
    for part in logprobs.split(rows):
        probabilities = part.exp()
        entropies.append(-part.mul_(probabilities).sum(1))
        part.copy_(probabilities)
    return torch.cat(entropies)


def _distribution(
    features: Tensor, weight: Tensor, bias: Tensor | None, temperatures: Tensor, head: ChunkedHead
) -> tuple[Tensor, Tensor | None]:
    """All log-probs of a chunk, and the derivative of the soft cap if there is one."""
    logits = head.finish(head.multiply(features, weight, bias))
    slope = (logits / head.cap).square_().neg_().add_(1) if head.cap else None
    logits.div_(temperatures[:, None])
    return torch.log_softmax(logits, 1, out=logits), slope
