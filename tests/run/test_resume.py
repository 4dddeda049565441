"""A run that was stopped and resumed equals one that never was."""

import errno
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import runs
import tiny
import torch

from ppotune import PPOConfig, PPOTrainer
from ppotune.errors import InputError, PPOWarning
from ppotune.training.update import Updater

SETTINGS = {
    "iterations": 6,
    "checkpoint_every": 2,
    "eval_every": 3,
    "schedule": "cosine",
    "use_score_scaling": True,
    "horizon": 10,
}
pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]


def own_trainer(seed=0, lora=False, **options):
    model = tiny.policy("llama", seed=seed, peft_config=tiny.lora() if lora else None)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    config = PPOConfig(
        batch_size=4, mini_batch_size=2, use_score_scaling=True, horizon=10, ppo_epochs=2
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    rows = [[i, i + 1] for i in range(1, 13)]
    return PPOTrainer(
        config, model, dataset=rows, optimizer=optimizer, lr_scheduler=scheduler, **options
    )


def own_loop(ppo, steps):
    while True:
        for queries in ppo.dataloader:
            responses = ppo.generate(queries, return_prompt=False, do_sample=True, max_new_tokens=4)
            ppo.step(queries, responses, torch.randn(4))
            if not (steps := steps - 1):
                return tiny.weights(ppo.model)


@pytest.mark.parametrize("stop", [2, 3])
@pytest.mark.parametrize("options", [{}, {"lora": True}, {"num_shared_layers": 1}], ids=str)
def test_a_loop_of_ones_own(options, stop, tmp_path):
    expected = own_loop(own_trainer(**options), 5)
    first = own_trainer(**options)
    own_loop(first, stop)
    first.save_checkpoint(tmp_path / "checkpoint", extra={"step": stop})
    # When everything trains, even the reference comes from the checkpoint.
    second = own_trainer(seed=0 if options else 9, **options)
    assert second.load_checkpoint(tmp_path / "checkpoint") == {"step": stop}
    assert own_loop(second, 5 - stop).equal(expected)


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    own_trainer(lora=True).save_checkpoint(tmp_path)
    for ppo, aspect in ((own_trainer(seed=1, lora=True), "frozen"), (own_trainer(), "trained")):
        before = tiny.weights(ppo.model)
        with pytest.raises(InputError, match=f"differ in their {aspect} weights"):
            ppo.load_checkpoint(tmp_path)
        assert tiny.weights(ppo.model).equal(before)


def test_checkpoints_hold_no_code_and_replace_only_checkpoints(tmp_path):
    ppo = own_trainer()
    with pytest.raises(InputError, match="running code"):
        ppo.save_checkpoint(tmp_path / "a", extra=Path("an object"))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="something else than a checkpoint"):
        ppo.save_checkpoint(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.fixture(scope="module")
def whole(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    runs.train(model_folder, folder, **SETTINGS)
    assert sorted(path.name for path in folder.glob("checkpoint_*")) == [
        "checkpoint_4",
        "checkpoint_6",
    ]
    return folder


# The child imports once and forks a run for each moment, since imports take most of the time.
KILLED_RUNS = """
import os, pathlib, signal, sys
sys.path.append("../support")
import torch, runs, test_resume
from ppotune.run import api, folder
from ppotune.run.report import page
from ppotune.training import checkpoint, update

torch.set_num_threads(1)
page.CHARTS = {}
moments = {
    "before-any-checkpoint": (update.Updater, "_apply", lambda call, args: call == 3),
    "in-an-update": (update.Updater, "_apply", lambda call, args: call == 8),
    "between-two-logs": (folder.RunFolder, "append", lambda call, args: call == 8),
    "in-a-checkpoint": (checkpoint, "_checksum", lambda call, args: call == 5),
    "in-pruning": (os, "rmdir", lambda call, args: str(args[0]) == "state"),
    "in-the-save": (pathlib.Path, "rename", lambda _, args: args[1] == output / "ppotune.json"),
}
for name, (owner, function, is_time) in moments.items():
    output = pathlib.Path(sys.argv[2], name)
    if (child := os.fork()) == 0:
        original, calls = getattr(owner, function), []
        def dying(*args, **kwargs):
            calls.append(1)
            if is_time(len(calls), args):
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)
        setattr(owner, function, dying)
        runs.train(sys.argv[1], output, **test_resume.SETTINGS)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, name
"""


@pytest.mark.skipif(torch.accelerator.is_available(), reason="only a CPU gives identical bits")
def test_a_killed_run_resumes_to_identical_weights_and_logs(whole, model_folder, tmp_path):
    command = [sys.executable, "-c", KILLED_RUNS, model_folder, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=300)
    killed = sorted(tmp_path.iterdir())
    assert len(killed) == 6
    for folder in killed:
        with (folder / "metrics.jsonl").open("a") as log:
            log.write('{"a torn li')
        runs.train(model_folder, folder, resume=True, **SETTINGS)
        runs.assert_same_run(whole, folder)


@pytest.mark.parametrize("stage", ["update", "reward"])
@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_exits(number, stop, stage, whole, model_folder, tmp_path, monkeypatch):
    calls, apply, handler = [], Updater._apply, signal.getsignal(number)

    def interrupt_at(call):
        calls.append(1)
        if len(calls) == call:
            signal.raise_signal(number)

    def high_words(outputs):
        if stage == "reward":
            interrupt_at(5)
        return runs.high_words(outputs)

    if stage == "update":
        monkeypatch.setattr(Updater, "_apply", lambda *args: interrupt_at(5) or apply(*args))
    with pytest.raises(stop):
        runs.train(model_folder, tmp_path, high_words, **SETTINGS)
    assert (tmp_path / "checkpoint_3").is_dir()
    assert signal.getsignal(number) is handler
    runs.train(model_folder, tmp_path, resume=True, **SETTINGS)
    runs.assert_same_run(whole, tmp_path)


@pytest.mark.parametrize("file", ["weights.safetensors", "state.pt", "checkpoint.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(file, whole, model_folder, tmp_path):
    runs.train(model_folder, tmp_path, **SETTINGS)
    os.truncate(tmp_path / "checkpoint_6/state" / file, 20)
    with pytest.warns(PPOWarning, match="checkpoint_6/state is damaged"):
        runs.train(model_folder, tmp_path, resume=True, **SETTINGS)
    runs.assert_same_run(whole, tmp_path)


@contextmanager
def file_size_limit():
    """Gives a function that makes larger writes fail, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("file", ["weights.safetensors", "state.pt"])
def test_a_full_disk_keeps_the_previous_checkpoint(file, whole, model_folder, tmp_path):
    size = (whole / "checkpoint_6/state" / file).stat().st_size - 5000
    with file_size_limit() as limit:

        def high_words(outputs):
            if (tmp_path / "checkpoint_2").exists():
                limit(size)
            return runs.high_words(outputs)

        with pytest.raises(OSError, match="free some space") as failure:
            runs.train(model_folder, tmp_path, high_words, **SETTINGS)
    assert failure.value.errno in (errno.EFBIG, errno.EIO)
    assert "checkpoint_2" in failure.value.__notes__[0]
    runs.train(model_folder, tmp_path, resume=True, **SETTINGS)
    runs.assert_same_run(whole, tmp_path)
