"""A sampler for a model that is evaluated and not trained."""

from dataclasses import replace

from ppotune.devices import Hardware
from ppotune.distributed.runtime import Runtime
from ppotune.engine_config import FastPath, PerformanceConfig
from ppotune.errors import InputError
from ppotune.forward.choice import choose_runner
from ppotune.forward.runner import ModelRunner
from ppotune.models.model_utils import is_sharded
from ppotune.models.placement import is_placed
from ppotune.models.precision import tensors_to_upcast
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.training.budget import CPU_TOKEN_BUDGET, Budget
from ppotune.training.models import Models
from ppotune.training.precision import choose_precision
from ppotune.training.sampler import PolicySampler

_GPU_TOKEN_BUDGET = 8192


def inference_sampler(
    config: PerformanceConfig, runtime: Runtime, model: PreTrainedModelWrapper
) -> PolicySampler:
    """Each rank holds the whole model, even under FSDP2 or DeepSpeed, and no fp32 master copy."""
    if is_sharded(model):
        raise InputError("This model is sharded over the ranks. Give its folder instead.")
    # Under FSDP2, loading defers this upcast until sharding, which does not happen here.
    for tensor in tensors_to_upcast(model):
        tensor.data = tensor.data.float()
    if not is_placed(model):
        model.to(runtime.device)
    # Choose the precision as training does, so that both give the same numbers.
    choose_precision(runtime, model)
    wanted = config.fast_paths - {FastPath.SAMPLE_REUSE, FastPath.IN_PLACE_GRADIENTS}
    config = replace(config, fast_paths=wanted, planned_steps=1)
    plain = ModelRunner.of(model.pretrained_model, runtime.autocast)
    runner = choose_runner(plain, wanted, None, is_sharded=False, trains=False)
    tokens = CPU_TOKEN_BUDGET if Hardware.of(runtime.device).is_cpu else _GPU_TOKEN_BUDGET
    models = Models(runner, None, None, None, Budget(config, config.token_budget or tokens))
    return PolicySampler(config, models, runtime.comm)
