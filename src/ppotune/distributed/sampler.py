"""Sampling from a model whose weights are sharded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ppotune.distributed.sharded import Sharded
from ppotune.engine_config import FastPath
from ppotune.forward.choice import Paths
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import fingerprint
from ppotune.sampling.params import Request, SamplingParams
from ppotune.sampling.sampler import LocalSampler, choose_sampler_paths
from ppotune.types import Trajectory

# These paths need an all-gathered copy of the weights: a CUDA graph would not replay all-gathers.
_NEED_A_COPY = frozenset({FastPath.GATHERED_WEIGHTS, FastPath.CUDA_GRAPHS})


def _needing_a_copy(runner: ModelRunner) -> Paths:
    """A prefill calls a hybrid's mixers once for each length, so ranks would fall out of step."""
    return _NEED_A_COPY | {FastPath.DECODE_LOOP} if runner.mixers else _NEED_A_COPY


def choose_sharded_sampler_paths(
    runner: ModelRunner, wanted: Paths, backend: Sharded
) -> ModelRunner:
    """`choose_sampler_paths` for a sharded model. Every rank must call this."""
    with backend.sampling(runner.model):
        is_sharded = not backend.samples_from_copy
        wanted = wanted - _needing_a_copy(runner) if is_sharded else wanted
        return choose_sampler_paths(runner, wanted, is_sharded=is_sharded)


class ShardedSampler:
    """Samples from an all-gathered copy of the weights, or else with all ranks in lockstep.

    Every rank must call `sample`.
    """

    def __init__(self, runner: ModelRunner, token_budget: int, backend: Sharded) -> None:
        self._backend, self._fingerprint = backend, list[Any]()
        with_copy = replace(runner, paths=runner.paths | {FastPath.GATHERED_WEIGHTS})
        self._from_copy = LocalSampler(with_copy, token_budget)
        without = replace(runner, paths=runner.paths - _needing_a_copy(runner))
        self._in_lockstep = LocalSampler(without, token_budget, may_retry=False)

    @property
    def _current(self) -> LocalSampler:
        return self._from_copy if self._backend.samples_from_copy else self._in_lockstep

    @property
    def runner(self) -> ModelRunner:
        return self._current.runner

    def sample(self, requests: Sequence[Request], params: SamplingParams) -> list[Trajectory]:
        if self._has_changed():
            self._backend.drop_gathered_weights()
            self.release_memory()
        with self._backend.sampling(self.runner.model):
            return self._current.sample(requests, params)

    def sync_weights(self, version: int) -> None:
        for sampler in (self._from_copy, self._in_lockstep):
            sampler.sync_weights(version)

    def release_memory(self) -> None:
        for sampler in (self._from_copy, self._in_lockstep):
            sampler.release_memory()

    def _has_changed(self) -> bool:
        """Whether any rank's shards changed since the last call, as when a script edits them."""
        before = self._fingerprint
        self._fingerprint = fingerprint(self.runner.model, self._backend.local_shard)
        return any(self._backend.comm.all_gather("sampling", before != self._fingerprint))
