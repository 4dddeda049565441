"""Gets the caller's models ready for training, or says why they cannot train."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ppotune.distributed.backend import Backend, Learner
from ppotune.distributed.runtime import Runtime
from ppotune.engine_config import EngineConfig, FastPath
from ppotune.errors import InputError, warn
from ppotune.forward.choice import choose_runner
from ppotune.forward.compiler import Compiler
from ppotune.forward.probe import require_gradients
from ppotune.forward.runner import ModelRunner
from ppotune.forward.trunk import Trunk
from ppotune.models.critic import Critic, own_parameters, with_own_top_blocks
from ppotune.models.model_utils import (
    LanguageModel,
    decoder_start,
    input_device,
    is_sharded,
    output_size,
    without_peft,
)
from ppotune.models.precision import (
    keep_differentiable,
)
from ppotune.models.reference import freeze_lower_layers, frozen_copy, has_same_weights
from ppotune.models.residual_init import unrepeatable_init
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model, wrapper_for
from ppotune.training.budget import Budget
from ppotune.training.models import Models
from ppotune.training.precision import (
    choose_precision,
    computes_in_fp16,
    convert_weights,
    shares_weights,
)
from ppotune.training.router_loss import check_routers, router_coef


def checked_policy(
    config: EngineConfig, model: Any, ref_model: Any, value_model: Any
) -> PreTrainedModelWrapper:
    """The policy with its value head, once the settings and all models are known to fit."""
    if ref_model is not None and not config.kl.has_reference:
        raise InputError("ref_model would lie idle. Leave it out, or set use_reference=True.")
    policy = _as_policy(model, config, value_model)
    _check_models(policy, ref_model, value_model)
    _check_value_model(value_model, config, policy, ref_model)
    check_routers(config.loss, policy.pretrained_model)
    return policy


def mention_dropout(model: PreTrainedModelWrapper) -> None:
    """Not a warning, since nearly every script that has an adapter sets it."""
    adapter = vars(model.pretrained_model.active_peft_config) if model.is_peft_model else {}
    for name in (name for name, value in adapter.items() if name.endswith("dropout") and value):
        logging.getLogger(__name__).warning(
            "%s has no effect: dropout is off, since the update must see the policy that sampled.",
            name,
        )


def _as_policy(model: Any, config: EngineConfig, value_model: Any) -> PreTrainedModelWrapper:
    """Wrap a plain model, provided that the policy's own value head would be unused."""
    if isinstance(model, PreTrainedModelWrapper):
        return model
    needs_head = config.critic and value_model is None and not config.critic.own_layers
    if needs_head or not isinstance(without_peft(model), PreTrainedModel):
        raise InputError(
            f"model is a {type(model).__name__}, which has no value head. Wrap it: "
            "AutoModelForCausalLMWithValueHead.from_pretrained(model). A plain model suits an "
            'advantage_estimator without a critic, such as "grpo".'
        )
    return wrapper_for(is_encoder_decoder=model.config.is_encoder_decoder)(model)


def _check_value_model(
    value_model: Any, config: EngineConfig, model: PreTrainedModelWrapper, ref_model: Any
) -> None:
    if value_model is None:
        return
    if not config.critic or config.critic.own_layers:
        other = "num_value_layers" if config.critic else "an estimator without a critic"
        raise InputError(f"value_model cannot be used with {other}. Leave one of them out.")
    Critic.of(value_model, model)
    trained = {p for p in own_parameters(value_model, model) if p.requires_grad}
    if not trained:
        raise InputError("value_model has no weight of its own that trains. Load it separately.")
    if ref_model is not None and not trained.isdisjoint(ref_model.parameters()):
        raise InputError("value_model trains, so it cannot be the reference too. Load it twice.")


def _check_models(model: PreTrainedModelWrapper, ref_model: Any, value_model: Any) -> None:
    for each in (model, ref_model, value_model):
        if isinstance(each, nn.Module) and is_sharded(each):
            raise InputError(
                f"A {type(each).__name__} is sharded already, by FSDP2 or ZeRO stage 3. Load it "
                "again by name, with AutoModelForCausalLMWithValueHead.from_pretrained."
            )
    policy = model.pretrained_model
    if getattr(policy, "is_quantized", False) and not model.is_peft_model:
        raise InputError("Quantised weights cannot train. Pass a peft_config to from_pretrained.")
    if model.is_peft_model and not model.first_adapter:
        for init in filter(None, [unrepeatable_init(policy.active_peft_config)]):
            raise InputError(
                f'init_lora_weights="{init}" has changed the base in a way that loading the saved '
                'adapter could not repeat. Use "pissa", or give the plain model and peft_config to '
                "ppotune, which then saves an adapter for the unchanged base. To go on from a "
                "saved adapter, merge it first."
            )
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
    _require_fixed_reference(model, ref_model)


def _require_fixed_reference(model: nn.Module, ref_model: nn.Module) -> None:
    trained = {p for p in language_model(model).parameters() if p.requires_grad}
    if not trained.isdisjoint(ref_model.parameters()):
        raise InputError(
            "ref_model shares weights that train with the policy, so it would move too and KL "
            "would be wrong. Choose what trains first, then build the trainer with ref_model=None."
        )


def require_unchanged(config: EngineConfig, models: Models, learner: Learner) -> None:
    """Raise if something that the trainer was built around has changed since."""
    if learner.reference is not None:
        _require_fixed_reference(learner.policy, learner.reference)
    keep_differentiable(models.policy.model)
    if models.policy.trunk is not None and not models.policy.trunk.is_frozen():
        raise InputError(
            "Blocks that were frozen when the trainer was built now require gradients, and "
            "would get none. Choose what trains first, then build the trainer."
        )
    has_changed = {
        "whether advantage_estimator has a critic": bool(config.critic) != bool(models.value_head),
        "use_reference": config.kl.has_reference != bool(models.reference),
        "router_aux_loss_coef": router_coef(config.loss, models.policy.model) != models.router_coef,
    }
    for name in filter(has_changed.get, has_changed):
        raise InputError(f"Since the trainer was built, {name} has changed. Build a new trainer.")


def build_learner(
    config: EngineConfig,
    runtime: Runtime,
    model: PreTrainedModelWrapper,
    ref_model: nn.Module | None,
    value_model: nn.Module | None,
    num_shared_layers: int | None,
) -> Learner:
    """Freeze, upcast and place the models. Build the reference and the critic if needed."""
    runtime.place(model)
    if num_shared_layers is not None:
        freeze_lower_layers(model.pretrained_model, num_shared_layers)
        if not any(p.requires_grad for p in model.pretrained_model.parameters()):
            raise InputError(
                f"num_shared_layers={num_shared_layers} leaves nothing to train. Share fewer."
            )
        if ref_model is not None and not shares_weights(model, ref_model):
            warn(
                "num_shared_layers freezes the policy's lower blocks, but they are not shared with "
                "ref_model, so they are stored and run twice. Pass ref_model=None to share them."
            )
    keep_differentiable(model.pretrained_model)
    choose_precision(runtime, model)
    needs_copy = config.kl.has_reference and ref_model is None
    reference = frozen_copy(model, shares_memory=runtime.reads_shards) if needs_copy else ref_model
    if not runtime.keeps_master_weights:
        convert_weights(runtime, model, reference, value_model)
    if config.critic and config.critic.own_layers:
        value_model = with_own_top_blocks(model, config.critic.own_layers)
    for other in (reference, value_model):
        if other is not None:
            runtime.place(other)
            # The reference too, since another kernel's rounding would be taken for KL.
            keep_differentiable(language_model(other))
    if any(computes_in_fp16(each, runtime.autocast) for each in filter(None, (model, value_model))):
        runtime.scale_losses()
    return Learner(model, reference, value_model)


class ReferenceMatch:
    """Tells whether the policy still equals the reference. Once it does not, it never will."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._has_left = backend, False

    def holds(self) -> bool:
        """True also if there is no reference. Every rank must call it."""
        backend, learner = self._backend, self._backend.learner
        if learner.reference is not None and not self._has_left:
            policy, reference = map(language_model, (learner.policy, learner.reference))
            is_same = has_same_weights(policy, reference, backend.local_shard)
            self._has_left = not all(backend.comm.all_gather("comparing weights", is_same))
        return not self._has_left


def build_models(config: EngineConfig, backend: Backend, autocast: torch.dtype | None) -> Models:
    """A runner for each model, with every wanted fast path that it passes."""
    learner: Any = backend.learner
    wanted, compiler = config.performance.fast_paths - backend.unsupported_fast_paths, Compiler()
    model = learner.policy.pretrained_model
    fixed = language_model(learner.reference) if config.kl.has_reference else None
    if balancing := router_coef(config.loss, model):
        # The last block's router must see the prompt too.
        wanted -= {FastPath.LEAN_LAST_BLOCK}

    def runner(
        each: LanguageModel, trunk: Trunk | None, wanted: frozenset[FastPath]
    ) -> ModelRunner:
        is_beside = input_device(each).type == input_device(model).type
        plain = replace(ModelRunner.of(each, autocast if is_beside else None), compiler=compiler)
        trains = each is not fixed
        if trains and not backend.shards_weights:
            require_gradients(plain)
        with backend.reading([], whole=[]):
            return choose_runner(
                plain, wanted, trunk, is_sharded=backend.shards_weights, trains=trains
            )

    policy = runner(model, Trunk.find(model) if FastPath.FROZEN_TRUNK in wanted else None, wanted)

    def beside_the_policy(other: LanguageModel) -> ModelRunner:
        trunk = policy.trunk
        shares = trunk is not None and trunk.parameters <= set(other.parameters())
        own = Trunk.of(other, trunk.depth) if trunk and shares else None
        return runner(other, own, wanted - {FastPath.IN_PLACE_GRADIENTS})

    reference = None if fixed is None else beside_the_policy(fixed)
    head, critic = learner.policy.v_head if config.critic else None, None
    if learner.critic is not None:
        parts = Critic.of(learner.critic, learner.policy)
        head, critic = parts.head, beside_the_policy(parts.body)
    budget = Budget.of(config.performance, backend, [policy, *filter(None, [critic])])
    return Models(policy, reference, critic, head, budget, balancing)
