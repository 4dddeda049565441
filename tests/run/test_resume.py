"""A run that was stopped and resumed equals one that never was."""

import errno
import io
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import runs
import tiny
import torch

from ppotune import PPOConfig, PPOTrainer
from ppotune.errors import InputError, PPOWarning
from ppotune.training.step import Step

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
import os, pathlib, signal, sys, time
sys.path.append("../support")
import torch, runs, test_resume
from ppotune.run import api, output_dir
from ppotune.run.report import page
from ppotune.training import checkpoint, step

torch.set_num_threads(1)
page.CHARTS = {}
# Libraries import more in the first run.
runs.train(sys.argv[1], pathlib.Path(sys.argv[2], "first"), iterations=1, checkpoint_every=1)
def moving(name):
    return pathlib.Path, "rename", lambda _, args: args[1] == output / name
moments = {
    "before-any-checkpoint": (step.Step, "_update", lambda call, args: call == 3),
    "in-an-update": (step.Step, "_update", lambda call, args: call == 8),
    "between-two-logs": (output_dir.OutputDir, "append", lambda call, args: call == 8),
    "in-a-checkpoint": (checkpoint, "_checksum", lambda call, args: call == 5),
    "in-pruning": (os, "rmdir", lambda call, args: "checkpoint_2" in str(args[0])),
    "in-the-save": moving("ppotune.json"),
    "unasked-in-an-update": (step.Step, "_update", lambda call, args: call == 8),
    "unasked-in-the-save": moving("tokenizer.json"),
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
        if name == "unasked-in-an-update":
            # Each update seems to take three minutes.
            clock = time.monotonic
            time.monotonic = lambda: clock() + 180 * len(calls)
        unasked = {"checkpoint_every": None} if name.startswith("unasked") else {}
        runs.train(sys.argv[1], output, **test_resume.SETTINGS | unasked)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL, name
"""
only_on_a_cpu = pytest.mark.skipif(
    torch.accelerator.is_available(), reason="only a CPU gives identical bits"
)


@pytest.fixture(scope="module")
def killed(model_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("killed")
    command = [sys.executable, "-c", KILLED_RUNS, model_folder, root]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=300)
    return root


@only_on_a_cpu
@pytest.mark.parametrize(
    "moment", ["in-an-update", "between-two-logs", "in-a-checkpoint", "in-pruning", "in-the-save"]
)
def test_a_killed_run_resumes_to_identical_weights_and_logs(moment, killed, whole, model_folder):
    with (killed / moment / "metrics.jsonl").open("a") as log:
        log.write('{"a torn li')
    runs.train(model_folder, killed / moment, resume=True, **SETTINGS)
    runs.assert_same_run(whole, killed / moment)


@only_on_a_cpu
@pytest.mark.parametrize(("moment", "lost"), [("in-an-update", 3), ("in-the-save", 0)])
def test_a_crash_costs_minutes_by_default(moment, lost, killed, whole, model_folder):
    folder, sizes = killed / f"unasked-{moment}", []
    assert [path.name for path in folder.glob("checkpoint_*")] == [f"checkpoint_{6 - lost}"]

    def high_words(outputs):
        sizes.append(len(outputs))
        return runs.high_words(outputs)

    runs.train(
        model_folder, folder, high_words, resume=True, **SETTINGS | {"checkpoint_every": None}
    )
    assert sizes.count(runs.SETTINGS["batch_size"]) == lost
    runs.assert_same_run(whole, folder)
    assert (folder / "tokenizer.json").is_file()
    assert [*folder.glob("checkpoint_*"), *folder.glob(".saving-*")] == [folder / "checkpoint_6"]


@only_on_a_cpu
def test_resuming_without_a_checkpoint_starts_again(killed, whole, model_folder):
    folder = killed / "before-any-checkpoint"
    with pytest.warns(PPOWarning, match="starts anew"):
        runs.train(model_folder, folder, resume=True, **SETTINGS)
    assert runs.log(folder) == runs.log(whole)


def test_resuming_a_folder_that_does_not_exist_starts_a_run_and_says_so(model_folder, tmp_path):
    with pytest.warns(PPOWarning, match="no checkpoint in .* so the run starts anew"):
        assert runs.train(model_folder, tmp_path / "new", resume=True, iterations=1).metrics


@pytest.mark.parametrize("stage", ["update", "reward"])
@pytest.mark.parametrize(
    ("number", "stop"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_a_signal_saves_and_exits(number, stop, stage, whole, model_folder, tmp_path, monkeypatch):
    calls, apply, handler = [], Step._update, signal.getsignal(number)
    if number == signal.SIGHUP and handler == signal.SIG_IGN:
        pytest.skip("the tests run under nohup")

    def interrupt_at(call):
        calls.append(1)
        if len(calls) == call:
            assert signal.getsignal(number) != signal.SIG_DFL
            signal.raise_signal(number)
            assert stage == "update", "a reward ends at once"

    def high_words(outputs):
        if stage == "reward":
            interrupt_at(5)
        return runs.high_words(outputs)

    if stage == "update":
        monkeypatch.setattr(Step, "_update", lambda *args: interrupt_at(5) or apply(*args))
    with pytest.raises(stop):
        runs.train(model_folder, tmp_path, high_words, **SETTINGS)
    assert (tmp_path / "checkpoint_3").is_dir()
    assert signal.getsignal(number) is handler
    runs.train(model_folder, tmp_path, resume=True, **SETTINGS)
    runs.assert_same_run(whole, tmp_path)


def test_a_signal_ends_sampling_at_once(tmp_path):
    model, passes = tiny.language_model("llama"), []

    def interrupt(*_):
        if (tmp_path / "report.html").exists():
            passes.append(1)
            signal.raise_signal(signal.SIGTERM)

    model.get_input_embeddings().register_forward_pre_hook(interrupt)
    with pytest.raises(SystemExit):
        runs.train(model, tmp_path, tokenizer=tiny.tokenizer())
    assert len(passes) == 1
    # The model that is passed again has been trained in place.
    model.get_input_embeddings()._forward_pre_hooks.clear()
    assert len(runs.train(model, tmp_path, tokenizer=tiny.tokenizer(), resume=True).metrics) == 4


def test_a_signal_that_a_reward_swallows_still_stops_the_run(model_folder, tmp_path):
    def stubborn(outputs):
        if (tmp_path / "report.html").exists():
            with suppress(BaseException):
                signal.raise_signal(signal.SIGTERM)
        return runs.high_words(outputs)

    with pytest.raises(SystemExit):
        runs.train(model_folder, tmp_path, stubborn)
    assert (tmp_path / "checkpoint_1").is_dir()


def test_slow_updates_are_cut_short_before_a_sigkill_comes(model_folder, tmp_path, monkeypatch):
    calls, apply, clock = [], Step._update, time.monotonic

    def slow(*arguments):
        signal.raise_signal(signal.SIGTERM)
        calls.append(1)
        return apply(*arguments)

    monkeypatch.setattr(Step, "_update", slow)
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 11 * len(calls))
    with pytest.warns(PPOWarning, match="further updates"), pytest.raises(SystemExit):
        runs.train(model_folder, tmp_path, ppo_epochs=4)
    assert (len(calls), (tmp_path / "checkpoint_1").is_dir()) == (1, True)


@pytest.mark.parametrize("cause", [errno.EPIPE, errno.EIO], ids=["pipe", "terminal"])
def test_a_run_whose_reader_has_gone_is_saved(cause, model_folder, tmp_path, monkeypatch):
    class Closing(io.TextIOWrapper):
        def write(self, text):
            if text.startswith("2/4"):
                raise OSError(cause, os.strerror(cause))
            return super().write(text)

    with Closing((tmp_path / "printed").open("wb"), "utf-8") as stream:
        monkeypatch.setattr(sys, "stdout", stream)
        with pytest.raises((SystemExit, OSError)) as stop:
            runs.train(model_folder, tmp_path, progress=True)
    assert "All 2 finished iterations are saved" in stop.value.__notes__[0]
    assert (tmp_path / "checkpoint_2").is_dir()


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


def test_a_failed_write_of_the_best_model_gives_a_message(model_folder, tmp_path):
    with file_size_limit() as limit:
        limit(20_000)
        with pytest.raises(OSError, match=r"Could not save the model to .*best .*free some space"):
            runs.train(model_folder, tmp_path)


def test_a_run_without_room_for_unasked_checkpoints_goes_on(whole, model_folder, tmp_path):
    with file_size_limit() as limit, pytest.warns(PPOWarning, match="The run goes on"):  # noqa: PT031
        limit((whole / "model.safetensors").stat().st_size + 5000)
        runs.train(model_folder, tmp_path, iterations=2, checkpoint_minutes=1e-9)
    assert len(runs.log(tmp_path)) == 2
    assert (tmp_path / "model.safetensors").is_file()


def test_timed_checkpoints_do_not_pile_up_or_push_out_those_asked_for(model_folder, tmp_path):
    seen = []

    def reward(outputs):
        seen.append(sorted(int(path.name[-1]) for path in tmp_path.glob("checkpoint_*")))
        return runs.high_words(outputs)

    intervals = {"checkpoint_every": 3, "checkpoint_minutes": 1e-9, "keep_checkpoints": 1}
    runs.train(model_folder, tmp_path, reward, iterations=6, eval_size=0, **intervals)
    assert seen == [[], [1], [2], [3], [3, 4], [3, 5]]
    assert [path.name for path in tmp_path.glob("checkpoint_*")] == ["checkpoint_6"]


def test_a_checkpoint_does_not_replace_a_users_file_of_a_common_name(tmp_path):
    (tmp_path / "state.pt").write_text("mine")
    with pytest.raises(InputError, match="something else than a checkpoint"):
        own_trainer().save_checkpoint(tmp_path)
