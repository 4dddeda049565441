"""Today's families: real chat templates, read from the installed TRL, and fast paths."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tiny
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
ALL = sorted(file.stem for file in _FOLDER.glob("*.jinja") if "training" not in file.stem)
_MARKUP = re.compile(
    r"<[|\uff5c][\w\u2581\uff5c|\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\u3008\|EOS\|\u3009"
)


@cache
def template(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name, eos_token="</s>"):
    """A token for each byte, and a special one for each piece of the template's markup."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    core.add_special_tokens(sorted({*_MARKUP.findall(template(name))}))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template(name), bos_token="<s>", eos_token=eos_token
    )


def documented_paths(model_type):
    """Whether the family has each fast path, according to the table in the docs."""
    if model_type == "gptj" and not hf.GPTJPreTrainedModel._supports_attention_backend:
        model_type = "bloom"
    lines = (Path(__file__).parents[2] / "docs/models.md").read_text().splitlines()
    header, *rows = (line.strip("| ").split(" | ") for line in lines if line.startswith("| "))
    (row,) = (row for row in rows if f"`{model_type}`" in row[1])
    cells = {name.strip("`"): cell == "Yes" for name, cell in zip(header, row, strict=True)}
    return dict(list(cells.items())[2:]) | {"batching": True, "chunked_head": True}


def model_for(words):
    ends = {"eos_token_id": words.eos_token_id, "bos_token_id": words.bos_token_id}
    return tiny.language_model("llama", vocab_size=len(words), max_position_embeddings=4096, **ends)


def script(monkeypatch, words, *turns):
    """Have every episode say these turns in order, as far as the run's stop tokens let it."""
    said = [words.encode(turn, add_special_tokens=False) for turn in turns]
    seen = []

    def sample(_, requests, params):
        def response(request):
            earlier = [ids for ids in seen if request.prompt[: len(ids)] == ids != request.prompt]
            if request.prompt not in seen:
                seen.append(request.prompt)
            return params.cut(said[min(len(earlier), len(said) - 1)])[: request.max_new_tokens]

        return [params.trajectory(each, response(each), None) for each in requests]

    monkeypatch.setattr("ppotune.training.sampler.PolicySampler.sample", sample)
    return seen


def always_saying(model, token):
    """Make a model draw `token` at every step."""
    head = model.get_output_embeddings()
    bias = torch.zeros(head.out_features).index_fill(0, torch.tensor(token), 100)
    head.register_forward_hook(lambda _, __, logits: logits + bias)
    return model
