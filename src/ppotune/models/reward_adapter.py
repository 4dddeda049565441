"""A reward model that is a second adapter on the policy's own base model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel, set_peft_model_state_dict
from torch import Tensor, nn

from ppotune.errors import InputError
from ppotune.models.model_utils import LanguageModel, evaluating, input_device, last_hidden_state
from ppotune.models.source import Source


def attach_reward_adapter(model: LanguageModel, source: Source, name: str) -> nn.Linear:
    """Add a sequence-classification adapter, frozen and inactive, and return its score layer."""
    if not isinstance(model, PeftModel):
        raise InputError(
            "reward_adapter needs a base model that does not train. Give a peft_config too."
        )
    if name in model.peft_config:
        raise InputError(f"The model has an adapter {name} already. Change reward_adapter_name.")
    config, weights = source.adapter_config(), source.adapter_weights()
    head = {key.rpartition(".")[2]: weights.pop(key) for key in list(weights) if ".score." in key}
    if "weight" not in head:
        raise InputError(
            f"The adapter {source.name} has no score layer. Give one that was trained with "
            'task_type="SEQ_CLS".'
        )
    saved_whole = getattr(config, "modules_to_save", None) or ()
    kept = [module for module in saved_whole if module not in ("score", "classifier")]
    vars(config).update(modules_to_save=kept or None, task_type=None)
    with _restoring(model):
        model.add_adapter(name, config)
        result: Any = set_peft_model_state_dict(model, weights, name)
    if unused := result.unexpected_keys:
        raise InputError(
            f"The adapter {source.name} is for another model: {unused[0]} has no place."
        )
    labels, width = head["weight"].shape
    score = nn.Linear(width, labels, bias="bias" in head, device=input_device(model))
    score.load_state_dict(head)
    return score.requires_grad_(False)


@torch.no_grad()
def reward_scores(model: PeftModel, name: str, score: nn.Linear, /, **inputs: Any) -> Tensor:
    with _restoring(model), evaluating(model):
        model.set_adapter(name)
        output = model(**inputs, output_hidden_states=True, return_dict=True)
    scores: Tensor = score(last_hidden_state(output).to(score.weight))
    return scores


@contextmanager
def _restoring(model: PeftModel) -> Iterator[None]:
    """Restore the active adapter and `requires_grad`: PEFT unfreezes any adapter it activates."""
    active, trained = model.active_adapter, {p for p in model.parameters() if p.requires_grad}
    try:
        yield
    finally:
        model.set_adapter(active)
        for parameter in model.parameters():
            parameter.requires_grad_(parameter in trained)
