"""The sizes of models and adapters, found from their configs, with no weight loaded."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from peft import get_peft_model

from ppotune.forward.mixers import find_mixers, rerouted
from ppotune.models.loading import base_class, explained_failures, model_config
from ppotune.models.model_utils import LanguageModel, block_stacks, text_config, vocabulary_size
from ppotune.models.multimodal import excluding, needs_multimodal_class, towers
from ppotune.models.source import Source
from ppotune.run.policy import explained_targets, loading_options, new_adapter
from ppotune.run.settings import RunSettings
from ppotune.training.budget import BlockShape


def meta_model(name: str, options: dict[str, Any], kind: Any = None) -> Any:
    """Built from its config alone. `kind` is an auto class, by default a language model's."""
    with explained_failures(f"the model {name}"):
        config = model_config(name, options)
        if kind is None and config.is_encoder_decoder:
            kind = hf.AutoModelForSeq2SeqLM
        elif kind is None:
            is_whole = needs_multimodal_class(config.to_dict(), options.get("model_class", ""))
            kind = hf.AutoModelForImageTextToText if is_whole else hf.AutoModelForCausalLM
        with torch.device("meta"):
            return kind.from_config(config, trust_remote_code=options["trust_remote_code"])


def meta_policy(settings: RunSettings) -> LanguageModel:
    """With the adapter that it was saved with, or else any that the settings add."""
    name, options = str(settings.model), loading_options(settings)
    model, source = meta_model(name, options), Source.of(name, options)
    if source.is_adapter() and towers(model):
        model = meta_model(name, options | {"model_class": base_class(source)})
    config = new_adapter(settings, settings.peft_config, is_seq2seq=model.config.is_encoder_decoder)
    if source.is_adapter():
        config = source.adapter_config()
        config.inference_mode = False
    elif config is not None and settings.model_class == "checkpoint" and not settings.train_vision:
        config = excluding(config, towers(model))
    if config is None:
        return model
    if isinstance(getattr(config, "init_lora_weights", None), str):
        # Those ways read the weights.
        config.init_lora_weights = True  # type: ignore[attr-defined]
    # Loading the model itself gives PEFT's warnings.
    with explained_targets(), warnings.catch_warnings(action="ignore"):
        return get_peft_model(model, config, low_cpu_mem_usage=True)


@dataclass(frozen=True)
class Trainable:
    """The parameters that can train, as counts."""

    per_block: float
    elsewhere: int
    """Those outside the blocks that still train when the lower blocks are frozen."""

    @classmethod
    def of_adapter(cls, model: LanguageModel) -> "Trainable":
        blocks = [block for stack in block_stacks(model) for block in stack]
        inside, whole = (
            sum(p.numel() for part in parts for p in part.parameters() if p.requires_grad)
            for parts in (blocks, [model])
        )
        return cls(inside / len(blocks), whole - inside)

    def in_top(self, blocks: int) -> float:
        return blocks * self.per_block + self.elsewhere


@dataclass(frozen=True)
class Shape:
    """Sizes, as counts of numbers."""

    parameters: int
    blocks: int
    own: Trainable
    """Above the blocks, this counts an output head that does not share the embeddings."""
    block: BlockShape
    vocabulary: int
    cached: int
    """The keys and values of one token."""
    state_bytes: int
    """Of the states that a hybrid's recurrent layers hold for one row."""
    is_half: bool
    bits: int
    """Of a checkpoint that is stored quantised, and otherwise 0."""

    @classmethod
    def of(cls, name: str, options: dict[str, Any]) -> "Shape":
        model = meta_model(name, options)
        config, head = text_config(model), model.get_output_embeddings().weight
        blocks = [block for stack in block_stacks(model) for block in stack]
        weights = [weight for block in blocks for weight in block.parameters()]
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        key_heads = getattr(config, "num_key_value_heads", 0) or heads
        attending, state_bytes = _hybrid_layers(model) or (len(blocks), 0)
        stored = getattr(model.config, "quantization_config", None) or {}
        return cls(
            parameters=model.num_parameters(),
            blocks=len(blocks),
            own=Trainable(
                sum(weight.numel() for weight in weights) / len(blocks),
                0 if head is model.get_input_embeddings().weight else head.numel(),
            ),
            block=BlockShape.of(model),
            vocabulary=vocabulary_size(model),
            cached=2 * attending * head_size * key_heads,
            state_bytes=state_bytes,
            is_half=model.dtype.itemsize == 2,
            bits=stored.get("bits", 4 if stored.get("load_in_4bit") else 8) if stored else 0,
        )


def _hybrid_layers(model: LanguageModel) -> tuple[int, int] | None:
    """A hybrid's number of attention layers, and the bytes of one row's states in its others."""
    verbosity = hf.logging.get_verbosity()
    # transformers would blame its fast kernels for not taking meta tensors.
    hf.logging.set_verbosity_error()
    try:
        mixers, attending = find_mixers(model)
        with torch.device("meta"), rerouted(mixers, lambda _, forward, hidden: forward(hidden)):
            for mixer in mixers:
                mixer.module(torch.zeros(1, 2, text_config(model).hidden_size, dtype=model.dtype))
    except Exception:
        # A layer's own code may need real tensors. Its keys and values then stand in for states.
        return None
    finally:
        hf.logging.set_verbosity(verbosity)
    layers: list[Any] = [mixer.cache.layers[mixer.module.layer_idx] for mixer in mixers]
    states = [
        x for each in layers for x in (*each.conv_states.values(), *each.recurrent_states.values())
    ]
    return (attending, sum(x.nbytes for x in states if x is not None)) if mixers else None
