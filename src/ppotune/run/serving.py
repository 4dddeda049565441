"""Keeps a server's weights equal to the policy's, and checks after each sync that they are."""

import logging
import shutil
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppotune.forward.packing import MicroBatch
from ppotune.forward.probe import probe_rows
from ppotune.models.model_utils import context_length, vocabulary_size
from ppotune.models.precision import has_only_fp32_weights
from ppotune.models.saving import without_progress_bars
from ppotune.run.settings import RunSettings
from ppotune.sampling.client import Client, ServerError
from ppotune.sampling.params import Request, SamplingParams
from ppotune.sampling.vllm import Job, VllmSampler
from ppotune.training.engine import Engine
from ppotune.types import Trajectory

_CHECKED_TOKENS = 32
_FP32_TOLERANCE = 0.01
_HALF_TOLERANCE = 0.15
# In nats per token. Below this, a server's rounding may hide a real change of the weights.
_SMALLEST_MOVE = 1e-4
_logger = logging.getLogger(__name__)


class ServedPolicy:
    """A `Sampler` for the engine's policy on a server."""

    is_collective = False

    def __init__(self, sampler: VllmSampler, engine: Engine, tolerance: float | None) -> None:
        self._sampler, self._engine = sampler, engine
        runner, model = engine.models.policy, engine.models.policy.model
        is_fp32 = sampler.info.is_fp32 and not runner.autocast and has_only_fp32_weights(model)
        self._tolerance = tolerance or (_FP32_TOLERANCE if is_fp32 else _HALF_TOLERANCE)
        prompt = probe_rows(model, None)[1].prompt
        room = min(filter(None, [context_length(model), sampler.info.context])) - len(prompt)
        self._request = Request(prompt, 0, min(_CHECKED_TOKENS, room))
        self._last: tuple[Trajectory, Tensor] | None = None
        """The server's response in the last check, and the trainer's log-probs for it then."""

    def submit(self, requests: Sequence[Request], params: SamplingParams) -> Job:
        return self._sampler.submit(requests, params)

    def result(self, job: Job) -> list[Trajectory]:
        """Responses count as off-policy, since the server rounds differently and may lag a step."""
        return [replace(each, policy_version=None) for each in self._sampler.result(job)]

    def require_logprobs(self, params: SamplingParams) -> None:
        self._sampler.info.require_logprobs(params)

    def sync(self) -> None:
        """Every rank must call it, between batches."""
        sampler, comm, version = self._sampler, self._engine.comm, self._engine.models.version
        if version == sampler.version:
            return
        # No rank may still be waiting for a response.
        comm.all_gather("the start of a sync", None)
        with without_progress_bars():
            comm.on_each_rank("syncing the server", lambda: sampler.sync_weights(version))
        row = comm.on_main("a row from the server", self._checked_row)
        ours, again = self._log_probs(row), self._log_probs(row)
        comm.on_main("checking the server", lambda: self._compare(row, ours, _gap(ours, again)))
        self._last = row, ours

    def _checked_row(self) -> Trajectory:
        """Sample from a fixed prompt and seed, so that the same weights give the same response."""
        (row,) = self._sampler.sample([self._request], SamplingParams(do_sample=True))
        if max(row.response) >= vocabulary_size(self._engine.models.policy.model):
            raise ServerError("The server has another vocabulary. Start it with this run's model.")
        return row

    @torch.no_grad()
    def _log_probs(self, row: Trajectory) -> Tensor:
        engine, batch = self._engine, MicroBatch([0], [row])
        runner = engine.models.policy.plain()
        with (
            engine.comm.sharing_failures(),
            engine.backend.reading([runner.model], []),
            runner.active(),
        ):
            return runner.forward(batch).log_probs(batch)[0].cpu()

    def _compare(self, row: Trajectory, ours: Tensor, noise: float) -> None:
        """A step moves log-probs no more than half-precision rounding does, so the gap cannot
        reveal stale weights. A stale server repeats its last log-probs exactly, while ours moved.
        """
        gap = _gap(row.logprobs, ours)
        _logger.info("After a sync, the server's log-probs are %.2g from the trainer's.", gap)
        if self._last and self._last[0].response == row.response:
            is_repeated = _gap(self._last[0].logprobs, row.logprobs) == 0
            if is_repeated and (moved := _gap(self._last[1], ours)) > _SMALLEST_MOVE + 4 * noise:
                raise ServerError(
                    f"The server's weights are stale: the policy's log-probs have moved by "
                    f"{moved:.2g} a token since the last sync, and the server's not at all. Check "
                    "in its log that it loads them, and that sampler_url leads to a single server."
                )
        if not gap <= self._tolerance:
            raise ServerError(
                f"The server does not have the policy's weights: its log-probs are {gap:.2g} a "
                f"token from the trainer's, and {self._tolerance:g} is allowed. Start it with this "
                "run's model. If only their precision differs, raise sampler_tolerance."
            )


@contextmanager
def served_policy(
    settings: RunSettings, engine: Engine, output_dir: Path
) -> Iterator[ServedPolicy | None]:
    """None without a `sampler_url`. The caller must hold the lock on `output_dir`."""
    if (url := settings.sampler_url) is None:
        yield None
        return
    comm, output_dir = engine.comm, output_dir.resolve()
    # Named after output_dir, so that a run cleans up its own leftovers from a kill, and no others.
    place = Path(settings.sampler_dir or output_dir).resolve()
    root = place / f".ppotune-weights-{zlib.crc32(bytes(output_dir)):08x}"
    name = comm.on_main("naming the weights", lambda: f"ppotune-{uuid.uuid4().hex[:12]}")
    with ExitStack() as stack:
        if comm.is_main:
            shutil.rmtree(root, ignore_errors=True)
            stack.callback(shutil.rmtree, root, ignore_errors=True)
        with comm.sharing_failures(may_block_others=False):
            client = stack.enter_context(closing(Client(url, settings.sampler_timeout)))
            sampler = VllmSampler(client, engine.model, root / name, is_main=comm.is_main)
            stack.callback(sampler.release_weights)
        comm.all_gather("reaching the server", None)
        yield ServedPolicy(sampler, engine, settings.sampler_tolerance)


def _gap(first: Any, second: Any) -> float:
    """The mean distance between two tensors of log-probs."""
    return float((first - second).abs().mean())
