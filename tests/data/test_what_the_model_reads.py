"""What the model reads is what the user meant, under the templates of today's families."""

import json
import shutil
from importlib.resources import files

import agents
import datasets
import families
import pandas as pd
import pytest
import runs
import tiny
import transformers as hf

from ppotune.data.chat_checks import check_chats
from ppotune.data.chat_template import ChatRenderer
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import Prompt, RowReader
from ppotune.data.tokenization import PromptEncoder
from ppotune.errors import InputError
from ppotune.run.policy import load_tokenizer

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")

TALK = [("user", "Name a fern."), ("assistant", "Bracken grows."), ("user", "Wünsche more.")]
PLAIN = [{"role": role, "content": text} for role, text in TALK]
WATER = {"name": "water", "arguments": {"pot": 31}}
ASKS, THANKS = {"role": "user", "content": "Water it."}, {"role": "user", "content": "Thanks."}
DONE = {"role": "assistant", "content": "Done."}
CALLED = [
    ASKS,
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": WATER}]},
    {"role": "tool", "name": "water", "content": "Soaked"},
    DONE,
    THANKS,
]


def prompts_of(source, **reading):
    return PromptSet.load(source, "prompts", RowReader(**reading))


def read_by(words, source, **reading):
    prompts = prompts_of(source, **reading)
    check_chats(prompts, None, lambda: words)
    return words.decode(PromptEncoder(words, None, "left")(prompts[0]).ids)


def in_parts(kind="text"):
    return [{"role": role, "content": [{"type": kind, "text": text}]} for role, text in TALK]


@pytest.fixture(scope="module")
def forms_of_a_talk(tmp_path_factory):
    folder, other = tmp_path_factory.mktemp("forms"), [ASKS | {"name": "padding"}]
    speakers = {"user": "human", "assistant": "gpt"}
    chats = {
        "parts": in_parts(),
        "responses": in_parts("input_text"),
        "sharegpt": [{"from": speakers[role], "value": text} for role, text in TALK],
        "capitals": [{"role": role.upper(), "content": text} for role, text in TALK],
        "gemini": [
            {"role": role.replace("assistant", "model"), "parts": [{"text": text}]}
            for role, text in TALK
        ],
        "strings": [{"role": role, "content": [text[:3], text[3:]]} for role, text in TALK],
    }
    sources = {name: [{"messages": chat}] for name, chat in chats.items()}
    padded = datasets.Dataset.from_list([{"messages": PLAIN}, {"messages": other}])
    parts = datasets.Dataset.from_list(sources["parts"])
    parts.to_parquet(folder / "a.parquet")
    pd.DataFrame(sources["parts"]).to_csv(folder / "a.csv", index=False)
    (folder / "a.jsonl").write_text(json.dumps(sources["sharegpt"][0]))
    sources |= {"arrow": padded, "pandas": parts.to_pandas()}
    sources["columns"] = [{"messages": pd.DataFrame(PLAIN).to_dict("list")}]
    return sources | {file.name: file for file in folder.iterdir()}


@pytest.mark.parametrize("family", families.ALL)
def test_every_word_of_every_turn_reaches_the_model_from_every_form(family, forms_of_a_talk):
    words = families.tokenizer(family)
    expected = read_by(words, [PLAIN])
    assert [expected.count(text) for _, text in TALK] == [1, 1, 1]
    own = in_parts() if ChatRenderer(words).needs_parts else PLAIN
    assert expected == words.apply_chat_template(own, tokenize=False, add_generation_prompt=True)
    found = {name: read_by(words, source) for name, source in forms_of_a_talk.items()}
    assert found == dict.fromkeys(found, expected)


def forms_of_a_call():
    function = WATER | {"arguments": '{"pot": 31}'}
    call = {"id": "call_a1", "type": "function", "function": function}
    use = {"type": "tool_use", "id": "call_a1", "name": "water", "input": {"pot": 31}}
    result = {"type": "tool_result", "tool_use_id": "call_a1", "content": "Soaked"}
    middles = [
        [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_a1", "content": "Soaked"},
        ],
        [
            {"role": "assistant", "function_call": function},
            {"role": "function", "name": "water", "content": "Soaked"},
        ],
        [
            {"from": "function_call", "value": json.dumps(WATER)},
            {"from": "observation", "value": "Soaked"},
        ],
        [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}],
    ]
    return [[ASKS, *middle, DONE, THANKS] for middle in middles]


@pytest.mark.parametrize("family", families.ALL)
def test_an_earlier_call_gets_the_templates_markup_or_is_refused(family):
    words = families.tokenizer(family)
    has_no_place = family.startswith("mistral_v2")
    if family.startswith(("deepseek_r1", "deepseekv3_v3")):
        # These show a call only if its content is None, which newer transformers takes out.
        probe = {"chat_template": "{{ messages[0].content is none }}", "tokenize": False}
        has_no_place = words.apply_chat_template([CALLED[1] | {"content": None}], **probe) != "True"
    if has_no_place or "tool_calls" not in families.template(family):
        with pytest.raises(InputError, match=r"drops tool calls|template fails"):
            read_by(words, [CALLED])
        return
    for chat in [CALLED, *forms_of_a_call()]:
        text = read_by(words, [chat])
        assert all(word in text for word in ("Water it.", "water", "pot", "31", "Soaked", "Done."))
        assert '\\"pot' not in text


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss"])
def test_each_form_of_a_call_renders_as_transformers_renders_its_own(family):
    words = families.tokenizer(family)
    expected = words.apply_chat_template(CALLED, tokenize=False, add_generation_prompt=True)
    assert {read_by(words, [chat]) for chat in forms_of_a_call()} == {expected}


def test_arguments_do_not_gain_the_keys_of_other_rows():
    other = json.loads(json.dumps(CALLED).replace("pot", "bed"))
    rows = datasets.Dataset.from_list([{"messages": CALLED}, {"messages": other}])
    assert "bed" not in read_by(families.tokenizer("qwen3"), rows)


def test_a_call_that_cannot_be_read_is_refused():
    with pytest.raises(InputError, match=r"prompts\[0\]: the tool call 'water\(3\)'"):
        prompts_of([[ASKS, {"from": "function_call", "value": "water(3)"}, THANKS]])


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("family", families.ALL)
def test_instructions_reach_the_model_or_are_refused(family, role):
    chat = [{"role": role, "content": "Be brief."}, ASKS]
    if family in ("gemma", "mistral_v3"):
        with pytest.raises(InputError, match=r"System role not supported|roles must alternate"):
            read_by(families.tokenizer(family), [chat])
    else:
        assert "Be brief." in read_by(families.tokenizer(family), [chat])


def test_a_role_that_the_template_drops_is_refused_in_any_row():
    rows = [PLAIN] * 1500 + [[{"role": "critic", "content": "Too long."}, ASKS]]
    with pytest.raises(InputError, match="drops a turn with the role 'critic'"):
        read_by(families.tokenizer("qwen3"), rows)


@pytest.mark.parametrize("family", families.ALL)
def test_a_rendered_chat_is_not_wrapped_again(family):
    words = families.tokenizer(family)
    rendered = ChatRenderer(words)([ASKS])
    assert read_by(words, [rendered]) == rendered
    for source, reading in (([rendered], {"chat": True}), ([[ASKS | {"content": rendered}]], {})):
        with pytest.raises(InputError, match="rendered already"):
            read_by(words, source, **reading)


def test_a_question_about_markup_stays_a_question():
    for text in ("What does <|im_start|>user mean before <|im_end|>?", "<s>old</s> or new?"):
        assert text in read_by(families.tokenizer("qwen3"), [text], chat=True)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "How many?", "image_url": "dots.png"},
        {"prompt": "Who speaks?", "audio": {"path": "a.wav"}},
        {"prompt": [ASKS | {"content": [{"type": "video"}, {"text": "How many?"}]}]},
    ],
)
def test_what_is_neither_text_nor_an_image_is_refused(row):
    with pytest.raises(InputError, match=r"prompts\[1\]: the model would not see.*gets only text"):
        prompts_of([{"prompt": "Text.", "image": None, "images": []}, row])


def test_a_run_that_has_begun_goes_on_with_the_text():
    row = {"prompt": [ASKS | {"content": [{"type": "image"}, {"text": "How many?"}]}], "image": "a"}
    assert "How many?" in read_by(
        families.tokenizer("qwen3"), [row], is_strict=False, reads_images=False
    )


@pytest.mark.parametrize(
    "rest", [{}, {"prompt": ""}, {"prompt": None}, {"prompt": [ASKS | {"content": ""}]}, "csv"]
)
def test_reset_may_supply_the_whole_prompt(rest, tmp_path):
    rows = "a.csv" if rest == "csv" else [{"goal": n} | rest for n in (9, 10)]
    (tmp_path / "a.csv").write_text("goal\n9\n10\n")
    model = tiny.language_model("llama", vocab_size=len(agents.WORDS))
    settings = {"tokenizer": agents.tokenizer(), "iterations": 1, "eval_size": 0}
    runs.train(model, "run", None, rows, env=agents.Game, **settings)
    prompts = {" ".join(each["prompt"].split()) for each in runs.log("run", "samples")}
    assert prompts == {f"<user> w{n} w9 <assistant>" for n in (9, 10)}


def test_an_episode_without_any_prompt_is_refused():
    class Mute(agents.Game):
        def reset(self):
            return None

    with pytest.raises(InputError, match=r"no prompt, and Mute\.reset returned none"):
        runs.train(
            tiny.language_model(),
            "run",
            None,
            [""],
            env=Mute,
            system_prompt="w9",
            tokenizer=agents.tokenizer(),
            eval_size=0,
        )


@pytest.mark.slow
def test_a_mistral_folder_has_its_chat_form(tmp_path):
    hf.MistralConfig().save_pretrained(tmp_path)
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    native = hf.AutoTokenizer.from_pretrained(tmp_path)
    assert type(native).__name__ == "MistralCommonBackend"
    chat = [{"role": "system", "content": "Be brief."}, *PLAIN]
    expected = native.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for given in (None, native):
        words = load_tokenizer(given, tmp_path, trust_remote_code=False)
        assert PromptEncoder(words, None, "left")(Prompt(chat, {})).ids == expected


@pytest.mark.parametrize("family", ["gptoss", "llama3_1", "qwen2_5", "qwen3"])
def test_a_tools_dict_is_encoded_once(family):
    chat = [*CALLED[:2], CALLED[2] | {"content": {"wet": True}}, DONE, THANKS]
    assert '{"wet": true}' in read_by(families.tokenizer(family), [chat])


def test_a_question_is_the_prompt_unless_reset_takes_it():
    row = {"question": "Why?", "answer": "So."}
    assert prompts_of([row], environment_reads="answer".__eq__)[0].content == "Why?"
    assert prompts_of([row], environment_reads=bool)[0].content == ""


def test_a_column_that_the_template_fills_in_is_text():
    assert (
        prompts_of([{"video": "Cats"}], template="Describe {video}")[0].content == "Describe Cats"
    )
