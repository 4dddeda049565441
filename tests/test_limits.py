"""Long runs, and what must never happen with someone else's files or with one's own tokens."""

import gc
import json
import os
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import runs
import tiny
import torch
from torch._subclasses import FakeTensor

import ppotune
from ppotune import AutoModelForCausalLMWithValueHead, InputError

pytestmark = pytest.mark.filterwarnings("ignore::ppotune.errors.PPOWarning")


@pytest.mark.slow
def test_memory_is_flat_over_500_iterations():
    ppo = tiny.trainer(num_shared_layers=1, use_score_scaling=True, learning_rate=1e-4)

    def iterate(seeds):
        for seed in seeds:
            queries, _, scores = tiny.batch(seed=seed)
            responses = ppo.generate(queries, return_prompt=False, do_sample=True, max_new_tokens=2)
            ppo.log_stats(ppo.step(queries, responses, scores), {}, scores)
        gc.collect()
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        # Tracing in earlier tests leaves tensors that have symbolic sizes and no memory.
        tensors = [each for each in tensors if not isinstance(each, FakeTensor)]
        return len(tensors), sum(tensor.numel() for tensor in tensors), sys.getallocatedblocks()

    early, late = iterate(range(50)), iterate(range(50, 500))
    assert late[0] == early[0]
    # The latest batch's lengths make a little difference.
    assert late[1] == pytest.approx(early[1], abs=100)
    # Less than one object of Python's an iteration.
    assert late[2] - early[2] < 450


class Planted:
    """Unpickling it makes a folder."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_a_checkpoint_runs_no_code(tmp_path):
    ppo, folder = tiny.trainer(), tmp_path / "checkpoint"
    ppo.save_checkpoint(folder)
    torch.save(Planted(tmp_path / "ran"), folder / "state.pt")
    manifest = json.loads((folder / "checkpoint.json").read_text())
    manifest["crc32"]["state.pt"] = zlib.crc32((folder / "state.pt").read_bytes())
    (folder / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="code"):
        ppo.load_checkpoint(folder)
    assert not (tmp_path / "ran").exists()


def test_an_old_value_head_runs_no_code(model_folder, tmp_path):
    AutoModelForCausalLMWithValueHead.from_pretrained(
        model_folder, peft_config=tiny.lora()
    ).pretrained_model.save_pretrained(tmp_path)
    torch.save({"v_head.summary.bias": Planted(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(pickle.UnpicklingError):
        AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_config_runs_no_code(tmp_path):
    (tmp_path / "run.yaml").write_text(f"seed: !!python/object/apply:os.mkdir [{tmp_path}/ran]")
    with pytest.raises(InputError, match="line 1"):
        ppotune.train(config=tmp_path / "run.yaml")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("role", ["model", "reward", "value_model"])
def test_a_models_own_code_runs_only_when_asked_for(role, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked."))
    folder = Path(tiny.saved(tiny.classifier(["reward"]), tmp_path / "custom"))
    (folder / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    classes = ("AutoConfig", "AutoModelForCausalLM", "AutoModelForSequenceClassification")
    config = {"model_type": "own", "auto_map": dict.fromkeys(classes, "own.Own")}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="custom code"):
        runs.train(output_dir=tmp_path / "run", **{"model": model_folder, role: str(folder)})
    assert not (tmp_path / "ran").exists()


def test_no_token_reaches_a_file_or_the_terminal(hub, model_folder, tmp_path, capfd):
    token = os.environ["HF_TOKEN"]
    options = {
        "push_to_hub_if_best_kwargs": {"repo_id": "best", "token": token},
        "tracker_kwargs": {"wandb": {"settings": {"api_key": token}}},
        "log_with": "tensorboard",
        "project_kwargs": {"logging_dir": str(tmp_path / "run")},
    }
    runs.train(model_folder, tmp_path / "run", checkpoint_every=2, progress=True, **options)
    written = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    written += hub.repositories["tester/best"].files.values()
    assert not [content for content in written if token.encode() in content]
    assert token not in "".join(capfd.readouterr())


def test_importing_loads_no_optional_dependency():
    code = """
import sys, ppotune, ppotune.cli.main
assert "torch" not in sys.modules
for name in set(ppotune.__all__) - {"GRPOTrainer", "RLOOTrainer"}:
    getattr(ppotune, name)
assert "datasets" not in sys.modules
# Those two borrow from transformers' Trainer, which imports datasets if it is installed.
ppotune.GRPOTrainer, ppotune.RLOOTrainer
optional = {"deepspeed", "mlflow", "tensorboard", "trackio", "trl", "wandb"}
print(sorted(optional & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"
