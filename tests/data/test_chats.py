"""Chats and templates: how rows become them, and how they are rendered and cut."""

import math

import pytest
import tiny
from tokenizers.processors import TemplateProcessing

from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import Prompt, RowReader
from ppotune.data.tokenization import PromptEncoder
from ppotune.errors import InputError, PPOWarning

BOS, SYSTEM, USER, ASSISTANT, END = 63, 4, 2, 3, 0
TEMPLATE = (
    "{{ bos_token }} {% for m in messages %}"
    "{{ {'system': 'w4', 'user': 'w2', 'assistant': 'w3', 'tool': 'w5'}[m.role] }} "
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join(' ') }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }} "
    "{{ m.tool_calls[0].function.arguments.values() | join }}{% endif %} <eos> "
    "{% endfor %}{% if add_generation_prompt %}w3 {% endif %}"
)


def tokenizer(marks="w63 $A", template=TEMPLATE):
    words = tiny.tokenizer(bos_token="w63", chat_template=template)
    special = [("w63", BOS), ("<eos>", END)]
    words.backend_tokenizer.post_processor = TemplateProcessing(marks, special_tokens=special)
    return words


def encode(row, limit=None, side="left", words=None, **options):
    prompt = row if isinstance(row, Prompt) else RowReader()(row)
    return PromptEncoder(words or tokenizer(), limit, side, **options)(prompt)


def text(ids):
    return " ".join(f"w{i}" for i in ids)


def turn(role, *ids):
    return {"role": role, "content": text(ids)}


def rendered(chat):
    return tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("marks", ["w63 $A", "w63 $A <eos>", "$A"])
def test_a_rendered_chat_gets_the_ids_of_the_chat(marks):
    chat, words = [turn("user", 7)], tokenizer(marks)
    ids = [BOS, USER, 7, END, ASSISTANT]
    assert encode(rendered(chat), words=words).ids == encode(chat, words=words).ids == ids


def test_special_tokens_are_added_once_or_not_at_all():
    words = tokenizer("w63 $A <eos>", template=None)
    for prompt in ("w7", "w63 w7", "w7 <eos>", "w63 w7 <eos>"):
        assert encode(prompt, words=words) == ([BOS, 7, END], prompt)
    assert encode("w7 w8", words=words, add_special_tokens=False).ids == [7, 8]
    assert encode("w63 w7 w8", 2, words=words, add_special_tokens=False).ids == [BOS, 8]


@pytest.mark.parametrize("form", [list, rendered])
@pytest.mark.parametrize(("side", "kept"), [("left", [27, 28, 29]), ("right", [10, 11, 12])])
def test_a_cut_chat_keeps_its_frame_and_a_short_system_turn(form, side, kept):
    ids, shown = encode(form([turn("system", 6, 7), turn("user", *range(10, 30))]), 11, side)
    assert ids == [BOS, SYSTEM, 6, 7, END, USER, *kept, END, ASSISTANT]
    assert text(kept) in shown
    assert "w20" not in shown


TALK = [turn("system", 6), turn("user", 10, 11), turn("assistant", 12, 13), turn("user", 14, 15)]


@pytest.mark.parametrize(
    ("side", "limit", "middle"),
    [
        ("left", 15, [USER, 11, END, ASSISTANT, 13, END, USER, 14, 15]),
        ("left", 14, [USER, 14, 15]),
        ("left", 8, [USER, 15]),
        ("right", 15, [USER, 10, 11, END, ASSISTANT, 12, END, USER, 14]),
        ("right", 14, [USER, 10, 11]),
        ("right", 8, [USER, 10]),
    ],
)
def test_a_long_talk_loses_exchanges_from_the_cut_side(side, limit, middle):
    assert encode(TALK, limit, side).ids == [BOS, SYSTEM, 6, END, *middle, END, ASSISTANT]
    assert TALK[1] == turn("user", 10, 11)


def test_content_in_parts_is_cut_too():
    chat = [{"role": "user", "content": [{"type": "text", "text": "w7 w8 w9"}]}]
    assert encode(chat, 5).ids == [BOS, USER, 9, END, ASSISTANT]
    assert chat[0]["content"][0]["text"] == "w7 w8 w9"


def test_a_limit_that_the_frame_fills_is_refused():
    with pytest.raises(InputError, match=r"template takes 4 .*max_prompt_tokens"):
        encode([turn("user", 7, 8)], 4)


@pytest.mark.parametrize(("side", "kept"), [("left", "w9"), ("right", "w7")])
def test_a_cut_keeps_the_words_of_a_prompt_template(side, kept):
    own = RowReader(template="w2 {question} w3")({"question": "w7 w8 w9"})
    assert encode(own, 4, side).text == f"w2 {kept} w3"
    alpaca = encode({"instruction": "w7 w8 w9"}, 6, side).text
    assert alpaca == f"### Instruction:\n{kept}\n\n### Response:\n"


def test_the_text_is_the_users_own_unless_it_was_cut():
    own = " w7  {ünknown}\nw8"
    assert encode(own) == ([BOS, 7, 1, 8], own)
    assert encode(own, 2) == ([BOS, 8], "w8")
    assert encode([turn("user", 7)]).text == "w2 w7 w3"
    assert encode([{"role": "user", "content": own}]).text == f" w2 {own}  w3 "


CALL = [{"type": "function", "function": {"name": "w9", "arguments": {}}}]


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_a_tool_call_needs_no_content(content):
    asks = turn("user", 7) | {"tool_calls": None}
    chat = [asks, {"role": "assistant", "tool_calls": CALL} | content, turn("tool", 8)]
    assert encode(chat).ids == [BOS, USER, 7, END, ASSISTANT, 9, END, 5, 8, END, ASSISTANT]
    with pytest.warns(PPOWarning, match="drops tool calls"):
        encode(chat, words=tokenizer(template=tiny.CHAT_TEMPLATE))


def test_a_users_turn_of_null_is_refused():
    rows = [TALK, [turn("system", 6), turn("user", 7) | {"content": None}]]
    with pytest.raises(InputError, match=r"prompts\[1\].*null as its content"):
        PromptSet.load(rows, "prompts", RowReader())


def test_a_templates_refusal_is_explained():
    words = tokenizer(template="{{ raise_exception('No system role') }}")
    with pytest.raises(InputError, match=r"chat template fails.*No system role"):
        encode(TALK, words=words)


def test_sharegpt_rows():
    talk = [{"from": "human", "value": "w7"}, {"from": "gpt", "value": "w8"}]
    prompt = RowReader()({"conversations": talk, "system": "w6"})
    assert prompt.content == [turn("system", 6), turn("user", 7)]
    assert prompt.columns == {"system": "w6", "original_output": "w8"}


def test_dolly_rows():
    row = {"instruction": "Who?", "context": "Ann did.", "response": "Ann"}
    expected = "### Instruction:\nWho?\n\n### Input:\nAnn did.\n\n### Response:\n"
    assert RowReader()(row) == Prompt(expected, row)
    for empty in ("", None, math.nan):
        bare = RowReader()(row | dict.fromkeys(("context", "input", "system", "history"), empty))
        assert bare.content == "### Instruction:\nWho?\n\n### Response:\n"


@pytest.mark.parametrize(
    "history", [[["w7", "w8"]], "[('w7', 'w8')]", [turn("user", 7), turn("assistant", 8)]]
)
def test_alpaca_rows_with_a_system_text_and_a_history(history):
    prompt = RowReader()({"instruction": "w9", "system": "w6", "history": history})
    assert prompt.content == (
        "w6\n\n### Instruction:\nw7\n\n### Response:\nw8\n\n### Instruction:\nw9\n\n### Response:\n"
    )
    with pytest.raises(InputError, match="pairs"):
        RowReader()({"instruction": "w9", "history": [["w7"]]})
