"""A tiny chat model for which a whole tool call is one token, so that it makes many by chance."""

import random

import runs
import tiny
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

EOS = tiny.EOS
PLAIN = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call> {% endfor %}<eos> w9 {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
# As thinking models' do, it opens each turn with the tag and drops earlier turns' thinking.
THINKING = PLAIN.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "%}<assistant> ", "%}<assistant> <think> "
)


def call(name, arguments="{}"):
    return f'<tool_call>{{"name":"{name}","arguments":{arguments}}}</tool_call>'


WORDS = ["<eos>", "w1", "<user>", "<assistant>", "<tool>", "<think>", "</think>", "add", "act"]
WORDS += [f"w{i}" for i in range(9, 20)]
# Decoded and encoded again, each of these would become two other tokens.
WORDS += [f"w{i} w{i + 1}" for i in range(9, 19)]
WORDS += [call("add", f'{{"a":{a},"b":9}}') for a in range(8)]
WORDS += [call("act"), call("absent"), "<tool_call>{broken</tool_call>"]
IDS = {word: number for number, word in enumerate(WORDS)}


def tokenizer(template=PLAIN):
    core = Tokenizer(models.WordLevel(IDS, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", chat_template=template
    )


def train(output_dir, reward=None, template=PLAIN, **settings):
    model = tiny.language_model("llama", vocab_size=len(WORDS))
    rows = [{"prompt": f"w{i}", "goal": i} for i in range(9, 20)]
    defaults = {"tokenizer": tokenizer(template), "max_turns": 3, "iterations": 1}
    defaults |= {} if "eval_prompts" in settings else {"eval_size": 0}
    return runs.train(model, output_dir, reward, rows, **defaults | settings)


def add(a: int, b: int) -> str:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return f"w{a + b}"


class Game:
    """Its length is random, and each turn pays."""

    def reset(self, goal):
        self.left, self.turn = random.randint(1, 3), 0
        return f" w{goal}"

    def step(self, response):
        self.left, self.turn = self.left - 1, self.turn + 1
        return "w10 w11", self.turn + len(response) / 100, not self.left
