"""Compares a runner with the model's plain forward, on a few rows."""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ppotune.engine_config import FastPath
from ppotune.errors import InputError
from ppotune.forward import cpu
from ppotune.forward.packing import MicroBatch
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import LanguageModel, context_length, decoder_start, vocabulary_size
from ppotune.types import Trajectory

_FP32_TOLERANCE = 2e-3
_HALF_TOLERANCE = 0.08
_TIMES_THE_NOISE = 4
_LAST_TOKENS = 128
# Compare only small parameters' gradients: they depend on every layer, and are cheap to hold.
_LARGEST_DIFFERENTIATED = 2**19
_LONG_PROMPT = 40

Observation = dict[tuple[str, int], Tensor]
"""Keyed by (kind, row): each row's states and log-probs, and one gradient over all rows."""


def probe_rows(model: LanguageModel, length_limit: int | None) -> list[Trajectory]:
    """Uneven rows that share prefixes, with one prompt twice."""
    rng, vocabulary = random.Random(0), min(vocabulary_size(model), 5000)
    room = min(filter(None, [context_length(model), length_limit, 2 * _LONG_PROMPT])) - 6

    def draw(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(vocabulary) for _ in range(count))

    shared = draw(2)
    prompt = shared + draw(max(min(room, _LONG_PROMPT), 1))
    return [
        Trajectory(prompt, draw(2)),
        Trajectory(shared + draw(1), draw(3)),
        Trajectory(draw(1), draw(1)),
        Trajectory(prompt, draw(3)),
    ]


class Probe:
    """Test rows, and the plain forward's results on each row alone, to compare fast paths with."""

    def __init__(
        self, runner: ModelRunner, rows: Sequence[Trajectory], *, with_gradient: bool = False
    ) -> None:
        self._plain, self._rows = runner.plain(), dict(enumerate(rows))
        self._differentiated = _small_parameters(runner.model) if with_gradient else {}
        # In an encoder-decoder model, response tokens cannot be moved into the prompt.
        ends = map(_last_tokens, rows) if decoder_start(runner.model) is None else rows
        self._plain_batches = self._plain.split(dict(enumerate(ends)), 0)
        self._expected = self._observe(self._plain, self._plain_batches)

    def fault(self, runner: ModelRunner, batches: Sequence[MicroBatch] = ()) -> str | None:
        """How the runner departs from the plain forward, if it does.

        If given, `batches` holds the probe's rows under their own numbers, and may add later rows.
        """
        if FastPath.CPU_MATMUL in runner.paths and not cpu.gives_right_results():
            return "oneDNN gives wrong results"
        rows = dict(self._rows)
        if runner.trunk is not None and not batches:
            with torch.no_grad(), runner.active():
                for batch in runner.split(rows, 1024):
                    for row, trunk in zip(batch.rows, runner.forward_keeping_trunks(batch)[1]):  # noqa: B905
                        rows[row] = replace(rows[row], trunk=trunk)
        return self._fault_in(self._observe(runner, batches or runner.split(rows, 1024)))

    def sampler_fault(self) -> str | None:
        """How the rows' sampled log-probs depart from the plain forward's, if they do."""
        found = {}
        for row, each in self._rows.items():
            if each.logprobs is not None:
                ours, plain = each.logprobs[-_LAST_TOKENS:], self._expected["log-probs", row]
                # NaN marks tokens that were not sampled, such as an episode's observations.
                found["log-probs", row] = torch.where(ours.isnan(), plain, ours)
        return self._fault_in(found)

    def _fault_in(self, found: Observation) -> str | None:
        tolerance = _HALF_TOLERANCE if self._is_low_precision else _FP32_TOLERANCE
        for kind, error in self._errors(found).items():
            if not error <= tolerance and not error <= _TIMES_THE_NOISE * self._noise[kind]:
                return f"its {kind} differ from the plain forward's by {error:.2g}"
        return None

    def _errors(self, found: Observation) -> dict[str, float]:
        """The worst row's error for each kind: in nats for log-probs, and otherwise relative."""
        errors: dict[str, list[Tensor]] = {}
        for (kind, row), ours in found.items():
            plain = self._expected[kind, row]
            difference = (ours - plain).abs()
            if kind != "log-probs":
                difference = difference.norm(dim=-1) / plain.norm(dim=-1).clamp(min=1e-12)
            # A model that gives NaN by itself gets a clearer message later.
            if plain.isfinite().all():
                errors.setdefault(kind, []).append(difference.mean())
        return {kind: torch.stack(each).max().item() for kind, each in errors.items()}

    @cached_property
    def _is_low_precision(self) -> bool:
        dtypes = {p.dtype for p in self._plain.model.parameters()}
        is_tf32 = self._plain.device.type == "cuda" and (
            torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        return bool(self._plain.autocast or dtypes - {torch.float32, torch.float64} or is_tf32)

    @cached_property
    def _noise(self) -> dict[str, float]:
        """The error that rounding alone causes. Some models, such as Pythia in bf16, magnify it."""
        size = 2**-7 if self._is_low_precision else 2**-21

        def nudge(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            wave = torch.arange(output.shape[-1], device=output.device).cos()
            return (output * (1 + size * wave)).to(output.dtype)

        with self._plain.model.get_input_embeddings().register_forward_hook(nudge):
            return self._errors(self._observe(self._plain, self._plain_batches))

    def _observe(self, runner: ModelRunner, batches: Sequence[MicroBatch]) -> Observation:
        seen: Observation = {}
        # Enable gradients for a compiled policy, so that it runs the same code as in the update.
        trains = runner.compiler.is_on and any(p.requires_grad for p in runner.model.parameters())
        with torch.set_grad_enabled(bool(self._differentiated) or trains), runner.active():
            # With no backward pass, drop saved activations: they might not fit in memory.
            discarding = saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
            with nullcontext() if self._differentiated else discarding:
                for batch in batches:
                    seen |= self._observe_batch(runner, batch)
            if self._differentiated:
                seen["gradients", 0] = self._gradient(seen)
        return {key: value.detach().float().cpu() for key, value in seen.items()}

    def _observe_batch(self, runner: ModelRunner, batch: MicroBatch) -> Observation:
        output, seen, end = runner.forward(batch), {}, 0
        for row, each in zip(batch.rows, batch.trajectories, strict=True):
            end += len(each.response)
            if row in self._rows:
                last = replace(each, response=each.response[-_LAST_TOKENS:])
                tokens = slice(end - len(last.response), end)
                seen["states", row] = output.states[tokens]
                if runner.model.get_output_embeddings() is not None:
                    part = replace(output, features=output.features[tokens])
                    seen["log-probs", row] = part.log_probs(MicroBatch([row], [last]))[0]
        return seen

    def _gradient(self, seen: Observation) -> Tensor:
        total: Any = sum(
            (part.flatten() * torch.arange(part.numel(), device=part.device).cos()).mean().cpu()
            for part in seen.values()
        )
        parameters = list(self._differentiated.values())
        if not total.requires_grad:
            return torch.zeros(sum(p.numel() for p in parameters))
        with torch.autocast(self._plain.device.type, enabled=False):
            gradients = torch.autograd.grad(total, parameters, materialize_grads=True)
        return torch.cat([each.flatten().float().to(self._plain.device) for each in gradients])


def _last_tokens(row: Trajectory) -> Trajectory:
    """Move all but the last response tokens into the prompt, so that fewer logits are copied."""
    prompt, response = row.prompt + row.response[:-_LAST_TOKENS], row.response[-_LAST_TOKENS:]
    return Trajectory(prompt, response, temperature=row.temperature)


def _small_parameters(model: LanguageModel) -> dict[str, nn.Parameter]:
    named = model.named_parameters()
    return {n: p for n, p in named if p.requires_grad and p.numel() <= _LARGEST_DIFFERENTIATED}


def require_gradients(runner: ModelRunner) -> None:
    """Raise if a parameter gets a gradient in train mode but not in eval mode, where we train."""
    model, trained = runner.model, _small_parameters(runner.model)
    batch = MicroBatch([0], [Trajectory((1,), (1,))])

    def unreached(*, training: bool) -> set[str]:
        with torch.enable_grad(), runner.plain().active():
            for module in model.modules():
                module.training = training
            try:
                states = runner.plain().forward(batch).features
            finally:
                for module in model.modules():
                    module.training = False
        if not states.requires_grad:
            return set(trained)
        found = torch.autograd.grad(states.sum(), list(trained.values()), allow_unused=True)
        return {name for name, gradient in zip(trained, found, strict=True) if gradient is None}

    missing = unreached(training=False) if trained else set()
    if missing and (lost := missing - unreached(training=True)):
        raise InputError(
            f"In eval mode, which ppotune trains in, no gradient reaches {min(lost)}. A layer "
            "above it uses a kernel for inference only. Load the model without that kernel."
        )
