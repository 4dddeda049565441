"""A run replaces only what a run wrote, never its inputs, and has its folder to itself."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import runs
import tiny
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppotune import AutoModelForCausalLMWithValueHead, RewardModel
from ppotune.errors import InputError

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]
Causal = AutoModelForCausalLMWithValueHead
# Probing the fast paths takes longer than such a run.
train = partial(runs.train, iterations=1, fast_paths=False)


@pytest.fixture(scope="module")
def finished(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ppotune.run.report.page.CHARTS", {})
        train(model_folder, folder, checkpoint_every=1)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def refused(message, model, folder, **arguments):
    before = runs.contents(folder)
    with pytest.raises(InputError, match=message):
        train(model, folder, **arguments)
    assert runs.contents(folder) == before


def adapter_on(base):
    adapter = base.parent / "adapter"
    Causal.from_pretrained(base, peft_config=tiny.lora()).save_pretrained(adapter)
    return adapter


def links_to(folder):
    shutil.copytree(folder / "best", folder.parent / "links", copy_function=os.symlink)
    return folder.parent / "links"


def prompts_in(folder):
    (folder / "prompts.txt").write_text("\n".join(runs.PROMPTS))
    return folder / "prompts.txt"


INPUTS = {
    "an adapter's base": lambda f: {"model": adapter_on(f)},
    "a loaded model": lambda f: {"model": AutoModelForCausalLM.from_pretrained(f / "best")},
    "links to a model": lambda f: {"model": links_to(f)},
    "a critic": lambda f: {"value_model": f / "best"},
    "a tokenizer": lambda f: {"tokenizer": AutoTokenizer.from_pretrained(f)},
    "a reward model": lambda f: {"reward": tiny.saved(tiny.classifier(["a"]), f / "checkpoint_7")},
    "a loaded reward model": lambda f: {
        "reward": [RewardModel(tiny.saved(tiny.classifier(["a"]), f / "best/judge"))]
    },
    "prompts": lambda f: {"prompts": prompts_in(f / "best")},
    "a log as prompts": lambda f: {"eval_prompts": f / "samples.jsonl"},
}


@pytest.mark.parametrize("kind", INPUTS)
def test_overwriting_an_input_is_refused(kind, folder, model_folder):
    arguments = {"model": model_folder} | INPUTS[kind](folder)
    refused("would replace the input", folder=folder, overwrite=True, **arguments)


def test_overwriting_the_adapter_that_was_loaded_is_refused(model_folder, tmp_path):
    adapter = tiny.lora(init_lora_weights=False)
    Causal.from_pretrained(model_folder, peft_config=adapter).save_pretrained(tmp_path)
    refused("would replace the input", Causal.from_pretrained(tmp_path), tmp_path, overwrite=True)


@pytest.mark.parametrize("is_older", [False, True])
def test_overwriting_keeps_the_users_files(is_older, folder, model_folder):
    if is_older:
        shutil.rmtree(folder)
        shutil.copytree(Path(__file__).parents[1] / "formats/v1/run", folder)
    names = ["README.md", "best/essay.txt", "value_head/a.txt", "checkpoint_9/a.txt"]
    names += [f"{next(folder.glob('checkpoint_*')).name}/state/a.txt"]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    train(model_folder, folder, prompts=prompts_in(folder), overwrite=True, lora=True, iterations=3)
    assert [(folder / name).read_text() for name in names] == ["mine"] * len(names)
    weights = {p.name for p in folder.rglob("*.safetensors") if "checkpoint_3" not in p.parts}
    assert weights == {"adapter_model.safetensors", "head.safetensors"}
    assert not list(folder.rglob("config.json"))


def test_pruning_keeps_the_users_files(folder, model_folder):
    (folder / "checkpoint_1/a.txt").write_text("mine")
    train(model_folder, folder, resume=True, iterations=2, keep_checkpoints=1)
    assert [path.name for path in (folder / "checkpoint_1").iterdir()] == ["a.txt"]


@pytest.mark.parametrize(
    ("name", "overwrite"),
    [
        ("config.json", False),
        ("tokenizer.json", False),
        *((name, True) for name in ("config.json", "model.safetensors", "best/config.json")),
        *((name, True) for name in ("settings.yaml", "samples.jsonl", "report.html", "best")),
    ],
)
def test_a_users_file_under_one_of_our_names_is_refused(name, overwrite, model_folder, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("seed: 1")
    refused(f"{name}, which ppotune did not write", model_folder, tmp_path, overwrite=overwrite)


@pytest.mark.parametrize("asking", [{}, {"resume": True}, {"overwrite": True}], ids=str)
def test_a_folder_has_one_writer(asking, model_folder, tmp_path):
    outcomes = []

    def high_words(outputs):
        try:
            outcomes.append(train(model_folder, tmp_path / "run", **asking))
        except InputError as refusal:
            outcomes.append(str(refusal))
        return runs.high_words(outputs)

    train(model_folder, tmp_path / "run", high_words, iterations=2, checkpoint_every=1, eval_size=0)
    assert ["Another run is writing" in str(outcome) for outcome in outcomes] == [True, True]


def another_model(folder):
    return tiny.saved(tiny.language_model("llama", seed=1), folder.parent / "other")


CHANGES = {
    "a function": lambda f: {"reward": lambda outputs: [0] * len(outputs)},
    "a weight": lambda f: {"reward": (runs.high_words, 2)},
    "one more reward": lambda f: {"reward": [runs.high_words] * 2},
    "a model": lambda f: {"model": another_model(f)},
    "a loaded model": lambda f: {"model": AutoModelForCausalLM.from_pretrained(another_model(f))},
}


@pytest.mark.parametrize("kind", CHANGES)
def test_resuming_with_other_inputs_must_be_asked_for(kind, folder, model_folder):
    arguments = {"model": model_folder, "resume": True, "iterations": 2} | CHANGES[kind](folder)
    refused("allow_changed_inputs", folder=folder, **arguments)
    if kind in ("a function", "a model"):
        model = arguments.pop("model")
        train(model, folder, allow_changed_inputs=True, **arguments)
        assert len(train(model, folder, **arguments).metrics) == 2


def test_a_loaded_model_resumes_though_it_has_trained_past_the_checkpoint(model_folder, tmp_path):
    model = Causal.from_pretrained(model_folder)
    train(model, tmp_path, checkpoint_every=1, eval_size=0)
    tiny.jitter(model)
    assert len(train(model, tmp_path, resume=True, iterations=2).metrics) == 2


def scaled(outputs, factor):
    return [factor * len(output) for output in outputs]


def judge(label):
    return RewardModel(tiny.classifier(), label, tokenizer=tiny.tokenizer())


@pytest.mark.parametrize(
    "rewards",
    [
        lambda: (partial(scaled, factor=1), partial(scaled, factor=-1)),
        lambda: (judge("POSITIVE"), judge("NEGATIVE")),
    ],
    ids=["partial", "classifier"],
)
def test_rewards_without_a_name_are_told_apart(rewards, model_folder, tmp_path):
    first, other = rewards()
    train(model_folder, tmp_path, first, checkpoint_every=1, eval_size=0)
    refused("The reward is not that", model_folder, tmp_path, reward=other, resume=True)
    assert train(model_folder, tmp_path, rewards()[0], resume=True).metrics


def test_an_older_run_knows_its_reward_and_its_model_by_name(model_folder, tmp_path):
    stored = Path(__file__).parents[1] / "formats/v1"
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    asking = {"resume": True, "iterations": 3}
    refused("has model='base'", model_folder, folder, **asking)
    refused(r"\(high_words\)", stored / "base", folder, reward=partial(scaled, factor=1), **asking)


def test_resuming_completes_a_save_that_an_older_version_left_half_moved(folder, model_folder):
    shutil.rmtree(folder / "checkpoint_1")
    whole, waiting = runs.contents(folder), folder / ".saving-killed/new"
    waiting.mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "value_head"):
        (folder / name).rename(waiting / name)
    with pytest.raises(InputError, match="has ended"):
        train(model_folder, folder, resume=True)
    assert runs.contents(folder) == whole


@pytest.mark.parametrize(("umask", "lora"), [(0o022, False), (0o007, True)])
def test_every_file_has_the_mode_that_the_umask_gives(umask, lora, model_folder, tmp_path):
    before = os.umask(umask)
    try:
        train(model_folder, tmp_path, checkpoint_every=1, lora=lora)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in runs.contents(tmp_path)} == {0o666 & ~umask}


class Client:
    def __repr__(self):
        return "Client(api_key='hush')"


@pytest.mark.filterwarnings("ignore:The chat template does not read")
def test_no_secret_is_written_down_and_other_options_are(model_folder, tmp_path):
    names = ["API_KEY", "HF_TOKEN", "wandb_token", "accessToken", "X-Api-Key", "Authorization"]
    secrets = dict.fromkeys([*names, "aws_access_key_id", "api_keys", "TOKEN_2"], "hush")
    secrets["places"] = [{"api_key": "hush"}, ("password", "hush"), ["--token", "hush"], Client()]
    secrets["texts"] = ["https://me:hush@host", "https://host/?token=hush", "HF_TOKEN=hush"]
    secrets["dir"] = "https://me:hush@host/runs?sig=hush"
    harmless = {"name": "a", "entity": "b", "tags": ["c", "d=e"]}
    whole = {
        "generation_kwargs": {"eos_token_id": 0, "stop_strings": ["key=", "w9"]},
        "chat_template_kwargs": {"think_token": "w5", "hint": "sort(xs, key=len)"},
    }
    options = {"tracker_kwargs": {"own": secrets | harmless}, "chat": True} | whole
    options["project_kwargs"] = {"logging_dir": secrets["dir"]}
    train(model_folder, tmp_path, checkpoint_every=1, **options)
    assert [path for path, data in runs.contents(tmp_path).items() if b"hush" in data] == []
    saved = yaml.safe_load((tmp_path / "settings.yaml").read_text())
    assert saved["tracker_kwargs"]["own"] == harmless | {"dir": "https://host/runs"}
    assert {name: saved[name] for name in whole} == whole
    card = (tmp_path / "README.md").read_text()
    assert "<td>learning_rate" in card
    assert "_kwargs" not in card
    assert model_folder not in card
