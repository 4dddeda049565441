"""The model card. It names no licence and no reward source, since neither is known."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from ppotune.models.manifest import CARD_MARK
from ppotune.models.model_utils import LanguageModel, text_config, without_peft
from ppotune.text import printable

# A card is public, so it shows none of the settings that hold paths or other libraries' options.
_SHOWN_SETTINGS = (
    *("task_name", "seed", "advantage_estimator", "policy_loss", "samples_per_prompt"),
    *("batch_size", "mini_batch_size", "gradient_accumulation_steps", "ppo_epochs"),
    *("optimizer", "learning_rate", "schedule", "warmup", "max_grad_norm"),
    *("lora", "num_layers_unfrozen", "max_new_tokens", "temperature"),
    *("cliprange", "cliprange_high", "entropy_coef", "scale_by_group_std"),
    *("gamma", "lam", "cliprange_value", "vf_coef"),
    *("loss_averaging", "kl_penalty", "init_kl_coef", "adap_kl_ctrl", "target", "horizon"),
    *("use_score_scaling", "use_score_norm", "score_clip", "whiten_rewards"),
)
_ONLY_UNDER = {
    **dict.fromkeys(("lam", "cliprange_value", "vf_coef"), ("gae",)),
    "gamma": ("gae", "reinforce++"),
    "scale_by_group_std": ("grpo",),
}
_METHODS = {"gae": "PPO", "grpo": "GRPO", "rloo": "RLOO", "reinforce++": "REINFORCE++"}
_TEMPLATE = """\
---
{{ metadata }}
---
{{ mark }}

# {{ title | e }}

{% if adapter %}An adapter{% else %}A language model{% endif %}\
{% if notes.has_value_head %} with a value head{% endif %}, \
{% if notes.results %}tuned with {{ method }}{% else %}saved{% endif %} by ppotune\
{% if base %}, from `{{ base }}`{% endif %}.

## Use it

```python
{% if needs_peft %}
from peft import PeftConfig, PeftModel
{% endif %}
from transformers import {{ [auto_class, "AutoTokenizer"] | sort | join(", ") }}

tokenizer = AutoTokenizer.from_pretrained({{ location | tojson }})
{% if needs_peft %}
base = PeftConfig.from_pretrained({{ location | tojson }}).base_model_name_or_path
model = PeftModel.from_pretrained({{ auto_class }}.from_pretrained(base), {{ location | tojson }})
{% else %}
model = {{ auto_class }}.from_pretrained({{ location | tojson }})
{% endif %}
{% if is_chat %}
chat = [{"role": "user", "content": {{ content }}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
{% else %}
inputs = tokenizer("Once upon a time", return_tensors="pt")
{% endif %}
output = model.generate(**inputs, {{ options | join(", ") }})
response = output[0{% if not seq2seq %}, inputs["input_ids"].shape[1] :{% endif %}]
print(tokenizer.decode(response, skip_special_tokens=True))
```

## Train it further

{% if notes.has_value_head %}
```python
from ppotune import {{ wrapper }}, PPOConfig, PPOTrainer
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({{ location | tojson }})
model = {{ wrapper }}.from_pretrained({{ location | tojson }})
trainer = PPOTrainer(PPOConfig(batch_size=1), model, tokenizer=tokenizer)

queries = [tokenizer("Once upon a time").input_ids]
responses = trainer.generate(queries, return_prompt=False, do_sample=True, max_new_tokens=20)
trainer.step(queries, responses, scores=[1.0])
```
{% else %}
```sh
ppotune train --model {{ location | quote }} --prompts FILE --reward FILE.py:NAME --output-dir DIR
```
{% endif %}
{% for heading, rows in tables.items() if rows %}

## {{ heading }}

<table>
{% for name, value in rows.items() %}
<tr><td>{{ name }}</td><td>{{ value | string | printable | replace("\\n", " ") | e }}</td></tr>
{% endfor %}
</table>
{% endfor %}
"""


@dataclass
class TrainingNotes:
    """The tokenizer, settings and results that a trainer leaves on a model, for saving it."""

    tokenizer: Any = None
    settings: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    has_value_head: bool = True
    """False if training did not use it."""
    is_chat: bool = False
    needs_parts: bool = False
    """Whether the chat template reads a content only as a list of parts."""
    stop_ids: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    title: str | None = None
    datasets: Sequence[str] = ()
    tags: Sequence[str] = ()


def as_token(text: str, tokenizer: Any) -> list[int]:
    """The id of the one token that is this text, if there is such a token."""
    ids = list(tokenizer.encode(text, add_special_tokens=False)) if tokenizer else []
    return ids if len(ids) == 1 and tokenizer.decode(ids) == text else []


def card_text(
    model: LanguageModel,
    notes: TrainingNotes,
    title: str,
    location: str,
    stop_ids: Sequence[int] = (),
) -> str:
    """`location` is what the examples load, and `stop_ids` those that loading it does not give."""
    inner = without_peft(model)
    name = inner.name_or_path
    base = name if name and not Path(name).is_absolute() and not Path(name).is_dir() else None
    seq2seq, adapter = text_config(model).is_encoder_decoder, inner is not model
    estimator = str(notes.settings.get("advantage_estimator", "gae"))
    method = _METHODS.get(estimator)
    options = [f"max_new_tokens={notes.settings.get('max_new_tokens', 20)}"]
    options += [f"eos_token_id={stop_ids}"] if stop_ids else []
    if strings := [text for text in notes.stop_strings if not as_token(text, notes.tokenizer)]:
        options += [f"stop_strings={strings!r}", "tokenizer=tokenizer"]
    kind = "Seq2SeqLM" if seq2seq else "CausalLM"
    is_multimodal = type(inner).__name__ in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()
    method_tags = [method.lower()] if method else []
    metadata = ModelCardData(
        library_name="peft" if adapter else "transformers",
        pipeline_tag=None if seq2seq else "text-generation",
        base_model=base,
        tags=["ppotune", *method_tags, "reinforcement-learning", *notes.tags],
        datasets=list(notes.datasets) or None,
    )
    shown = (name for name in _SHOWN_SETTINGS if estimator in _ONLY_UNDER.get(name, [estimator]))
    settings = {name: notes.settings[name] for name in shown if name in notes.settings}
    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"printable": printable, "quote": shlex.quote}
    return environment.from_string(_TEMPLATE).render(
        metadata=metadata.to_yaml(),
        mark=CARD_MARK,
        title=printable(notes.title or title),
        location=location,
        base=base,
        seq2seq=seq2seq,
        adapter=adapter,
        method=method or "reinforcement learning",
        auto_class=f"AutoModelFor{'ImageTextToText' if is_multimodal else kind}",
        wrapper=f"AutoModelFor{kind}WithValueHead",
        is_chat=notes.is_chat and getattr(notes.tokenizer, "chat_template", None),
        content='[{"type": "text", "text": "Hello!"}]' if notes.needs_parts else '"Hello!"',
        options=options,
        # transformers' own loading of adapters leaves out DoRA's magnitudes and virtual tokens.
        needs_peft=adapter and getattr(model.active_peft_config, "use_dora", True),
        notes=notes,
        tables={"Results": notes.results, "Settings": settings},
    )
