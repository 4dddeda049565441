"""Stand-ins for what transformers and PEFT have removed, and old scripts still import."""

import sys
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from transformers.integrations import deepspeed

# Adam's bias correction has died away after this many steps.
_LATE_STEP = 1e7


class AdamW(torch.optim.AdamW):
    """torch's AdamW, with the arguments and defaults of the removed `transformers.AdamW`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
        if not correct_bias:
            self.register_step_pre_hook(_start_late)


def _start_late(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for p in group["params"]:
            if p.grad is not None and not optimizer.state[p]:
                moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[p] = moments | {"step": torch.tensor(_LATE_STEP)}


class AutoModelWithLMHead:
    @staticmethod
    def from_pretrained(name: Any, *args: Any, **options: Any) -> Any:
        config = options.get("config") or transformers.AutoConfig.from_pretrained(name, **options)
        kind: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            kind = transformers.AutoModelForMaskedLM
        return kind.from_pretrained(name, *args, **options)


def top_k_top_p_filtering(
    logits: Tensor,
    top_k: int = 0,
    top_p: float = 1.0,
    filter_value: float = -torch.inf,
    min_tokens_to_keep: int = 1,
) -> Any:
    warpers: list[Any] = [transformers.TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)]
    if top_k > 0:
        warpers.insert(0, transformers.TopKLogitsWarper(top_k, filter_value, min_tokens_to_keep))
    for warper in warpers:
        logits = warper(None, logits)
    return logits


def prepare_model_for_int8_training(
    model: Any,
    use_gradient_checkpointing: bool = True,
    *,
    output_embedding_layer_name: Any = None,
    layer_norm_names: Any = None,
    **options: Any,
) -> Any:
    """The layer names chose what stayed in fp32. They are ignored: PEFT now upcasts every layer."""
    return peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing, **options)


def restore() -> None:
    names = {
        "AdamW": AdamW,
        "AutoModelForVision2Seq": transformers.AutoModelForImageTextToText,
        "AutoModelWithLMHead": AutoModelWithLMHead,
        "BloomTokenizerFast": transformers.PreTrainedTokenizerFast,
        "LogitsWarper": transformers.LogitsProcessor,
        "MT5Tokenizer": transformers.T5Tokenizer,
        "MT5TokenizerFast": transformers.T5Tokenizer,
        "deepspeed": deepspeed,
        "is_torch_tpu_available": lambda check_device=True: transformers.is_torch_xla_available(),
        "top_k_top_p_filtering": top_k_top_p_filtering,
    }
    vars(transformers.optimization)["AdamW"] = AdamW
    # transformers replaces its own entry in sys.modules while it is imported.
    vars(sys.modules["transformers"]).update(names)
    sys.modules["transformers.deepspeed"] = deepspeed
    for module in (peft, peft.utils, peft.utils.other):
        vars(module)["prepare_model_for_int8_training"] = prepare_model_for_int8_training
