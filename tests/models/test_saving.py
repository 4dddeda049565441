import json
import logging
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.config import AstraConfig
from runs import contents
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from ppotune import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from ppotune.errors import PPOWarning
from ppotune.models.saving import saved_parameters
from ppotune.training.checkpoint_files import remove_checkpoint

Causal = AutoModelForCausalLMWithValueHead
RECORDED = Path(__file__).parents[1] / "recorded"


@pytest.fixture
def transformers_warnings():
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    yield records
    logging.getLogger("transformers").removeHandler(handler)


@pytest.mark.parametrize("form", ["single", "shards", "lora"])
def test_a_round_trip_needs_no_network(form, model_folder, tmp_path, monkeypatch):
    model = Causal.from_pretrained(
        model_folder, peft_config=tiny.lora() if form == "lora" else None
    )
    ppo, folder = tiny.trainer(model), tmp_path / "new" / "folder"
    ppo.step(*tiny.batch())
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("used the network"))
    ppo.save_pretrained(folder, **({"max_shard_size": "20KB"} if form == "shards" else {}))
    assert (folder / "model.safetensors.index.json").exists() == (form == "shards")
    assert not list(folder.rglob("*.bin"))

    reloaded = Causal.from_pretrained(folder)
    assert reloaded.v_head.summary.weight.any()
    assert tiny.outputs(reloaded).allclose(tiny.outputs(model), atol=1e-5)
    for opener in [AutoModelForCausalLM, *[AutoPeftModelForCausalLM] * (form == "lora")]:
        logits = opener.from_pretrained(folder)(torch.tensor([[1, 2, 3]])).logits
        assert logits.flatten().allclose(tiny.outputs(model)[:-3], atol=1e-5)
    assert AutoTokenizer.from_pretrained(folder)("w5").input_ids == [5]
    written = pipeline("text-generation", str(folder))("w5", max_new_tokens=2)
    assert written[0]["generated_text"].startswith("w5")
    assert tiny.update_of(tiny.trainer(reloaded), *tiny.batch())[:-33].any()


@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_an_encoder_decoder_round_trip(architecture, tmp_path):
    kind = AutoModelForSeq2SeqLMWithValueHead
    model = kind(tiny.seq2seq_model(architecture), v_head_init_strategy="normal")
    model.save_pretrained(tmp_path)
    assert tiny.outputs(kind.from_pretrained(tmp_path)).equal(tiny.outputs(model))


@pytest.mark.parametrize("form", ["single", "shards", "pickle", "pickle_shards", "lora"])
def test_folders_that_trl_wrote_open_whole(form, monkeypatch, transformers_warnings):
    monkeypatch.chdir(RECORDED)
    expected = json.loads(Path("trl_folders/outputs.json").read_text())[form]
    logits, _, values = Causal.from_pretrained(f"trl_folders/{form}")(torch.tensor([[1, 2, 3]]))
    assert logits[0, -1].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    assert values[0].tolist() == pytest.approx(expected["values"], abs=1e-5)
    assert transformers_warnings == []


def test_a_plain_checkpoint_gets_a_zero_head_in_silence(model_folder, transformers_warnings):
    model = Causal.from_pretrained(model_folder)
    assert not tiny.weights(model.v_head).any()
    assert transformers_warnings == []


def test_weights_that_are_really_missing_are_still_reported(model_folder, transformers_warnings):
    Causal.from_pretrained(model_folder, num_hidden_layers=3)
    assert any("layers.2" in message for message in transformers_warnings)


def test_a_lost_head_gets_a_warning_and_a_newer_format_an_error(tmp_path):
    tiny.policy().save_pretrained(tmp_path)
    shutil.rmtree(tmp_path / "value_head")
    with pytest.warns(PPOWarning, match="value head starts afresh"):
        Causal.from_pretrained(tmp_path)
    (tmp_path / "ppotune.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="Upgrade ppotune"):
        Causal.from_pretrained(tmp_path)


def test_a_new_save_replaces_the_model_and_keeps_the_users_files(tmp_path, model_folder):
    (tmp_path / "README.md").write_text("Mine")
    adapter, whole = (
        Causal.from_pretrained(model_folder, peft_config=tiny.lora()),
        tiny.policy(seed=4),
    )
    for model, options in ((adapter, {}), (tiny.policy(), {}), (whole, {"max_shard_size": "40KB"})):
        model.save_pretrained(tmp_path, **options)
    assert tiny.outputs(Causal.from_pretrained(tmp_path)).equal(tiny.outputs(whole))
    assert (tmp_path / "README.md").read_text() == "Mine"


def test_a_new_save_leaves_no_config_or_chat_template_of_the_last(tmp_path, model_folder):
    first = tiny.trainer()
    first.tokenizer.chat_template = "{{ messages }}"
    first.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template
    ppo = tiny.trainer(Causal.from_pretrained(model_folder, peft_config=tiny.lora()))
    ppo.tokenizer.chat_template = None
    ppo.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template is None
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path)).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize("stage", ["writing", "moving"])
def test_a_failed_save_leaves_the_previous_one(stage, tmp_path, monkeypatch):
    tiny.trainer().save_pretrained(tmp_path)
    before, ppo, rename = contents(tmp_path), tiny.trainer(tiny.policy(seed=4)), Path.rename

    def fail(*_):
        raise OSError("No space left on device")

    def fail_late(source, target):
        is_late = source.parent.name == "new" and source.name == "tokenizer.json"
        return fail() if is_late else rename(source, target)

    if stage == "writing":
        monkeypatch.setattr(ppo.tokenizer, "save_pretrained", fail)
    else:
        monkeypatch.setattr(Path, "rename", fail_late)
    with pytest.raises(OSError, match="No space"):
        ppo.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_older", [False, True])
def test_a_save_deletes_only_what_the_manifest_lists(is_older, tmp_path):
    folder = tmp_path / "model"
    tiny.policy().save_pretrained(folder, max_shard_size="40KB")
    files = json.loads((folder / "ppotune.json").read_text())["files"]
    files = [name.partition("/")[0] for name in files] if is_older else files
    listing = {"format_version": 1, "files": [*files, "../outside.txt"]}
    (folder / "ppotune.json").write_text(json.dumps(listing))
    theirs = [folder / name for name in ("value_head/a.txt", "pytorch_model.bin", "../outside.txt")]
    for path in theirs:
        path.write_text("mine")
    tiny.policy().save_pretrained(folder)
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert [path.name for path in folder.glob("model*")] == ["model.safetensors"]


def test_a_save_over_anothers_model_sets_that_aside(tmp_path):
    tiny.saved(tiny.language_model(seed=1), tmp_path)
    theirs, ppo = (tmp_path / "model.safetensors").read_bytes(), tiny.trainer()
    with pytest.warns(PPOWarning, match="They are now in .*replaced_1"):
        ppo.save_pretrained(tmp_path, max_shard_size="40KB")
    assert (tmp_path / "replaced_1/model.safetensors").read_bytes() == theirs
    assert tiny.outputs(Causal.from_pretrained(tmp_path)).equal(tiny.outputs(ppo.model))


def test_a_tokenizer_that_a_script_saved_first_is_no_obstacle(tmp_path):
    ppo = tiny.trainer()
    ppo.tokenizer.save_pretrained(tmp_path)
    ppo.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("replaced_*"))


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_an_adapter_that_is_saved_beside_its_base_leaves_that_there(tmp_path):
    tiny.policy().save_pretrained(tmp_path)
    model = Causal.from_pretrained(tmp_path, peft_config=tiny.lora(init_lora_weights=False))
    for _ in range(2):
        model.save_pretrained(tmp_path)
    assert tiny.outputs(Causal.from_pretrained(tmp_path)).allclose(tiny.outputs(model), atol=1e-5)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_all_that_an_adapter_saves_is_gathered_for_it(bias):
    model = tiny.policy(peft_config=tiny.lora(bias=bias)).requires_grad_(False)
    saved = get_peft_model_state_dict(model.pretrained_model, save_embedding_layers=False)
    gathered = {parameter.data_ptr() for parameter in saved_parameters(model)}
    assert [name for name, weight in saved.items() if weight.data_ptr() not in gathered] == []


def test_an_adapter_keeps_embeddings_that_were_resized(model_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    base.resize_token_embeddings(70)
    model = Causal.from_pretrained(base, peft_config=tiny.lora())
    model.save_pretrained(tmp_path)
    assert tiny.outputs(Causal.from_pretrained(tmp_path)).equal(tiny.outputs(model))


@pytest.mark.parametrize("init", ["pissa", "olora", "pissa_niter_2"])
def test_a_resized_base_that_its_adapter_has_changed_is_not_saved(init, model_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    base.resize_token_embeddings(70)
    model = Causal.from_pretrained(base, peft_config=tiny.lora(init_lora_weights=init))
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    loaded = tiny.outputs(Causal.from_pretrained(tmp_path))
    torch.testing.assert_close(loaded, tiny.outputs(model), atol=1e-4, rtol=0)


def test_an_astra_adapter_is_saved_for_the_unchanged_base(model_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    cache = AstraConfig(cache_file=str(tmp_path / "astra.pt"))
    config = tiny.lora(target_modules=["q_proj"], init_lora_weights="astra", astra_config=cache)
    preprocess_astra(base, config, run_model=lambda: base(torch.arange(2, 50)[None]))
    model = Causal.from_pretrained(base, peft_config=config)
    model.save_pretrained(tmp_path / "tuned")
    loaded = tiny.outputs(Causal.from_pretrained(tmp_path / "tuned"))
    torch.testing.assert_close(loaded, tiny.outputs(model), atol=1e-4, rtol=0)


def test_an_adapter_is_saved_again_with_its_own_tokenizer(model_folder, tmp_path):
    Causal.from_pretrained(model_folder, peft_config=tiny.lora()).save_pretrained(tmp_path / "one")
    tiny.tokenizer(chat_template="of the adapter").save_pretrained(tmp_path / "one")
    Causal.from_pretrained(tmp_path / "one").save_pretrained(tmp_path / "two")
    assert AutoTokenizer.from_pretrained(tmp_path / "two").chat_template == "of the adapter"


def test_a_model_from_a_subfolder_is_saved_with_its_tokenizer(tmp_path):
    tiny.saved(tiny.language_model(), tmp_path / "models" / "small", chat_template="of the small")
    Causal.from_pretrained(tmp_path / "models", subfolder="small").save_pretrained(tmp_path / "new")
    assert AutoTokenizer.from_pretrained(tmp_path / "new").chat_template == "of the small"


def test_a_checkpoint_is_written_and_removed_where_a_link_leads(tmp_path):
    link, place, ppo = tmp_path / "link", tmp_path / "large disk" / "checkpoint", tiny.trainer()
    place.mkdir(parents=True)
    link.symlink_to(place)
    for step in (1, 2):
        ppo.save_checkpoint(link, extra=step)
        assert ppo.load_checkpoint(place) == step
    assert link.is_symlink()
    remove_checkpoint(link)
    assert not any(place.parent.iterdir())
