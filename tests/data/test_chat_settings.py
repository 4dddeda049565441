"""System prompts, template options, tools and a prefilled turn, from the row to the run."""

import json
import shutil
from pathlib import Path

import pytest
import runs
import tiny

from ppotune import InputError, PPOWarning, RewardModel
from ppotune.cli import train as command
from ppotune.data.chat_template import ChatRenderer
from ppotune.data.rows import RowReader
from ppotune.data.tokenization import PromptEncoder

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
    "{{ {'system': 'w4', 'user': 'w2', 'assistant': 'w3'}[m.role] }} {{ m.content }} <eos> "
    "{% endfor %}{% if add_generation_prompt %}w3 {% if enable_thinking %}w5 {% endif %}{% endif %}"
)


def turn(role, content):
    return {"role": role, "content": content}


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


ASKS = [turn("user", "w7")]
PREFILLED = [*ASKS, turn("assistant", "w8")]


def ids(row, limit=None, **reading):
    encoder = PromptEncoder(tiny.tokenizer(chat_template=TEMPLATE), limit, "left")
    return encoder(RowReader(**reading)(row)).ids


def train(model, folder, rows, reward=runs.high_words, **settings):
    return runs.train(model, folder, reward, rows, **{"eval_size": 0, "iterations": 1} | settings)


def test_plain_text_is_wrapped():
    assert ids("w7", chat=True) == ids({"a": "w7"}, chat=True, template="{a}") == [2, 7, 0, 3]
    for row in ("w7", {"prompt": "w7"}, ASKS, {"instruction": "w7"}):
        assert ids(row, system_prompt="w6") == [4, 6, 0, 2, 7, 0, 3]
    for row in ({"prompt": "w7", "system": "w9"}, [turn("system", "w9"), *ASKS]):
        assert ids(row, system_prompt="w6") == [4, 9, 0, 2, 7, 0, 3]


def test_an_instruction_becomes_a_chat_without_headings():
    row = {"instruction": "a", "input": "b", "history": [["w7", "w8"]], "output": "c"}
    prompt = RowReader(chat=True)(row)
    assert prompt.content == [*PREFILLED, turn("user", "a\n\nb")]
    assert prompt.columns["original_output"] == "c"


@pytest.mark.parametrize("form", [lambda value: value, json.dumps, repr])
def test_options_and_tools_reach_the_template(form):
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    row = {"prompt": ASKS, "tools": form([tool("w10"), tool("w11")])}
    assert ids(row, **thinks) == [10, 11, 2, 7, 0, 3, 5]
    row = {"prompt": ASKS, "chat_template_kwargs": form({"enable_thinking": False})}
    assert ids(row | {"tools": form([])}, **thinks) == [2, 7, 0, 3]


def test_a_cut_leaves_room_for_the_tools():
    row = {"prompt": "w7 w8 w9", "tools": [tool("w10")]}
    assert ids(row, 6, chat=True) == [10, 2, 8, 9, 0, 3]


def test_arrow_does_not_mix_the_rows_schemas_and_options():
    datasets = pytest.importorskip("datasets")
    rows = [
        {"prompt": ASKS, "tools": [tool("w10", a=1)], "chat_template_kwargs": {"x": 1}},
        {"prompt": ASKS, "tools": [tool("w11", b=2)], "chat_template_kwargs": {"y": 2}},
    ]
    data = datasets.Dataset.from_list(rows)
    for row in (data[1], data.to_pandas().to_dict("records")[1]):
        options = RowReader(chat_template_kwargs={"x": 3})(row).template_options
        assert options == {"x": 3, "y": 2, "tools": [tool("w11", b=2)]}


def test_any_messages_are_rendered_with_a_prompts_options():
    prompt = RowReader(continue_final_message=True)({"prompt": PREFILLED, "tools": [tool("w10")]})
    options = {"add_generation_prompt": True}
    render, own = (
        ChatRenderer(tiny.tokenizer(chat_template=TEMPLATE), options),
        prompt.template_options,
    )
    assert render(PREFILLED, own) == "w10 w2 w7 <eos> w3 w8"
    assert render(PREFILLED, own, add_generation_prompt=False).endswith("w3 w8 <eos> ")
    assert render([*PREFILLED, *ASKS], own).endswith("w3 w8 <eos> w2 w7 <eos> w3 ")


def test_a_real_template_gives_what_transformers_gives():
    trl = pytest.importorskip("trl")
    template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    words, tools = tiny.tokenizer(chat_template=template), [tool("add", type="object")]
    reader = RowReader(system_prompt="w6", chat_template_kwargs={"enable_thinking": False})
    prompt = reader({"prompt": "w7", "tools": tools})
    chat, options = (
        [turn("system", "w6"), *ASKS],
        {"add_generation_prompt": True, "tokenize": False},
    )
    text = ChatRenderer(words)(prompt.content, prompt.template_options)
    assert text == words.apply_chat_template(chat, tools, enable_thinking=False, **options)
    assert '"name": "add"' in text
    assert text.endswith("</think>\n\n")


def test_a_prefilled_turn_is_continued(model_folder, tmp_path):
    classifier = RewardModel(
        tiny.classifier(["reward"]), tokenizer=tiny.tokenizer(chat_template=TEMPLATE)
    )

    def by_hand(prompts, completions):
        assert prompts == [PREFILLED] * 4
        return classifier([[*ASKS, turn("assistant", "w8" + c[0]["content"])] for c in completions])

    rows = [{"prompt": PREFILLED}]
    train(model_folder, tmp_path, rows, [classifier, by_hand], continue_final_message=True)
    for sample in runs.log(tmp_path, "samples"):
        assert sample["prompt"] == "w2 w7 w3 w8"
        assert sample["rewards"]["model"] == sample["rewards"]["by_hand"]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": PREFILLED}, {}, "taken off.*original_output.*continue_final_message"),
        (ASKS, {"continue_final_message": True}, "no prompt ends with an assistant's turn"),
        (ASKS, {"chat_template_kwargs": {"thinking": True}}, "does not read thinking"),
        ({"prompt": "w7", "system": "w9"}, {"system_prompt": "w6"}, "system text of its own"),
        ({"prompt": "w7", "tools": [tool("w10")]}, {}, "column tools goes to the rewards alone"),
        ({"prompt": ASKS, "tools": "hammer"}, {}, "column tools goes to the rewards alone"),
    ],
)
def test_what_does_not_reach_the_model_is_said_once(row, settings, message, model_folder, tmp_path):
    with pytest.warns(PPOWarning, match=message) as caught:
        train(model_folder, tmp_path, [row, row], **settings)
    assert sum(each.category is PPOWarning for each in caught) == 1


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": ASKS, "tools": [tool("w10")]}, {}, "cannot render them"),
        (ASKS, {"chat_template_kwargs": {"tools": [tool("w10")]}}, "cannot render them"),
        ({"prompt": ASKS, "tools": '[{"type": '}, {}, r"prompts.*tools is .*broken JSON"),
        ({"prompt": ASKS, "chat_template_kwargs": "fast"}, {}, "Give a dict"),
        (ASKS, {"chat_template_kwargs": {"continue_final_message": True}}, "as a setting"),
        ("w7", {"chat_template_kwargs": {"enable_thinking": True}}, "no effect on .* plain text"),
        ("w7", {"chat": True, "tokenizer": tiny.tokenizer()}, "no chat template"),
    ],
)
def test_refusals_come_before_any_model_loads(row, settings, message, tmp_path):
    settings = {"tokenizer": tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)} | settings
    with pytest.raises(InputError, match=message):
        train(tmp_path / "absent", tmp_path, ["w7", row], str(tmp_path / "absent"), **settings)


def test_a_run_that_has_begun_with_unseen_tools_resumes(model_folder, tmp_path, monkeypatch):
    rows = [{"prompt": ASKS, "tools": [tool("w10")]}]
    with monkeypatch.context() as older:
        older.setattr("ppotune.data.chat_checks._require_whole", lambda *_: None)
        train(model_folder, tmp_path, rows)
    assert len(train(model_folder, tmp_path, rows, resume=True, iterations=2).metrics) == 2


def test_a_version_1_run_resumes_and_takes_no_system_prompt(tmp_path):
    stored = Path(__file__).parents[1] / "formats/v1"
    shutil.copytree(stored / "run", tmp_path / "run")
    options = {"resume": True, "iterations": 3, "reward_timeout": 60}
    with pytest.raises(InputError, match="prompts are not those"):
        runs.train(stored / "base", tmp_path / "run", system_prompt="w6", **options)
    assert len(runs.train(stored / "base", tmp_path / "run", **options).metrics) == 3


@pytest.mark.usefixtures("in_tmp_path")
def test_the_settings_are_flags_and_are_saved(tmp_path):
    model = tiny.saved(tiny.language_model(), tmp_path / "model", chat_template=TEMPLATE)
    Path("a.jsonl").write_text(
        "\n".join(map(json.dumps, [{"prompt": "w7"}, {"prompt": PREFILLED}]))
    )
    flags = (
        "--prompts a.jsonl --reward runs:high_words --output-dir a --iterations 1 --batch-size 2 "
        "--samples-per-prompt 1 "
        r"--eval-size 0 --no-progress --chat --system-prompt w6\nw9 --continue-final-message "
        '--reward-retries 0 --reward-timeout 60 --chat-template-kwargs {"enable_thinking":true}'
    )
    command.main(["--model", model, *flags.split()])
    prompts = {" ".join(each["prompt"].split()) for each in runs.log("a", "samples")}
    assert prompts == {"w4 w6 w9 w2 w7 w3 w5", "w4 w6 w9 w2 w7 w3 w8"}
    saved = command.parse(["--config", "a/settings.yaml"])
    assert (saved.chat, saved.reward_retries, saved.reward_timeout) == (True, 0, 60)
    command.main(["--config", "a/settings.yaml", "--output-dir", "b", "--no-progress"])
    runs.assert_same_run("a", "b")
