"""The `Sampler` protocol, and sampling from a model in this process."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Protocol

import torch

from ppotune.devices import Hardware, free_bytes, is_out_of_memory
from ppotune.engine_config import FastPath
from ppotune.errors import InputError, Notices, warn
from ppotune.forward.choice import Paths, choose
from ppotune.forward.patches import nonzero_adapters
from ppotune.forward.probe import Probe, probe_rows
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import decoder_start
from ppotune.models.precision import has_only_fp32_weights
from ppotune.sampling.batching import DecodeLoop
from ppotune.sampling.decoder import ValueFunction
from ppotune.sampling.fallback import TransformersSampler
from ppotune.sampling.graphs import CaptureError
from ppotune.sampling.params import Request, SamplingParams
from ppotune.sampling.weights import HalfWeights, matrices_to_cast
from ppotune.types import Trajectory

_MOST_ROWS = 1024


class Sampler(Protocol):
    """Samples from the policy, in this process or on a server. Every rank must make each call."""

    is_collective: bool
    """Whether the ranks sample in lockstep, as they must from sharded weights."""

    def sync(self) -> None:
        """Switch to the policy's current weights. First collect the result of every job."""

    def submit(self, requests: Sequence[Request], params: SamplingParams) -> Any:
        """Return a job for `result`. A server works on it in the background."""

    def result(self, job: Any) -> list[Trajectory]:
        """`params.n` trajectories for each of the job's requests, in order."""


class LocalSampler:
    """Uses the built-in decode loop for the requests it supports, and transformers for the rest.

    Args:
        runner: Its `paths` must include the sampling fast paths to use.
        value_function: Lets trajectories carry values and trunk outputs for training to reuse.
        may_retry: False if a failed pass would leave other ranks waiting, so a retry is unsafe.
    """

    def __init__(
        self,
        runner: ModelRunner,
        token_budget: int,
        value_function: ValueFunction | None = None,
        *,
        may_retry: bool = True,
    ) -> None:
        self.runner, self._token_budget, self._may_retry = runner, token_budget, may_retry
        self._value_function = value_function
        self._own = self._new_loop()
        self._half: HalfWeights | None = None
        self._version, self._most_rows, self._notices = 0, _MOST_ROWS, Notices()

    def sync_weights(self, version: int) -> None:
        self._version = version
        self.release_memory()
        if self._half is not None and self._half.fits(self.runner.model):
            self._half.refresh()
        elif self._half is not None:
            # The loop's CUDA graphs still point at the old half-precision copies.
            self._half, self._own = None, self._new_loop()

    def _new_loop(self) -> DecodeLoop | None:
        is_ours = FastPath.DECODE_LOOP in self.runner.paths
        return DecodeLoop(self.runner, self._value_function) if is_ours else None

    def release_memory(self) -> None:
        if self._own is not None:
            self._own.forget()

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[Trajectory]:
        prompts = params.batch_size or prompts_at_once(self.runner.device)
        while True:
            slots = min(min(prompts, len(requests)) * params.n, self._most_rows)
            try:
                drawn = self._sample(requests, params, slots)
                return [replace(each, policy_version=self._version) for each in drawn]
            except CaptureError as failure:
                if not self._may_retry:
                    raise
                warn(f"Sampling goes on without CUDA graphs, more slowly: {failure}.")
                self.runner = replace(self.runner, paths=self.runner.paths - {FastPath.CUDA_GRAPHS})
                self._own = self._new_loop()
                continue
            except RuntimeError as failure:
                if not is_out_of_memory(failure) or not self._may_retry:
                    raise
                if slots == 1:
                    raise _too_large(requests, self.runner.device) from failure
            # Outside the except block, the traceback no longer holds the failed call's tensors.
            gc.collect()
            self.release_memory()
            self._most_rows, self._token_budget = slots // 2, max(self._token_budget // 2, 1)
            warn(f"Memory ran out, so sampling goes on with {self._most_rows} rows at a time.")

    def _sample(
        self, requests: Sequence[Request], params: SamplingParams, slots: int
    ) -> list[Trajectory]:
        is_ours = [self._serves(request, params) for request in requests]
        ours = [r for r, own in zip(requests, is_ours, strict=True) if own]
        theirs = [r for r, own in zip(requests, is_ours, strict=True) if not own]
        drawn: dict[bool, Iterator[Trajectory]] = {}
        if theirs:
            rows = slots if slots == 1 or self._transformers_may_batch else 1
            with self._active():
                drawn[False] = iter(TransformersSampler(self.runner).sample(theirs, params, rows))
        if ours and self._own is not None:
            copies = [request.copy(number) for request in ours for number in range(params.n)]
            with self._active():
                drawn[True] = iter(self._own.sample(copies, params, slots, self._token_budget))
        return [next(drawn[own]) for own in is_ours for _ in range(params.n)]

    def _serves(self, request: Request, params: SamplingParams) -> bool:
        if self._own is None or params.hf_kwargs:
            return False
        limit = self.runner.length_limit
        if is_long := limit is not None and request.max_length > limit:
            self._notices.warn(
                "length",
                f"This model changes its attention or position scaling beyond {limit} tokens, so "
                "rows that may grow past that are sampled by transformers, more slowly. A lower "
                "max_new_tokens avoids it.",
            )
        return not is_long

    @contextmanager
    def _active(self) -> Iterator[None]:
        runner = self.runner
        with runner.active():
            if FastPath.HALF_WEIGHTS in runner.paths and runner.autocast and self._half is None:
                self._half = HalfWeights(runner.model, runner.autocast)
            with nullcontext() if self._half is None else self._half.in_use():
                yield

    @cached_property
    def _transformers_may_batch(self) -> bool:
        """Whether batched `generate` is right. Some models mix up cached rows or see padding."""
        runner = self.runner
        if FastPath.BATCHING not in runner.paths:
            return False
        if (runner.layers and not runner.mixers) or decoder_start(runner.model) is not None:
            return True
        requests = _probe_requests(runner)
        with self._active():
            drawn = TransformersSampler(runner).sample(
                requests, SamplingParams(False), len(requests)
            )
        if fault := Probe(runner, drawn).sampler_fault():
            warn(f"This model samples one row at a time, which is slow. In a batch, {fault}.")
        return fault is None


def prompts_at_once(device: torch.device) -> int:
    return 512 if Hardware.of(device).is_cuda else 64


def choose_sampler_paths(runner: ModelRunner, wanted: Paths, *, is_sharded: bool) -> ModelRunner:
    """The runner with each wanted sampling path that applies and passes its probe."""
    model, device = runner.model, runner.device
    is_whole = all(p.device == device for p in model.parameters())
    spread = None if is_whole else "the model is offloaded, or spread over several devices"
    is_exact = (
        runner.autocast is None and has_only_fp32_weights(model) and Hardware.of(device).is_cpu
    )
    # A hybrid's rows are packed only here, where each has its own states.
    packs = FastPath.PACKING in runner.paths or runner.mixers
    obstacles = {
        FastPath.DECODE_LOOP: spread if packs else f"it needs {FastPath.PACKING}",
        FastPath.HALF_WEIGHTS: spread or _half_obstacle(runner),
        FastPath.DECODE_KERNEL: _kernel_obstacle(runner),
        FastPath.CUDA_GRAPHS: None,
        FastPath.KEPT_PREFIX: None,
        # If the sampler rounded differently from the reference's pass, the gap would count as KL.
        FastPath.SAMPLE_REUSE: None if is_exact else "it needs fp32 on a CPU",
    }

    def fault_of(paths: Paths) -> str | None:
        # oneDNN has its own probe, and prepacking every weight would take seconds.
        candidate = replace(runner, paths=paths - {FastPath.CPU_MATMUL})
        sampler = LocalSampler(candidate, 1024, lambda s: s[:, 0].float(), may_retry=False)
        requests, params = _probe_requests(runner), SamplingParams(True, batch_size=2)
        if FastPath.DECODE_LOOP not in paths:
            params = SamplingParams(False, batch_size=1)
        later = [*requests[:2], requests[3]]
        # The first call leaves a cached prefix, and in the second a row joins a running batch.
        drawn = sampler.sample(requests[1:2], params) + sampler.sample(later, params)
        probe = Probe(runner, drawn)
        if fault := probe.sampler_fault():
            return fault
        replays = drawn[0].trunk is not None
        return (
            probe.fault(candidate, runner.split(dict(enumerate(drawn)), 1024)) if replays else None
        )

    with nonzero_adapters([] if is_sharded else [model]):
        paths, reasons = choose(obstacles, wanted, runner.paths, fault_of)
    return replace(runner, paths=paths, reasons={**runner.reasons, **reasons})


def _probe_requests(runner: ModelRunner) -> list[Request]:
    rows = probe_rows(runner.model, runner.length_limit)
    return [Request(row.prompt, 0, 2 + seed % 2, seed) for seed, row in enumerate(rows)]


def _half_obstacle(runner: ModelRunner) -> str | None:
    if runner.autocast is None:
        return "the model does not compute under autocast"
    size = 2 * sum(p.numel() for p in matrices_to_cast(runner.model, runner.autocast))
    # Leave room for each trainable parameter's fp32 gradient and two Adam moments.
    reserved = 12 * sum(p.numel() for p in runner.model.parameters() if p.requires_grad)
    fits = size <= max(free_bytes(runner.device) - reserved, 0) / 2
    return None if fits else f"a copy of {size / 2**30:.1f} GB would leave the update no room"


def _kernel_obstacle(runner: ModelRunner) -> str | None:
    if Hardware.of(runner.device).capability < (7, 0) or find_spec("triton") is None:
        return "it needs Triton, and an NVIDIA GPU from Volta on"
    if any(n.key_size != n.value_size or n.dtype == torch.float64 for n in runner.layers):
        return "the kernel does not take this model's heads"
    return None


def _too_large(requests: Sequence[Request], device: torch.device) -> InputError:
    longest = max(requests, key=lambda request: request.max_length)
    return InputError(
        f"Memory ran out with a single row: a prompt of {len(longest.prompt)} tokens and up to "
        f"{longest.max_new_tokens} new ones, with {free_bytes(device) / 2**30:.1f} GB free. Lower "
        "max_new_tokens, shorten the prompt, or train an adapter instead of all weights."
    )
