"""Chooses a model's fast paths: inspects the model, then tests them against its plain forward."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from torch import nn

from ppotune.devices import Hardware, is_out_of_memory
from ppotune.engine_config import FastPath
from ppotune.errors import warn
from ppotune.forward import cpu
from ppotune.forward.attention import KEYWORD, AttentionLayer, Survey
from ppotune.forward.head import ChunkedHead
from ppotune.forward.lora import plain_adapter
from ppotune.forward.mixers import Mixer, find_mixers, rerouted
from ppotune.forward.packing import Layout
from ppotune.forward.patches import feed_forward_of, nonzero_adapters
from ppotune.forward.probe import Probe, probe_rows
from ppotune.forward.runner import ModelRunner
from ppotune.forward.trunk import Trunk
from ppotune.models.model_utils import (
    LanguageModel,
    block_stacks,
    decoder_start,
    dummy_forward,
    forward_arguments,
    text_config,
    without_peft,
)

logger = logging.getLogger(__name__)
Paths = frozenset[FastPath]
Reasons = dict[FastPath, str]
"""For each fast path that is off, the reason."""

_NEEDS = {
    FastPath.FLASH_ATTENTION: FastPath.PACKING,
    FastPath.KEPT_PREFIX: FastPath.DECODE_LOOP,
    FastPath.SAMPLE_REUSE: FastPath.DECODE_LOOP,
    FastPath.DECODE_KERNEL: FastPath.DECODE_LOOP,
    FastPath.CUDA_GRAPHS: FastPath.DECODE_KERNEL,
}
_HONOURED = {KEYWORD, "scaling", "sliding_window", "softcap", "s_aux"}
# Safe to ignore: arguments that a model passes to every layer, and a causal layer's own flag.
_IRRELEVANT = {"position_ids", "cache_position", "return_dict", "output_hidden_states", "is_causal"}


def choose_runner(
    plain: ModelRunner, wanted: Paths, trunk: Trunk | None, *, is_sharded: bool, trains: bool
) -> ModelRunner:
    """A runner with each wanted path that applies to this model and passes its probe."""
    if not wanted:
        return plain
    layers, mixers, no_attention = _survey(plain)
    limit = _length_limit(plain.model, layers)

    def runner(paths: Paths) -> ModelRunner:
        own_trunk = trunk if FastPath.FROZEN_TRUNK in paths else None
        return replace(
            plain, paths=paths, trunk=own_trunk, layers=layers, mixers=mixers, length_limit=limit
        )

    model, adapter = plain.model, _adapter_obstacle(plain.model)
    on_cpu = Hardware.of(plain.device).is_cpu
    obstacles = {
        FastPath.BATCHING: None,
        FastPath.PACKING: "a state would pass from row to row" if mixers else no_attention,
        FastPath.FLASH_ATTENTION: _flash_obstacle(plain.device, layers),
        FastPath.RESPONSE_HEAD: adapter,
        FastPath.CHUNKED_HEAD: _head_obstacle(plain) if FastPath.CHUNKED_HEAD in wanted else None,
        FastPath.LEAN_LAST_BLOCK: adapter or _lean_obstacle(plain),
        FastPath.CPU_MATMUL: None if cpu.is_available(model) else "the model is on no x86 CPU",
        FastPath.IN_PLACE_GRADIENTS: None if on_cpu else "an accelerator reuses its memory anyway",
        FastPath.FUSED_ACTIVATIONS: None,
        FastPath.RECOMPUTED_ACTIVATIONS: None if on_cpu else "it is meant for a CPU",
        FastPath.FUSED_ADAPTERS: _lora_obstacle(plain),
        FastPath.FROZEN_TRUNK: None if trunk else "no lower blocks are frozen",
    }
    # Only their distributed back end can edit sharded weights or compute their gradients.
    with nonzero_adapters([] if is_sharded else [model]):
        probe = Probe(plain, probe_rows(model, limit), with_gradient=trains and not is_sharded)
        paths, reasons = choose(obstacles, wanted, frozenset(), lambda p: probe.fault(runner(p)))
    return replace(runner(paths), reasons=reasons)


def choose(
    obstacles: Mapping[FastPath, str | None],
    wanted: Paths,
    given: Paths,
    fault_of: Callable[[Paths], str | None],
) -> tuple[Paths, Reasons]:
    """Add to the `given` paths each wanted one that has no obstacle and shows no fault.

    All are tried at once, and one by one only if that fails.
    """

    def added(has_fault: Callable[[FastPath, Paths], str | None]) -> tuple[Paths, Reasons]:
        paths, reasons = given, {}
        for path in filter(wanted.__contains__, obstacles):
            is_met = path not in _NEEDS or _NEEDS[path] in paths
            reason = obstacles[path] if is_met else f"it needs {_NEEDS[path]}"
            if reason := reason or has_fault(path, paths | {path}):
                reasons[path] = reason
            else:
                paths |= {path}
        return paths, reasons

    def tried(paths: Paths) -> str | None:
        try:
            return fault_of(paths)
        except Exception as failure:
            # A model may refuse unfamiliar inputs in any way at all.
            if is_out_of_memory(failure):
                raise
            return f"it raised {type(failure).__name__}: {str(failure).strip()[:300]}"

    def warned(path: FastPath, paths: Paths) -> str | None:
        if fault := tried(paths):
            warn(
                f"The fast path {path} should suit this model, but failed its probe: {fault}. "
                f'Results stay right without it. To skip the probe, add "{path}" to '
                "disabled_fast_paths."
            )
        return fault

    paths, reasons = added(lambda *_: None)
    if paths != given and tried(paths):
        paths, reasons = added(warned)
    for path, reason in reasons.items():
        logger.info("The fast path %s is off: %s.", path, reason)
    return paths, reasons


def _survey(plain: ModelRunner) -> tuple[list[AttentionLayer], list[Mixer], str | None]:
    """The model's attention layers and mixers, or why our attention cannot stand in for theirs."""
    model = plain.model
    if decoder_start(model) is not None:
        return [], [], "the model has an encoder"
    if obstacle := _adapter_obstacle(model):
        return [], [], obstacle
    if "position_ids" not in forward_arguments(model):
        return [], [], "the model takes no position_ids"
    survey, tokens = Survey(), torch.arange(2, device=plain.device)
    try:
        mixers, expected = find_mixers(model)
        with torch.no_grad(), plain.active(), rerouted(mixers, Mixer.survey):
            plain.run(Layout.one_sequence(tokens, tokens, survey, None))
    except Exception as failure:
        if is_out_of_memory(failure):
            raise
        mixers, expected = [], 0
    modules = {layer.module for layer in survey.layers}
    if not 0 < len(modules) == len(survey.layers) == expected or not all(m.empty for m in mixers):
        return [], [], "not every block goes through transformers' attention interface or its cache"
    for keywords in survey.keywords:
        for name in keywords.keys() - _HONOURED - _IRRELEVANT:
            if isinstance(keywords[name], torch.Tensor) or keywords[name]:
                return [], [], f"its attention takes {name}, which ours does not"
    return survey.layers, mixers, None


def _adapter_obstacle(model: LanguageModel) -> str | None:
    """Rules out adapters that depend on a token's index in the input, which packing changes."""
    for config in model.peft_config.values() if isinstance(model, PeftModel) else ():
        if config.is_prompt_learning or config.is_adaption_prompt:
            return "the adapter adds virtual tokens"
        if getattr(config, "alora_invocation_tokens", None):
            return "the adapter starts at its invocation tokens"
    return None


def _lora_obstacle(plain: ModelRunner) -> str | None:
    if not any(map(plain_adapter, plain.model.modules())):
        return "the model has no plain LoRA layer"
    is_one_dtype = plain.autocast or {p.dtype for p in plain.model.parameters()} == {torch.float32}
    return None if is_one_dtype else "it needs autocast, or all weights in fp32"


def _length_limit(model: LanguageModel, layers: Iterable[AttentionLayer]) -> int | None:
    config = text_config(model)
    limits = [getattr(config, "attention_chunk_size", None)]
    if not any(layer.options.window for layer in layers):
        # A window that is not passed to the attention function exists only in transformers' mask.
        limits.append(getattr(config, "sliding_window", None) if layers else None)
    if getattr(config, "attn_temperature_tuning", False):
        # Llama 4 scales queries by their index in the input, not by position_ids.
        limits.append(config.floor_scale - 1)
    ropes: Any = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes, *(value for value in ropes.values() if isinstance(value, dict))]:
        # These RoPE types rescale every token once the longest row of a pass exceeds the limit.
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            limits.append(rope.get("original_max_position_embeddings"))
    return min(filter(None, limits), default=None)


def _flash_obstacle(device: torch.device, layers: Iterable[AttentionLayer]) -> str | None:
    if not Hardware.of(device).has_bf16:
        return "it needs an NVIDIA GPU from Ampere on"
    for layer in layers:
        if layer.dtype not in (torch.bfloat16, torch.float16):
            return "the model computes in fp32"
        if layer.options.softcap:
            return "torch's flash attention has no soft cap"
        if layer.key_size != layer.value_size or layer.key_size % 8 or layer.key_size > 256:
            return "torch's flash attention does not take heads of this size"
    return None


def _lean_obstacle(plain: ModelRunner) -> str | None:
    blocks, outputs = block_stacks(plain.model)[-1], []
    if len(blocks) and (part := feed_forward_of(blocks[-1])) is not None:
        with plain.active(), part.register_forward_hook(lambda *call: outputs.append(call[-1])):
            dummy_forward(plain.model)
    is_plain = outputs and isinstance(outputs[0], torch.Tensor)
    return None if is_plain else "the last block has no plain feed-forward module"


def _head_obstacle(plain: ModelRunner) -> str | None:
    layer = without_peft(plain.model).get_output_embeddings()
    if type(layer) is not nn.Linear:
        return f"the output head is a {type(layer).__name__}"
    if layer.weight.is_meta:
        return "the output head is offloaded"
    # Ordinary logits are too small to reveal a cap, so replace the head's output with large values.
    planted: list[torch.Tensor] = []

    def plant(_: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        planted.append(torch.linspace(-200, 200, output.shape[-1]).to(output).expand_as(output))
        return planted[0].clone()

    with plain.active(), layer.register_forward_hook(plant):
        logits = dummy_forward(plain.model).logits.float()
    ours = ChunkedHead.of(plain.model).finish(planted[0]).to(logits) if planted else None
    if ours is None or not torch.allclose(ours, logits, rtol=2e-2, atol=1e-3):
        return "the model transforms its logits in a way of its own"
    return None
