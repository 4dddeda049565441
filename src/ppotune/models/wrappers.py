"""A language model and its value head, as one module."""

import copy
import os
from typing import Any, ClassVar, Self

from peft import PeftConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from ppotune.errors import InputError, warn
from ppotune.models.anatomy import LanguageModel, hidden_size, input_device, without_peft
from ppotune.models.loading import load_model
from ppotune.models.saving import replacing_model, write_model
from ppotune.models.value_head import ValueHead


class PreTrainedModelWrapper(nn.Module):
    """What the value-head models have in common.

    Args:
        pretrained_model: A transformers model with an output head, or a PEFT model around one.
        summary_dropout_prob: Dropout before the value head, in training mode. PPO never uses it.
        v_head_init_strategy: `None` starts the value head at zero, `"normal"` at random.
        v_head_initializer_range: The deviation for `"normal"`.
    """

    transformers_parent_class: ClassVar[Any]
    is_encoder_decoder: ClassVar[bool]

    def __init__(
        self,
        pretrained_model: LanguageModel,
        *,
        summary_dropout_prob: float | None = 0.1,
        v_head_init_strategy: str | None = None,
        v_head_initializer_range: float = 0.2,
    ) -> None:
        super().__init__()
        self._check_kind(pretrained_model)
        self.pretrained_model = pretrained_model
        self.v_head = ValueHead(
            hidden_size(pretrained_model),
            summary_dropout_prob,
            v_head_init_strategy,
            v_head_initializer_range,
        ).to(input_device(pretrained_model))
        self.training = pretrained_model.training
        self.v_head.train(self.training)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str] | LanguageModel,
        *,
        peft_config: PeftConfig | None = None,
        is_trainable: bool = True,
        **options: Any,
    ) -> Self:
        """Load from a Hub name or a folder, or wrap a model object.

        Args:
            peft_config: Add this adapter, and train only it and the value head.
            is_trainable: Whether an adapter that is loaded from a folder goes on training.
            **options: The constructor's options, and those of transformers' `from_pretrained`.
                Without a `dtype`, a CPU loads fp32.
        """
        source = pretrained_model_name_or_path
        names = [key for key in options if key.startswith(("v_head_", "summary_dropout_"))]
        head_options = {key: options.pop(key) for key in names}
        if isinstance(source, str | os.PathLike):
            auto_class = cls.transformers_parent_class
            model, head = load_model(auto_class, source, options, is_trainable=is_trainable)
        elif options:
            raise InputError(
                f"{', '.join(options)} can only take effect while a model loads, and this one is "
                "loaded already. Give its name instead, or leave them out."
            )
        else:
            model, head = source, None
        cls._check_kind(model)
        wrapper = cls(_with_adapter(model, peft_config), **head_options)
        if head is not None:
            wrapper.v_head.restore(head)
        return wrapper

    @classmethod
    def _check_kind(cls, model: Any) -> None:
        base = without_peft(model)
        if not isinstance(base, PreTrainedModel) or base.get_output_embeddings() is None:
            raise InputError(
                f"{cls.__name__} needs a transformers model with a language-model head, but got "
                f"{type(base).__name__}. Use {cls.__name__}.from_pretrained(name)."
            )
        if bool(base.config.is_encoder_decoder) != cls.is_encoder_decoder:
            kind = "Seq2SeqLM" if base.config.is_encoder_decoder else "CausalLM"
            raise InputError(
                f"{cls.__name__} cannot wrap {type(base).__name__}. "
                f"Use AutoModelFor{kind}WithValueHead."
            )

    @property
    def config(self) -> Any:
        return self.pretrained_model.config

    @property
    def is_peft_model(self) -> bool:
        return isinstance(self.pretrained_model, PeftModel)

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **inputs: Any
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The fp32 logits, the model's loss if `labels` are given, and a value for each token."""
        inputs |= {"output_hidden_states": True, "return_dict": True}
        output = self.pretrained_model(input_ids=input_ids, attention_mask=attention_mask, **inputs)
        values = self.v_head(last_hidden_state(output)).squeeze(-1)
        return output.logits.float(), output.loss, values

    def generate(self, input_ids: Tensor | None = None, **options: Any) -> Any:
        """transformers' own `generate`. `PPOTrainer.generate` is the fast one."""
        if input_ids is not None:
            options["input_ids"] = input_ids
        return self.pretrained_model.generate(**options)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write a folder that transformers or PEFT opens too. A failure keeps the previous one."""
        with replacing_model(save_directory) as folder:
            write_model(folder, self.pretrained_model, self.v_head, **options)


class AutoModelForCausalLMWithValueHead(PreTrainedModelWrapper):
    """A causal language model with a value head."""

    transformers_parent_class = AutoModelForCausalLM
    is_encoder_decoder = False


def language_model(model: nn.Module) -> LanguageModel:
    """The model inside a wrapper, or the model itself."""
    return model.pretrained_model if isinstance(model, PreTrainedModelWrapper) else model


def last_hidden_state(output: Any) -> Tensor:
    """What the value head reads, from an output made with `output_hidden_states`."""
    states: Tensor = (output.get("decoder_hidden_states") or output.hidden_states)[-1]
    return states


def _with_adapter(model: LanguageModel, peft_config: PeftConfig | None) -> LanguageModel:
    if peft_config is None:
        return model
    if not isinstance(peft_config, PeftConfig):
        raise InputError(
            f"peft_config must be a PEFT config such as peft.LoraConfig, but is {peft_config!r}."
        )
    if isinstance(model, PeftModel):
        warn("The model has an adapter already. That one trains, and peft_config is not used.")
        return model
    if getattr(model, "is_quantized", False):
        model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return get_peft_model(model, copy.deepcopy(peft_config)).train(model.training)
