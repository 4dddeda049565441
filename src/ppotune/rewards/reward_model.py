"""A sequence classifier as a reward."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ppotune.data.chat_template import ChatRenderer
from ppotune.data.chats import Messages, continued
from ppotune.data.rows import Prompt
from ppotune.data.tokenization import PromptEncoder
from ppotune.devices import without_cudnn_attention
from ppotune.errors import InputError
from ppotune.forward.packing import pad_rows
from ppotune.models.loading import (
    explained_failures,
    held_load_reports,
    load_pretrained,
    named_tokenizer,
)
from ppotune.models.model_utils import context_length, evaluating, vocabulary_size
from ppotune.models.placement import is_placed, own_device
from ppotune.models.source import Source
from ppotune.rollouts import Rollout
from ppotune.types import Tokens
from ppotune.validation import Count, check_value


class RewardModel:
    """Scores each prompt with its response, using the classifier's own tokenizer.

    With one output, that number is the score. With several, `label` selects one.

    Args:
        model: A Hub name, a folder, or a loaded `AutoModelForSequenceClassification` model.
        label: A label's name, in any case, or its index.
        form: The label's "probability", or its "log_odds", which do not saturate.
        tokenizer: Needed with a loaded model.
        batch_size: Texts to read at once.
        truncation_side: Where an over-long text is cut. The left keeps the response.
        max_length: The most tokens to read. By default, what the model allows.
        **options: For `from_pretrained`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Any,
        label: str | int | None = None,
        *,
        form: str = "probability",
        tokenizer: Any = None,
        batch_size: int = 16,
        truncation_side: str = "left",
        max_length: int | None = None,
        **options: Any,
    ) -> None:
        check_value("batch_size", batch_size, Count)
        check_value("max_length", max_length, Count | None)
        check_value("truncation_side", truncation_side, Literal["left", "right"])
        check_value("form", form, Literal["probability", "log_odds"])
        if isinstance(model, str | os.PathLike):
            model, tokenizer = _load(str(model), tokenizer, options)
        elif tokenizer is None or options:
            raise InputError(
                "A loaded reward model needs its tokenizer, and takes no loading options."
            )
        self._model, self._tokenizer, self._batch_size = model, tokenizer, batch_size
        marks_the_end = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"][-1]
        self._ending = "" if marks_the_end else tokenizer.eos_token or ""
        self._label, self._form = _label_index(model.config, label), form
        self.definition = (model, self._label, form)
        """All that determines the scores. A resumed run checks that it has not changed."""
        limits = (max_length, _positions(model), tokenizer.model_max_length)
        most, render = min(filter(None, limits)), ChatRenderer(tokenizer, options={})
        self._encoder = PromptEncoder(tokenizer, most, truncation_side, render=render)

    def __call__(self, samples: Sequence[str | Messages]) -> list[float]:
        """Score whole texts, or chats that end with the response."""
        rows = [self._encode(sample) for sample in samples]
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]))
        scores: dict[int, float] = {}
        # The model finds a row's last token by its own pad id; without one it reads rows singly.
        pad_id = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        size = 1 if pad_id is None else self._batch_size
        for chosen in (order[start : start + size] for start in range(0, len(rows), size)):
            logits = self._logits([rows[row] for row in chosen], pad_id or 0)
            scores.update(zip(chosen, self._scores(logits).tolist(), strict=True))
        return [scores[row] for row in range(len(rows))]

    def judge(self, rollouts: Sequence[Rollout], *_: Any) -> list[float]:
        def whole(rollout: Rollout) -> str | Messages:
            if isinstance(rollout.row.content, str) or not self._tokenizer.chat_template:
                return rollout.joined(rollout.prompt, rollout.response)
            new = rollout.new_messages
            if "continue_final_message" in rollout.row.template_options:
                return continued(rollout.row.content, new)
            return [*rollout.row.content, *new]

        return self([whole(rollout) for rollout in rollouts])

    def _encode(self, sample: str | Messages) -> Tokens:
        """Tokenise as reward trainers do: a chat by its template, plain text with an end token."""
        if isinstance(sample, str):
            sample = sample.removesuffix(self._ending) + self._ending
        return tuple(self._encoder(Prompt(sample, {})).ids)

    @torch.no_grad()
    def _logits(self, rows: list[Tokens], pad_id: int) -> Any:
        ids, mask, _ = pad_rows(rows, self._model.device)
        ids = ids.masked_fill(mask == 0, pad_id)
        with evaluating(self._model), without_cudnn_attention():
            return self._model(input_ids=ids, attention_mask=mask).logits.float()

    def _scores(self, logits: Tensor) -> Tensor:
        own, kind = logits[:, self._label], self._model.config.problem_type
        if logits.shape[1] == 1 or kind == "regression":
            return own
        if kind != "multi_label_classification":
            rivals = logits.clone()
            rivals[:, self._label] = -torch.inf
            own = own - rivals.logsumexp(1)
        return own.sigmoid() if self._form == "probability" else own


def _positions(model: Any) -> int | None:
    """RoBERTa and its relatives number positions from the pad id on, and so have fewer."""
    length = context_length(model)
    for name, table in model.named_modules():
        padding = getattr(table, "padding_idx", None)
        if length and padding is not None and name.endswith(".position_embeddings"):
            return int(length - padding - 1)
    return length


def _load(name: str, tokenizer: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    with explained_failures(f"the reward model {name}"):
        source = Source.of(name, options)
        load = _load_adapter if source.is_adapter() else _load_whole
        model = load(source, options)
        trust = {"trust_remote_code": options.get("trust_remote_code", False)}
        tokenizer = tokenizer or named_tokenizer(source.name, source.hub_options | trust)
    if source.is_adapter():
        # Reward trainers give the base model a pad token, and an adapter does not keep it.
        config = model.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id
        if len(tokenizer) > vocabulary_size(model):
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if not is_placed(model):
        model.to(own_device())
    return model, tokenizer


def _load_whole(source: Source, options: dict[str, Any]) -> Any:
    model, loading_info = load_pretrained(
        AutoModelForSequenceClassification, source, options, is_trainable=False
    )
    if loading_info["missing_keys"]:
        raise _untrained(source, min(loading_info["missing_keys"]))
    return model


def _load_adapter(source: Source, options: dict[str, Any]) -> Any:
    """An adapter stores no config, so the number of labels is read off its last layer."""
    weights = source.adapter_weights()
    endings = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")
    labels = [len(weight) for key, weight in weights.items() if key.endswith(endings)]
    if not labels:
        raise _untrained(source, "score layer")
    options = {"num_labels": labels[0]} | options
    with held_load_reports() as reports:
        model, _ = load_pretrained(
            AutoModelForSequenceClassification, source, options, is_trainable=False
        )
        # The reports would wrongly warn of a missing score layer, which the adapter supplies.
        reports.clear()
    return model


def _untrained(source: Source, part: str) -> InputError:
    return InputError(
        f"{source.name} has no trained {part}, so its scores would be random. Give a model that "
        "was trained as a sequence classifier."
    )


def _label_index(config: Any, label: str | int | None) -> int:
    names = {int(index): str(name) for index, name in config.id2label.items()}
    if label is None and len(names) == 1:
        return 0
    by_name = [index for index, name in names.items() if name.lower() == str(label).lower()]
    by_index = [index for index in names if str(index) == str(label)]
    if label is not None and (matches := by_name or by_index):
        return matches[0]
    problem = "several labels" if label is None else f"no label {label!r}"
    raise InputError(
        f"The reward model has {problem}. Choose one of {', '.join(names.values())} with "
        "--reward-label, or with RewardModel(name, label)."
    )
