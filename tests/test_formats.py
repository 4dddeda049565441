"""What any release has stored still opens. formats/write.py made these folders."""

import json
import shutil
from pathlib import Path

import pytest
import runs
import tiny
import yaml
from formats import write

from ppotune import AutoModelForCausalLMWithValueHead

VERSIONS = sorted(file.parent for file in Path(write.__file__).parent.glob("*/expected.json"))
pytestmark = [
    pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name),
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.filterwarnings("ignore:The checkpoint's 2 processes are now 1"),
]


def expected(folder, name):
    return pytest.approx(json.loads((folder / "expected.json").read_text())[name], abs=1e-4)


def test_a_model(folder):
    model = AutoModelForCausalLMWithValueHead.from_pretrained(folder / "model")
    assert tiny.outputs(model).tolist() == expected(folder, "model")


def test_a_checkpoint(folder):
    trainer = write.build(folder)
    assert trainer.load_checkpoint(folder / "checkpoint") == {"own": 7}
    assert tiny.outputs(trainer.model).tolist() == expected(folder, "model")
    assert write.go_on(trainer) == expected(folder, "checkpoint")


def test_a_run_with_its_settings_and_logs(folder, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run")
    rate = yaml.safe_load((folder / "run/settings.yaml").read_text())["learning_rate"]
    settings = {"iterations": 3, "learning_rate": rate}
    result = runs.train(folder / "base", tmp_path / "run", resume=True, **settings)
    first, _, resumed = (record["ppo/learning_rate"] for record in result.metrics)
    assert resumed == rate if rate else resumed > first
    assert [record["iteration"] for record in result.metrics] == [1, 2, 3]
    assert runs.log(tmp_path / "run")[:2] == runs.log(folder / "run")
    texts = [text for text in runs.log(tmp_path / "run", "samples") if text["stage"] == "train"]
    assert len({text["prompt"] for text in texts}) == len(texts)
