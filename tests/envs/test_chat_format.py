"""The ids between turns, and the reading of tool calls, under real models' chat templates."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers as hf
from agents import add
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils import get_json_schema

from ppotune.data.chat_template import ChatRenderer
from ppotune.envs.chat_format import ChatFormat
from ppotune.errors import InputError
from ppotune.types import Trajectory

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="the templates come with trl")
QUESTION = {"role": "user", "content": "Sum?"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
STOPS = {
    "smollm2": ["<|im_end|>"],
    "qwen2_5": ["<|im_end|>"],
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "gemma3": ["<end_of_turn>"],
    "glm4moe": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|call|>"],
}


def chat_format(name, tools=()):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    core.add_special_tokens(STOPS[name])
    template = Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template.read_text(), bos_token="<s>"
    )
    chat = ChatFormat(ChatRenderer(tokenizer), tokenizer.convert_tokens_to_ids(STOPS[name]))
    return chat.with_tools(list(map(get_json_schema, tools)))


def turn(chat, text):
    encode = chat.render.tokenizer.encode
    return Trajectory(tuple(encode(chat.render([QUESTION]))), tuple(encode(text)))


@pytest.mark.parametrize("is_cut_off", [False, True])
@pytest.mark.parametrize("name", STOPS)
def test_a_users_turn_follows_as_the_template_writes_it(name, is_cut_off):
    chat, observation = chat_format(name), {"role": "user", "content": 'Né "so"\nmore'}
    said = "Three" + ("" if is_cut_off or name == "gptoss" else STOPS[name][0])
    whole = chat.render([QUESTION, {"role": "assistant", "content": "Three"}, observation])
    after = chat.render.tokenizer.decode(chat.ids_after(turn(chat, said), [observation]))
    assert said + after == whole[whole.index("Three") :]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss"]
)
def test_a_tools_result_follows_as_the_template_writes_it(name):
    chat, stop = chat_format(name, [add]), STOPS[name][-1]
    result = {"role": "tool", "name": "add", "content": 'It is "3"'}
    whole = chat.render([QUESTION, {"role": "assistant", "tool_calls": [CALL]}, result])
    after = chat.render.tokenizer.decode(chat.ids_after(turn(chat, stop), [result]))
    assert stop + after == whole[whole.rindex(stop, 0, whole.index("It is")) :]


def test_json_in_tags_needs_no_response_template():
    chat = chat_format("qwen3", [add])
    chat.check()
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    message = chat.parse(turn(chat, f"<think>\nHm\n</think>\n\nSo:\n{call}\n{call}<|im_end|>"))
    expected = {"content": "So:", "reasoning_content": "Hm", "tool_calls": [CALL, CALL]}
    assert message == {"role": "assistant"} | expected


def test_another_form_is_read_by_the_tokenizers_response_template():
    chat = chat_format("llama3_1", [add])
    with pytest.raises(InputError, match="response_template"):
        chat.check()
    function = {"name": "add", "arguments": "{content}"}
    calls = {"open": "add", "close": "<|eot_id|>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": function}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    chat.render.tokenizer.response_template = {
        "start_anchor": "assistant<|end_header_id|>\n\n",
        "fields": fields,
    }
    chat.check()
    assert chat.parse(turn(chat, 'add{"a": 1, "b": 2}<|eot_id|>'))["tool_calls"] == [CALL]
