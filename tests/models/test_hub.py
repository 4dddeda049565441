import re
import shutil
from pathlib import Path

import hub_server
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from markdown_blocks import run_python_blocks
from transformers import AutoTokenizer

from ppotune import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from ppotune.errors import PPOWarning

Causal = AutoModelForCausalLMWithValueHead


def trained(model=None, **settings):
    ppo = tiny.trainer(model, **settings)
    ppo.step(*tiny.batch()[:2], [1, 2, 3, 4])
    return ppo


@pytest.mark.parametrize(
    "pusher", [lambda ppo: ppo, lambda ppo: ppo.model], ids=["trainer", "model"]
)
def test_one_commit_holds_all_but_the_reference(hub, pusher):
    ppo = trained()
    pusher(ppo).push_to_hub("tuned", private=True)
    repository = hub.repositories["tester/tuned"]
    assert (repository.commits, repository.private) == (1, True)
    assert {"README.md", "tokenizer.json"} <= repository.files.keys()
    weights = {name for name in repository.files if name.endswith((".safetensors", ".bin"))}
    assert weights == {"model.safetensors", "value_head/head.safetensors"}
    assert tiny.outputs(Causal.from_pretrained("tuned")).allclose(
        tiny.outputs(ppo.model), atol=1e-5
    )


def test_an_adapter_on_a_hub_model_and_its_card(hub, model_folder):
    Causal.from_pretrained(model_folder).push_to_hub("base")
    model = Causal.from_pretrained("tester/base", peft_config=tiny.lora())
    secret = {"wandb": {"settings": {"api_key": "a_secret_key"}}}
    trained(model, tracker_kwargs=secret, task_name="<b>|x").push_to_hub("team/adapter")
    assert tiny.outputs(Causal.from_pretrained("team/adapter")).allclose(
        tiny.outputs(model), atol=1e-5
    )

    card = ModelCard(hub.repositories["team/adapter"].files["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("tester/base", None)
    assert "ppo" in card.data.tags
    for fact in (
        "Mean reward of the last step</td><td>2.5",
        "KL from",
        "learning_rate</td><td>0.001",
        "&lt;b&gt;",
    ):
        assert fact in card.text
    assert not re.search("human|licen[cs]e|a_secret_key", card.content, re.IGNORECASE)
    assert run_python_blocks(card.text) == 2


@pytest.mark.parametrize("seq2seq", [False, True])
def test_the_examples_of_a_local_card_run(tmp_path, seq2seq):
    model = AutoModelForSeq2SeqLMWithValueHead(tiny.seq2seq_model()) if seq2seq else None
    ppo = trained(model)
    ppo.save_pretrained(tmp_path)
    ppo.create_model_card(tmp_path, "My model")
    card = (tmp_path / "README.md").read_text()
    assert "# My model" in card
    assert run_python_blocks(card) == 2


def test_a_second_push_leaves_no_stale_weights_and_can_make_it_private(hub):
    ppo = trained()
    ppo.push_to_hub("tuned")
    ppo.push_to_hub("tuned", max_shard_size="40KB", private=True)
    assert "model.safetensors" not in hub.repositories["tester/tuned"].files
    assert hub.repositories["tester/tuned"].private
    assert tiny.outputs(Causal.from_pretrained("tuned")).allclose(
        tiny.outputs(ppo.model), atol=1e-5
    )


def holding(hub, files):
    hub.repositories["tester/tuned"] = hub_server.Repository(False, dict(files))
    return hub.repositories["tester/tuned"].files


def test_a_push_removes_only_what_our_last_one_wrote(hub):
    names = ["README.md", "models/sft/model.safetensors", "pytorch_model.bin", "value_head/a.txt"]
    theirs = dict.fromkeys([*names, "model-old.safetensors", "chat_template.jinja"], b"mine")
    files = holding(hub, theirs)
    tiny.trainer().push_to_hub("tuned")
    tiny.trainer(tiny.policy(peft_config=tiny.lora())).push_to_hub("tuned")
    assert theirs.items() <= files.items()
    assert "adapter_model.safetensors" in files
    assert not {"model.safetensors", "config.json"} & files.keys()


def test_a_push_replaces_no_model_or_tokenizer_of_the_users(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    files, ppo = holding(hub, {"model.safetensors": b"mine"}), tiny.trainer()
    with pytest.raises(OSError, match=r"holds model\.safetensors, which ppotune did not write"):
        ppo.push_to_hub("tuned")
    assert files == {"model.safetensors": b"mine"}
    files = holding(hub, {"tokenizer.json": b"mine"})
    for _ in range(2):
        with pytest.warns(PPOWarning, match="keeps its own tokenizer.json"):
            ppo.push_to_hub("tuned")
    assert (files["tokenizer.json"], "model.safetensors" in files) == (b"mine", True)


def test_an_adapter_that_is_pushed_beside_its_base_leaves_that_there(hub, model_folder):
    Causal.from_pretrained(model_folder).push_to_hub("tuned")
    Causal.from_pretrained("tester/tuned", peft_config=tiny.lora()).push_to_hub("tuned")
    assert {"model.safetensors", "config.json"} <= hub.repositories["tester/tuned"].files.keys()


@pytest.mark.filterwarnings("ignore:KL is negative")
def test_failed_automatic_pushes_leave_only_the_best_model_on_disk(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    options, seen = {"repo_id": "best", "token": "hf_wrong"}, []
    ppo = tiny.trainer(push_to_hub_if_best_kwargs=options)
    for score in (1, 9, 3):
        seen.append(tiny.outputs(ppo.model))
        with pytest.warns(PPOWarning, match="Training goes on") as caught:
            ppo.step(*tiny.batch()[:2], torch.arange(4) + score)
    (kept,) = tmp_path.glob("ppotune-upload-*")
    assert any(str(kept) in str(warning.message) for warning in caught)
    assert tiny.outputs(Causal.from_pretrained(kept)).allclose(seen[1], atol=1e-5)
    options["token"] = hub_server.TOKEN
    ppo.step(*tiny.batch()[:2], torch.arange(4) + 10)
    assert not kept.exists()


def test_the_token_argument_is_used(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    trained().push_to_hub("tuned", token=hub_server.TOKEN, private=True)
    assert Causal.from_pretrained("tuned", token=hub_server.TOKEN).v_head.summary.weight.any()


@pytest.mark.parametrize("token", [hub_server.TOKEN, "hf_wrong"])
def test_a_failed_upload_keeps_the_files_and_says_where(hub, token):
    hub.refuses_commits, ppo = True, trained()
    with pytest.raises(OSError, match="The files are kept in") as failure:
        ppo.push_to_hub("tuned", token=token)
    folder = Path(re.search(r"kept in (\S+)\. ", str(failure.value))[1])
    assert tiny.outputs(Causal.from_pretrained(folder)).allclose(tiny.outputs(ppo.model), atol=1e-5)
    shutil.rmtree(folder)


@pytest.mark.filterwarnings("ignore:KL is negative")
def test_the_weights_that_earned_the_best_score_are_pushed(hub):
    options = {"repo_id": "best", "token": hub_server.TOKEN}
    ppo, seen = tiny.trainer(push_to_hub_if_best_kwargs=options, compare_steps=2), []
    for score in (1, 9, 3, 9, 2):
        seen.append(tiny.outputs(ppo.model))
        ppo.step(*tiny.batch()[:2], torch.arange(4) + score)
    repository = hub.repositories["tester/best"]
    assert repository.commits == 2
    assert tiny.outputs(Causal.from_pretrained("best")).allclose(seen[2], atol=1e-5)
    assert not any(hub_server.TOKEN.encode() in data for data in repository.files.values())


def test_training_outlives_a_failed_automatic_push(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    hub.refuses_commits = True
    ppo = tiny.trainer(push_to_hub_if_best_kwargs={"repo_id": "best"})
    with pytest.warns(PPOWarning, match="Training goes on"):
        assert tiny.update_of(ppo, *tiny.batch()).any()
    with pytest.raises(ValueError, match="repo_id"):
        tiny.trainer(push_to_hub_if_best_kwargs={"private": True})


@pytest.mark.parametrize("revision", ["refs/pr/3", "trial"])
def test_a_push_goes_to_a_branch_or_a_pull_request(revision, hub):
    tiny.policy().push_to_hub("a/b", branch=revision)
    assert hub.last_commit.endswith(f"a/b/commit/{revision}")


def test_a_base_in_another_cache_is_saved_with_its_tokenizer_and_added_tokens(
    hub, model_folder, tmp_path
):
    Causal.from_pretrained(model_folder).push_to_hub("base")
    cache = tmp_path / "elsewhere"
    AutoTokenizer.from_pretrained("tester/base", cache_dir=cache)
    model = Causal.from_pretrained("tester/base", peft_config=tiny.lora(), cache_dir=cache)
    model.pretrained_model.resize_token_embeddings(70, mean_resizing=False)
    model.save_pretrained(tmp_path / "saved")
    assert tiny.outputs(Causal.from_pretrained(tmp_path / "saved")).equal(tiny.outputs(model))
    assert (tmp_path / "saved" / "tokenizer.json").is_file()
