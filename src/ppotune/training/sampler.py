"""Samples from the models in this process, and keeps up with their weights."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

import torch

from ppotune.devices import Hardware
from ppotune.distributed.backend import Backend
from ppotune.distributed.comm import Comm
from ppotune.distributed.sampler import ShardedSampler, choose_sharded_sampler_paths
from ppotune.distributed.sharded import Sharded
from ppotune.engine_config import FastPath, PerformanceConfig
from ppotune.errors import InputError, warn
from ppotune.forward.compiler import repays_compiling
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import block_stacks
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.sampling.params import Request, SamplingParams
from ppotune.sampling.sampler import LocalSampler, choose_sampler_paths
from ppotune.training.models import Models
from ppotune.types import Trajectory

_IDLE_REQUEST = Request((1,), min_new_tokens=0, max_new_tokens=1)
Job = tuple[Sequence[Request], SamplingParams]


class PolicySampler:
    """A `Sampler` for the policy. Without a `backend`, the models are only sampled from."""

    def __init__(
        self, config: PerformanceConfig, models: Models, comm: Comm, backend: Backend | None = None
    ) -> None:
        self.config, self.models, self.comm = config, models, comm
        self._sharded = backend if isinstance(backend, Sharded) else None
        self.is_collective = self._sharded is not None
        self._wanted = config.fast_paths - (
            backend.unsupported_fast_paths if backend else frozenset()
        )
        self._policy = self._sampler(self._probed(models.policy, self._wanted))
        self._synced_version = models.version
        if config.compile and self._sharded:
            warn("torch_compile has no effect on weights that FSDP2 or ZeRO stage 3 has sharded.")
        elif config.compile and models.router_coef:
            warn("torch_compile has no effect beside the balancing loss, which reads the routers.")

    @property
    def runner(self) -> ModelRunner:
        """The policy's runner, with the fast paths for sampling that are on."""
        return self._policy.runner

    def sync(self) -> None:
        """Drop cached prefixes, so that rounding does not depend on earlier calls."""
        self._policy.release_memory()

    def submit(self, requests: Sequence[Request], params: SamplingParams) -> Job:
        """Nothing runs in the background: the work is done in `result`."""
        return requests, params

    def result(self, job: Job) -> list[Trajectory]:
        requests, params = job
        return self.sample(requests or [_IDLE_REQUEST], params)[: len(requests) * params.n]

    # The sampler's buffers outlive the call. Made in inference mode, they would be read-only later.
    @torch.inference_mode(False)
    def sample(
        self, requests: Sequence[Request], params: SamplingParams, *, from_reference: bool = False
    ) -> list[Trajectory]:
        """If `is_collective`, every rank must call this, with at least one request."""
        self._consider_compiling(max(request.max_new_tokens for request in requests))
        if self._synced_version != self.models.version:
            self._synced_version = self.models.version
            self._policy.sync_weights(self._synced_version)
        sampler = self._reference if from_reference else self._policy
        with self.sharing_failures():
            return sampler.sample(requests, params)

    def sharing_failures(self) -> AbstractContextManager[None]:
        return self.comm.sharing_failures() if self.is_collective else nullcontext()

    def before_training(self, longest_response: int) -> None:
        self._policy.release_memory()
        self._consider_compiling(longest_response)

    def fall_back(self) -> None:
        """Sample through transformers from now on."""
        runner = self.models.policy
        self._policy = self._sampler(replace(runner, paths=runner.paths & {FastPath.BATCHING}))
        self._policy.sync_weights(self._synced_version)

    def forget_reference(self) -> None:
        vars(self).pop("_reference", None)

    @cached_property
    def _reference(self) -> LocalSampler | ShardedSampler:
        """The reference's sampler. Few runs need it, so it is built and probed on first use."""
        if (runner := self.models.reference) is None:
            raise InputError("generate_ref_response needs a reference. Set use_reference=True.")
        wanted = self._wanted - {FastPath.KEPT_PREFIX, FastPath.SAMPLE_REUSE}
        return self._sampler(self._probed(runner, wanted))

    def _consider_compiling(self, longest_response: int) -> None:
        runner, wish = self.models.policy, self.config.compile
        if runner.compiler.is_on or self._sharded or self.models.router_coef:
            return
        if wish is None and Hardware.of(runner.device).is_cuda and FastPath.PACKING in runner.paths:
            size = len(block_stacks(runner.model)[-1]), runner.model.num_parameters()
            wish = repays_compiling(self.config.planned_steps, longest_response, *size)
        if wish:
            runner.compiler.turn_on(announce=self.comm.is_main)

    def _probed(self, runner: ModelRunner, wanted: frozenset[FastPath]) -> ModelRunner:
        if self._sharded:
            return choose_sharded_sampler_paths(runner, wanted, self._sharded)
        return choose_sampler_paths(runner, wanted, is_sharded=False)

    def _sampler(self, runner: ModelRunner) -> LocalSampler | ShardedSampler:
        models = self.models
        if self._sharded:
            return ShardedSampler(runner, models.budget.tokens, self._sharded)
        return LocalSampler(runner, models.budget.tokens, models.policy_values)


def note_stops(model: PreTrainedModelWrapper, params: SamplingParams) -> None:
    """Have the model be saved to stop where responses that are sampled with `params` do."""
    notes, strings = model.training_notes, params.stop_strings
    notes.stop_ids, notes.stop_strings = params.stop_ids, strings.strings if strings else ()
