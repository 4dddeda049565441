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
from ppotune.training.checkpoint import Checkpoint


def capture(trainer: Any, extra: Any) -> Checkpoint:
    backend = trainer._backend
    backend.settle()
    state = {name: part.state_dict() for name, part in _stateful_parts(trainer).items()} | {
        "kl_coef": float(trainer.kl_ctl.value),
        "moments": asdict(trainer._estimator.moments),
        "shuffler": trainer._updater.shuffler.get_state(),
        "steps": trainer._steps,
        "log_entries": trainer._tracking.entries,
        "best_score": trainer._publisher.best_score,
        "results": trainer.model.training_notes.results,
    }
    own = {"make": _make(trainer), "random": random_states(), "extra": extra}
    (own if backend.shards_optimizer else state)["optimizer"] = backend.optimizer_state()
    weights = _weights_to_store(backend.learner)
    if backend.shards_weights:
        own["shards"], weights = {name: w.to("cpu", copy=True) for name, w in weights.items()}, {}
    return Checkpoint(weights, state, own)


def check_fit(trainer: Any, checkpoint: Checkpoint) -> None:
    for aspect, own in _make(trainer).items():
        saved = checkpoint.own["make"][aspect]
        if aspect == "frozen weights" and saved != own:
            own = _frozen_checksum(trainer.model, widened=True)
        if saved != own:
            raise InputError(
                f"The checkpoint and this trainer differ in their {aspect}. Build the trainer as "
                "the one that saved it was built, from the same starting model."
            )


def restore(trainer: Any, checkpoint: Checkpoint) -> Any:
    backend, state = trainer._backend, checkpoint.state | checkpoint.own
    backend.settle()
    saved = state.get("shards", checkpoint.weights)
    for name, weight in _weights_to_store(backend.learner).items():
        weight.copy_(saved[name])
    backend.load_optimizer_state(state["optimizer"])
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
        "scheduler": trainer.lr_scheduler,
        "loader": trainer.dataloader,
        "scaler": trainer.accelerator.scaler,
    }
    return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}


def _make(trainer: Any) -> dict[str, Any]:
    """What must be the same in a trainer that loads the checkpoint."""
    backend = trainer._backend
    weights, optimizer = _weights_to_store(backend.learner), backend.bare_optimizer
    return {
        "sharding": backend.name,
        "trained weights": {name: list(weight.shape) for name, weight in weights.items()},
        "frozen weights": _frozen_checksum(trainer.model),
        "optimizer": [
            type(optimizer).__name__,
            *(len(g["params"]) for g in optimizer.param_groups),
        ],
        "scheduler": type(trainer.lr_scheduler).__name__,
    }


def _weights_to_store(learner: nn.Module) -> dict[str, Tensor]:
    """What trains, and what the reference has of its own."""
    return {
        name: _held(p)
        for name, p in learner.named_parameters()
        if (_is_plain(p) if name.startswith("reference.") else p.requires_grad)
    }


def _held(parameter: Tensor) -> Tensor:
    """The part that this process holds."""
    part: Tensor = getattr(parameter, "ds_tensor", parameter)
    return part.detach()


def _is_plain(parameter: Tensor) -> bool:
    """Quantised and offloaded weights come back from their source, not from a checkpoint."""
    return parameter.is_floating_point() and not parameter.is_meta


def _frozen_checksum(model: nn.Module, widened: bool = False) -> int:
    """Stands for the frozen weights, which are too large to store again and again.

    ppotune 0.1 `widened` those of a quantised model to fp32, all but the 4-bit layers' own.
    """
    layers = (layer for layer in model.modules() if type(layer).__name__ == "Linear4bit")
    narrow = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
    checksum = 0
    for parameter in model.parameters():
        if not parameter.requires_grad and _is_plain(parameter):
            held = _held(parameter).cpu().reshape(-1)
            held = held.float() if widened and parameter not in narrow else held
            data = held.view(torch.uint8).numpy()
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
