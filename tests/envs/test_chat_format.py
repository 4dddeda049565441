"""The ids between turns, and the reading of tool calls, under real models' chat templates."""

from contextlib import suppress

import families
import pytest
from agents import add
from transformers.utils import get_json_schema
from trl import chat_template_utils as trl

from ppotune.data.chat_template import ChatRenderer
from ppotune.envs.chat_format import ChatFormat
from ppotune.errors import InputError
from ppotune.types import Trajectory

QUESTION = {"role": "user", "content": "Sum?"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
TOOLS = {"tools": [get_json_schema(add)]}
STOPS = {
    "smollm2": ["<|im_end|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "gemma3": ["<end_of_turn>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
}


def chat_format(name, options=None):
    words = families.tokenizer(name)
    stop_ids = words.convert_tokens_to_ids(STOPS.get(name, []))
    return ChatFormat(ChatRenderer(words), stop_ids, options or {})


def turn(chat, text):
    encode = chat.render.tokenizer.encode
    prompt = chat.render([QUESTION], chat.template_options)
    return Trajectory(tuple(encode(prompt)), tuple(encode(text)))


@pytest.mark.parametrize("is_cut_off", [False, True])
@pytest.mark.parametrize("name", STOPS)
def test_a_users_turn_follows_as_the_template_writes_it(name, is_cut_off):
    chat, observation = chat_format(name), {"role": "user", "content": 'Né "so"\nmore'}
    said = "Three" + ("" if is_cut_off else STOPS[name][0])
    whole = chat.render([QUESTION, {"role": "assistant", "content": "Three"}, observation])
    ids = chat.with_observations(turn(chat, said), [observation])
    assert chat.render.tokenizer.decode(ids) == whole[whole.index("Three") :]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss"]
)
def test_a_tools_result_follows_as_the_template_writes_it(name):
    chat, stop = chat_format(name, TOOLS), STOPS[name][-1]
    result = {"role": "tool", "name": "add", "content": 'It is "3"'}
    whole = chat.render([QUESTION, CALLING, result], TOOLS)
    after = chat.render.tokenizer.decode(chat.with_observations(turn(chat, stop), [result]))
    assert after == whole[whole.rindex(stop, 0, whole.index("It is")) :]


def test_json_in_tags_needs_no_response_template():
    chat = chat_format("qwen3", TOOLS)
    chat.check()
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    message = chat.parse(turn(chat, f"<think>\nHm\n</think>\n\nSo:\n{call}\n{call}<|im_end|>"))
    expected = {"content": "So:", "reasoning_content": "Hm", "tool_calls": [CALL, CALL]}
    assert message == {"role": "assistant"} | expected


def test_an_unknown_form_is_read_by_the_tokenizers_response_template():
    chat = chat_format("llama3_1", TOOLS)
    chat.render.tokenizer.chat_template += "{# Edited. #}"
    with pytest.raises(InputError, match="response_template"):
        chat.check()
    function = {"name": "add", "arguments": "{content}"}
    calls = {"open": "add", "close": "<|eot_id|>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": function}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    anchor = "assistant<|end_header_id|>\n\n"
    chat.render.tokenizer.response_template = {"start_anchor": anchor, "fields": fields}
    chat = ChatFormat(chat.render, chat.stop_ids, TOOLS)
    chat.check()
    assert chat.parse(turn(chat, 'add{"a": 1, "b": 2}<|eot_id|>'))["tool_calls"] == [CALL]


def with_trls_tools():
    for name in families.ALL:
        with suppress(ValueError):
            if trl.supports_tool_calling(trl.add_response_schema(families.tokenizer(name))):
                yield name


@pytest.mark.parametrize("name", with_trls_tools())
def test_tools_work_wherever_trls_do_and_calls_parse_alike(name):
    chat, theirs = chat_format(name, TOOLS), trl.add_response_schema(families.tokenizer(name))
    chat.check(described_in="You may call add." * name.startswith("deepseek"))
    chat = ChatFormat(chat.render, [*chat.closing_ids(), theirs.eos_token_id], TOOLS)
    prompt = theirs.encode(chat.render([QUESTION], TOOLS))
    whole = theirs.encode(
        chat.render([QUESTION, CALLING], TOOLS, add_generation_prompt=False).rstrip()
    )
    # A template may open the model's thinking in the prompt, and leave it out of a finished turn.
    shared = next(n for n in range(len(prompt), 0, -1) if prompt[:n] == whole[:n])
    said = Trajectory(tuple(whole[:shared]), tuple(whole[shared:]))
    expected = trl.parse_response(theirs, list(said.response), list(said.prompt), **TOOLS)
    assert chat.parse(said)["tool_calls"] == expected["tool_calls"] == [CALL]


@pytest.mark.parametrize("name", families.ALL)
def test_a_turn_ends_at_the_token_at_which_trl_ends_it(name):
    chat = chat_format(name)
    words = chat.render.tokenizer
    if chat.render.needs_parts:
        # TRL gives these templates parts only through a processor.
        theirs = words.get_vocab().get("<end_of_utterance>", words.eos_token_id)
    elif name.startswith(("phi3", "phi4_mini", "llama3_1_v2")):
        # These go on past the turn, and TRL takes a token of what follows.
        theirs = words.get_vocab()["<|end|>" if "phi" in name else "<|eot_id|>"]
    else:
        theirs = trl.get_chat_template_end_of_turn_token_id(words)
    assert chat.closing_ids() == ([] if theirs is None else [theirs])
