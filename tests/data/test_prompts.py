"""A file as people really save it gives the same prompts as a clean one."""

import json
import random
import warnings

import datasets
import pytest
import tiny
from tokenizers.processors import TemplateProcessing

from ppotune.data import text_files
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import Prompt, RowReader
from ppotune.data.splits import load_prompt_sets
from ppotune.data.tokenization import PromptEncoder
from ppotune.errors import InputError, PPOWarning

ROWS = [
    {"prompt": 'Café, "au lait"; 5 €', "answer": "007"},
    {"prompt": "NA", "answer": ""},
    {"prompt": "two\nlines", "answer": "1.50"},
]
EXPECTED = [Prompt(row["prompt"], {"answer": row["answer"]}) for row in ROWS]
CSV = 'prompt,answer\n"Café, ""au lait""; 5 €",007\nNA,\n"two\nlines",1.50\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "clean.csv": CSV,
    "semicolons.csv": 'prompt;answer\n"Café, ""au lait""; 5 €";007\nNA;\n"two\nlines";1.50\n',
    "tabs.tsv": 'prompt\tanswer\nCafé, "au lait"; 5 €\t007\nNA\t\n"two\nlines"\t1.50',
    "table.txt": CSV,
    "header.CSV": CSV.replace("prompt,answer", " Prompt ,ANSWER "),
    "excel.csv": "sep=,\n" + CSV,
    "empty-rows.csv": "\n" + CSV.replace("NA,", "\n,\nNA,") + ",\n\n",
    "empty-column.csv": CSV.replace("answer", "answer,").replace("007", "007,"),
    "spaced.csv": 'prompt, answer\n"Café, ""au lait""; 5 €", 007\nNA, \n"two\nlines", "1.50"\n',
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines.jsonl": LINES.replace("}\n", "}\n\n"),
    "lines.json": LINES,
    "array.jsonl": json.dumps(ROWS),
    "keys.jsonl": LINES.replace('"prompt"', '"Prompt"'),
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def load(source, **reading):
    prompts = PromptSet.load(source, "prompts", RowReader(**reading))
    return [prompts[index] for index in range(len(prompts))]


def written(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.filterwarnings("ignore:.*read as Windows-125")
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_ordinary_variants_give_equal_prompts(encoding, newline, tmp_path):
    def saved(name, text):
        return written(tmp_path, name, text.replace("\n", newline).encode(encoding))

    assert {name: load(saved(name, text)) for name, text in FORMS.items()} == dict.fromkeys(
        FORMS, EXPECTED
    )
    lines = load(saved("plain.txt", "Is that café worth 5 €\n\n  \n007\nNA"))
    assert [prompt.content for prompt in lines] == ["Is that café worth 5 €", "007", "NA"]


def test_other_sources_give_the_same(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (ROWS, iter(ROWS), dataset, dataset.to_pandas(), tmp_path / "rows.parquet"):
        assert load(source) == EXPECTED
    assert all("prompt" in row for row in ROWS)


def test_a_hub_name_goes_to_datasets(monkeypatch):
    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, split: calls.append((*a, split)) or ROWS
    )
    for name in ("me/set", "me/set:test", "me/set:en:test[:5]"):
        assert load(name) == EXPECTED
    assert calls == [
        ("me/set", None, "train"),
        ("me/set", None, "test"),
        ("me/set", "en", "test[:5]"),
    ]


def test_what_is_guessed_or_skipped_is_said(tmp_path):
    with pytest.warns(PPOWarning, match="Skipped the title 'My prompts'"):
        assert load(written(tmp_path, "a.csv", "My prompts,\n\n" + CSV)) == EXPECTED
    with pytest.warns(PPOWarning, match=r"Windows-125\d: 'Café"):
        load(written(tmp_path, "b.csv", CSV.encode("cp1252")))


@pytest.mark.parametrize("label", ["Total", "TOTALS:", "Grand Total", "Subtotal", "Average"])
def test_a_row_of_totals_is_kept_and_pointed_out(label, tmp_path):
    text = f"prompt,answer\nTotal 2 and 3,5\n{label},5\n\n"
    with pytest.warns(PPOWarning, match=f"line 3: '{label}' is read as data"):
        prompts = load(written(tmp_path, "a.csv", text))
    assert [prompt.content for prompt in prompts] == ["Total 2 and 3", label]


def test_a_single_column_may_hold_bare_commas(tmp_path):
    prompts = load(written(tmp_path, "a.csv", "prompt\nWell, then\nNo\n"))
    assert [prompt.content for prompt in prompts] == ["Well, then", "No"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,answer\nx,y\n", "line 1: no header.*--prompt-column"),
        ("a.csv", "prompt,answer\nx,y\nWell, then,y\n", "line 3: 3 cells"),
        ("a.csv", "prompt,answer\nx\n", "line 2: 1 cells"),
        ("a.csv", 'prompt,answer\nx,y\n"open,y\nz,y\n', "line 3: unexpected end"),
        ("a.csv", "prompt,answer\nx,y\n,y\n", "line 3: the prompt is empty"),
        ("a.csv", "prompt,Prompt\nx,y\n", "line 1: two columns"),
        ("a.csv", "prompt,b\nx,y\nprompt,b\n", "line 3: the header stands here again"),
        ("a.csv", "prompt,answer\n", "holds no prompts"),
        ("a.jsonl", '{"prompt": "x"}\n{"prompt": x}\n', "line 2, column 12"),
        ("a.jsonl", '{"prompt": "x"}\n\n{"text": "x"}\n', "line 3: there is no column prompt"),
        ("a.jsonl", '"x"\n{"prompt": "x", "prompt": "y"}', "line 2.*stands twice"),
        ("a.json", '[\n"x",\n7\n]', "line 3: the prompt is 7, not text"),
        ("a.json", '["\\ud83d"]', "line 1: .*surrogate"),
        ("a.json", '[{"messages": [{"from": "human"}]}]', "line 1: .*a role and a content"),
        ("a.txt", "é\n".encode() + "é\n".encode("cp1252"), "line 2: this is not utf-8"),
        ("a.txt", b"one two three four " * 4 + b"\nPK\3\4\0", "line 2: this is binary"),
        ("a.txt", "x\n" + "y" * 1_000_001, "line 2: .*over the limit of 1,000,000"),
        ("a.parquet", "prompt\nx\n", "as Parquet"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_file_is_refused_with_file_line_and_cause(name, content, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(written(tmp_path, name, content))


def test_a_missing_or_huge_file(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"Cannot read data/absent\.txt"):
        load("data/absent.txt")
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="larger than"):
        load(written(tmp_path, "a.csv", CSV))


@pytest.mark.parametrize("name", ["clean.csv", "array.json", "lines.jsonl"])
def test_damaged_bytes_give_prompts_or_our_own_error(name, tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(400):
        data = bytearray(FORMS[name].encode(rng.choice(ENCODINGS)))
        for _ in range(rng.randint(1, 4)):
            place = rng.randrange(len(data))
            data[place : place + rng.randint(0, 3)] = rng.choice(
                [rng.randbytes(1), b'"', b"\n", b"[", b","]
            )
        with warnings.catch_warnings(action="ignore"):
            try:
                outcomes.add(bool(load(written(tmp_path, name, bytes(data)))))
            except InputError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_named_column_and_columns_of_any_type():
    extra = {"prompt": "other", "tests": [1, {"a": None}], "check": len}
    assert load([{"Question": "x"} | extra], column="question") == [Prompt("x", extra)]


def test_alpaca_rows():
    rows = [
        {"instruction": "Add.", "input": "{1}, 2", "output": "3"},
        {"instruction": "Hi.", "output": "Yo"},
    ]
    first, second = load(rows)
    assert first.content == "### Instruction:\nAdd.\n\n### Input:\n{1}, 2\n\n### Response:\n"
    assert second.columns["original_output"] == "### Instruction:\nHi.\n\n### Response:\nYo"
    own, _ = load(rows, template="Q: {instruction} {input} A: ")
    assert own.columns["original_output"] == "Q: Add. {1}, 2 A: 3"


def test_chats_are_rendered_without_their_last_answer():
    chat = [{"role": "user", "content": "w7"}, {"role": "assistant", "content": "w8"}]
    (prompt,) = load([{"messages": chat}])
    assert (prompt.columns, len(chat)) == ({"original_output": "w8"}, 2)
    encoder = PromptEncoder(tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE), None, "left")
    assert encoder(prompt).ids == [2, 7, 0, 3]
    with pytest.raises(InputError, match="no chat template"):
        PromptEncoder(tiny.tokenizer(), None, "left")(prompt)


@pytest.mark.parametrize(("side", "kept"), [("left", [0, 7, 8]), ("right", [0, 5, 6])])
def test_long_prompts_are_cut_around_their_bos_and_counted(side, kept):
    words = tiny.tokenizer()
    words.backend_tokenizer.post_processor = TemplateProcessing(
        "<eos> $A", special_tokens=[("<eos>", 0)]
    )
    encoder = PromptEncoder(words, 3, side)
    found = [
        encoder(Prompt(text, {})).ids for text in ("w5 w6 w7 w8", "w5", "w5 w6 w7 w8", "w1 w2 w3")
    ]
    assert found[:2] == [kept, [0, 5]]
    with pytest.warns(PPOWarning, match=f"2 of the prompts.*on the {side}"):
        encoder.warn_of_truncation()


def test_a_split_is_seeded_and_each_pass_draws_every_prompt():
    def split(seed):
        rows = [f"p{i}" for i in range(10)]
        return load_prompt_sets(rows, None, RowReader(), eval_size=3, seed=seed)

    training, held_out = split(1)
    assert held_out.members == split(1)[1].members != split(2)[1].members
    assert sorted([*training.members, *held_out.members]) == list(range(10))
    drawn = [prompt.content for prompt in training.draw(0, 5, 0) + training.draw(5, 9, 0)]
    assert drawn[:7] != drawn[7:]
    assert sorted(drawn[:7]) == sorted(drawn[7:]) == [f"p{i}" for i in training.members]
