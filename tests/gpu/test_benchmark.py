"""`make benchmark-gpu`, rehearsed."""

import re
import subprocess
import sys

import gpu as benchmark
import pytest

SLEEP = "print('begun', flush=True); import time; time.sleep(600)"


def test_a_part_that_fails_or_runs_long_is_reported_and_the_rest_go_on():
    parts = [
        benchmark.Part("failing", ["-c", "print('a figure'); 1 / 0"], 100),
        benchmark.Part("endless", ["-c", SLEEP], 1),
        benchmark.Part("sound", ["-c", "print('the last figure')"], 100),
    ]
    lines = []
    assert benchmark.run_all(parts, 300, lines.append) == ["failing", "endless"]
    story = (
        "a figure.*failed with status 1.*ZeroDivisionError.*begun.*stopped after 3 s.*last figure"
    )
    assert re.search(story, "\n".join(lines), re.DOTALL)


@pytest.mark.parametrize(
    ("card_gb", "timed_first", "capped"),
    [
        (8, ["lora-small"], ["lora-1.5b"]),
        (15, ["small", "lora-small"], ["lora-1.5b", "qlora-7b"]),
        (79, ["reason", "lora-7b"], ["lora-1.5b", "qlora-7b"]),
    ],
)
def test_each_card_gets_the_workloads_that_fit(card_gb, timed_first, capped):
    parts = [part.arguments[1:3] for part in benchmark.plan(card_gb, rehearse=False) if part.share]
    assert parts[:-1] == [
        *([library, name] for library in ("ppotune", "trl") for name in timed_first),
        ["accuracy", "small"],
        *(["memory", name] for name in capped),
    ]
    assert parts[-1][0] == "pytest"


@pytest.mark.slow
def test_all_parts_run_on_tiny_shapes(tmp_path):
    file = tmp_path / "figures.md"
    command = [sys.executable, benchmark.__file__, "--rehearse", "--minutes=30", "--output", file]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    report = file.read_text()
    assert run.stdout.startswith(report)
    for label in ("Not compiled", "Compiled", "TRL"):
        assert len(re.findall(rf"{label}, [\d,]+ tokens a second", report)) == 2
    assert "cuda_graphs" in report
    assert 0 < float(re.search(r"gradient is (.*)% from", report)[1]) < 10
    assert report.count("The peak in the update") == 2
    assert re.search(r"\d+ passed", report)
    assert "Warning:" not in report
