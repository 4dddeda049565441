"""What a checkpoint holds of the weights, the optimizer and the random states."""

import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppotune import upgrade
from ppotune.distributed import dtensors
from ppotune.distributed.backend import Backend
from ppotune.errors import InputError, warn
from ppotune.models.multimodal import towers
from ppotune.models.options import four_bit_options
from ppotune.training.checkpoint import Checkpoint

_OPTIMIZER = "optimizer."
_TOWER_HINT = ' If that had no vision tower, load this with model_class="causal_lm".'


def capture(
    backend: Backend, scheduler: Any, shared: dict[str, Any], extra: Any, *, is_whole: bool
) -> Checkpoint:
    """`shared` is the same on all ranks, and `extra` this rank's own."""
    backend.drop_gathered_weights()
    own = {"make": _signature(backend, scheduler), "random": random_states(), "extra": extra}
    weights = _weights_to_store(backend, with_reference=is_whole)
    if is_whole:
        optimizer = backend.optimizer_state()
        weights |= _take_shards_out(optimizer, backend) if backend.reshards_checkpoints else {}
        (own if backend.shards_optimizer else shared)["optimizer"] = optimizer
    else:
        own["reference"], shared["lacks_optimizer"] = _reference_checksum(backend), True
    if backend.shards_weights and not backend.reshards_checkpoints:
        own["shards"], weights = {name: w.to("cpu", copy=True) for name, w in weights.items()}, {}
    return Checkpoint(weights, shared, own, backend.comm.world_size)


def check_fit(backend: Backend, scheduler: Any, checkpoint: Checkpoint) -> None:
    """Every rank must call it."""
    # A rank that could not read the checkpoint says so here, before others wait for its weights.
    backend.comm.all_gather("reading a checkpoint", None)
    saved, processes = dict(checkpoint.own["make"]), backend.comm.world_size
    can_reshard = checkpoint.shards or backend.reshards_checkpoints
    if checkpoint.processes != processes and not can_reshard:
        raise InputError(
            f"The checkpoint was written by {checkpoint.processes} processes, and this launch has "
            f"{processes}. Resume with as many, or start a new run from a saved model."
        )
    backend.config.kl.check_coef(checkpoint.state["kl_coef"], "The checkpoint's KL coefficient")
    if backend.learner.reference is None:
        shapes = saved["trained weights"].items()
        saved["trained weights"] = {n: s for n, s in shapes if not n.startswith("reference.")}
    signature, policy = _signature(backend, scheduler), backend.learner.policy
    saved = upgrade.checkpoint_signature(saved, signature, policy, _raw_checksum(backend))
    if saved["quantisation"] and saved["quantisation"] != signature["quantisation"]:
        options = ", ".join(f"{name}={value!r}" for name, value in saved["quantisation"].items())
        raise InputError(
            "The checkpoint was trained on a base that is quantised differently from this one. "
            f"Load the model with load_in_4bit=True, {options}."
        )
    reference = checkpoint.own.get("reference")
    if reference is not None and reference != _reference_checksum(backend):
        raise InputError(
            "The checkpoint does not hold its reference, and this model is not the one that it "
            "started from. Give the starting model by name, or load it anew."
        )
    for aspect, own in signature.items():
        if saved[aspect] != own:
            hint = _TOWER_HINT if towers(policy.pretrained_model) else ""
            raise InputError(
                f"The checkpoint and this trainer differ in their {aspect}. Build the trainer as "
                f"the one that saved it was built, from the same starting model.{hint}"
            )


def restore(backend: Backend, checkpoint: Checkpoint) -> None:
    state, comm = checkpoint.state | checkpoint.own, backend.comm
    backend.drop_gathered_weights()
    optimizer = state.get("optimizer")
    weights = _weights_to_store(backend, with_reference=optimizer is not None)
    if checkpoint.shards and optimizer is None:
        dtensors.read(checkpoint.shards, weights)
    elif checkpoint.shards and optimizer is not None:
        # There may be no room for the present state beside the new one.
        backend.bare_optimizer.state.clear()
        dtensors.read(checkpoint.shards, weights | _put_tensors_in(optimizer, backend))
        backend.optimizer.load_state_dict(optimizer)
    else:
        for name, weight in weights.items():
            dtensors.fill(weight, state.get("shards", checkpoint.weights)[name])
        if optimizer is None:
            backend.refresh_master_weights()
        else:
            backend.load_optimizer_state(optimizer)
    # A rank that the checkpoint lacks keeps its own seed, or it would repeat another's samples.
    if comm.rank < checkpoint.processes:
        set_random_states(state["random"])
    if checkpoint.processes != comm.world_size and comm.is_main:
        warn(
            f"The checkpoint's {checkpoint.processes} processes are now {comm.world_size}. "
            "batch_size counts rows on each, so the joined batch changes with them."
        )


def _take_shards_out(optimizer: dict[str, Any], backend: Backend) -> dict[str, Tensor]:
    """Move the sharded tensors out of an optimizer's state dict, leaving their names in it."""
    parameters, tensors = backend.optimized_parameters, {}
    # Copy the inner dicts, which are the optimizer's live state.
    optimizer["state"] = {number: dict(entries) for number, entries in optimizer["state"].items()}
    for number, entries in optimizer["state"].items():
        for key in [key for key in entries if dtensors.is_sharded(entries[key])]:
            if entries[key].shape != parameters[number].shape:
                raise InputError(
                    f"The optimizer's {key} is not shaped like its parameter, so it cannot be "
                    "checkpointed under FSDP2. Use an optimizer such as AdamW."
                )
            name = f"{_OPTIMIZER}{number}.{key}"
            tensors[name], entries[key] = entries[key], name
    return tensors


def _put_tensors_in(optimizer: dict[str, Any], backend: Backend) -> dict[str, Tensor]:
    """Undo `_take_shards_out` with empty tensors, sharded as the parameters are now."""
    parameters, tensors = backend.optimized_parameters, {}
    for number, entries in optimizer["state"].items():
        for key, value in entries.items():
            if isinstance(value, str) and value.startswith(_OPTIMIZER):
                tensors[value] = entries[key] = torch.empty_like(parameters[number])
            elif isinstance(value, Tensor):
                entries[key] = value.clone()
    return tensors


def _signature(backend: Backend, scheduler: Any) -> dict[str, Any]:
    """What must be the same in a trainer that loads the checkpoint."""
    weights, optimizer = _weights_to_store(backend), backend.bare_optimizer
    group_sizes = [len(group["params"]) for group in optimizer.param_groups]
    return {
        "sharding": backend.name,
        "trained weights": {name: list(weight.shape) for name, weight in weights.items()},
        "frozen weights": _frozen_checksum(backend),
        "quantisation": four_bit_options(backend.learner.policy),
        "optimizer": [type(optimizer).__name__, *group_sizes],
        "scheduler": type(scheduler).__name__,
    }


def _weights_to_store(backend: Backend, *, with_reference: bool = True) -> dict[str, Tensor]:
    """The trainable weights, and the reference's weights that it does not share with the policy."""
    return {
        name: _as_stored(backend, p)
        for name, p in backend.learner.named_parameters()
        if (with_reference and _is_plain(p) if name.startswith("reference.") else p.requires_grad)
    }


def _as_stored(backend: Backend, parameter: Tensor) -> Tensor:
    return parameter.detach() if backend.reshards_checkpoints else backend.local_shard(parameter)


def _is_plain(parameter: Tensor) -> bool:
    """Quantised and offloaded weights come back from their source, not from a checkpoint."""
    return parameter.is_floating_point() and not parameter.is_meta


def _frozen_checksum(backend: Backend) -> int:
    """A checksum of the frozen weights, which are too large to store in every checkpoint.

    It covers their values in fp16, which no conversion for a particular GPU changes. A quantised
    layer converts its bias to whatever it computes in, so that is left out.
    """
    skipped = _of_layers(backend, "Linear4bit", "Linear8bitLt")
    return _crc(weight.half() for p, weight in _frozen_weights(backend) if p not in skipped)


def _reference_checksum(backend: Backend) -> int:
    stored = _weights_to_store(backend).items()
    return _crc(dtensors.whole(w).cpu().half() for n, w in stored if n.startswith("reference."))


def _raw_checksum(backend: Backend) -> Callable[[bool], int] | None:
    """See `upgrade.checkpoint_signature`."""
    policy: Any = backend.learner.policy
    is_quantized = getattr(policy.pretrained_model, "is_quantized", False)
    is_cast = backend.autocast == torch.float16 or (backend.autocast and is_quantized)
    if is_cast or policy.compute_dtype == torch.float32:
        return None
    kept = _of_layers(backend, "Linear4bit")
    return lambda in_fp32: _crc(
        weight.float() if in_fp32 and p not in kept else weight
        for p, weight in _frozen_weights(backend)
    )


def _of_layers(backend: Backend, *kinds: str) -> set[Tensor]:
    layers = (m for m in backend.learner.policy.modules() if type(m).__name__ in kinds)
    return {parameter for layer in layers for parameter in layer.parameters(recurse=False)}


def _frozen_weights(backend: Backend) -> Iterator[tuple[Tensor, Tensor]]:
    """Each frozen parameter, with its unsharded values on the CPU."""
    for parameter in backend.learner.policy.parameters():
        if not parameter.requires_grad and _is_plain(parameter):
            yield parameter, dtensors.whole(_as_stored(backend, parameter)).cpu()


def _crc(tensors: Iterable[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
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
