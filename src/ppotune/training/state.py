"""What a checkpoint holds of the weights, the optimizer and the random states."""

import random
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppotune.distributed.backend import Backend
from ppotune.errors import InputError
from ppotune.training.checkpoint import Checkpoint


def capture(backend: Backend, scheduler: Any, shared: dict[str, Any], extra: Any) -> Checkpoint:
    """`shared` is the same on all ranks, and `extra` this rank's own."""
    backend.settle()
    own = {"make": _make(backend, scheduler), "random": random_states(), "extra": extra}
    (own if backend.shards_optimizer else shared)["optimizer"] = backend.optimizer_state()
    weights = _weights_to_store(backend)
    if backend.shards_weights:
        own["shards"], weights = {name: w.to("cpu", copy=True) for name, w in weights.items()}, {}
    return Checkpoint(weights, shared, own)


def check_fit(backend: Backend, scheduler: Any, checkpoint: Checkpoint) -> None:
    saved = dict(checkpoint.own["make"])
    backend.config.check_kl_coef(checkpoint.state["kl_coef"], "The checkpoint's KL coefficient")
    if backend.learner.reference is None:
        shapes = saved["trained weights"].items()
        saved["trained weights"] = {n: s for n, s in shapes if not n.startswith("reference.")}
    for aspect, own in _make(backend, scheduler).items():
        is_widened = aspect == "frozen weights" and saved[aspect] != own
        if saved[aspect] != (_frozen_checksum(backend, widened=True) if is_widened else own):
            raise InputError(
                f"The checkpoint and this trainer differ in their {aspect}. Build the trainer as "
                "the one that saved it was built, from the same starting model."
            )


def restore(backend: Backend, checkpoint: Checkpoint) -> None:
    state = checkpoint.state | checkpoint.own
    backend.settle()
    saved = state.get("shards", checkpoint.weights)
    for name, weight in _weights_to_store(backend).items():
        weight.copy_(saved[name])
    backend.load_optimizer_state(state["optimizer"])
    set_random_states(state["random"])


def _make(backend: Backend, scheduler: Any) -> dict[str, Any]:
    """What must be the same in a trainer that loads the checkpoint."""
    weights, optimizer = _weights_to_store(backend), backend.bare_optimizer
    return {
        "sharding": backend.name,
        "trained weights": {name: list(weight.shape) for name, weight in weights.items()},
        "frozen weights": _frozen_checksum(backend),
        "optimizer": [
            type(optimizer).__name__,
            *(len(g["params"]) for g in optimizer.param_groups),
        ],
        "scheduler": type(scheduler).__name__,
    }


def _weights_to_store(backend: Backend) -> dict[str, Tensor]:
    """What trains, and what the reference has of its own."""
    return {
        name: backend.local_part(p)
        for name, p in backend.learner.named_parameters()
        if (_is_plain(p) if name.startswith("reference.") else p.requires_grad)
    }


def _is_plain(parameter: Tensor) -> bool:
    """Quantised and offloaded weights come back from their source, not from a checkpoint."""
    return parameter.is_floating_point() and not parameter.is_meta


def _frozen_checksum(backend: Backend, *, widened: bool = False) -> int:
    """Stands for the frozen weights, which are too large to store again and again.

    ppotune 0.1 `widened` those of a quantised model to fp32, all but the 4-bit layers' own.
    """
    layers = (m for m in backend.learner.policy.modules() if type(m).__name__ == "Linear4bit")
    narrow = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
    checksum = 0
    for parameter in backend.learner.policy.parameters():
        if not parameter.requires_grad and _is_plain(parameter):
            part = backend.local_part(parameter).cpu().reshape(-1)
            data = (
                (part.float() if widened and parameter not in narrow else part)
                .view(torch.uint8)
                .numpy()
            )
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
