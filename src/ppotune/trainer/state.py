"""What a checkpoint holds of a trainer. This is the one friend of `PPOTrainer`'s private parts."""

import random
import zlib
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppotune.algorithm.scores import RunningMoments
from ppotune.errors import InputError
from ppotune.trainer.checkpoint import Checkpoint


def capture(trainer: Any, extra: Any) -> Checkpoint:
    state = {name: part.state_dict() for name, part in _stateful_parts(trainer).items()} | {
        "make": _make(trainer),
        "kl_coef": float(trainer.kl_ctl.value),
        "moments": asdict(trainer._estimator.moments),
        "shuffler": trainer._updater.shuffler.get_state(),
        "random": random_states(),
        "steps": trainer._steps,
        "log_entries": trainer._tracking.entries,
        "best_score": trainer._publisher.best_score,
        "results": trainer.model.training_notes.results,
        "extra": extra,
    }
    return Checkpoint(_weights_to_store(trainer.model, trainer.ref_model), state)


def restore(trainer: Any, checkpoint: Checkpoint) -> Any:
    """Changes nothing unless the checkpoint fits."""
    state = checkpoint.state
    for aspect, own in _make(trainer).items():
        if state["make"][aspect] != own:
            raise InputError(
                f"The checkpoint and this trainer differ in their {aspect}. Build the trainer as "
                "the one that saved it was built, from the same starting model."
            )
    with torch.no_grad():
        for name, weight in _weights_to_store(trainer.model, trainer.ref_model).items():
            weight.copy_(checkpoint.weights[name])
    for name, part in _stateful_parts(trainer).items():
        if name in state:
            part.load_state_dict(state[name])
    trainer.kl_ctl.value = state["kl_coef"]
    trainer._estimator.moments = RunningMoments(**state["moments"])
    trainer._updater.shuffler.set_state(state["shuffler"])
    trainer._steps, trainer._tracking.entries = state["steps"], state["log_entries"]
    trainer._publisher.best_score = state["best_score"]
    trainer.model.training_notes.results = state["results"]
    trainer._memory.note_training()
    set_random_states(state["random"])
    return state["extra"]


def _stateful_parts(trainer: Any) -> dict[str, Any]:
    parts = {
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "loader": trainer.dataloader,
        "scaler": trainer.accelerator.scaler,
    }
    return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}


def _make(trainer: Any) -> dict[str, Any]:
    """What must be the same in a trainer that loads the checkpoint."""
    weights = _weights_to_store(trainer.model, trainer.ref_model)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    return {
        "trained weights": {name: list(weight.shape) for name, weight in weights.items()},
        "frozen weights": _frozen_checksum(trainer.model),
        "optimizer": [
            type(optimizer).__name__,
            *(len(g["params"]) for g in optimizer.param_groups),
        ],
        "scheduler": type(trainer.lr_scheduler).__name__,
    }


def _weights_to_store(model: nn.Module, reference: nn.Module) -> dict[str, Tensor]:
    """What trains in the policy, and what the reference has of its own."""
    shared = set(model.parameters())
    own = {f"reference.{n}": p for n, p in reference.named_parameters() if p not in shared}
    trained = {f"policy.{n}": p for n, p in model.named_parameters() if p.requires_grad}
    return trained | {name: p for name, p in own.items() if _is_plain(p)}


def _is_plain(parameter: Tensor) -> bool:
    """Quantised and offloaded weights come back from their source, not from a checkpoint."""
    return parameter.is_floating_point() and not parameter.is_meta


def _frozen_checksum(model: nn.Module) -> int:
    """Stands for the frozen weights, which are too large to store again and again."""
    checksum = 0
    for parameter in model.parameters():
        if not parameter.requires_grad and _is_plain(parameter):
            data = parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy()
            checksum = zlib.crc32(data.data, checksum)
    return checksum


def random_states() -> dict[str, Any]:
    _, keys, *rest = np.random.get_state()
    states = {
        "python": random.getstate(),
        "numpy": (np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device := torch.accelerator.current_accelerator(check_available=True):
        states[device.type] = torch.get_device_module(device).get_rng_state()
    return states


def set_random_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    keys, position, has_spare, spare = states["numpy"]
    np.random.set_state(("MT19937", keys, position, has_spare, spare))
    torch.set_rng_state(states["cpu"])
    device = torch.accelerator.current_accelerator(check_available=True)
    if device and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type])
