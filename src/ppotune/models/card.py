"""The model card. It names no licence and no reward source, since neither is known."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment

from ppotune.models.manifest import CARD_MARK
from ppotune.models.model_utils import LanguageModel, text_config, without_peft
from ppotune.text import printable

# A card is public, so it shows none of the settings that hold paths or other libraries' options.
_SHOWN_SETTINGS = (
    *("task_name", "seed", "advantage_estimator", "iterations", "steps", "samples_per_prompt"),
    *("batch_size", "mini_batch_size", "gradient_accumulation_steps", "ppo_epochs"),
    *("optimizer", "learning_rate", "schedule", "warmup", "max_grad_norm"),
    *("lora", "num_layers_unfrozen", "max_new_tokens", "temperature"),
    *("gamma", "lam", "cliprange", "cliprange_high", "cliprange_value", "vf_coef", "entropy_coef"),
    *("loss_averaging", "kl_penalty", "init_kl_coef", "adap_kl_ctrl", "target", "horizon"),
    *("use_score_scaling", "use_score_norm", "score_clip", "whiten_rewards"),
)
_TEMPLATE = """\
---
{{ metadata }}
---
{{ mark }}

# {{ title | e }}

{% if adapter %}An adapter{% else %}A language model{% endif %} with a value head, \
{% if notes.results %}tuned with PPO{% else %}saved{% endif %} by ppotune\
{% if base %}, from `{{ base }}`{% endif %}.

## Use it

```python
{% if seq2seq %}
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({{ location | tojson }})
model = AutoModelForSeq2SeqLM.from_pretrained({{ location | tojson }})
output = model.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(output[0], skip_special_tokens=True))
{% else %}
from transformers import pipeline

generate = pipeline("text-generation", model={{ location | tojson }})
print(generate("Once upon a time", max_new_tokens=20)[0]["generated_text"])
{% endif %}
```

## Train it further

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


def card_text(model: LanguageModel, notes: TrainingNotes, title: str, location: str) -> str:
    """`location` is the folder or the repository that the examples load."""
    name = without_peft(model).name_or_path
    base = name if name and not Path(name).is_absolute() and not Path(name).is_dir() else None
    seq2seq, adapter = text_config(model).is_encoder_decoder, without_peft(model) is not model
    metadata = ModelCardData(
        library_name="peft" if adapter else "transformers",
        pipeline_tag=None if seq2seq else "text-generation",
        base_model=base,
        tags=["ppotune", "ppo", "reinforcement-learning"],
    )
    settings = {name: notes.settings[name] for name in _SHOWN_SETTINGS if name in notes.settings}
    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["printable"] = printable
    return environment.from_string(_TEMPLATE).render(
        metadata=metadata.to_yaml(),
        mark=CARD_MARK,
        title=printable(title),
        location=location,
        base=base,
        seq2seq=seq2seq,
        adapter=adapter,
        wrapper=f"AutoModelFor{'Seq2Seq' if seq2seq else 'Causal'}LMWithValueHead",
        notes=notes,
        tables={"Results of the last step": notes.results, "Settings": settings},
    )
