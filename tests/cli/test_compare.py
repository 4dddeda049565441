import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import runs
from pages import HOSTILE, SHOWN, Page, plotted

from ppotune.cli.main import main
from ppotune.run.report.charts import CHARTS, Chart, colours
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import as_yaml

V1 = Path(__file__).parents[1] / "formats" / "v1" / "run"
pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def drawn(monkeypatch):
    """The runs that each chart was given. Drawing them takes time."""
    given = {}

    def svg(chart, runs):
        given[chart] = runs
        return b""

    monkeypatch.setattr(Chart, "svg", svg)
    return given


def write_run(name, rewards=(1, 2), **settings):
    folder = Path(name)
    folder.mkdir(parents=True)
    (folder / "settings.yaml").write_text(as_yaml(RunSettings(output_dir=name, **settings)))
    lines = [{"iteration": i, "updates": i, "reward": x} for i, x in enumerate(rewards, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "evaluations.jsonl").touch()
    return folder


def compare(*folders):
    main(["compare", *map(str, folders), "--output", "pages/both.html"])
    page = Page(Path("pages/both.html").read_text())
    return page, {name: cells for name, *cells in page.rows}


def test_runs_of_any_length_are_laid_over_each_other_and_told_apart(drawn):
    unfinished = write_run("b/run", [5, None, 7], seed=1)
    with (unfinished / "metrics.jsonl").open("ab") as log:
        log.write('{"iteration": 4, "metrics/é'.encode()[:-1])
    page, rows = compare(write_run("a/run"), unfinished, write_run("c/run", []))
    assert rows["a/run"][:2] == ["Iterations 2", "First evaluation none"]
    assert [rows[f"{name}/run"][5] for name in "abc"] == [
        f"Training reward {mean}" for mean in ("1.500", "6.000", "none")
    ]
    assert (rows["b/run"][0], rows["c/run"][0]) == ("Iterations 3", "Iterations 0")
    assert page.rows[-2:] == [
        ["Setting", "a/run", "b/run", "c/run"],
        ["seed", "a/run 0", "b/run 1", "c/run 0"],
    ]
    chart = CHARTS["Reward in training"]
    lines = plotted(chart, drawn[chart]).lines
    assert [line.get_xydata().tolist() for line in lines] == [
        [[1, 1], [2, 2]],
        [[1, 5], [3, 7]],
        [],
    ]
    legend = [attributes["style"] for tag, attributes in page.tags if tag == "i"][-3:]
    assert [each.partition(";")[0] for each in legend] == [
        f"--light: {line.get_color()}" for line in lines
    ]


@pytest.mark.parametrize("count", [8, 9, 40])
def test_each_run_has_a_colour_of_its_own(count):
    assert len(set(colours(count))) == count


def test_a_run_of_version_1_differs_only_in_the_newer_settings_that_are_used():
    old = Path("old")
    shutil.copytree(V1, old, ignore=shutil.ignore_patterns("checkpoint_*", "*.safetensors"))
    settings = old / "settings.yaml"
    secret = "tracker_kwargs: {API_KEY: hunter2}"
    settings.write_text(settings.read_text().replace("tracker_kwargs: {}", secret))
    page, rows = compare(old, write_run("new", max_turns=3))
    assert rows["old"][2] == "Latest evaluation 1.667 after iteration 2"
    assert rows["batch_size"] == ["old 4", "new 32"]
    assert rows["max_turns"] == ["old not recorded", "new 3"]
    assert "tool_timeout" not in rows
    assert "hunter2" not in page.text


def test_names_and_settings_stay_text():
    name = "<b>$x$ &amp;"
    page, rows = compare(write_run(name, system_prompt=HOSTILE), write_run("plain"))
    assert rows["Setting"] == [name, "plain"]
    assert rows["system_prompt"] == [f"{name} {SHOWN}", "plain unset"]
    assert all(source.startswith("data:") for source in page.sources)


def test_only_an_earlier_comparison_is_replaced():
    compare(write_run("a"), write_run("b"))
    assert "c" in compare("a", write_run("c"))[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a", "needs two runs"),
        ("a absent", "There is no folder absent"),
        ("a .", "holds no run"),
        ("a rated", "or one that has logged nothing"),
        ("a ./a/", "given twice"),
        ("a damaged", "metrics.jsonl, line 1: this is no JSON"),
        ("a newer", "Upgrade ppotune"),
        ("a b --output mine.html", "is left as it is"),
        ("a b --output a/report.html", "is left as it is"),
        ("a b --output link.html", "is left as it is"),
        ("a b --output b", "is left as it is"),
        ("a b --output both.pdf", "end its name with .html"),
    ],
)
def test_a_slip_is_explained_and_changes_nothing(words, message, capsys):
    for name in ("a", "b", "damaged", "newer", "rated"):
        write_run(name)
    Path("rated/metrics.jsonl").unlink()
    Path("damaged/metrics.jsonl").write_text('{"iteration\n{}\n')
    Path("newer/settings.yaml").write_text("format_version: 2\ncompare_steps: 1\n")
    Path("a/report.html").write_text('<meta name="generator" content="ppotune report">')
    Path("mine.html").write_text("<p>ppotune compare</p>")
    Path("link.html").symlink_to("nowhere.html")
    before = runs.contents(".")
    with pytest.raises(SystemExit, match="1"):
        main(["compare", *words.split()])
    assert message in capsys.readouterr().err
    assert runs.contents(".") == before


def test_it_imports_no_torch():
    words = ["-X", "importtime", "-m", "ppotune", "compare", write_run("a"), write_run("b")]
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers"}
    page = Page(Path("comparison.html").read_text())
    assert page.charts == ["Reward in training"]
    assert "None, apart from the folder" in page.text


def test_a_pipe_that_lacks_a_character_of_the_name_gets_it_spelt_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["compare", str(write_run("a")), str(write_run("b")), "--output", "é.html"])
    assert sys.stdout.buffer.getvalue() == b"The comparison is \\xe9.html.\n"
