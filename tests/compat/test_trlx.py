import math
from pathlib import Path

import numpy as np
import pytest
import runs
import tiny
import yaml
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM

from ppotune.compat import trlx
from ppotune.errors import InputError, PPOWarning

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]


@pytest.fixture
def config(model_folder):
    """Four updates an epoch: two passes over eight rollouts, four rows at a time."""
    return trlx.default_ppo_config().evolve(
        train={
            "total_steps": 10,
            "batch_size": 4,
            "tracker": None,
            "trainer_kwargs": {"progress": False},
        },
        model={"model_path": model_folder, "num_layers_unfrozen": 1},
        tokenizer={"tokenizer_path": model_folder},
        optimizer={"kwargs": {"lr": 1e-3}},
        method={"num_rollouts": 8, "ppo_epochs": 2, "gen_kwargs": {"max_new_tokens": 4}},
    )


def train(config, changes=None, reward_fn=runs.high_words, **arguments):
    config = trlx.TRLConfig.update(config, changes or {})
    return trlx.train(reward_fn=reward_fn, config=config, **{"prompts": runs.PROMPTS} | arguments)


def test_steps_are_optimizer_updates(config):
    schedule = {"scheduler.kwargs": {"T_max": 10, "eta_min": 0}}
    train(config, {"train.eval_interval": 3, "train.checkpoint_interval": 6} | schedule)
    assert [record["updates"] for record in runs.log("ckpts")] == [4, 8, 10]
    assert [record["updates"] for record in runs.log("ckpts", "evaluations")] == [0, 3, 6, 9, 10]
    rates = [1e-3 * (1 + math.cos(math.pi * step / 10)) / 2 for step in (0, 4, 8)]
    assert [record["ppo/learning_rate"] for record in runs.log("ckpts")] == pytest.approx(rates)
    folders = sorted(path.parent.name for path in Path("ckpts").glob("*/hf_model"))
    assert folders == ["best_checkpoint", "checkpoint_10", "checkpoint_6"]
    first_batch = [t["prompt"] for t in runs.log("ckpts", "samples") if t["updates"] == 0]
    assert first_batch == runs.PROMPTS[:4]


def test_epochs_end_a_run_too_and_a_last_update_may_be_short(config):
    train(config, {"train.epochs": 1, "train.batch_size": 3})
    assert [record["updates"] for record in runs.log("ckpts")] == [6]


def test_progress_counts_steps_and_the_result_generates(config, capsys):
    trained = train(config, {"train.total_steps": 2, "train.trainer_kwargs": {"progress": True}})
    assert "Evaluation at 2/2" in capsys.readouterr().out
    inputs = trained.tokenizer(["w5 w6"], return_tensors="pt")
    ids = trained.generate(inputs.input_ids, inputs.attention_mask, do_sample=False)
    assert ids.equal(trained.model.generate(**inputs.to(ids.device), max_new_tokens=4))


def test_value_layers_take_the_critic_off_the_policy(config):
    trained = train(config, {"method.num_value_layers_unfrozen": 1})
    assert runs.log("ckpts")[-1]["ppo/val/var"] > 0
    assert not trained.model.v_head.summary.weight.any()


def test_only_the_top_blocks_train_and_keys_are_standard(config, model_folder):
    train(config).save_pretrained("tuned")
    tuned, info = AutoModelForCausalLM.from_pretrained("tuned", output_loading_info=True)
    assert not any(info.values())
    start = AutoModelForCausalLM.from_pretrained(model_folder).state_dict()
    moved = {name for name, weight in tuned.state_dict().items() if not weight.equal(start[name])}
    assert moved == {
        name for name in start if name.startswith(("model.layers.1", "model.norm", "lm_head"))
    }


@pytest.mark.parametrize(
    ("changes", "divisor"),
    [
        ({"method.scale_reward": "ignored"}, 1),
        ({"method.scale_reward": "running"}, np.std([10, 2] * 4, ddof=1)),
        ({"method.scale_reward": "ref"}, np.std([10, 2] * 4, ddof=1)),
        ({"method.scale_reward": "ref", "method.ref_std": 4}, 4),
    ],
)
def test_scores_are_clipped_then_scaled_and_never_centred(changes, divisor, config):
    train(config, changes | {"train.total_steps": 1}, lambda samples: [50, 2] * (len(samples) // 2))
    (record,) = runs.log("ckpts")
    assert (record["reward"], record["ppo/mean_scores"]) == pytest.approx((26, 6 / divisor))


def test_dict_prompts_are_cut_and_left_as_they_were(config):
    rows, seen = [{"prompt": "w1 w2 w3 w4", "tag": "a"} for _ in range(3)], set()

    def reward_fn(samples, prompts, tag, **kwargs):
        seen.update(zip(prompts, tag, strict=True))
        return np.arange(len(samples))

    def metric_fn(samples, tag):
        return {"tags": [len(each) for each in tag]}

    with pytest.warns(PPOWarning, match="cut on the right"):
        train(config, {"train.seq_length": 6}, reward_fn, prompts=rows, metric_fn=metric_fn)
    assert seen == {("w1 w2", "a")}
    assert rows[0] == {"prompt": "w1 w2 w3 w4", "tag": "a"}
    assert runs.log("ckpts", "evaluations")[0]["metrics/tags"] == 1


def test_experience_has_its_own_sampling_options_and_rollouts_are_kept(config):
    lengths = {"do_sample": True, "max_new_tokens": 2, "eos_token_id": -1}
    train(
        config, {"method.gen_experience_kwargs": lengths, "train.rollout_logging_dir": "rollouts"}
    )
    assert runs.log("ckpts")[0]["reply_tokens"] == 2
    assert runs.log("ckpts", "evaluations")[0]["reply_tokens"] > 2
    assert runs.log("rollouts", "samples") == runs.log("ckpts", "samples")


@pytest.mark.parametrize("folder", ["ckpts", "elsewhere"])
def test_resuming_equals_not_stopping(folder, config):
    changes = {"train.checkpoint_interval": 3, "method.scale_reward": "ref", "method.target": 1.0}
    whole = train(config, changes)
    changes |= {
        "train.resume_from_checkpoint": "ckpts/checkpoint_6",
        "train.checkpoint_dir": folder,
    }
    assert tiny.weights(train(config, changes).model).equal(tiny.weights(whole.model))


def test_peft_and_seq2seq(config):
    folder = tiny.saved(tiny.seq2seq_model(), Path("t5"))
    model = {
        "model_path": folder,
        "peft_config": {"peft_type": "LORA", "r": 2, "task_type": "SEQ_2_SEQ_LM"},
    }
    with pytest.raises(InputError, match="model_arch_type"):
        train(config, {"model": model})
    assert train(config, {"model": model | {"model_arch_type": "seq2seq"}}).model.is_peft_model


def test_responses_are_stripped_at_a_stop_sequence_and_end_with_eos_in_training(config):
    calls = []

    def reward_fn(outputs, finished):
        calls.append(list(zip(outputs, finished, strict=True)))
        return finished

    def metric_fn(outputs):
        return {"stripped": [output == output.rstrip() for output in outputs]}

    changes = {"train.total_steps": 1, "method.gen_kwargs.max_new_tokens": 8}
    train(config, changes, reward_fn, metric_fn=metric_fn, stop_sequences=["w4", "w5"])
    evaluation, training, _ = calls
    assert any(finished for _, finished in training)
    assert all(output.endswith("<eos>") == finished for output, finished in training)
    assert not any(output.endswith(" <eos>") for output, _ in training)
    assert not any(output.endswith((" ", "<eos>")) for output, _ in evaluation)
    assert runs.log("ckpts", "evaluations")[0]["metrics/stripped"] == 1


@pytest.mark.parametrize(("kind", "tokens"), [("causal", 2), ("seq2seq", 3)])
def test_only_an_encoders_prompt_gets_special_tokens(kind, tokens, config):
    (tiny.language_model() if kind == "causal" else tiny.seq2seq_model()).save_pretrained("model")
    words, bos = tiny.tokenizer(), TemplateProcessing("<eos> $A", special_tokens=[("<eos>", 0)])
    words.backend_tokenizer.post_processor = bos
    words.save_pretrained("model")
    changes = {"model.model_arch_type": kind, "tokenizer.tokenizer_path": "model"}
    train(config, changes | {"train.total_steps": 1}, model_path="model")
    assert runs.log("ckpts")[0]["tokens/queries_len_mean"] == tokens


def test_without_prompts_a_model_starts_from_bos(config):
    seen = set()

    def reward_fn(prompts):
        seen.update(prompts)
        return range(len(prompts))

    with pytest.raises(InputError, match="no BOS token"):
        train(config, prompts=None)
    changes = {"train.total_steps": 1, "tokenizer.tokenizer_extra_configs.bos_token": "w9"}
    train(config, changes, reward_fn, prompts=None)
    assert seen == {""}
    assert len(runs.log("ckpts", "samples")) == 4 + 8 + 4


def test_a_missing_checkpoint_starts_a_run_and_replaces_none(config):
    changes = {"train.total_steps": 1, "train.resume_from_checkpoint": "ckpts/checkpoint_6"}
    with pytest.warns(PPOWarning, match="does not exist"):
        train(config, changes)
    assert [record["updates"] for record in runs.log("ckpts")] == [1]
    with pytest.warns(PPOWarning), pytest.raises(InputError, match="already holds a run"):
        train(config, changes)


@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
def test_a_config_object_gives_a_random_model(kind, config):
    model = tiny.language_model() if kind == "causal" else tiny.seq2seq_model()
    changes = {"train.total_steps": 1, "model.model_arch_type": kind}
    trained = train(config, changes | {"model.model_path": model.config})
    assert type(trained.model.pretrained_model) is type(model)
    assert runs.log("ckpts")[0]["objective/kl"] == pytest.approx(0, abs=1e-4)


def test_yaml_as_scripts_have_it(config, model_folder):
    content = config.to_dict()
    content["method"] |= {"name": "ppoconfig", "target": None, "horizon": None}
    content["model"]["model_path"] = None
    Path("ppo.yml").write_text(yaml.safe_dump(content).replace("lr: 0.001", "lr: 1e-3"))
    loaded = trlx.TRLConfig.load_yaml("ppo.yml")
    assert (loaded.optimizer.kwargs["lr"], loaded.train) == (1e-3, config.train)
    assert train(loaded, model_path=model_folder).config.model.model_path == model_folder
    assert loaded.model.model_path is None


def test_a_logged_out_wandb_is_mentioned_once(config, monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
    monkeypatch.setattr("wandb.init", lambda **_: pytest.fail("started wandb"))
    with pytest.warns(PPOWarning, match="wandb is logged out") as caught:
        train(config, {"train.tracker": "wandb", "train.total_steps": 1})
    assert len(caught) == 1


def test_tensorboard_gets_training_and_evaluation(config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(config, {"train.tracker": "tensorboard", "train.logging_dir": "logs"})
    events = EventAccumulator("logs/trlx").Reload()
    assert (len(events.Scalars("env/reward_mean")), len(events.Scalars("eval/reward"))) == (3, 2)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"samples": ["a"], "rewards": [1]}, "offline modes"),
        ({"method.name": "ILQLConfig"}, {}, "method.name"),
        ({"train.trainer": "NeMoPPOTrainer"}, {}, "train.trainer"),
        ({"train.trainer_kwargs.megatron": 1}, {}, "trainer_kwargs has no setting named megatron"),
        ({"train.batchsize": 1}, {}, "Did you mean batch_size"),
        ({"method.num_value_layers_unfrozen": 3}, {}, "num_value_layers is 3"),
        ({"method.gen_kwargs.temperature": [0.5, 1]}, {}, "temperature is a list"),
        ({"method.target": 6, "method.horizon": None}, {}, "method.horizon"),
        ({"optimizer.name": "lamb"}, {}, "optimizer.name"),
        ({"scheduler.name": "linear"}, {}, "scheduler.kwargs"),
        ({"train.seq_length": 4}, {}, "train.seq_length"),
    ],
)
def test_what_cannot_work_is_refused_by_name(changes, arguments, message, config):
    with pytest.raises(InputError, match=message):
        train(config, changes, **arguments)
    assert not Path("ckpts").exists()
