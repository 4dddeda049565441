"""Formats, layouts and encodings of prompt files: each is read, or refused by name."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys

import datasets
import openpyxl
import pandas as pd
import pytest

from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import Prompt, RowReader
from ppotune.errors import InputError, PPOWarning

pytestmark = pytest.mark.usefixtures("in_tmp_path")

ROWS = [{"prompt": f"Café {n}, please", "answer": str(n)} for n in range(12)]
EXPECTED = [Prompt(row["prompt"], {"answer": row["answer"]}) for row in ROWS]
FRAME = pd.DataFrame(ROWS)
LINES = FRAME.to_json(orient="records", lines=True)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": 'It\'s "x"}\n {y'},
]


def load(source, *encoding):
    prompts = PromptSet.load(source, "prompts", RowReader(), *encoding)
    return [prompts[index] for index in range(len(prompts))]


def contents(source, *encoding):
    return [prompt.content for prompt in load(source, *encoding)]


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return save


FILES = {
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.CSV.BZ2": bz2.compress(FRAME.to_csv(index=False).encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    **{f"{o}.json": FRAME.to_json(orient=o) for o in ("columns", "index", "split", "records")},
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "a.yaml": "".join(f"- prompt: {r['prompt']}\n  answer: '{r['answer']}'\n" for r in ROWS),
    "array.txt": json.dumps(ROWS),
    "indented.txt": json.dumps({"data": ROWS}, indent=1),
    "lines.dat": LINES,
}


@pytest.mark.parametrize("name", FILES)
def test_a_format_gives_the_same_rows(name, saved):
    assert load(saved(name, FILES[name])) == EXPECTED


def test_arrow_files_saved_data_sets_and_dicts_of_columns():
    FRAME.to_feather("a.feather")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    for source in ("a.feather", "saved", "saved/train", "saved/*/*.arrow", FRAME.to_dict("list")):
        assert load(source) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.json", '{"prompt": ["a", "b"]}', ["a", "b"]),
        ("a.json", json.dumps({"messages": [CHAT, CHAT]}), [CHAT, CHAT]),
        ("a.json", json.dumps({"messages": CHAT}), [CHAT]),
        ("a.json", json.dumps({"conversations": [{"messages": CHAT}]}), [CHAT]),
        ("a.json", json.dumps({"conversations": [CHAT], "meta": {"a": 1}}), [CHAT]),
        ("a.txt", '<meta charset="koi8-r">', ['<meta charset="koi8-r">']),
        ("a.csv", 'prompt\n","\n;\n', [",", ";"]),
        ("a.yml", "---\nprompts:\n  - a\n  - 'b: c'\n", ["a", "b: c"]),
        ("a.txt", '["a", "b"]', ["a", "b"]),
        ("a.txt", '[\n  "a",\n  "b"\n]\n', ["a", "b"]),
        ("a.txt", "[3, 1, 2]\n[9, 8]\n[INST] Hi\n", ["[3, 1, 2]", "[9, 8]", "[INST] Hi"]),
        ("a.txt", "BMW makes\nID3 tags are\n", ["BMW makes", "ID3 tags are"]),
        ("a.csv", "prompt\nDear Sir,\nHello\n,\n", ["Dear Sir,", "Hello"]),
        ("a.csv", 'prompt\nWell, then\nint x;\n"a\nb"\n', ["Well, then", "int x;", "a\nb"]),
        ("a.csv", "prompt\ninstruction\nb\n", ["instruction", "b"]),
        ("a.csv", ",prompt\n0,conversation\n1,b\n", ["conversation", "b"]),
        ("a.tsv", 'id\tprompt\n1\t"def f():\n\tpass"\n', ["def f():\n\tpass"]),
    ],
)
def test_what_a_file_holds_is_read_as_typed(name, content, prompts, saved):
    assert contents(saved(name, content)) == prompts


@pytest.mark.parametrize(
    ("name", "content", "warning", "prompts"),
    [
        ("a.tsv", 'prompt\tn\n"Go\t1\nOn\t2\nIt is 6"\t3', "quotes", ['"Go', "On", 'It is 6"']),
        ("a.tsv", 'n\tprompt\n1\t"Go\n2\tIt is 6"\n', "quotes", ['"Go', 'It is 6"']),
        ("a.tsv", 'prompt\tn\n"Go," I said\t1\n', "quotes", ['"Go," I said']),
        ("a.tsv", 'prompt\n"Go\nIt is 6"\n', "line 2: quotes join", ["Go\nIt is 6"]),
        ("a.csv", "Instruction\nprompt,answer\na,b\n", "title 'Instruction'", ["a"]),
        ("a.csv", "Prompt;\n\nprompt;answer\na;b\n", "title 'Prompt'", ["a"]),
        ("a.csv", "Instruction\n\nprompt\na\n", "title 'Instruction'", ["a"]),
        ("a.txt", "- a\n- b\n", "YAML", ["- a", "- b"]),
    ],
)
def test_a_doubtful_reading_is_said(name, content, warning, prompts, saved):
    with pytest.warns(PPOWarning, match=warning):
        assert contents(saved(name, content)) == prompts


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((f"a.{suffix}", POINTER, "Git LFS") for suffix in ("txt", "parquet", "csv")),
        ("a.jsonl.gz", POINTER, "Git LFS"),
        ("a.rtf", "{\\rtf1\\ansi\nHello\\par\n}", "RTF"),
        ("a.txt", "{\\rtf1\\ansi\nHello\\par\n}", "RTF"),
        ("a.txt", "<!DOCTYPE html>\n<html>\n", "HTML"),
        ("a.txt", "```text\nHello\n```\n", "code fence"),
        ("a.txt", '[\n"a"\n"b"\n]', "line 3.*JSON"),
        ("a.docx", b"PK\3\4", "DOCX"),
        ("a.zip", b"PK\3\4", "Unpack"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0), "binary data"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-20], "ended before"),
        ("a.xlsx", "prompt\na\n", "workbook"),
        ("a.json", '{"prompt": ["a", "b"], "n": [1]}', "prompt and n"),
        ("a.yaml", "- a\n- no\n", "item 2.*quotes"),
        ("a.csv", "prompt\n\"[{'role': 'user', 'content': 'cut of\"\n", "line 2.*like a chat"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_what_is_not_read_is_refused_by_name(name, content, message, saved):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(saved(name, content))


def test_a_workbook():
    book = openpyxl.Workbook()
    book.active.append(["Some notes"])
    sheet = book.create_sheet("Data")
    for row in [[], ["Prompt", "Answer"], *([r["prompt"], int(r["answer"])] for r in ROWS)]:
        sheet.append([None, *row])
    book.save("a.xlsx")
    assert load("a.xlsx") == EXPECTED
    sheet.append([None, None, 5])
    book.save("a.xlsx")
    with pytest.raises(InputError, match="sheet Data, row 15: the prompt is empty"):
        load("a.xlsx")


def test_a_folder_or_a_glob(saved):
    saved("set/README.md", "About")
    saved("set/.git/a.txt", "hidden")
    saved("set/data/1.csv", FRAME[:5].to_csv(index=False))
    saved("set/data/2.json", json.dumps(ROWS[5:]))
    assert load("set") == load("set/data/*") == load("set/**/[12].*") == EXPECTED
    saved("set/data/3.json", '[\n""]')
    with pytest.raises(InputError, match=r"3\.json, line 2"):
        load("set")
    with pytest.raises(InputError, match="no such file"):
        load("set/*.csv")


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_a_chat_in_a_cell(column):
    pd.DataFrame({column: [CHAT]}).to_csv("python.csv", index=False)
    pd.DataFrame({column: [json.dumps(CHAT)]}).to_csv("json.csv", index=False)
    dataset = datasets.Dataset.from_dict({column: [CHAT]})
    dataset.to_csv("numpy.csv")
    for source in ("python.csv", "json.csv", "numpy.csv", dataset.to_pandas()):
        assert contents(source) == [CHAT]


def test_a_text_about_a_chat_stays_text():
    texts = [json.dumps(CHAT) + " Explain this.", '[{"role": "admin"}]']
    assert contents([{"prompt": text} for text in texts]) == texts


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Как называется столица Франции?"),
        ("koi8-r", "Как называется столица Франции?"),
        ("cp1250", "Gdzie leży Łódź i jak się tam dostać?"),
        ("cp1252", "¿Cuál es la capital de España?"),
        ("cp1254", "Türkiye'nin başkenti neresidir?"),
        ("shift_jis", "日本の首都はどこですか"),
        ("gbk", "中国的首都是哪里"),
        ("cp949", "한국의 수도는 어디입니까?"),
    ],
)
def test_a_legacy_encoding_is_detected_and_named(encoding, text, saved):
    name = saved("a.csv", f"prompt\n{text}\n".encode(encoding))
    with pytest.warns(PPOWarning, match="is read as .*--encoding"):
        assert contents(name) == [text]
    assert contents(name, encoding) == [text]


def test_a_named_encoding_overrides_the_guess(saved):
    name = saved("a.txt", "Café 5 €".encode("cp1252"))
    assert contents(name, "cp1252") == ["Café 5 €"]
    for encoding, message in (("utf-8", "line 1: this is not utf-8"), ("west", "no encoding west")):
        with pytest.raises(InputError, match=message):
            load(name, encoding)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("me/set:main", ("main", "train")),
        ("me/set:main:test", ("main", "test")),
        ("me/set:test_sft", (None, "test_sft")),
        ("me/set:unsupervised", (None, "unsupervised")),
        ("me/set:dev", ("dev", "train")),
    ],
)
def test_a_word_after_a_hub_name_is_a_subset_or_a_split(name, expected, saved, monkeypatch):
    """The real loader decides, on a folder that is laid out as a Hub repository is."""
    splits = {"default": ["test_sft", "unsupervised"], "main": ["train", "test"], "dev": ["train"]}
    configs = []
    for subset, names in splits.items():
        files = [{"split": split, "path": f"{subset}-{split}.json"} for split in names]
        configs.append({"config_name": subset, "data_files": files})
        for file in files:
            saved(f"repo/{file['path']}", json.dumps([{"prompt": file["path"]}]))
    saved("repo/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    real = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, *a, **o: real("repo", *a, cache_dir="cache", **o)
    )
    assert contents(name) == [f"{expected[0] or 'default'}-{expected[1]}.json"]


def test_reading_prompts_and_settings_imports_no_torch():
    code = "import sys, ppotune.data.prompt_set, ppotune.run.settings_file; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "torch" not in done.stdout.split()
