"""A critic with its own backbone: a separate model, or the policy with its top blocks copied."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ppotune.errors import InputError
from ppotune.models.model_utils import (
    LanguageModel,
    block_stacks,
    evaluating,
    input_device,
    parameters_below,
    vocabulary_size,
    without_peft,
)
from ppotune.models.multimodal import tower_parameters
from ppotune.models.value_head import ValueHead
from ppotune.models.wrappers import PreTrainedModelWrapper


@dataclass(frozen=True)
class Critic:
    """`head` reads the last hidden states of `body`."""

    body: LanguageModel
    head: ValueHead

    @classmethod
    def of(cls, model: Any, policy: PreTrainedModelWrapper) -> "Critic":
        """Split a value-head model or a classifier into backbone and head, without copying."""
        if isinstance(model, PreTrainedModelWrapper):
            critic = cls(model.pretrained_model, model.v_head)
        else:
            critic = _from_classifier(model)
        sizes = vocabulary_size(critic.body), vocabulary_size(policy.pretrained_model)
        is_encoder_decoder = bool(critic.body.config.is_encoder_decoder)
        if sizes[0] < sizes[1] or is_encoder_decoder != policy.is_encoder_decoder:
            raise InputError(
                f"value_model reads the policy's token ids, but {type(critic.body).__name__} knows "
                f"{sizes[0]} tokens and the policy {sizes[1]}. Give a model of the same kind, with "
                "the same tokenizer."
            )
        return critic


def _from_classifier(model: Any) -> Critic:
    base = without_peft(model)
    score = getattr(base, "score", None) if isinstance(base, PreTrainedModel) else None
    if score is None or base.config.num_labels != 1 or not _is_causal(base.base_model):
        raise InputError(
            f"value_model is a {type(model).__name__}, which gives no single value for each token "
            "from the tokens before it. Give an AutoModelForCausalLMWithValueHead, or a causal "
            "sequence classifier with one output, such as a reward model."
        )
    head = ValueHead(1, None, None, 0.0)
    head.summary = score
    return Critic(base.base_model, head)


@torch.no_grad()
def _is_causal(body: Any) -> bool:
    ids = torch.tensor([[1, 2], [1, 3]], device=input_device(body))
    with evaluating(body):
        first, second = body(input_ids=ids).last_hidden_state[:, 0]
    return torch.allclose(first, second, rtol=1e-3, atol=1e-5)


def with_own_top_blocks(policy: PreTrainedModelWrapper, count: int) -> PreTrainedModelWrapper:
    """A model that shares the policy's lower weights, and has trainable copies of the others."""
    model = policy.pretrained_model
    blocks = block_stacks(model)[-1]
    if count > len(blocks):
        raise InputError(f"num_value_layers is {count}, but the model has {len(blocks)} blocks.")
    shared = parameters_below(model, blocks, len(blocks) - count)
    shared.update(model.get_output_embeddings().parameters())
    stay_frozen = model.parameters() if policy.is_peft_model else tower_parameters(model)
    shared.update(p for p in stay_frozen if not p.requires_grad)
    memo: dict[int, Any] = {id(p): p for p in shared}
    branch = copy.deepcopy(policy, memo | {id(policy.training_notes): policy.training_notes})
    for parameter in own_parameters(branch, policy):
        parameter.requires_grad_(True)
    return branch


def own_parameters(model: nn.Module, other: nn.Module) -> list[nn.Parameter]:
    """The parameters of `model` that are not shared with `other`."""
    shared = set(other.parameters())
    return [p for p in model.parameters() if p not in shared]
