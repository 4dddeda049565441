"""TRL 0.11.4's TextEnvironment."""

import time
from itertools import pairwise

import pytest
import tiny
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from ppotune.compat import imports
from ppotune.compat.text_environment import TextEnvironment, TextHistory

CALLS = [f"<request><{name}>q<call>" for name in ("Echo", "Fail", "Slow", "Long", "Absent")]
WORDS = ["<eos>", "w1", "<submit>", "q<response>", "<request>q<call>", *CALLS]


class Echo:
    def __call__(self, query):
        return query


def environment(tools, **options):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    model = tiny.policy(vocab_size=len(WORDS), initializer_range=0.02)
    sampling = {"min_length": -1, "top_k": 0.0, "do_sample": True, "max_new_tokens": 3}

    def reward(texts, bonus):
        return [torch.tensor(len(text) + bonus) for text in texts]

    return TextEnvironment(
        model, tokenizer, tools, reward, "w1 ", generation_kwargs=sampling, **options
    )


def test_episodes_are_played_and_trained_on():
    tools = {"Echo": Echo(), "Fail": lambda query: 1 / 0, "Long": lambda query: "x" * 999}
    env = environment(tools | {"Slow": lambda query: time.sleep(30)}, max_turns=2)
    env.tool_timeout = 0.2
    queries, responses, masks, rewards, histories = env.run(["w1"] * 24, bonus=0.5)
    found = {}
    for history, response, mask, reward in zip(histories, responses, masks, rewards, strict=True):
        segments = [history.text[start:end].strip() for start, end in history.text_spans]
        assert history.system_spans == [True, False, True, False, True][: len(segments)]
        assert reward == len(history.last_text_segment) + 0.5
        assert env.tokenizer.decode(response[mask == 1]) == " ".join(segments[1::2])
        found |= {said.split()[-1]: result for said, result in list(pairwise(segments))[1::2]}
    assert [found[call].removesuffix("<response>") for call in CALLS] == [
        "q",
        "Tool error: division by zero",
        "Tool error: no result within the tool_timeout of 0.2 seconds",
        "x" * 97 + "...",
        "Unknown tool Absent.",
    ]
    ppo = tiny.trainer(env.model, batch_size=24)
    assert tiny.update_of(ppo, queries, responses, rewards, masks).any()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a<request><Echo>1 > 0\n<call>b", ("Echo", "1 > 0\n")),
        ("<request>q<call>", (None, None)),
        ("<request><Echo>q", (None, None)),
    ],
)
def test_calls_are_parsed(text, expected):
    assert environment([Echo()]).parse_tool_call(text) == expected


def test_a_history_that_outgrows_max_length_is_truncated():
    histories = environment([Echo()], max_length=2).run(["w1"], bonus=0)[-1]
    assert (histories[0].completed, histories[0].truncated) == (True, True)


def test_a_history_is_shown_as_it_was_written(capsys):
    history = TextHistory("[bold]a", torch.tensor([1]))
    history.append_segment("b", torch.tensor([2, 3]), system=False)
    assert [each.tolist() for each in history.split_query_response_tokens()] == [
        [1],
        [2, 3],
        [1, 1],
    ]
    history.show_text(show_legend=True)
    history.show_tokens(tiny.tokenizer())
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("[bold]ab", "Reward: 0.0", "System", "w1 w2 w3"))


@pytest.mark.parametrize("module", ["trl", "trl.environment", "trl.environment.base_environment"])
def test_the_old_imports_find_it(module):
    assert imports._attribute(module, "TextEnvironment") is TextEnvironment
