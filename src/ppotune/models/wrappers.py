"""A language model and its value head, as one module."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel

from ppotune.devices import without_cudnn_attention
from ppotune.errors import InputError, warn
from ppotune.models import hub
from ppotune.models.card import TrainingNotes, card_text
from ppotune.models.folders import replacing_model
from ppotune.models.generation_config import stop_tokens, write_stop_tokens
from ppotune.models.loading import load_model, own_tokenizer, silence_8bit_casts
from ppotune.models.manifest import CARD_FILE, is_user_card, write_manifest
from ppotune.models.model_utils import (
    LanguageModel,
    hidden_size,
    input_device,
    is_sharded,
    last_hidden_state,
    without_peft,
)
from ppotune.models.multimodal import excluding, towers, write_processor_files
from ppotune.models.options import four_bit_options, leaves_quantization_open
from ppotune.models.precision import keep_differentiable
from ppotune.models.residual_init import first_factors
from ppotune.models.reward_adapter import attach_reward_adapter, reward_scores
from ppotune.models.saving import Gather, no_gather, write_model, write_resized_base
from ppotune.models.source import Source
from ppotune.models.value_head import ValueHead


class PreTrainedModelWrapper(nn.Module):
    """What the value-head models have in common.

    Args:
        pretrained_model: A transformers model with an output head, or a PEFT model around one.
        summary_dropout_prob: Dropout before the value head, in training mode. PPO never uses it.
        v_head_init_strategy: `None` starts the value head at zero, `"normal"` at random.
        v_head_initializer_range: The standard deviation for `"normal"`.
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
        silence_8bit_casts()
        keep_differentiable(pretrained_model)
        self.pretrained_model = pretrained_model
        self.v_head = ValueHead(
            hidden_size(pretrained_model),
            summary_dropout_prob,
            v_head_init_strategy,
            v_head_initializer_range,
        ).to(input_device(pretrained_model))
        self.score: nn.Linear | None = None
        self.first_adapter: dict[str, Tensor] = {}
        """What an initialisation such as PiSSA's took out of the base, for saving."""
        self.reward_adapter_name = "reward_adapter"
        self.wants_gradient_checkpointing = False
        self.has_default_quantization = False
        """Whether the 4-bit type was left to its default, which was FP4 in older checkpoints."""
        self.training_notes = TrainingNotes()
        self.compute_dtype: torch.dtype | None = None
        """The dtype to compute in on a GPU, once it has been asked for or chosen."""
        self.while_saving: Callable[[Any], AbstractContextManager[Gather | None]] = _as_sole_writer
        """Yields a `Gather` on the rank that writes, else None. Distributed backends replace it."""
        self.training = pretrained_model.training
        self.v_head.train(self.training)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str] | LanguageModel,
        *,
        peft_config: PeftConfig | None = None,
        is_trainable: bool = True,
        reward_adapter: str | os.PathLike[str] | None = None,
        freeze_towers: bool = False,
        **options: Any,
    ) -> Self:
        """Load from a Hub name or a folder, or wrap a model object.

        Args:
            peft_config: Add this adapter, and train only it and the value head.
            is_trainable: Whether an adapter that is loaded from a folder goes on training.
            reward_adapter: A classification adapter on the same base, for `compute_reward_score`.
            freeze_towers: Keep a vision or audio tower out of training, and out of a new adapter.
            **options: The constructor's options, and those of transformers' `from_pretrained`.
                Without a `dtype`, a CPU loads fp32. `reward_adapter_name` names the reward adapter.
                `use_gradient_checkpointing` turns on the trainer's `gradient_checkpointing`.
                `model_class="causal_lm"` loads what AutoModelForCausalLM would, which may lack a
                tower, in place of the class that the checkpoint names.
        """
        source = pretrained_model_name_or_path
        names = [key for key in options if key.startswith(("v_head_", "summary_dropout_"))]
        head_options = {key: options.pop(key) for key in names}
        adapter_name = options.pop("reward_adapter_name", None)
        wants_checkpointing = options.pop("use_gradient_checkpointing", False)
        # Ignored: reentrant and non-reentrant checkpointing give the same numbers.
        options.pop("gradient_checkpointing_kwargs", None)
        if isinstance(source, str | os.PathLike):
            auto_class = cls.transformers_parent_class
            model, head = load_model(auto_class, source, options, is_trainable=is_trainable)
        else:
            if options:
                warn(
                    f"{', '.join(options)} had no effect: the model is loaded already. Give them "
                    "where it is loaded, or give its name here."
                )
            model, head = source, None
        cls._check_kind(model)
        adapted = _with_adapter(model, peft_config, towers(model) if freeze_towers else [])
        wrapper = cls(adapted, **head_options)
        wrapper.first_adapter = {} if adapted is model else first_factors(adapted)
        if (options.get("dtype") or options.get("torch_dtype")) in (torch.float16, "float16"):
            wrapper.compute_dtype = torch.float16
        wrapper.wants_gradient_checkpointing = bool(wants_checkpointing)
        is_by_name = model is not source
        wrapper.has_default_quantization = is_by_name and leaves_quantization_open(options)
        if head is not None:
            wrapper.v_head.restore(head)
        if reward_adapter is not None:
            adapter = Source.of(reward_adapter, options, located=False)
            name = wrapper.reward_adapter_name = adapter_name or wrapper.reward_adapter_name
            wrapper.score = attach_reward_adapter(wrapper.pretrained_model, adapter, name)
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
        """Call transformers' own `generate`. `PPOTrainer.generate` is faster."""
        # `**generation_config.to_dict()` includes metadata and unset fields. Drop them.
        if options.pop("transformers_version", None):
            options = {k: v for k, v in options.items() if v is not None and k[0] != "_"}
        if isinstance(options.get("top_k"), float):
            options["top_k"] = int(options["top_k"])
        if is_sharded(self):
            # A rank that finishes early must keep joining the other ranks' all-gathers.
            options.setdefault("synced_gpus", True)
        if input_ids is not None:
            options["input_ids"] = input_ids
        with without_cudnn_attention():
            return self.pretrained_model.generate(**options)

    def compute_reward_score(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The reward adapter's scores at every token: (rows, tokens, labels)."""
        if self.score is None:
            raise InputError("This model has no reward adapter. Give one to from_pretrained.")
        inputs |= {"input_ids": input_ids, "attention_mask": attention_mask}
        return reward_scores(self.pretrained_model, self.reward_adapter_name, self.score, **inputs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write a folder that transformers or PEFT can load. A failure keeps the previous save.

        It holds the policy, the value head, the tokenizer and a model card. `options` go to the
        inner model's `save_pretrained`. In a distributed run, only the main process writes.
        """
        if options.pop("push_to_hub", False):
            raise InputError("save_pretrained does not upload. Call push_to_hub(repo_id) for that.")
        with self.while_saving(self) as gather:
            if gather is None:
                return
            keeps_card = is_user_card(Path(save_directory, CARD_FILE))
            with replacing_model(save_directory) as folder:
                # Not in push_to_hub: for a Hub adapter, transformers always loads the named base.
                write_resized_base(folder, self.pretrained_model, gather)
                self._write(folder, os.fspath(save_directory), self.training_notes, gather, options)
                if keeps_card:
                    (folder / CARD_FILE).unlink()

    def push_to_hub(
        self,
        repo_id: str,
        *,
        token: str | bool | None = None,
        private: bool | None = None,
        commit_message: str = "Upload a model tuned with ppotune",
        branch: str | None = None,
        create_pr: bool = False,
        tokenizer: Any = None,
        max_shard_size: int | str = "50GB",
    ) -> str:
        """Upload what `save_pretrained` writes, in one commit, and return the commit's URL.

        Args:
            repo_id: "owner/name", or a name alone for your own namespace.
            tokenizer: By default the trainer's, or else the one that the model came with.
        """
        notes = replace(self.training_notes, tokenizer=tokenizer or self.training_notes.tokenizer)
        options = {"max_shard_size": max_shard_size}
        with self.while_saving(self) as gather:
            if gather is None:
                return ""
            return hub.push(
                lambda folder, name: self._write(folder, name, notes, gather, options),
                repo_id,
                token=token,
                private=private,
                commit_message=commit_message,
                revision=branch,
                create_pr=create_pr,
            )

    def _write(
        self,
        folder: Path,
        location: str,
        notes: TrainingNotes,
        gather: Gather,
        options: dict[str, Any],
    ) -> None:
        model = self.pretrained_model
        if self.score is not None:
            trained = [name for name in model.peft_config if name != self.reward_adapter_name]
            options.setdefault("selected_adapters", trained)
        write_model(folder, self, gather, **options)
        if (tokenizer := notes.tokenizer or own_tokenizer(model)) is not None:
            tokenizer.save_pretrained(folder)
        write_processor_files(folder, model)
        stop_ids = stop_tokens(model, notes, tokenizer)
        needs_stop_ids = write_stop_tokens(folder, model, stop_ids) and self.is_peft_model
        write_manifest(folder, quantization=four_bit_options(model))
        title = Path(location).resolve().name
        card = card_text(model, notes, title, location, stop_ids if needs_stop_ids else ())
        (folder / CARD_FILE).write_text(card, encoding="utf-8")


class AutoModelForCausalLMWithValueHead(PreTrainedModelWrapper):
    """A causal language model with a value head."""

    transformers_parent_class = AutoModelForCausalLM
    is_encoder_decoder = False


class AutoModelForSeq2SeqLMWithValueHead(PreTrainedModelWrapper):
    """An encoder-decoder model with a value head on its decoder."""

    transformers_parent_class = AutoModelForSeq2SeqLM
    is_encoder_decoder = True


SUPPORTED_ARCHITECTURES = (AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead)


def _as_sole_writer(_: Any) -> AbstractContextManager[Gather]:
    return nullcontext(no_gather)


def wrapper_for(*, is_encoder_decoder: bool) -> type[PreTrainedModelWrapper]:
    if is_encoder_decoder:
        return AutoModelForSeq2SeqLMWithValueHead
    return AutoModelForCausalLMWithValueHead


def language_model(model: nn.Module) -> LanguageModel:
    """The model inside a wrapper, or the model itself."""
    return model.pretrained_model if isinstance(model, PreTrainedModelWrapper) else model


def _with_adapter(
    model: LanguageModel, peft_config: PeftConfig | None, frozen: list[str]
) -> LanguageModel:
    for name in frozen:
        without_peft(model).get_submodule(name).requires_grad_(False)
    if peft_config is None:
        return model
    if not isinstance(peft_config, PeftConfig):
        raise InputError(
            f"peft_config must be a PEFT config such as peft.LoraConfig, but is {peft_config!r}."
        )
    if isinstance(model, PeftModel):
        warn("The model has an adapter already. That one trains, and peft_config is not used.")
        return model
    return get_peft_model(model, excluding(peft_config, frozen)).train(model.training)
