"""The memory that a run should take: arithmetic on the models' shapes, with no weight loaded."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers as hf
from peft import PeftModel

from ppotune.devices import Hardware, free_bytes
from ppotune.engine_config import FastPath
from ppotune.errors import InputError
from ppotune.forward.cpu import MOST_PACKED_WEIGHTS
from ppotune.forward.head import logits_per_chunk
from ppotune.run.check.shapes import Shape, Trainable, meta_model, meta_policy
from ppotune.run.policy import loading_options
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import build_settings
from ppotune.sampling.batching import CACHES_SHARE_OF_FREE_MEMORY
from ppotune.sampling.sampler import prompts_at_once
from ppotune.training.budget import ACTIVATIONS_SHARE_OF_FREE_MEMORY, CPU_TOKEN_BUDGET

Parts = dict[str, float]
"""Bytes, by what takes them."""

_USABLE_SHARE = 0.9
# What libraries load as a run goes on, and what the C allocator keeps.
_LATER_OVERHEAD = 0.2 * 2**30
_OPTIMIZER_BYTES = {"adam": 8, "adamw": 8, "adam_8bit": 2, "adamw_8bit": 2, "lion": 4, "sgd": 0}
# Those that leave the result alone come first.
_SAVINGS: list[dict[str, Any]] = [
    {"token_budget": 256},
    {"gradient_checkpointing": True},
    {"disabled_fast_paths": ["cpu_products"]},
    {"optimizer": "adam_8bit"},
    {"lora": True},
    {"num_layers_unfrozen": 2},
    {"init_kl_coef": 0},
    {"lora": True, "dtype": "bfloat16"},
    {"lora": True, "load_in_4bit": True},
]


class Lengths(NamedTuple):
    """In tokens."""

    mean_prompt: float = 1
    longest_prompt: int = 1
    response: int = 1


class Estimator:
    """For one rank that holds whole models. Build it before any of them is loaded."""

    def __init__(self, settings: RunSettings, device: torch.device) -> None:
        self._device, self._on_cpu = device, device.type == "cpu"
        self._in_use = psutil.Process().memory_info().rss if self._on_cpu else 0
        self.free = min([self._in_use + free_bytes(device), *_container_limits(device)])
        trust = {"trust_remote_code": settings.trust_remote_code}
        self._policy = Shape.of(str(settings.model), loading_options(settings))
        self._reference = Shape.of(settings.ref_model, trust) if settings.ref_model else None
        self._adapters: dict[bool, Trainable | None] = {}
        self._critic = Shape.of(settings.value_model, trust) if settings.value_model else None
        self._fixed: Parts = {}
        if settings.teacher_model:
            teacher = Shape.of(settings.teacher_model, trust)
            plain, quantised = _plain_and_quantised(settings, teacher)
            self._fixed["teacher"] = plain * self._size(settings, teacher) + quantised
        if settings.reward_model:
            model = meta_model(settings.reward_model, trust, hf.AutoModelForSequenceClassification)
            size = 4 if self._on_cpu else model.dtype.itemsize
            self._fixed["reward model"] = size * model.num_parameters()

    def fits(self, parts: Parts) -> bool:
        return sum(parts.values()) <= _USABLE_SHARE * self.free

    def models(self, settings: RunSettings) -> Parts:
        """What it takes to load the models and sample from them."""
        policy, adapter = self._policy, self.adapter(settings)
        (trained, _), size = self._trained(settings), self._size(settings, policy)
        # A model whose own weights train is upcast to fp32.
        is_upcast = size == 2 and not adapter
        is_fp32, is_halved = size == 4 or is_upcast, self._computes_in_half(settings)
        plain, quantised = _plain_and_quantised(settings, policy)
        weights = plain * (4 if is_fp32 else 2) + quantised
        weights += 4 * adapter.in_top(policy.blocks) if adapter else 0
        if self._reference is None:
            # It shares frozen weights, and stays in half precision only if there are none.
            reference = trained * (size if is_halved and trained == policy.parameters else 4)
            reference *= settings.has_reference
        else:
            count, reference = _plain_and_quantised(settings, self._reference)
            follows = is_upcast and (self._on_cpu or not is_halved)
            reference += count * (4 if follows else self._size(settings, self._reference))
        copy, paths = 0.0, settings.wanted_paths if is_fp32 else ()
        if self._on_cpu and FastPath.CPU_MATMUL in paths:
            copy = 4 * min(plain, MOST_PACKED_WEIGHTS)
        elif is_halved and FastPath.HALF_WEIGHTS in paths:
            # The sampler does without it if the update would be short of room.
            copy = 2 * plain * (4 * plain + 12 * trained + weights + reference <= self.free)
        return {
            "libraries": self._in_use + _LATER_OVERHEAD * self._on_cpu,
            "weights": weights,
            "critic": 4 * self._critics_own(settings)[0],
            "reference": reference,
            "copy for sampling": copy,
        } | self._fixed

    def peak(self, settings: RunSettings, lengths: Lengths, budget: int | None = None) -> Parts:
        """In the update or in sampling, whichever takes more. `budget` is the engine's."""
        policy, size = self._policy, 2 if self._computes_in_half(settings) else 4
        (trained, depth), (own, critic_depth) = self._trained(settings), self._critics_own(settings)
        state = _OPTIMIZER_BYTES[settings.optimizer] * (trained + own)
        lasting = self.models(settings) | {"optimizer": state}
        # A CPU's copy is freed before each update.
        copy = {name: lasting.pop(name) for name in ["copy for sampling"] if self._on_cpu}

        row, longest = lengths.mean_prompt + lengths.response, sum(lengths[1:])
        # A GPU's budget falls below a CPU's only if memory is short.
        budget = settings.token_budget or budget or CPU_TOKEN_BUDGET
        tokens = max(min(budget, settings.backward_batch_size * row), longest)
        trunks = (policy.block, depth), ((self._critic or policy).block, critic_depth)
        plain, checkpointed = (
            sum(shape.bytes_per_token(n, size, is_checkpointed=each) for shape, n in trunks if n)
            for each in (False, True)
        )
        left = self.free - sum(lasting.values()) - 4 * (trained + own)
        is_too_long = longest * plain > ACTIVATIONS_SHARE_OF_FREE_MEMORY * left
        is_checkpointed = settings.gradient_checkpointing or is_too_long
        activations = tokens * (checkpointed if is_checkpointed else plain)
        if size == 2 and not self.adapter(settings):
            # Autocast's copies of the weights are kept for the backward pass too.
            activations += 2 * (own + (0 if is_checkpointed else trained))
        logits = tokens * lengths.response / row * policy.vocabulary
        activations += 4 * min(logits, logits_per_chunk(self._device))
        update = {"gradients": 4 * (trained + own), "activations": activations}

        # The sampler runs fewer rows at once where their caches would not fit.
        rows, per_token = rows_at_once(settings, self._device), size * policy.cached
        cache = per_token * rows * (lengths.mean_prompt / settings.group_size + lengths.response)
        room = CACHES_SHARE_OF_FREE_MEMORY * (_USABLE_SHARE * self.free - sum(lasting.values()))
        states = rows * policy.state_bytes
        share = min(room / max(cache + states, 1), 1)
        sampling = copy | {
            "KV cache": max(share * cache, per_token * longest),
            "recurrent states": max(share * states, policy.state_bytes),
            "logits": 4 * 4.0 * rows * policy.vocabulary,
        }
        return lasting | max(update, sampling, key=lambda parts: sum(parts.values()))

    def savings(
        self, settings: RunSettings, lengths: Lengths
    ) -> Iterator[tuple[dict[str, Any], Parts]]:
        """Changes of settings with which the run fits, the fewest first, and none in excess."""
        found: list[dict[str, Any]] = []
        ways = [way for way in _SAVINGS if not (settings.ref_model and "init_kl_coef" in way)]
        if self.adapter(settings):
            ways = [rest for way in ways if (rest := {n: way[n] for n in way if n != "lora"})]
        for count in range(1, len(ways) + 1):
            for some in combinations(ways, count):
                change = {name: value for each in some for name, value in each.items()}
                if any(smaller.keys() <= change.keys() for smaller in found):
                    continue
                with suppress(InputError):
                    parts = self.peak(build_settings(settings.to_dict() | change), lengths)
                    if self.fits(parts):
                        found.append(change)
                        yield change, parts

    def adapter(self, settings: RunSettings) -> Trainable | None:
        # Of all that describes an adapter, a saving changes only this.
        if settings.lora not in self._adapters:
            model = meta_policy(settings)
            is_adapted = isinstance(model, PeftModel)
            self._adapters[settings.lora] = Trainable.of_adapter(model) if is_adapted else None
        return self._adapters[settings.lora]

    def _trained(self, settings: RunSettings) -> tuple[float, int]:
        """The policy's parameters that train, and the blocks that the backward pass reaches."""
        policy, top, adapter = self._policy, settings.num_layers_unfrozen, self.adapter(settings)
        if top is None and not adapter:
            return policy.parameters, policy.blocks
        blocks = policy.blocks if top is None else min(top, policy.blocks)
        return (adapter or policy.own).in_top(blocks), blocks

    def _critics_own(self, settings: RunSettings) -> tuple[float, int]:
        """The same for a critic that has blocks of its own."""
        if self._critic is not None:
            return self._critic.parameters, self._critic.blocks
        blocks = settings.num_value_layers
        return blocks * (self.adapter(settings) or self._policy.own).per_block, blocks

    def _size(self, settings: RunSettings, shape: Shape) -> int:
        """Bytes for each weight of the policy or the reference, as it is loaded."""
        dtype = settings.dtype or ("float32" if self._on_cpu else "auto")
        return 2 if (shape.is_half if dtype == "auto" else "16" in dtype) else 4

    def _computes_in_half(self, settings: RunSettings) -> bool:
        is_mixed = settings.accelerator_kwargs.get("mixed_precision") in ("bf16", "fp16")
        return is_mixed or (
            Hardware.of(self._device).is_cuda and self._size(settings, self._policy) == 2
        )


def _plain_and_quantised(settings: RunSettings, shape: Shape) -> tuple[float, float]:
    """The number of weights that are not quantised, and the bytes of those that are."""
    bits = 4 if settings.load_in_4bit else 8 if settings.load_in_8bit else shape.bits
    count = shape.blocks * shape.own.per_block if bits else 0
    # With their scales, they take about half a bit more.
    return shape.parameters - count, count * (bits + 0.5) / 8


def rows_at_once(settings: RunSettings, device: torch.device) -> int:
    """Of a batch, in whole groups. Sampling more than this takes longer in proportion."""
    groups = max(prompts_at_once(device) // settings.group_size, 1)
    return min(settings.batch_size, groups * settings.group_size)


def _container_limits(device: torch.device) -> Iterator[int]:
    """psutil reports the host's memory, of which a container may get less."""
    for name in ("memory.max", "memory/memory.limit_in_bytes") if device.type == "cpu" else ():
        with suppress(OSError, ValueError):
            yield int(Path("/sys/fs/cgroup", name).read_text())
