"""A setting does what its name says, and a message says what is true."""

from dataclasses import fields

import pytest
import runs
import tiny

from ppotune import PPOConfig
from ppotune.cli import demo, train
from ppotune.errors import InputError
from ppotune.run import other_names
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import build_settings

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")
RECIPES = {
    "grpo": {"loss_averaging": "sequence"},
    "dapo": {"cliprange_high": 0.28, "init_kl_coef": 0},
    "dr. grpo": {"loss_averaging": "constant", "loss_length": 5, "scale_by_group_std": False},
    "gspo": {"policy_loss": "gspo", "loss_averaging": "sequence"},
    "cispo": {"policy_loss": "cispo", "cliprange_high": 0.28},
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_under_train_gives_the_update_that_is_tested_against_trl(name):
    recipe = {"advantage_estimator": "grpo", "kl_penalty": "k3", "init_kl_coef": 0.1} | RECIPES[
        name
    ]
    recipe |= {"batch_size": 8, "mini_batch_size": 8, "ppo_epochs": 1}
    seen = {}

    def reward(prompts, output_ids):
        seen.update(prompts=prompts, responses=output_ids, scores=[sum(x) / 5 for x in output_ids])
        return seen["scores"]

    model, words = tiny.language_model("llama"), tiny.tokenizer()
    before = tiny.weights(model)
    own = {"optimizer": "sgd", "learning_rate": 0.1, "iterations": 1, "eval_size": 0}
    runs.train(model, "run", reward, tokenizer=words, **recipe | own)
    ppo = tiny.trainer(other := tiny.language_model("llama"), sgd=0.1, **recipe)
    ppo.step(words(seen["prompts"]).input_ids, seen["responses"], seen["scores"])
    assert tiny.relative_error(tiny.weights(model) - before, tiny.weights(other) - before) < 1e-3


@pytest.mark.parametrize("coef", [0, 0.1])
def test_a_large_batch_needs_no_horizon(coef):
    settings = RunSettings(advantage_estimator="grpo", init_kl_coef=coef, batch_size=16384)
    assert settings.engine_config().kl.horizon == 16384
    PPOConfig(init_kl_coef=0, batch_size=65536).engine_config().kl.check_horizon(65536)


def test_a_label_applies_to_a_classifier_wherever_it_is_named(model_folder, classifier_folder):
    settings = {"reward_label": "POSITIVE", "reward_form": "log_odds", "iterations": 1}
    listed = runs.train(model_folder, "list", [classifier_folder, runs.high_words], **settings)
    alone = runs.train(model_folder, "alone", classifier_folder, **settings)
    assert listed.metrics[0]["reward/model"] == alone.metrics[0]["reward/model"]
    with pytest.raises(InputError, match="reward_label has no effect without"):
        runs.train(model_folder, "none", **settings)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("num_train_epochs", "epochs"),
        ("num_generations", "samples_per_prompt"),
        ("beta", "init_kl_coef"),
        ("max_completion_length", "max_new_tokens"),
        ("actor_rollout_ref.rollout.n", "samples_per_prompt"),
        ("actor_rollout_ref.actor.ppo_epochs", "ppo_epochs"),
    ],
)
def test_another_librarys_name_leads_to_ours(theirs, ours):
    with pytest.raises(InputError, match=f"no setting named {theirs}. Here that is {ours}"):
        build_settings({theirs: 1})
    with pytest.raises(InputError, match=f"no flag --{theirs}. Here that is {ours}"):
        train.parse([f"--{theirs}=1"])


def test_every_such_name_is_unknown_here_and_leads_to_a_setting():
    known = [each.name for each in fields(RunSettings)]
    assert not other_names._OUR_NAMES.keys() & known
    assert all(other_names.hint_for(name, known) for name in other_names._OUR_NAMES)


@pytest.mark.parametrize("rate", [0, 0.05])
def test_an_adapters_dropout_is_said_to_be_off(rate, caplog):
    tiny.trainer(tiny.policy(peft_config=tiny.lora(lora_dropout=rate)))
    assert ("lora_dropout has no effect: dropout is off" in caplog.text) == bool(rate)


def test_the_demo_takes_the_flag_that_a_stopped_run_names(monkeypatch):
    given = []
    monkeypatch.setattr(demo, "load_runner", lambda: lambda settings, **_: given.append(settings))
    monkeypatch.setattr("ppotune.RewardModel", lambda *_, **__: None)
    demo.main(["--resume"])
    assert given[0].resume
