"""How a run loads its models, evaluates and ends."""

import json
import shutil
from pathlib import Path

import pytest
import runs
import tiny
import torch
from peft import IA3Config
from transformers import AutoTokenizer

import ppotune
from ppotune import InputError
from ppotune.cli.train import parse
from ppotune.models import source
from ppotune.run.settings_file import read_settings

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative", "ignore:MatMul8bitLt"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]
# Probing takes longer than these runs do.
QUICK = {"iterations": 1, "max_new_tokens": 2, "keep_best": False, "fast_paths": False}


def train(model, output_dir="run", **settings):
    return runs.train(model, output_dir, **QUICK | settings)


def test_flags_and_yaml_give_the_same_settings():
    flags = "--dtype bfloat16 --load-in-4bit --revision v2 --tokenizer t --ref-model r --lora"
    flags += " --lora-alpha 8 --lora-targets q_proj --eval-samples-per-prompt 2 --stop-at-reward 1"
    flags += ' --eval-generation-kwargs {"top_k":2} --callbacks c.py:f'
    text = "dtype: bfloat16, load_in_4bit: true, revision: v2, tokenizer: t, ref_model: r"
    text += ", lora: true, lora_alpha: 8, lora_targets: q_proj, eval_samples_per_prompt: 2"
    text += ", stop_at_reward: 1, eval_generation_kwargs: {top_k: 2}, callbacks: 'c.py:f'"
    Path("run.yaml").write_text(f"{{{text}}}")
    assert parse(flags.split()) == parse(["--config", "run.yaml"]) != parse([])


def test_loading_options_take_effect_and_come_back_on_resuming(model_folder):
    tiny.tokenizer(chat_template="another").save_pretrained("words")
    options = {"lora": True, "lora_alpha": 5, "lora_targets": ["q_proj", "mlp.up_proj"]}
    train(model_folder, dtype=torch.bfloat16, tokenizer="words", checkpoint_every=1, **options)
    again = {"prompts": runs.PROMPTS, "reward": runs.high_words, "output_dir": "run"}
    again |= {"resume": True, "iterations": 2, "progress": False}
    result = ppotune.train(**again)
    adapter = json.loads(Path("run/adapter_config.json").read_text())
    assert (adapter["lora_alpha"], set(adapter["target_modules"])) == (5, {"q_proj", "mlp.up_proj"})
    assert result.model.pretrained_model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert AutoTokenizer.from_pretrained("run").chat_template == "another"
    with pytest.raises(InputError, match="has dtype='bfloat16'"):
        ppotune.train(dtype="float32", **again)
    with pytest.raises(InputError, match="tokenizer's vocabulary or chat template"):
        ppotune.train(tokenizer=model_folder, **again)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_and_reference(bits, model_folder):
    pytest.importorskip("bitsandbytes")
    options = {f"load_in_{bits}bit": True, "eval_size": 0}
    with pytest.raises(InputError, match="Add lora=True"):
        train(model_folder, **options)
    result = train(model_folder, lora=True, ref_model=model_folder, **options)
    assert getattr(result.model.pretrained_model, f"is_loaded_in_{bits}bit")
    assert result.metrics[0]["objective/kl"] == pytest.approx(0, abs=0.05)


def test_the_revision_reaches_the_model_its_tokenizer_and_the_adapter(hub, monkeypatch):
    tiny.policy("llama").push_to_hub("tester/base", tokenizer=tiny.tokenizer())
    asked, find = set(), source.cached_file

    def finding(name, file, **options):
        asked.add(options.get("revision"))
        return find(name, file, **options)

    monkeypatch.setattr(source, "cached_file", finding)
    train("tester/base", revision="v2", lora=True, eval_size=0)
    assert asked == {"v2"}
    assert json.loads(Path("run/adapter_config.json").read_text())["revision"] == "v2"


@pytest.mark.parametrize(
    "adapter",
    [
        tiny.lora(target_modules=["v_proj", "q_proj"], use_rslora=True, rank_pattern={"q_proj": 2}),
        IA3Config(),
    ],
    ids=["lora", "ia3"],
)
def test_a_peft_config_is_recorded_for_resuming_and_repeating(adapter, model_folder):
    train(model_folder, peft_config=adapter, checkpoint_every=1, eval_size=0)
    shutil.copy("run/settings.yaml", "saved.yaml")
    with pytest.raises(InputError, match="has peft_config="):
        train(model_folder, peft_config=tiny.lora(), resume=True)
    train(None, resume=True, iterations=2)
    train(None, "again", config="saved.yaml", iterations=2)
    assert tiny.relative_error(runs.saved_weights("run"), runs.saved_weights("again")) < 1e-5


def test_the_model_that_a_run_gave_back_still_resumes_it(model_folder):
    first = train(model_folder, peft_config=tiny.lora(), dtype="float32", checkpoint_every=1)
    assert len(train(first.model, resume=True, iterations=2).metrics) == 2


def test_kl_is_measured_against_ref_model_which_must_stay(model_folder):
    other = tiny.saved(tiny.language_model("llama", seed=1), "other")
    result = train(model_folder, ref_model=other, checkpoint_every=1, eval_size=0)
    assert result.metrics[0]["objective/kl"] > 0.1
    assert len(train(None, resume=True, iterations=2).metrics) == 2
    with pytest.raises(InputError, match="ref_model is not that of the run"):
        train(None, ref_model=model_folder, resume=True, iterations=3, allow_changed_inputs=True)


def test_a_reference_with_other_tokens_is_refused(model_folder):
    shutil.copytree(model_folder, "other")
    words = Path("other/tokenizer.json")
    words.write_text(words.read_text().replace('"w7"', '"seven"'))
    with pytest.raises(InputError, match="another vocabulary"):
        train(model_folder, ref_model="other")
    with pytest.raises(InputError, match="does not match the policy"):
        train(model_folder, ref_model=tiny.language_model(vocab_size=70))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "half"}, "dtype must be .float32."),
        ({"revision": "v2"}, "is a folder"),
        ({"load_in_4bit": True, "load_in_8bit": True}, "exclude each other"),
        ({"lora_alpha": 4}, "lora_alpha has no effect without lora"),
        ({"lora_targets": ["q_proj"]}, "lora_targets has no effect without lora"),
        ({"lora": True, "lora_targets": ["q_proj", "vproj"]}, "names vproj"),
        ({"lora": True, "lora_targets": ["vproj"]}, "does not fit the model"),
        ({"lora": True, "peft_config": {"r": 2}}, "each add an adapter"),
        ({"peft_config": {"rank": 2}}, "PEFT refused peft_config.*rank"),
        ({"ref_model": "absent", "init_kl_coef": 0}, "ref_model would lie idle"),
        ({"ref_model": "./absent"}, "Cannot load the reference"),
        ({"stop_at_reward": 0, "eval_size": 0}, "stop_at_reward needs evaluation"),
        ({"eval_generation_kwargs": {"top_k": 1}, "eval_size": 0}, "needs evaluation"),
        ({"eval_generation_kwargs": {"num_return_sequences": 2}}, "eval_samples_per_prompt"),
        ({"eval_generation_kwargs": {"top_p": 7}}, "top_p must be"),
        ({"callbacks": [3]}, "callbacks holds 3"),
    ],
)
def test_what_cannot_take_effect_is_refused(settings, message, model_folder):
    with pytest.raises(InputError, match=message):
        train(model_folder, **settings)
    assert not Path("run").exists()


@pytest.mark.parametrize("option", [{"dtype": "float16"}, {"load_in_8bit": 1}, {"revision": "a"}])
def test_a_loaded_model_takes_no_loading_option(option):
    with pytest.raises(InputError, match="loaded already"):
        train(tiny.policy(), tokenizer=tiny.tokenizer(), **option)


def test_a_run_of_the_first_release_keeps_its_defaults():
    old = Path(__file__).parents[1] / "formats/v1"
    shutil.copytree(old / "run", "run")
    with pytest.raises(InputError, match="has eval_samples_per_prompt=1"):
        runs.train(old / "base", "run", resume=True, eval_samples_per_prompt=2)


def test_evaluation_has_its_own_sampling_and_an_interval(model_folder):
    options = {"eval_generation_kwargs": {"top_k": 1, "max_new_tokens": 3}, "eval_size": 6}
    options["generation_kwargs"] = {"eos_token_id": -1, "top_k": 0}
    first = train(model_folder, eval_samples_per_prompt=2, **options).evaluations[0]
    texts = [(t["prompt"], t["reply"]) for t in runs.log("run", "samples") if not t["iteration"]]
    assert (len(texts), len(set(texts)), first["reply_tokens"]) == (12, 6, 3)
    assert runs.log("run")[0]["reply_tokens"] == 2
    assert first["reward_low"] < first["reward"] < first["reward_high"]
    assert runs.log("run", "evaluations")[0]["reward_low"] == first["reward_low"]


def test_stop_at_reward_ends_the_run_until_the_goal_is_raised(model_folder, caplog):
    def position(completions, trainer_state):
        return [trainer_state.global_step] * len(completions)

    options = {"reward": position, "iterations": 9, "eval_every": 2, "checkpoint_every": 5}
    assert len(train(model_folder, stop_at_reward=1, **options).metrics) == 2
    assert "ended at iteration 2" in caplog.text
    assert read_settings("run/settings.yaml")["stop_at_reward"] == 1
    assert len(train(None, resume=True, **options).metrics) == 2
    assert len(train(None, resume=True, stop_at_reward=4, **options).metrics) == 4
    assert train(model_folder, "reached", stop_at_reward=0, **options).metrics == []
    assert Path("reached/model.safetensors").is_file()


def test_callbacks_get_each_iteration_and_true_ends_the_run_in_order(model_folder):
    seen = []

    async def enough(metrics):
        return torch.tensor(metrics.pop("iteration")) == 2

    result = train(model_folder, iterations=9, callbacks=[enough, seen.append, len])
    assert [each["iteration"] for each in seen] == [1, 2]
    assert [each["reward"] for each in seen] == [each["reward"] for each in result.metrics]
    assert [each["iteration"] for each in result.evaluations] == [0, 2]
    assert Path("run/model.safetensors").is_file()


def test_a_callback_that_raises_costs_no_iteration(model_folder):
    Path("watch.py").write_text("def f(metrics):\n    return 1 / (metrics['iteration'] - 1) < 1\n")
    with pytest.raises(InputError, match=r"callback f raised ZeroDivisionError.*watch.py, line 2"):
        train(model_folder, iterations=9, callbacks=["watch.py:f"])
    assert [each["iteration"] for each in train(None, resume=True, iterations=9).metrics] == [
        1,
        2,
        3,
    ]
