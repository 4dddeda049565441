"""The engine's samplers: when each is built, synced, compiled and replaced."""

from dataclasses import replace
from functools import cached_property

from ppotune.config import FastPath, PPOConfig
from ppotune.devices import Hardware
from ppotune.distributed.backend import Backend
from ppotune.distributed.sampler import ShardedSampler, probed_when_sharded
from ppotune.distributed.sharded import Sharded
from ppotune.errors import InputError, warn
from ppotune.forward.compiler import repays_compiling
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import block_stacks
from ppotune.sampling.sampler import LocalSampler, Sampler, chosen_sampler_paths
from ppotune.training.models import Models


class Samplers:
    def __init__(
        self, config: PPOConfig, models: Models, backend: Backend, planned_steps: int | None
    ) -> None:
        self._config, self._models, self._is_sharded = config, models, backend.shards_weights
        self._backend = backend
        self._wanted = config.wanted_paths - backend.barred_paths
        self._planned_steps = planned_steps or config.total_ppo_epochs
        self._is_main, self._synced = backend.comm.is_main, 0
        self.policy = self._sampler(self._probed(models.policy, self._wanted))
        if config.torch_compile and self._is_sharded:
            warn("torch_compile has no effect on weights that FSDP2 or ZeRO stage 3 has sharded.")
        elif config.torch_compile and models.router_coef:
            warn("torch_compile has no effect beside the balancing loss, which reads the routers.")

    def at(self, version: int) -> Sampler:
        """The policy's, with the weights of this version, which must be the present one."""
        if version != self._synced:
            self.policy.sync_weights(version)
            self._synced = version
        return self.policy

    @cached_property
    def reference(self) -> Sampler:
        """Few runs sample from it, so it is probed on first use."""
        runner, wanted = self._models.reference, self._wanted - {FastPath.KEPT_PREFIX}
        if runner is None:
            raise InputError("generate_ref_response needs a reference. Set use_reference=True.")
        return self._sampler(self._probed(runner, wanted - {FastPath.SAMPLE_REUSE}))

    def forget_reference(self) -> None:
        vars(self).pop("reference", None)

    def before_training(self, longest_response: int) -> None:
        self.policy.release_memory()
        self.consider_compiling(longest_response)

    def consider_compiling(self, longest_response: int) -> None:
        runner, wish = self._models.policy, self._config.torch_compile
        if runner.compiler.is_on or self._is_sharded or self._models.router_coef:
            return
        if wish is None and Hardware.of(runner.device).is_cuda and FastPath.PACKING in runner.paths:
            size = len(block_stacks(runner.model)[-1]), runner.model.num_parameters()
            wish = repays_compiling(self._planned_steps, longest_response, *size)
        if wish:
            runner.compiler.turn_on(announce=self._is_main)

    def fall_back(self) -> None:
        """Sample through transformers from now on."""
        runner = self._models.policy
        self.policy = self._sampler(replace(runner, paths=runner.paths & {FastPath.BATCHING}))
        self.policy.sync_weights(self._synced)

    def _probed(self, runner: ModelRunner, wanted: frozenset[FastPath]) -> ModelRunner:
        if isinstance(self._backend, Sharded):
            return probed_when_sharded(runner, wanted, self._backend)
        return chosen_sampler_paths(runner, wanted, is_sharded=False)[0]

    def _sampler(self, runner: ModelRunner) -> LocalSampler | ShardedSampler:
        models = self._models
        if isinstance(self._backend, Sharded):
            return ShardedSampler(runner, models.budget.tokens, self._backend)
        return LocalSampler(runner, models.budget.tokens, models.policy_values)
