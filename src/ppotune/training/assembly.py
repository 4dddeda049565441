"""Gets the caller's models ready for training, or says why they cannot train."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ppotune.config import FastPath, PPOConfig
from ppotune.distributed.backend import Learner
from ppotune.distributed.runtime import Runtime
from ppotune.errors import InputError
from ppotune.forward.probe import Probe
from ppotune.forward.runner import ModelRunner
from ppotune.forward.scorer import Scorer
from ppotune.forward.trunk import Trunk
from ppotune.models.anatomy import (
    LanguageModel,
    decoder_start,
    is_sharded,
    output_size,
    without_peft,
)
from ppotune.models.critic import Critic, own_parameters, with_own_top_blocks
from ppotune.models.precision import trains_in_half_precision, widen_to_fp32
from ppotune.models.reference import create_reference_model, freeze_lower_layers
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model, wrapper_for
from ppotune.sampling.probe import with_sampling_paths

_CPU_TOKEN_BUDGET = 768
_ACCELERATOR_TOKEN_BUDGET = 4096


def as_policy(model: Any, config: PPOConfig, value_model: Any) -> PreTrainedModelWrapper:
    """A plain model is wrapped, where its own value head would lie idle anyway."""
    if isinstance(model, PreTrainedModelWrapper):
        return model
    needs_head = config.has_critic and value_model is None and not config.num_value_layers
    if needs_head or not isinstance(without_peft(model), PreTrainedModel):
        raise InputError(
            f"model is a {type(model).__name__}, which has no value head. Wrap it: "
            "AutoModelForCausalLMWithValueHead.from_pretrained(model). A plain model suits an "
            'advantage_estimator without a critic, such as "grpo".'
        )
    return wrapper_for(is_encoder_decoder=model.config.is_encoder_decoder)(model)


def check_value_model(
    value_model: Any, config: PPOConfig, model: PreTrainedModelWrapper, ref_model: Any
) -> None:
    if value_model is None:
        return
    if not config.has_critic or config.num_value_layers:
        other = "num_value_layers" if config.has_critic else "an estimator without a critic"
        raise InputError(f"value_model cannot be used with {other}. Leave one of them out.")
    Critic.of(value_model, model)
    trained = {p for p in own_parameters(value_model, model) if p.requires_grad}
    if not trained:
        raise InputError("value_model has no weight of its own that trains. Load it separately.")
    if ref_model is not None and not trained.isdisjoint(ref_model.parameters()):
        raise InputError("value_model trains, so it cannot be the reference too. Load it twice.")


def check_models(model: PreTrainedModelWrapper, ref_model: Any, value_model: Any) -> None:
    for each in (model, ref_model, value_model):
        if isinstance(each, nn.Module) and is_sharded(each):
            raise InputError(
                f"A {type(each).__name__} is sharded by ZeRO stage 3 already. Load it again by "
                "name, with AutoModelForCausalLMWithValueHead.from_pretrained."
            )
    policy = model.pretrained_model
    if getattr(policy, "is_quantized", False) and not model.is_peft_model:
        raise InputError("Quantised weights cannot train. Pass a peft_config to from_pretrained.")
    if not any(p.requires_grad for p in policy.parameters()):
        raise InputError(
            "Every weight of the policy is frozen, so only the value head would train. Load an "
            "adapter with is_trainable=True, or call requires_grad_(True) on what should train."
        )
    if any(p.requires_grad and p.is_meta for p in policy.parameters()):
        raise InputError(
            "The policy's device_map offloads weights that should train, and those would never "
            "change. Keep them on a device; only a reference may be offloaded."
        )
    if ref_model is None:
        return
    reference = language_model(ref_model)
    if not isinstance(without_peft(reference), PreTrainedModel):
        raise InputError(
            f"ref_model is a {type(ref_model).__name__}. Give a transformers language model, or "
            "None for a copy of the policy. The tokenizer is the fourth argument."
        )
    sizes = [output_size(each) for each in (policy, reference)]
    if sizes[0] != sizes[1] or (decoder_start(policy) is None) != (
        decoder_start(reference) is None
    ):
        raise InputError(
            f"ref_model does not match the policy: {type(reference).__name__} predicts {sizes[1]} "
            f"tokens and {type(policy).__name__} {sizes[0]}. Give a model of the same kind and "
            "vocabulary, or None for a copy of the policy."
        )
    require_fixed_reference(model, ref_model)


def require_fixed_reference(model: nn.Module, ref_model: nn.Module) -> None:
    trained = {p for p in language_model(model).parameters() if p.requires_grad}
    if not trained.isdisjoint(ref_model.parameters()):
        raise InputError(
            "ref_model shares weights that train with the policy, so it would move too and KL "
            "would be wrong. Choose what trains first, then build the trainer with ref_model=None."
        )


def require_unchanged(
    config: PPOConfig, scorer: Scorer, model: nn.Module, ref_model: nn.Module
) -> None:
    """Raise if something that the trainer was built around has changed since."""
    require_fixed_reference(model, ref_model)
    if scorer.policy.trunk is not None and not scorer.policy.trunk.is_frozen():
        raise InputError(
            "Blocks that were frozen when the trainer was built now require gradients, and "
            "would get none. Choose what trains first, then build the trainer."
        )
    if config.has_critic != (scorer.value_head is not None):
        raise InputError(
            "advantage_estimator has gained or lost its critic since the trainer was built. "
            "Build a new trainer."
        )


def assembled(
    config: PPOConfig,
    runtime: Runtime,
    model: PreTrainedModelWrapper,
    ref_model: nn.Module | None,
    value_model: nn.Module | None,
    num_shared_layers: int | None,
) -> Learner:
    """Freeze, widen and place the models as needed, and make those that were not given."""
    runtime.place(model)
    if num_shared_layers is not None:
        freeze_lower_layers(model.pretrained_model, num_shared_layers)
        if not any(p.requires_grad for p in model.pretrained_model.parameters()):
            raise InputError(
                f"num_shared_layers={num_shared_layers} leaves nothing to train. Share fewer."
            )
    if not runtime.keeps_master_weights:
        _widen(model, ref_model, value_model)
    reference = create_reference_model(model) if ref_model is None else ref_model
    if config.num_value_layers:
        value_model = with_own_top_blocks(model, config.num_value_layers)
    for other in (reference, value_model):
        if other is not None:
            runtime.place(other)
    return Learner(model, reference, value_model)


def _widen(model: nn.Module, ref_model: nn.Module | None, value_model: nn.Module | None) -> None:
    if trains_in_half_precision(model):
        widen_to_fp32(model)
        if ref_model is not None and not getattr(language_model(ref_model), "is_quantized", False):
            # Otherwise the two would round differently, and KL would not start at 0.
            widen_to_fp32(ref_model)
    if value_model is not None and trains_in_half_precision(value_model):
        widen_to_fp32(value_model)


def probed_scorer(config: PPOConfig, runtime: Runtime, learner: Any) -> Scorer:
    """A scorer with every wanted fast path that these models pass."""
    wanted = config.wanted_paths - runtime.barred_paths
    model = learner.policy.pretrained_model
    trunk = Trunk.find(model) if FastPath.FROZEN_TRUNK in wanted else None
    policy = _probed_reader(model, wanted, trunk)

    def beside_the_policy(other: LanguageModel, wanted: frozenset[FastPath]) -> ModelRunner:
        trunk = policy.trunk
        if trunk is None or not trunk.parameters <= set(other.parameters()):
            return _probed_reader(other, wanted, None)
        return _probed_reader(other, wanted, Trunk.of(other, trunk.depth))

    wanted -= {FastPath.IN_PLACE_GRADIENTS, FastPath.KEPT_PREFIX, FastPath.SAMPLE_REUSE}
    reference = beside_the_policy(language_model(learner.reference), wanted)
    head, critic = learner.policy.v_head if config.has_critic else None, None
    if learner.critic is not None:
        parts = Critic.of(learner.critic, learner.policy)
        head, critic = parts.head, beside_the_policy(parts.body, wanted - {FastPath.DECODE_LOOP})
    budget = _CPU_TOKEN_BUDGET if runtime.device.type == "cpu" else _ACCELERATOR_TOKEN_BUDGET
    return Scorer(policy, reference, head, critic, config.token_budget or budget)


def _probed_reader(model: Any, wanted: frozenset[FastPath], trunk: Trunk | None) -> ModelRunner:
    if not wanted:
        return ModelRunner(model)
    probe = Probe(model)
    return with_sampling_paths(probe.reader(model, wanted, trunk), probe, wanted)
