import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import runs
import tiny
from datasets import Dataset
from markdown_blocks import ppotune_commands
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import ppotune
from ppotune import InputError
from ppotune.cli.main import main
from ppotune.data.rows import Prompt
from ppotune.rewards import exact_match, json_schema, math_answer
from ppotune.rewards.combined import Reward, RewardConfig
from ppotune.rewards.context import RewardContext
from ppotune.rollouts import Rollout
from ppotune.run.settings import RunSettings
from ppotune.types import Trajectory

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")
WORKED = "Each of 3 crates holds 6 jars, so there are 3 * 6 = <<3*6=18>>18 jars.\n#### 18"
PERSON = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}


@pytest.mark.parametrize(
    "response",
    [
        *("18", "18.", "18.0", "$18", "**18**", "#### 18", "####18", r"\boxed{18}", WORKED),
        *(r"$\boxed{\$18}$", r"\[ \boxed{18 \text{ jars}} \]", r"\boxed{\frac{36}{2}}", "x = 18"),
        "The sum of 7 and 11 is 18.",
        *("7 + 11 = 18", "It is 18, not 17.", "It's not 17 but 18", "1.8e1"),
        "To get the answer: half of 6 * 6 is 18.",
        "Half of it is 9. 18 jars are there in all.",
        "7 + 11\n= 18",
        "She pays $2 for each of 9, which makes $18.",
        "The answer is 18, since 2 of the 20 broke.",
        "Answer: 3 x 6 = 18 jars in 3 crates",
        "**Final Answer:**\n\n18",
        r"It is \boxed{18}. To check, 18 - 11 = 7. So \boxed{18.0}.",
        "#### Step 1\nThere are 3 crates.\n#### 2. Multiply\nThat makes 18 jars.",
        "1. Take 9.\n2. Double it.\n3. That is 18.",
        "If 3 or more crates come, 3 are kept. She then has 18 jars.",
        r"<think>Is it \boxed{17} or \boxed{19}?</think>It is 18.",
        r"Is it \boxed{17}?</think>It is 18.",
    ],
)
def test_right_answers(response):
    assert math_answer([response], [WORKED]) == [1]


@pytest.mark.parametrize(
    "response",
    [
        *("", "No idea.", "17", "180", "-18", "1.8", "18.5", "A18", "18 + 1", r"\boxed{}"),
        *("16, 17, 18", "18, 19, 20", "16,17,18", "16 17 18", "16\n17\n18", "- 17\n- 18", "17; 18"),
        *("17 or 18", "18 or 19", "It is 17 jars, or maybe 18 jars.", "17. Or perhaps 18."),
        *("The answer is 18 or 19.", "The answers are 18, 19 and 20.", "#### 18, 19", "17-18"),
        *(r"\boxed{17} \boxed{18}", r"\boxed{18}. No: \boxed{17}", r"\boxed{17, 18}", "[17, 18]"),
        *(r"\boxed{18} or 19", r"\boxed{18 \text{ or 19}}", r"\boxed{18 \text{ or } 19}"),
        *(r"\boxed{\pm 18}", "$17$ or $18$", "#### 17\n#### 18", "\\boxed{18}\n#### 17"),
        "The answer is 17. The answer is 18.",
        *("not 18", "The answer is not 18.", "It is 17, not 18.", "It isn't 17 or 18", "x ≠ 18"),
        *("Could be 17, could be 18", "17 jars, 18 jars", "It is 17. It is 18.", "1. 17\n2. 18"),
        r"18 are in the crates, so \boxed{20}",
        *("What is 7 + 11?", r"\boxed{3 \times 6}"),
        *("<think>18</think>", "<think>18</think>17", r"<think>It is \boxed{18}"),
    ],
)
def test_wrong_answers_and_guesses(response):
    assert math_answer([response], [WORKED]) == [0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (18, "18", "81"),
        (0, "It is 0.", "10"),
        (1e-5, "0.00001", "1"),
        (1e-7, "1e-7", "0.0000002"),
        (0, "0.0", "0.0000001"),
        ("1/3", "0.333333", "0.33"),
        (0.0015, "It is 1.5e-3 m.", "It is 1.5e3 m."),
        (6.02e23, r"$6.02 \times 10^{23}$", "6.02E22"),
        ("2e-1", r"\boxed{2e - 1}", "2e"),
        (4, "3 1/2 + 1/2 = 4", "What is 3 1/2 + 4?"),
        (3.5, "It takes 3 1/2 cups.", "It takes 1/2 cup."),
        ("-3 1/2", r"That is -3\frac{1}{2} degrees.", "-2.5"),
        ("#### 1,250", "She has $1250.", "250"),
        ("1250", "That is 1,250 in all.", "1, 250"),
        ("#### -3", "It falls to \N{MINUS SIGN}3 degrees.", "3"),
        ("The total is 18 jars.", "18", "17"),
        (r"Halve 1: $\boxed{\frac{1}{2}}$.", "It is 0.5 or 1/2.", "1"),
        (r"\frac{\sqrt{2}}{2}", r"So $\frac{1}{\sqrt{2}}$ it is.", r"$\sqrt{2}$"),
        ("x^2 + 2x + 1", "The answer is (x + 1)^2", "x^2 + 1"),
        ("(3, 4)", r"\boxed{(3,4)}", r"\boxed{(4,3)}"),
        ("2, 3", r"\boxed{3} and \boxed{2}", "2, 3 or 4"),
        ("3000000", r"\boxed{3 \times 10^6}", "3"),
        (r"\frac{270}7\text{ degrees}", r"\boxed{\frac{270}{7}}", "7"),
        ("B", r"\boxed{B}", r"\boxed{C}"),
        (["3", "4"], "4", "3 or 4"),
    ],
)
def test_forms_of_the_answer(answer, right, wrong):
    assert math_answer([right, wrong], [answer] * 2) == [1, 0]


def test_math_works_off_the_main_thread_and_on_degenerate_text():
    texts = ["18", "9" * 50_000, r"\boxed{" * 5000, "$a " * 5000, "1, " * 5000, "answer: " * 2000]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(math_answer, texts, ["18"] * 6).result() == [1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("reward", [math_answer, exact_match])
def test_a_row_without_an_answer_is_not_scored(reward):
    assert reward(["", "nan", ""], [None, float("nan"), " "]) == [None] * 3


def test_exact_match():
    outputs = [" STRASSE\n", "<think>Bonn?</think> Straße", "Straße.", "Straße or Weg", ""]
    assert exact_match(outputs, ["Straße "] * 5) == [1, 1, 0, 0, 0]
    assert exact_match(["7", "7", "nyc"], [7, 7.0, ["New York", "NYC"]]) == [1, 1, 1]


def test_json_schema():
    good = ['{"age": 3}', '<think>{}</think> {"age": 3}\n']
    bad = ['{"age": "3"}', "{}", '{"age": 3} {"age": 4}', 'Here: {"age": 3}', "", "[" * 100_000]
    bad += ['{"age": 3, "height": NaN}']
    assert json_schema(PERSON)(good + bad) == [1] * 2 + [0] * 7
    assert json_schema({})(["1", "one"]) == [1, 0]


def test_each_rows_own_schema_as_text_or_as_arrow_pads_it():
    other = {"type": "object", "properties": {"name": {"const": "a"}}}
    padded = Dataset.from_list([{"schema": PERSON}, {"schema": other}])["schema"]
    schemas = [*padded, json.dumps(PERSON), None]
    assert json_schema()(['{"name": "a"}'] * 4, schemas) == [0, 1, 0, None]


def test_bad_schemas(monkeypatch):
    for schema in ({"type": "person"}, "{", "", 3):
        with pytest.raises(InputError, match="is no JSON schema"):
            json_schema(schema)
    monkeypatch.setattr("urllib.request.urlopen", lambda *_: pytest.fail("A URL was fetched."))
    with pytest.raises(InputError, match="nothing outside it is fetched"):
        json_schema({"$ref": "http://127.0.0.1:9/schema.json"})(["1"])


def word_tokenizer(words, **options):
    core = Tokenizer(models.WordLevel({w: n for n, w in enumerate(["<eos>", *words])}, words[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", **options)


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
def test_a_run_leaves_out_reasoning_that_only_the_tokens_show(special):
    tokenizer = word_tokenizer(["q", "a", "<think>", "</think>"], extra_special_tokens=special)

    def score(prompt, response, **more):
        ids = (tuple(tokenizer.encode(text)) for text in (prompt, response))
        row, trajectory = Prompt("q", {"Answer": "a"}), Trajectory(*ids)
        rollout = Rollout.decode(row, "q", trajectory, tokenizer, (), is_causal=True)
        facts = {"stop_sequences": (), "is_training": True, "global_step": 0, "max_steps": 1}
        context = RewardContext(tokenizer=tokenizer, columns=[], present_columns=[], **facts)
        reward = Reward.build(exact_match, RewardConfig.of(RunSettings()), row.columns)
        return reward([Rollout(**vars(rollout) | more)], context)[0].by_reward["exact_match"]

    assert score("q", "<think> q </think> a <eos>") == 1
    assert score("q", "<think> a") == 0
    assert score("q <think>", "q </think> a") == 1
    assert score("q <think>", "a") == 0
    parsed = {"role": "assistant", "thinking": "q", "content": "a"}
    assert score("q", "q a", parsed_response=parsed) == 1


def test_a_file_in_gsm8ks_form_needs_no_python_and_no_column_flag(capsys):
    """It runs the docs' commands, with a model that writes nothing but 6 and 7."""
    tiny.language_model("llama", vocab_size=3).save_pretrained("model")
    word_tokenizer(["6", "7"], chat_template=tiny.CHAT_TEMPLATE.replace("w", "")).save_pretrained(
        "model"
    )
    page = (Path(__file__).parents[2] / "docs/rewards.md").read_text()
    text = page.partition("## A judge")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model")
    rows = [
        {"question": f"A jar has {n + 7} plums, and {n} go. How many stay?"}
        | {"answer": f"{n + 7} - {n} = <<{n + 7}-{n}=7>>7 plums stay.\n#### 7"}
        for n in range(30)
    ]
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    smaller = ["--iterations=6", "--batch-size=16", "--max-new-tokens=1", "--learning-rate=1e-2"]
    printed = {}
    for command, *flags in ppotune_commands(text):
        main(
            [
                command,
                *flags,
                *(["--json", "--samples-per-prompt=8"] if command == "eval" else smaller),
            ]
        )
        printed[command] = capsys.readouterr().out
    assert "Reward math_answer: mean" in printed["check"]
    samples = runs.log("tuned", "samples")
    assert all(each["reward"] == (each["reply"].strip() == "7") for each in samples)
    result = json.loads(printed["eval"])
    assert result["reward/math_answer"] > 0.9 > result["baseline"]["reward/math_answer"]


def test_a_list_of_names_is_kept_for_eval(model_folder):
    rows = [{"prompt": prompt, "answer": "5"} for prompt in runs.PROMPTS]
    Path("rows.json").write_text(json.dumps(rows))
    runs.train(model_folder, "run", ["exact_match", "math_answer"], "rows.json", iterations=1)
    assert {"reward/exact_match", "reward/math_answer"} <= ppotune.evaluate("run").keys()


def test_answer_column_is_kept_for_eval_and_resuming(model_folder):
    rows = [{"prompt": prompt, "answer": "no", "target": "w5"} for prompt in runs.PROMPTS]
    Path("rows.json").write_text(json.dumps(rows))
    always = {"sequence_bias": [[[5], 100.0]]}
    settings = {"iterations": 1, "max_new_tokens": 1, "eval_generation_kwargs": always}
    # The folder's name is no input of the run, although the reward is spelt alike.
    given = model_folder, "exact_match", "exact_match", "rows.json"
    runs.train(*given, answer_column="target", **settings)
    result = runs.train(*given, resume=True, **settings | {"iterations": 2})
    assert [each["reward/exact_match"] for each in result.evaluations] == [1, 1, 1]
    assert ppotune.evaluate("exact_match")["reward"] == 1


@pytest.mark.parametrize(
    ("reward", "settings", "error"),
    [
        (
            "math_answer",
            {},
            "needs a column answer, and the prompts have solution.*--answer-column",
        ),
        ([json_schema], {}, "needs a column schema"),
        ("ppotune.rewards:exact_match", {"answer_column": "gold"}, "needs a column gold"),
        (runs.high_words, {"answer_column": "solution"}, "answer_column has no effect"),
        (json_schema(PERSON), {"answer_column": "solution"}, "answer_column has no effect"),
    ],
)
def test_mistakes_show_before_the_model_loads(reward, settings, error):
    rows = [{"prompt": prompt, "solution": "1"} for prompt in runs.PROMPTS]
    with pytest.raises(InputError, match=error):
        runs.train("no-such-folder/model", "out", reward, rows, **settings)


def test_a_misspelt_name_gets_the_ready_ones(capsys):
    Path("p.txt").write_text("w1")
    with pytest.raises(SystemExit):
        main(["check", "--model", "m", "--prompts", "p.txt", "--reward", "math"])
    assert "math_answer, exact_match, json_schema" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reward", "module", "extra"),
    [("math_answer", "math_verify", "math"), ("json_schema", "jsonschema", "json")],
)
def test_a_missing_extra_gives_its_command(reward, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"ppotune\[{extra}\].*pip install {module}"):
        Reward.build(reward, RewardConfig.of(RunSettings()), ["answer", "schema"])


@pytest.mark.parametrize(
    ("written", "value", "part"),
    [
        ("3π", r"3\pi", "3"),
        ("π/2", r"\frac{\pi}{2}", "2"),
        ("√9", "3", "9"),
        ("2√3", r"2\sqrt{3}", "3"),
        ("sqrt(16)", "4", "16"),
        ("5²", "25", "5"),
    ],
)
def test_a_number_keeps_its_root_its_power_and_its_pi(written, value, part):
    for form in ("{}", "The answer is {}.", "That leaves {} in all.", r"\boxed{{{}}}"):
        assert math_answer([form.format(written)] * 2, [value, part]) == [1, 0], form
