"""The engine's sampling alone, for a model that is judged and not trained."""

from typing import Any

from ppotune.config import FastPath, PPOConfig
from ppotune.devices import Hardware
from ppotune.distributed.backend import Backend, Learner
from ppotune.distributed.runtime import Runtime
from ppotune.errors import InputError, Notices
from ppotune.forward.choice import chosen_runner
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import is_sharded
from ppotune.models.placement import is_placed
from ppotune.models.precision import tensors_to_upcast
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.training.budget import CPU_TOKEN_BUDGET, Budget
from ppotune.training.engine import Engine
from ppotune.training.models import Models
from ppotune.training.precision import choose_precision
from ppotune.training.sampler import Samplers

_GPU_TOKEN_BUDGET = 8192


class _Replicas(Backend):
    """Each rank has the whole model, however it was launched, and no optimizer."""

    barred_paths = frozenset({FastPath.SAMPLE_REUSE, FastPath.IN_PLACE_GRADIENTS})

    def __init__(self, config: PPOConfig, runtime: Runtime, learner: Learner) -> None:
        self.config, self.comm, self.learner = config, runtime.comm, learner


class InferenceEngine(Engine):
    """It can only `sample`, so it needs no room for gradients or for fp32 copies of weights."""

    def __init__(self, config: PPOConfig, model: PreTrainedModelWrapper, tokenizer: Any) -> None:
        if is_sharded(model):
            raise InputError("This model is sharded over the ranks. Give its folder instead.")
        runtime = Runtime(config, trackers=[])
        self.config, self.model, self.tokenizer = config, model, tokenizer
        self.comm, self.device, self.notices = runtime.comm, runtime.device, Notices()
        # Loading has left this to FSDP2, which shards nothing here.
        for tensor in tensors_to_upcast(model):
            tensor.data = tensor.data.float()
        if not is_placed(model):
            model.to(self.device)
        # The precision is a run's, so that the two give the same numbers.
        choose_precision(runtime, model)
        self.backend = _Replicas(config, runtime, Learner(model, None, None))
        plain = ModelRunner.of(model.pretrained_model, runtime.autocast)
        wanted = config.wanted_paths - self.backend.barred_paths
        runner, _ = chosen_runner(plain, wanted, None, is_sharded=False, trains=False)
        budget = CPU_TOKEN_BUDGET if Hardware.of(self.device).is_cpu else _GPU_TOKEN_BUDGET
        self.models = Models(
            runner, None, None, None, Budget(config, config.token_budget or budget)
        )
        self._samplers = Samplers(config, self.models, self.backend, planned_steps=1)
        self.version = 0
