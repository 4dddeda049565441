import io
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path

import pytest
import runs
from huggingface_hub.utils import are_progress_bars_disabled

from ppotune import PPOConfig
from ppotune.cli.main import main
from ppotune.cli.train import load_runner, parse

FORMATS = Path(__file__).parents[1] / "formats/v1"
pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]


@pytest.fixture
def command(model_folder):
    Path("prompts.txt").write_text("\n".join(runs.PROMPTS))
    Path("reward.py").write_text("def length(outputs):\n    return [len(o) for o in outputs]\n")
    sizes = "--iterations 3 --batch-size 4 --max_new_tokens 4"
    return f"train --model {model_folder} --prompts prompts.txt --output-dir out {sizes}".split()


@pytest.mark.parametrize("words", ["", "check", "train", "eval", "merge", "compare", "demo", "run"])
def test_help_imports_nothing_heavy(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ppotune", *words.split(), "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "usage:" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "numpy", "matplotlib"}
    if words == "train":
        names = [field.name.replace("_", "-") for field in fields(PPOConfig) if field.init]
        assert [name for name in names if f"--{name}" not in done.stdout] == []


@pytest.mark.parametrize("progress", [True, False])
def test_a_download_shows_its_progress(progress, monkeypatch):
    bars = sys.modules[are_progress_bars_disabled.__module__]
    monkeypatch.setattr(bars, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(bars, "progress_bar_states", {})
    load_runner(progress=progress)
    assert are_progress_bars_disabled("huggingface_hub.http_get") != progress


@pytest.mark.parametrize(
    "slip",
    [
        "--prompts absent.txt",
        "--reward absent.py:f",
        "--model None",
        "--output-dir used",
    ],
)
def test_a_wrong_name_is_refused_before_torch_is_imported(slip, command):
    shutil.copytree(FORMATS / "run", "used")
    words = [sys.executable, "-X", "importtime", "-m", "ppotune", *command, *slip.split()]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("Error: ")
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("run", "already holds a run or a model: it has settings.yaml"),
        ("model", "already holds a run or a model: it has config.json"),
        ("base", "already holds chat_template.jinja, which ppotune did not write"),
    ],
)
def test_a_used_folder_is_refused_before_the_runner_loads(
    kind, message, command, capsys, monkeypatch
):
    shutil.copytree(FORMATS / kind, "out")
    started = []
    monkeypatch.setattr("ppotune.cli.train.load_runner", lambda progress: started.append)
    with pytest.raises(SystemExit):
        main(command)
    assert message in capsys.readouterr().err
    assert not started
    # Only what ppotune wrote may be overwritten.
    with pytest.raises(SystemExit) if kind == "base" else nullcontext():
        main([*command, "--overwrite"])
    assert bool(started) == (kind != "base")


def test_flags_take_either_spelling():
    flags = [
        "--use_score_scaling",
        "--use_score_norm",
        "--score_clip",
        "0.5",
        "--no_adap_kl_ctrl",
        "--batch_size=6",
    ]
    settings = parse(flags)
    assert settings == parse([flag.replace("_", "-") for flag in flags])
    assert (settings.use_score_scaling, settings.adap_kl_ctrl) == (True, False)
    assert (settings.score_clip, settings.mini_batch_size) == (0.5, 6)
    assert parse(["--optimizer-kwargs", '{"eps": 0.1}']).optimizer_kwargs == {"eps": 0.1}


def test_a_typed_backslash_and_n_is_a_line_break():
    typed = [r"\n", r"\r\n\tUser:", r"\\nabla", r"\text \boxed"]
    settings = parse(["--stop-sequences", *typed, "--prompt-template", r"Q: {q}\nA:"])
    assert settings.stop_sequences == ["\n", "\r\n\tUser:", r"\nabla", r"\text \boxed"]
    assert settings.prompt_template == "Q: {q}\nA:"
    Path("run.yaml").write_text(r"stop_sequences: ['\n']")
    assert parse(["--config", "run.yaml"]).stop_sequences == [r"\n"]


@pytest.mark.filterwarnings("default::ppotune.errors.PPOWarning")
def test_settings_that_will_not_do_what_they_seem_to_get_a_warning(command, capsys):
    Path("run.yaml").write_text("stop_sequences: ['\\n']\ncritic_warmup_steps: 1")
    main([*command, "--reward", "reward.py:length", "--config", "run.yaml", "--iterations", "1"])
    printed = capsys.readouterr().err
    assert "the policy will not train" in printed
    assert "holds a backslash and an n" in printed


@pytest.mark.parametrize("change", ["nothing", "the project moves", "the run moves", "no manifest"])
def test_a_run_resumes_from_another_working_directory(change, model_folder, tmp_path, monkeypatch):
    project = tmp_path / "project"
    shutil.copytree(model_folder, project / "base")
    monkeypatch.chdir(project)
    Path("prompts.txt").write_text("\n".join(runs.PROMPTS))
    Path("reward.py").write_text("def length(outputs):\n    return [len(o) for o in outputs]\n")
    inputs = "--model base --prompts prompts.txt --reward reward.py:length --output-dir runs/a"
    sizes = "--iterations 1 --batch-size 4 --max-new-tokens 2 --checkpoint-every 1 --eval-size 0"
    main(["train", *inputs.split(), *sizes.split()])
    monkeypatch.chdir(tmp_path)
    folder = Path("project/runs/a")
    if change == "the project moves":
        folder = project.rename("moved") / "runs/a"
    elif change == "the run moves":
        folder = folder.rename("b")
    elif change == "no manifest":
        (folder / "ppotune-run.json").unlink(missing_ok=True)
    main(["train", "--output-dir", str(folder), "--resume", "--iterations", "2"])
    assert len(runs.log(folder)) == 2


def test_a_reward_that_failed_can_be_mended_and_resumed(command):
    def write(line):
        Path("reward.py").write_text(f"calls = [0]\ndef length(outputs):\n    return {line}\n")

    resume = ["train", "--output-dir", "out", "--resume"]
    write("[calls.pop()] * len(outputs)")
    with pytest.raises(SystemExit):
        main([*command, "--reward", "reward.py:length", "--eval-size", "0", "--iterations", "2"])
    write("[len(o) for o in outputs]")
    main(resume)
    assert [record["reward"] > 0 for record in runs.log("out")] == [False, True]


def test_flags_go_on_top_of_a_settings_file():
    text = "learning-rate: 1e-4\r\nbatch_size: 8\r\nlora: yes\r\nreward: r.py:f\r\ngamma: 1\r\n"
    Path("run.yaml").write_text(text, encoding="utf-16")
    settings = parse(["--config", "run.yaml", "--batch-size", "2"])
    assert (settings.learning_rate, settings.lora, settings.reward) == (1e-4, True, ["r.py:f"])
    assert (settings.batch_size, settings.mini_batch_size) == (2, 2)


def test_a_run_shows_progress_and_samples_and_resumes_from_its_own_settings(
    command, classifier_folder, capsys
):
    judge = ["--reward-model", classifier_folder, "--reward-label", "positive"]
    main(
        [
            *command,
            *judge,
            "--reward",
            "reward.py:length",
            "--reward-weights",
            "2",
            "0.1",
            "--checkpoint-every",
            "2",
        ]
    )
    printed = capsys.readouterr().out
    assert all(
        part in printed for part in ("3/3  reward", " KL ", "tokens/s", "left", "Before", "After")
    )
    main(["train", "--output-dir", "out", "--resume", "--iterations", "5"])
    records = runs.log("out")
    assert [record["iteration"] for record in records] == [1, 2, 3, 4, 5]
    assert records[4]["reward"] == pytest.approx(
        2 * records[4]["reward/model"] + 0.1 * records[4]["reward/length"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "reward is missing"),
        ("--reward reward.py", "FILE.py:FUNCTION"),
        ("--reward absent.py:f", "no file absent.py"),
        ("--reward reward.py:lenght", "It has: length"),
        ("--reward broken.py:f", "NameError"),
        ("--reward reward.py:length --gamma 5", "gamma must be"),
        ("--reward reward.py:length --batch-size many", "batch-size"),
        ("--reward reward.py:length --lerning-rate 1", "lerning-rate"),
        ("--reward reward.py:length --world-size 2", "world-size"),
        ("--reward reward.py:length --model-name x", "Use model."),
        ("--reward reward.py:length --prompts absent.txt", "Cannot read absent.txt"),
        ("--reward reward.py:length --model .", "Cannot load the model ."),
        ("--reward reward.py:length --output-dir prompts.txt", "Cannot write into prompts.txt"),
        ("--config wrong.yaml", "wrong.yaml has no setting named batchsize"),
        ("--config broken.yaml", "broken.yaml, line 2: seed stands twice"),
        ("--config typed.yaml", "cliprange must be"),
    ],
)
def test_bad_input_ends_with_a_message_and_no_traceback(flags, message, command, capsys):
    files = {"broken.py": "oops", "wrong.yaml": "batchsize: 2", "broken.yaml": "seed: 1\nseed: 2"}
    for name, text in (files | {"typed.yaml": "cliprange: wide"}).items():
        Path(name).write_text(text)
    with pytest.raises(SystemExit) as stop:
        main([*command, *flags.split()])
    printed = "".join(capsys.readouterr())
    assert stop.value.code not in (0, None)
    assert message in printed
    assert "Traceback" not in printed
    assert not Path("out").exists()


def test_a_terminal_that_lacks_a_character(command, monkeypatch):
    Path("prompts.txt").write_text("\n".join(f"é {'x' * 90} {p}" for p in runs.PROMPTS), "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    main([*command, "--reward", "reward.py:length", "--output-dir", "café"])
    assert rb"The model is in caf\xe9" in sys.stdout.buffer.getvalue()


def test_a_length_that_is_given_replaces_a_files_whatever_its_unit(model_folder):
    Path("run.yaml").write_text("epochs: 9")
    assert parse(["--config", "run.yaml", "--steps", "1600"]).length == 50
    result = runs.train(model_folder, "out", config="run.yaml", iterations=1, eval_size=0)
    assert len(result.metrics) == 1
