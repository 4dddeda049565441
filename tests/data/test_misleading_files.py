"""Files that invite a misreading give the clean file's rows, or a message that names the cause."""

import csv
import datetime
import io
import random
from itertools import product
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
import runs

from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import RowReader
from ppotune.errors import InputError, PPOWarning

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def load(source, **reading):
    return list(PromptSet.load(source, "prompts", RowReader(**reading)))


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("reading", [{}, {"column": "Prompt"}, {"template": "Q: {prompt}"}])
def test_two_spellings_of_the_prompts_column_are_refused(reading):
    name = saved("rows.jsonl", '{"prompt": "one", "Prompt": "another"}\n')
    with pytest.raises(InputError, match="'prompt' and 'Prompt' name the same column"):
        load(name, **reading)


@pytest.mark.parametrize("name", ["prompt", "Question", "problem"])
def test_a_table_gives_its_rows_whatever_its_name_order_and_words(name):
    rng, words = random.Random(0), ["instruction", "prompt", "messages", "query", "1", "a, b"]
    for suffix, delimiter, place in product(["csv", "tsv", "txt", "xlsx"], ",;\t|", range(3)):
        rows = [[f"{n}", rng.choice(words)] for n in range(6)]
        prompts = [rng.choice([f"Is {n} odd, or even?", "conversation"]) for n in range(6)]
        grid = [["id", "answer"], *rows]
        grid = [[*r[:place], p, *r[place:]] for r, p in zip(grid, [name, *prompts], strict=True)]
        if suffix == "xlsx":
            book = openpyxl.Workbook()
            list(map(book.active.append, grid))
            book.save("a.xlsx")
        else:
            text = io.StringIO()
            csv.writer(text, delimiter=delimiter).writerows(grid)
            saved(f"a.{suffix}", text.getvalue())
        found = load(f"a.{suffix}")
        assert [each.content for each in found] == prompts
        assert [[each.columns["id"], each.columns["answer"]] for each in found] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "in\tout\nWhat is 1+1?\t2\n", "is a table.*--prompt-column"),
        ("a.txt", "What is 1+1?\t2\nWhat is 2+2?\t4\n", "is a table"),
        ("a.txt", "text,label\nGood,1\nBad,0\n", "is a table"),
        ("a.txt", "| prompt | answer |\n|---|---|\n| 1+1 | 2 |\n", "Markdown table"),
        ("a.csv", "text,category\nSort it,instruction\nHi,chat\n", "no header names"),
        ("a.csv", "text,category\r\r\nSort,instruction\r\r\nHi,chat\r\r\n", "no header names"),
        ("a.csv", "text\nSort it\ninstruction\nHi\n", "no header names"),
    ],
)
def test_a_table_without_a_known_header_is_refused(name, content, message):
    with pytest.raises(InputError, match=message):
        load(saved(name, content))


@pytest.mark.parametrize(
    "lines",
    [
        ["Well, then", "So, now", "Oh, no"],
        ["3,1,2", "9,8,7", "5,4,6"],
        ["gcd(12,18)", "gcd(3,9)", "gcd(4,6)"],
        ["dog,ball,park", "cat,mat,sun", "ant,hill,log"],
        ["Question, what is it", "Name a tree, please"],
        ["A question; or two?", "The problem; solved", "x; y"],
        ["\tindented", "\talso"],
    ],
)
def test_lines_that_only_resemble_a_table_stay_prompts(lines):
    assert [each.content for each in load(saved("a.txt", "\n".join(lines)))] == lines


@pytest.mark.parametrize("good", ["Café au lait", "Où ça? 你好", "Привет"])
@pytest.mark.parametrize("place", [0, 100, 200])
def test_a_stray_byte_in_utf8_is_named_by_its_line(good, place):
    lines = [f"{good} {n}".encode() for n in range(200)]
    lines.insert(place, "It\u2019s".encode("cp1252"))
    with pytest.raises(InputError, match=f"line {place + 1}: this is not utf-8"):
        load(saved("a.txt", b"\n".join(lines)))


def workbook(*cells):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "answer"])
    for value, number_format in cells:
        book.active.append(["Q", value])
        book.active.cell(book.active.max_row, 2).number_format = number_format
    book.save("a.xlsx")
    return "a.xlsx"


def test_a_workbooks_cells_are_what_the_sheet_shows():
    cells = {
        "00501": (501, "00000"),
        "25%": (0.25, "0%"),
        "12.5%": (0.125, "0.0%"),
        "0.00001": (0.00001, "General"),
        "#N/A": ("#N/A", "General"),
        "1.50": (1.5, "0.00"),
        "-1,234.57": (-1234.565, "#,##0.00"),
        "$3.00": (3, '"$"#,##0.00'),
        "0.3": (0.1 + 0.2, "General"),
        "12": (12.0, "General"),
        "TRUE": (True, "General"),
        "007": ("007", "@"),
    }
    assert [each.columns["answer"] for each in load(workbook(*cells.values()))] == list(cells)


@pytest.mark.parametrize(
    ("cell", "read"),
    [
        ((0.5, "# ?/?"), "0.5"),
        ((datetime.date(2026, 1, 2), "d-mmm"), "2026-01-02"),
        (("=1+1", "General"), ""),
    ],
)
def test_a_cell_whose_look_is_unknown_is_named(cell, read):
    with pytest.warns(PPOWarning, match=f"sheet Sheet: read row 3 of answer as '{read}'"):
        load(workbook((1, "General"), cell))


def test_a_question_is_the_prompt_if_nothing_else_could_be():
    for row in ({"question": "Q", "answer": "#### 1"}, {"problem": "Q", "solution": "1"}):
        (prompt,) = load([row])
        assert (prompt.content, prompt.columns) == ("Q", row)
    assert load([{"prompt": "P", "question": "Q"}])[0].content == "P"
    for other in ("problem", "context", "choices", "body", "a"):
        with pytest.raises(InputError, match=f"in the column question, in {other} or in both"):
            runs.train("no model is loaded", "run", prompts=[{"question": "Q", other: "A"}])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv.gz", "a.parquet", "a.xlsx"])
def test_a_huge_file_is_refused_by_its_size(name):
    with Path(name).open("wb") as file:
        file.truncate(3 * 2**30)
    with pytest.raises(InputError, match="larger than 2 GiB"):
        load(name)


@pytest.mark.filterwarnings("ignore:.*Skipped the title")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "prompt,answer (%)\na,1\nb,2\n"),
        ("a.txt", "Unnamed: 0,prompt,yes/no\n0,a,1\n1,b,2\n"),
        ("a.csv", "# made by Ann, 2024\nprompt,answer\na,1\nb,2\n"),
        ("a.csv", "My set\nquestion\na\nb\n"),
        ("a.json", '{"query": "ferns", "results": [{"prompt": "a"}, {"prompt": "b"}]}'),
        ("a.json", '{"problem": "addition", "prompts": ["a", "b"]}'),
        ("a.json", '{"question": ["a", "b"], "answer": [1, 2]}'),
    ],
)
def test_what_stands_around_the_prompts_is_not_taken_for_them(name, content):
    assert [each.content for each in load(saved(name, content))] == ["a", "b"]


def test_a_workbooks_text_is_unescaped_and_its_prompts_beat_its_questions():
    book = openpyxl.Workbook()
    list(map(book.active.append, [["Question"], ["How do I use this?"]]))
    list(map(book.create_sheet().append, [["prompt"], ["one_x000D_\ntwo"]]))
    book.save("a.xlsx")
    assert [each.content for each in load("a.xlsx")] == ["one\r\ntwo"]


def table(suffix, *rows):
    if suffix == "csv":
        return saved("a.csv", "\n".join(rows))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row.split(",") if row else [])
    book.save("a.xlsx")
    return "a.xlsx"


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_a_title_that_holds_a_prompt_columns_name(suffix):
    for rows in (["id,prompt,answer", "1,a,x"], ["", "prompt,answer", "a,x"]):
        with pytest.warns(PPOWarning, match="Skipped the title 'Instruction Draft'"):
            (prompt,) = load(table(suffix, "Instruction,Draft", *rows))
        assert (prompt.content, prompt.columns["answer"]) == ("a", "x")
    for header in ("prompt,answer", "Question,Right answer"):
        with pytest.warns(PPOWarning, match="2: .* is read as data. If it is the header"):
            load(table(suffix, "Instruction,Draft", header, "a,x"))


def test_a_dicts_columns_may_be_any_sequences():
    stored = datasets.Dataset.from_dict({"answer": [0, 1]})["answer"]
    for answers in (np.arange(2), pd.Series([0, 1], index=[5, 3]), range(2), stored):
        for prompts in (["a", "b"], np.array(["a", "b"])):
            found = load({"prompt": prompts, "answer": answers})
            assert [(x.content, x.columns["answer"]) for x in found] == [("a", 0), ("b", 1)]


def test_zero_is_a_value_and_nan_is_an_empty_cell():
    rows = [{"instruction": "Even?", "input": x, "output": x} for x in (0, float("nan"))]
    zero, empty = load(rows)
    assert zero.content.endswith("### Input:\n0\n\n### Response:\n")
    assert zero.columns["original_output"] == zero.content + "0"
    assert empty.columns["original_output"] == empty.content
    assert [x.content for x in load(rows, template="{instruction} {input}")] == [
        "Even? 0",
        "Even? ",
    ]


def test_nan_in_a_turn_is_an_empty_cell():
    turn = {"role": "user", "content": "Hi"}
    assert load([{"prompt": [turn | {"tool_calls": np.nan}]}])[0].content == [turn]
    with pytest.raises(InputError, match="null as its content"):
        load([{"prompt": [turn, turn | {"content": np.nan}]}])


def test_a_history_of_turns_keeps_its_roles():
    def row(*roles):
        return {"instruction": "Hi", "history": [{"role": x, "content": x} for x in roles]}

    *history, _ = load([row("user", "assistant")], chat=True)[0].content
    assert history == row("user", "assistant")["history"]
    with pytest.raises(InputError, match="the history is"):
        load([row("system", "user", "assistant", "user")], chat=True)
