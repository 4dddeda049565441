"""Gets the caller's models and optimizer ready for training, or says why they cannot train."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ppotune.config import FastPath, PPOConfig
from ppotune.errors import InputError, warn
from ppotune.models.anatomy import decoder_start, without_peft
from ppotune.models.precision import trains_in_half_precision, widen_to_fp32
from ppotune.models.reference import create_reference_model, freeze_lower_layers
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model
from ppotune.sampling.probe import with_sampling_paths
from ppotune.scoring.probe import Probe
from ppotune.scoring.reader import Reader
from ppotune.scoring.scorer import Scorer
from ppotune.scoring.trunk import Trunk

_CPU_TOKEN_BUDGET = 768
_ACCELERATOR_TOKEN_BUDGET = 4096
_FUSED_ADAM_DEVICES = ("cpu", "cuda", "mps", "xpu")


def check_models(model: Any, ref_model: Any) -> None:
    if not isinstance(model, PreTrainedModelWrapper):
        raise InputError(
            f"model is a {type(model).__name__}, which has no value head. Wrap it: "
            "AutoModelForCausalLMWithValueHead.from_pretrained(model)."
        )
    policy = model.pretrained_model
    if getattr(policy, "is_quantized", False) and not model.is_peft_model:
        raise InputError("Quantised weights cannot train. Pass a peft_config to from_pretrained.")
    if not any(p.requires_grad for p in policy.parameters()):
        raise InputError(
            "Every weight of the policy is frozen, so only the value head would train. Load an "
            "adapter with is_trainable=True, or call requires_grad_(True) on what should train."
        )
    if ref_model is None:
        return
    reference = language_model(ref_model)
    if not isinstance(without_peft(reference), PreTrainedModel):
        raise InputError(
            f"ref_model is a {type(ref_model).__name__}. Give a transformers language model, or "
            "None for a copy of the policy. The tokenizer is the fourth argument."
        )
    sizes = [_output_size(each) for each in (policy, reference)]
    if sizes[0] != sizes[1] or (decoder_start(policy) is None) != (
        decoder_start(reference) is None
    ):
        raise InputError(
            f"ref_model does not match the policy: {type(reference).__name__} predicts {sizes[1]} "
            f"tokens and {type(policy).__name__} {sizes[0]}. Give a model of the same kind and "
            "vocabulary, or None for a copy of the policy."
        )
    require_fixed_reference(model, ref_model)


def _output_size(model: Any) -> int | None:
    return getattr(model.get_output_embeddings(), "out_features", None)


def require_fixed_reference(model: nn.Module, ref_model: nn.Module) -> None:
    trained = {p for p in language_model(model).parameters() if p.requires_grad}
    if not trained.isdisjoint(ref_model.parameters()):
        raise InputError(
            "ref_model shares weights that train with the policy, so it would move too and KL "
            "would be wrong. Choose what trains first, then build the trainer with ref_model=None."
        )


def prepared_reference(
    model: PreTrainedModelWrapper, ref_model: nn.Module | None, num_shared_layers: int | None
) -> nn.Module:
    """Freeze and widen the policy as needed, and give its reference."""
    if num_shared_layers is not None:
        freeze_lower_layers(model.pretrained_model, num_shared_layers)
        if not any(p.requires_grad for p in model.pretrained_model.parameters()):
            raise InputError(
                f"num_shared_layers={num_shared_layers} leaves nothing to train. Share fewer."
            )
    if trains_in_half_precision(model):
        widen_to_fp32(model)
        if ref_model is not None and not getattr(language_model(ref_model), "is_quantized", False):
            # Otherwise the two would round differently, and KL would not start at 0.
            widen_to_fp32(ref_model)
    return create_reference_model(model) if ref_model is None else ref_model


def wanted_paths(config: PPOConfig) -> frozenset[FastPath]:
    disabled = set(map(FastPath, config.disabled_fast_paths))
    return frozenset(FastPath) - disabled if config.fast_paths else frozenset()


def probed_scorer(
    config: PPOConfig, model: PreTrainedModelWrapper, ref_model: nn.Module, device: torch.device
) -> Scorer:
    """A scorer with every wanted fast path that these models pass."""
    wanted = wanted_paths(config)
    policy, reference = model.pretrained_model, language_model(ref_model)
    trunk = Trunk.find(policy) if FastPath.FROZEN_TRUNK in wanted else None
    policy_reader = _probed_reader(policy, wanted, trunk)
    trunk = policy_reader.trunk
    is_shared = trunk is not None and trunk.parameters <= set(reference.parameters())
    reference_trunk = Trunk.of(reference, trunk.depth) if trunk and is_shared else None
    reference_reader = _probed_reader(reference, wanted, reference_trunk)
    budget = _CPU_TOKEN_BUDGET if device.type == "cpu" else _ACCELERATOR_TOKEN_BUDGET
    return Scorer(policy_reader, model.v_head, reference_reader, config.token_budget or budget)


def _probed_reader(model: Any, wanted: frozenset[FastPath], trunk: Trunk | None) -> Reader:
    if not wanted:
        return Reader(model)
    probe = Probe(model)
    return with_sampling_paths(probe.reader(model, wanted, trunk), probe, wanted)


def default_optimizer(config: PPOConfig, model: nn.Module) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad]
    fused = can_fuse(config, trained) or None
    return torch.optim.Adam(trained, lr=config.learning_rate, fused=fused)


def can_fuse(config: PPOConfig, parameters: list[nn.Parameter]) -> bool:
    is_supported = all(p.device.type in _FUSED_ADAM_DEVICES for p in parameters)
    return is_supported and FastPath.FUSED_OPTIMIZER in wanted_paths(config)


def check_optimizer(optimizer: Any, lr_scheduler: Any, model: PreTrainedModelWrapper) -> None:
    if lr_scheduler is not None:
        if not callable(getattr(lr_scheduler, "step", None)):
            raise InputError(f"lr_scheduler is a {type(lr_scheduler).__name__}, not a scheduler.")
        driven = getattr(lr_scheduler, "optimizer", optimizer)
        if optimizer is None or driven not in (optimizer, getattr(optimizer, "optimizer", None)):
            raise InputError(
                "lr_scheduler drives another optimizer than the trainer's. Pass the one that it "
                "was built on as optimizer."
            )
    if optimizer is None:
        return
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"optimizer is a {type(optimizer).__name__}. Give a torch optimizer that is built on "
            "model.parameters()."
        )
    held = {p for group in optimizer.param_groups for p in group["params"]}
    if not _trains_any(held, model.pretrained_model.parameters()):
        raise InputError(
            "optimizer holds no trainable weight of the policy. Build it on model.parameters(), "
            "after the model is wrapped."
        )
    if not _trains_any(held, model.v_head.parameters()):
        warn("optimizer does not train the value head. Build it on the wrapper's parameters().")


def _trains_any(held: set[Any], parameters: Iterable[nn.Parameter]) -> bool:
    return any(p.requires_grad and p in held for p in parameters)
