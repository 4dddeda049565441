"""Real launches of two processes. `support/launched/` holds what they run."""

import json
import shutil
from functools import cache

import launching
import pytest
import runs
import tiny
import torch
from launched import trainers, update_checks
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ppotune.errors import InputError, PPOWarning
from ppotune.models.manifest import VALUE_HEAD_FILE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ppotune.errors.PPOWarning")]
SCRIPT = launching.SUPPORT / "launched" / "main.py"
EVERYTHING = [*update_checks.CASES, "sampling", "resuming", "bad_input", "overflow", "main_alone"]
EVERYTHING += ["warm_up_with_adam", "whole_run", "trlx_script", "episodes", "ending_and_evaluating"]
EVERYTHING += ["adapter_with_biases", "signal_in_sampling", "signal_in_a_reward", "served"]
EVERYTHING += ["steered_rate", "extending", "grpo_script"]
# Every pass is slow there, and the trlX script takes the same loop.
UNDER_ZERO3 = [name for name in EVERYTHING if name != "whole_run"]
SHARDED = ["sampling_from_a_copy", "sampling_in_lockstep", "saving_in_parts", "reward_models"]
SHARDED += ["main_saves_shards_alone"]
FSDP2 = ["from_one_process", "loading_shards", "what_cannot_be_sharded", "damaged_shard"]
OFFLOADED = ["all weights", "adam", "lora", "skipped update", "resuming"]
HALF = ["learning", "overflow", "resuming"]
# A launch takes long to start, so each serves several modes. A crash ends it.
LAUNCHES = [
    {
        "ddp-bf16": HALF,
        "ddp-fp16": HALF,
        "ddp": [
            *EVERYTHING,
            "own_seeds",
            "balanced_tokens",
            "selection",
            "rescaled_step",
            "grpo_beside_trl",
            "images",
            "crash",
        ],
    },
    {
        "fsdp2-bf16": [*HALF, "half_precision_base"],
        "fsdp2-fp16": ["learning", "overflow"],
        "fsdp2-kept": ["all weights", "value layers", "no usable row on one"],
        "fsdp2": [*EVERYTHING, *SHARDED, *FSDP2, "rescaled_step", "crash"],
    },
    {
        "zero1": [
            *OFFLOADED,
            "no usable row on one",
            "value model",
            "sampling",
            "overflow",
            "bad_input",
        ],
        "zero2-offload": OFFLOADED,
        "zero2-fp16": HALF,
        "zero2": [*EVERYTHING, "images", "crash"],
    },
    {
        "zero3": [*UNDER_ZERO3, *SHARDED],
        "zero3-bf16": ["learning", "overflow"],
        "zero3-offload": ["all weights", "adam", "resuming", "crash"],
    },
]
CHECKS = {mode: names for modes in LAUNCHES for mode, names in modes.items()}


def modes_and(wanted):
    return [(mode, name) for mode, names in CHECKS.items() for name in names if wanted(name)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Gives the folder and the metrics of an update case on one process."""

    @cache
    def once(name):
        folder = tmp_path_factory.mktemp("alone")
        return folder, update_checks.update(name, folder)

    return once


@pytest.fixture(scope="module")
def launch(tmp_path_factory, alone):
    @cache
    def once(*modes):
        root = tmp_path_factory.mktemp("launch")
        tiny.saved(tiny.language_model("llama"), root / "model")
        tiny.saved(tiny.language_model("llama").to(torch.bfloat16), root / "half")
        tiny.saved(tiny.classifier(), root / "judge")
        shutil.copytree(alone("adam")[0] / "checkpoint", root / "checkpoint")
        checks = [f"{mode}/{name}" for mode in modes for name in CHECKS[mode]]
        return root, *launching.finish(launching.start(modes[0], SCRIPT, root, *checks))

    return lambda mode: once(*next(modes for modes in LAUNCHES if mode in modes))


def results(launch, mode, name):
    root, _, output = launch(mode)
    files = [root / mode / name / f"result_{process}.json" for process in range(2)]
    assert all(file.is_file() for file in files), output[-8000:]
    counts, values = zip(*(json.loads(file.read_text()) for file in files), strict=True)
    assert counts == (2, 2)
    return root / mode / name, values


def assert_same_update(folder, history, expected_folder, expected):
    """Both have ended alike, which is measured by how far `folder` has come."""
    for ours, theirs in zip(history, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=2e-3, abs=2e-4)
    before = runs.saved_weights(folder / "before")
    updates = [runs.saved_weights(each / "after") - before for each in (folder, expected_folder)]
    assert tiny.relative_error(*updates) < 1e-3


@pytest.mark.parametrize(("mode", "name"), modes_and(lambda name: name in update_checks.CASES))
def test_two_processes_equal_one_on_the_joined_batch(launch, alone, mode, name):
    folder, (first, second) = results(launch, mode, name)
    assert first == second
    assert_same_update(folder, first, *alone(name))
    if name in ("early stop", "skipped update"):
        assert 0 < first[0]["ppo/updates"] < update_checks.CASES[name]["ppo_epochs"]


@pytest.mark.parametrize(
    ("mode", "name"), modes_and(lambda name: name not in (*update_checks.CASES, "crash"))
)
def test_a_check_passes_on_both_processes(launch, mode, name):
    results(launch, mode, name)


@pytest.mark.parametrize(("mode", "name"), modes_and(lambda name: name == "crash"))
def test_an_error_within_an_update_ends_the_launch(launch, mode, name):
    _, status, output = launch(mode)
    assert status != 0
    assert "ArithmeticError: the planted fault" in output


@pytest.mark.parametrize(("mode", "name"), modes_and(lambda name: name == "steered_rate"))
def test_a_steered_rate_is_the_same_on_all_ranks_and_in_all_modes(launch, mode, name):
    folder, (first, second) = results(launch, mode, name)
    assert first == second
    assert 1e-5 < first[0] < first[1] != first[2] != first[3]
    expected_folder, (expected, _) = results(launch, "ddp", name)
    assert first == pytest.approx(expected, rel=1e-2)
    heads = [load_file(each / "whole" / VALUE_HEAD_FILE) for each in (folder, expected_folder)]
    for key in heads[1]:
        assert tiny.relative_error(heads[0][key], heads[1][key]) < 1e-2


@pytest.mark.parametrize("mode", ["fsdp2", "zero3"])
def test_a_sharded_model_is_saved_whole(launch, mode):
    folder, _ = results(launch, mode, "all weights")
    model, info = AutoModelForCausalLM.from_pretrained(folder / "before", output_loading_info=True)
    assert not any(info.values())
    assert tiny.weights(model).equal(tiny.weights(tiny.language_model()))


@pytest.mark.parametrize("name", update_checks.RESHARDED)
def test_a_checkpoint_of_two_fsdp2_processes_resumes_on_one(launch, name, tmp_path):
    folder, (expected, _) = results(launch, "fsdp2", name)
    with pytest.warns(PPOWarning, match="2 processes are now 1"):
        history = update_checks.update(name, tmp_path, folder / "checkpoint")
    assert_same_update(tmp_path, history, folder, expected[1:])


def test_a_checkpoint_of_one_process_resumes_on_two_under_fsdp2(launch, alone):
    folder, (history, _) = results(launch, "fsdp2", "from_one_process")
    expected_folder, expected = alone("adam")
    assert_same_update(folder, history, expected_folder, expected[1:])


def test_a_loader_goes_on_at_its_row_on_fewer_processes(launch):
    folder, _ = results(launch, "fsdp2", "resuming")
    options = {"num_shared_layers": 1, "num_value_layers": 1, "sgd": None, "batch_size": 2}
    ppo = trainers.build(dataset=[[1 + row, 2] for row in range(13)], **options)
    whole = list(ppo.dataloader)
    ppo.load_checkpoint(folder / "checkpoint")
    assert list(ppo.dataloader) == whole[2:]


def test_another_number_of_processes_is_refused(launch):
    folder, _ = results(launch, "ddp", "resuming")
    with pytest.raises(InputError, match="written by 2 processes, and this launch has 1"):
        tiny.trainer().load_checkpoint(folder / "checkpoint")


def test_the_command_on_two_machines(model_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(runs.PROMPTS))
    command = ["-m", "ppotune", "train", "--model", model_folder, "--output-dir", tmp_path / "run"]
    command += ["--prompts", tmp_path / "prompts.txt", "--reward", f"{runs.__file__}:high_words"]
    command += ["--iterations", 3, "--batch-size", 4, "--max-new-tokens", 4]
    port = launching.free_port()
    machines = [
        launching.start(
            "ddp", *command, port=port, flags=["--num_machines", 2, "--machine_rank", rank]
        )
        for rank in range(2)
    ]
    for machine in machines:
        status, output = launching.finish(machine)
        assert status == 0, output[-8000:]
    texts = [text for text in runs.log(tmp_path / "run", "samples") if text["stage"] == "train"]
    assert len(texts) == 3 * 4 * 2
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    assert not tiny.weights(tuned).equal(tiny.weights(tiny.language_model("llama")))


def test_processes_that_accelerate_has_not_joined_are_refused(tmp_path):
    launcher = launching.start("ddp", SCRIPT, tmp_path, "ddp/adam", joins_cpus=False)
    status, output = launching.finish(launcher)
    assert status != 0
    assert "each would train alone" in output
