"""TRL's overridable methods can be called, and an override takes effect."""

import pytest
import tiny
import torch
from transformers import DataCollatorForLanguageModeling

from ppotune import AutoModelForSeq2SeqLMWithValueHead, PPOConfig, PPOTrainer

HOOKS = [
    "prepare_model_inputs",
    "batched_forward_pass",
    "compute_rewards",
    "compute_advantages",
    "loss",
]
pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")


def build(methods, model=None, trainer_options=None, **settings):
    model = model or tiny.policy()
    config = PPOConfig(**{"batch_size": 4, "ppo_epochs": 2} | settings)
    options = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.05)} | (trainer_options or {})
    ppo = type("Custom", (PPOTrainer,), methods)(config, model, None, tiny.tokenizer(), **options)
    tiny.jitter(model)
    return ppo


def passing_on(name, calls):
    def method(self, *args, **kwargs):
        calls.append(name)
        return getattr(PPOTrainer, name)(self, *args, **kwargs)

    return {name: method}


@pytest.mark.parametrize("name", HOOKS)
def test_an_override_that_changes_nothing_gives_the_engines_step(name):
    calls, stats = [], []
    trainers = build(passing_on(name, calls)), build({})
    start = tiny.weights(trainers[0].model)
    for ppo in trainers:
        step = ppo.step(*tiny.batch())
        stats.append({k: v for k, v in step.items() if type(v) is float and "time/" not in k})
    assert calls
    assert stats[0] == pytest.approx(stats[1], rel=1e-3, abs=1e-5)
    assert tiny.relative_error(*(tiny.weights(ppo.model) - start for ppo in trainers)) < 1e-4


@pytest.mark.parametrize("seq2seq", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"kl_penalty": "full"},
        {"mini_batch_size": 1, "gradient_accumulation_steps": 2},
        {"use_score_scaling": True, "whiten_rewards": True},
        {"kl_in_loss": True, "entropy_coef": 0.1, "advantage_estimator": "reinforce++"},
        {"loss_averaging": "sequence", "mini_batch_size": 2, "gradient_accumulation_steps": 2},
        {
            "loss_averaging": "constant",
            "loss_length": 5,
            "mini_batch_size": 2,
            "gradient_accumulation_steps": 2,
        },
        {"use_reference": False, "init_kl_coef": 0},
    ],
    ids=str,
)
def test_the_plain_path_honours_settings_masks_and_temperature(settings, seq2seq):
    def update(methods):
        model = AutoModelForSeq2SeqLMWithValueHead(tiny.seq2seq_model()) if seq2seq else None
        ppo, (queries, _, _) = build(methods, model, **settings), tiny.batch()
        options = {"do_sample": True, "temperature": 1.4, "max_new_tokens": 5, "eos_token_id": -1}
        responses = ppo.generate(queries, return_prompt=False, **options)
        masks = [[t != row + 1 for t in range(len(r))] for row, r in enumerate(responses)]
        return tiny.update_of(ppo, queries, responses, torch.randn(4, 5), masks)

    assert tiny.relative_error(update(passing_on("loss", [])), update({})) < 1e-3


def test_a_changed_loss_and_its_statistics():
    def loss(self, *arguments):
        policy, value, stats = PPOTrainer.loss(self, *arguments)
        return policy, 0 * value, stats | {"loss/own": torch.tensor(7.0)}

    expected = tiny.update_of(build({}, vf_coef=0), *tiny.batch())
    assert (
        tiny.relative_error(tiny.update_of(build({"loss": loss}), *tiny.batch()), expected) < 1e-4
    )
    assert build({"loss": loss}).step(*tiny.batch())["ppo/loss/own"] == pytest.approx(7)


def test_changed_rewards_also_when_assigned_to_a_built_trainer():
    queries, responses, scores = tiny.batch()
    ppo = build({})
    original = ppo.compute_rewards
    ppo.compute_rewards = lambda scores, *rest: original(-scores, *rest)
    expected = tiny.update_of(build({}), queries, responses, [-score for score in scores])
    assert tiny.relative_error(tiny.update_of(ppo, queries, responses, scores), expected) < 1e-4


def test_changed_advantages():
    def compute_advantages(self, *arguments):
        values, advantages, returns = PPOTrainer.compute_advantages(self, *arguments)
        return values, 0 * advantages, returns

    ppo = build({"compute_advantages": compute_advantages}, vf_coef=0)
    assert not tiny.update_of(ppo, *tiny.batch()).any()


def test_a_changed_mask():
    def batched_forward_pass(self, model, queries, responses, model_inputs, return_logits=False):
        *rest, mask = PPOTrainer.batched_forward_pass(
            self, model, queries, responses, model_inputs, return_logits
        )
        return *rest, mask * (mask.cumsum(1) == 1)

    queries, responses, scores = tiny.batch()
    found = tiny.update_of(build({"batched_forward_pass": batched_forward_pass}), *tiny.batch())
    expected = tiny.update_of(build({}), queries, [row[:1] for row in responses], scores)
    assert tiny.relative_error(found, expected) < 1e-4


def test_a_collator_that_pads_on_the_left():
    words = tiny.tokenizer(pad_token="<eos>", padding_side="left")
    collator, calls = DataCollatorForLanguageModeling(words, mlm=False), []
    ppo = build(
        {},
        trainer_options={"training_data_collator": lambda rows: calls.append(1) or collator(rows)},
    )
    found = tiny.update_of(ppo, *tiny.batch())
    assert calls
    assert tiny.relative_error(found, tiny.update_of(build({}), *tiny.batch())) < 1e-4


def test_the_methods_can_be_called_in_trls_layout():
    ppo = build({})
    queries, responses = (
        [torch.tensor([1, 2, 3]), torch.tensor([4])],
        [torch.tensor([5]), torch.tensor([6, 7])],
    )
    inputs = ppo.prepare_model_inputs(queries, responses)
    logprobs, logits, values, mask = ppo.batched_forward_pass(ppo.model, queries, responses, inputs)
    assert (logits, logprobs.shape, values.shape) == (None, (2, 3), (2, 3))
    assert mask.tolist() == [[0, 0, 1], [1, 1, 0]]
    rewards, _, _ = ppo.compute_rewards(
        [torch.tensor(2.0), torch.tensor(3.0)], logprobs, logprobs, mask
    )
    assert rewards.tolist() == [[0, 0, 2], [0, 3, 0]]


@pytest.mark.parametrize(
    "name", ["train_minibatch", "record_step_stats", "_kl_penalty", "_early_stop"]
)
def test_any_other_old_hook_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"Custom overrides {name}"):
        build({name: lambda self: None})


def test_an_override_beside_group_estimators_and_separate_critics():
    batch = [[1], [1], [2], [2]], [[3, 4], [5], [6], [7, 8]], [1, 2, 4, 3]
    hooked, plain = (build(m, advantage_estimator="grpo") for m in (passing_on("loss", []), {}))
    assert tiny.relative_error(tiny.update_of(hooked, *batch), tiny.update_of(plain, *batch)) < 1e-4
    with pytest.raises(ValueError, match="sees no groups"):
        build(passing_on("compute_advantages", []), advantage_estimator="grpo").step(*batch)
    with pytest.raises(ValueError, match="num_value_layers"):
        build(passing_on("loss", []), num_value_layers=1).step(*batch)
