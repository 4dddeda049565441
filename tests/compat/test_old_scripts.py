"""Unchanged scripts run in a process of their own, since the redirection lasts for the process."""

import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

SCRIPTS = Path(__file__).with_name("old_scripts")


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_a_trl_script(model_folder, classifier_folder, tmp_path):
    script = SCRIPTS / "step_wise.py"
    printed = python("-m", "ppotune", "run", script, model_folder, classifier_folder, tmp_path)
    assert "does not stand in for trl.absent. Install a TRL that has it" in printed
    assert (tmp_path / "model.safetensors").is_file()


@pytest.mark.slow
def test_names_that_other_libraries_have_removed(model_folder, tmp_path):
    pytest.importorskip("datasets")
    python("-m", "ppotune", "run", SCRIPTS / "removed_names.py", model_folder, tmp_path)


@pytest.mark.slow
def test_a_trlx_script(model_folder, tmp_path):
    python("-m", "ppotune", "run", SCRIPTS / "one_call.py", model_folder, tmp_path)
    for folder in (tmp_path, tmp_path / "ckpts/checkpoint_2/hf_model"):
        _, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())


@pytest.mark.slow
def test_bad_input_in_a_script_gets_its_line_and_no_traceback(tmp_path):
    script = tmp_path / "old.py"
    script.write_text("from trl import PPOConfig\n\nPPOConfig(gamma=5)\n")
    command = [sys.executable, "-m", "ppotune", "run", str(script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "Error: gamma must be" in done.stderr
    assert "old.py, line 3" in done.stderr
    assert "Traceback" not in done.stderr


BESIDE_TODAYS_TRL = """
import sys, warnings
import ppotune, ppotune.compat
assert "torch" not in sys.modules
ppotune.PPOTrainer, ppotune.train
import transformers, trl
assert int(trl.__version__.split(".")[0]) >= 1
assert not hasattr(transformers.TextClassificationPipeline._sanitize_parameters, "__wrapped__")
with warnings.catch_warnings(record=True) as caught:
    ppotune.compat.install()
    ppotune.compat.install()
assert ["imported before" in str(w.message) for w in caught].count(True) == 1
from trl import *
print(PPOTrainer is ppotune.PPOTrainer)
"""


@pytest.mark.slow
def test_todays_trl_is_untouched_until_install_is_called():
    assert python("-c", BESIDE_TODAYS_TRL).splitlines()[-1] == "True"


WITHOUT_TRL = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *others: None if name == "trl" else find(name, *others)
import ppotune.compat
ppotune.compat.install()
from trl.trainer.grpo_config import GRPOConfig
import trl
assert (GRPOConfig, trl.__version__) == (ppotune.GRPOConfig, "0.11.4")
try:
    trl.SFTTrainer
except AttributeError as refusal:
    print(refusal)
"""


@pytest.mark.slow
def test_without_trl_its_other_names_say_how_to_get_them():
    assert "does not stand in for trl.SFTTrainer. Install a TRL" in python("-c", WITHOUT_TRL)
