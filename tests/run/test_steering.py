"""The learning rate of a run that is given none, and the value head that learns beside it."""

import pytest
import runs
import tiny
import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

from ppotune import AutoModelForCausalLMWithValueHead, InputError
from ppotune.algorithm.losses import LossInputs, compute_losses
from ppotune.cli.train import parse
from ppotune.run.settings import RunSettings
from ppotune.run.steering import SteeredLR, step_kl_target
from ppotune.training.metrics import MEAN_RATIO, loss_sums

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]
STEERED = {"learning_rate": None, "eval_size": 0, "fast_paths": False}


def steered_rates(kl_at, iterations, factor=lambda _: 1.0):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-6)
    schedule, rates = SteeredLR(optimizer, factor), []
    for iteration in range(iterations):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.steer(kl_at(rates[-1], iteration), tokens=20)
        schedule.step()
    return rates


@pytest.mark.parametrize("right", [3e-7, 1e-5, 1e-3])
def test_the_rate_finds_the_target_whatever_the_model(right):
    rates = steered_rates(lambda rate, _: (rate / right) ** 2, 60)
    assert (rates[-1] / right) ** 2 == pytest.approx(step_kl_target(20, 60), rel=0.01)
    assert max(rates[1:]) <= right * step_kl_target(20, 1) ** 0.5 * 1.001


def test_a_policy_that_has_settled_is_not_shaken():
    rates = steered_rates(lambda rate, n: (rate / 1e-5) ** 2 if n < 10 else 1e-9, 30)
    assert max(rates[10:]) == max(rates[:10])


def test_a_schedule_acts_on_top_of_the_steering():
    def kl_at(rate, _):
        return (rate / 1e-5) ** 2

    falling = steered_rates(kl_at, 10, lambda done: 1 - done / 10)
    expected = [rate * (1 - n / 10) for n, rate in enumerate(steered_rates(kl_at, 10))]
    assert falling == pytest.approx(expected)


@pytest.mark.parametrize("kl", [0.0, float("nan"), float("inf")])
def test_a_measurement_that_says_nothing_changes_nothing(kl):
    assert set(steered_rates(lambda *_: kl, 3)) == {1e-6}


@pytest.mark.parametrize("warm_up", [1, 0.25])
@pytest.mark.parametrize(
    ("of_target", "change"), [(0.01, 10), (1e-9, 32), (4, 1), (0, 1), (float("nan"), 1)]
)
def test_a_forecast_can_only_raise_the_rate_and_does_so_at_once(of_target, change, warm_up):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-6)
    schedule = SteeredLR(optimizer, lambda _: warm_up)
    schedule.leave_start(of_target * step_kl_target(20, 1) * warm_up**2, tokens=20)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-6 * warm_up * change)
    assert schedule.measurements == (change > 1)


@pytest.fixture
def rates_of_updates():
    rates = []
    with register_optimizer_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"])):
        yield rates


def test_only_the_first_update_of_a_run_is_spent_at_the_starting_rate(
    model_folder, rates_of_updates
):
    lines = runs.train(model_folder, "run", iterations=2, ppo_epochs=2, **STEERED).metrics
    first, second = (line["ppo/learning_rate"] for line in lines)
    assert rates_of_updates == pytest.approx([1e-6] + [first] * 3 + [second] * 4)
    assert first > 1e-5


def test_a_lone_first_update_is_lengthened_to_the_rate_that_is_logged(model_folder):
    options = {"iterations": 1, "mini_batch_size": 4, "advantage_estimator": "reinforce++"}
    steered = runs.train(model_folder, "steered", **STEERED | options)
    (rate,) = (line["ppo/learning_rate"] for line in steered.metrics)
    fixed = runs.train(model_folder, "fixed", **STEERED | options | {"learning_rate": rate})
    start = tiny.weights(AutoModelForCausalLM.from_pretrained(model_folder))
    updates = (tiny.weights(run.model.pretrained_model) - start for run in (steered, fixed))
    assert rate > 1e-4
    assert tiny.relative_error(*updates) < 1e-3


def test_a_batch_with_few_groups_that_differ_takes_shorter_steps(model_folder, monkeypatch):
    # So that the tiny model needs no rate near the ceiling.
    monkeypatch.setattr("ppotune.run.steering._FIRST_KL", 0.04)
    monkeypatch.setattr("ppotune.run.steering._LAST_KL", 0.0)
    monkeypatch.setattr("ppotune.run.steering._LEAST_TOKEN_KL", 0.0)

    def step_kls(differing):
        def reward(outputs):
            return [row % 2 * (row < 2 * differing) for row in range(len(outputs))]

        options = {"batch_size": 16, "mini_batch_size": 16, "samples_per_prompt": 2}
        options |= {"advantage_estimator": "grpo", "iterations": 4, "init_kl_coef": 0.0}
        lines = runs.train(model_folder, f"run-{differing}", reward, **STEERED | options).metrics
        return sum(line["ppo/policy/step_kl"] for line in lines)

    assert step_kls(1) < step_kls(8) / 3


def test_the_target_stays_above_rounding_however_weak_the_signal():
    assert step_kl_target(20, 9, signal=0.25) == step_kl_target(20, 9) / 4
    assert step_kl_target(2000, 1, signal=0.01) == step_kl_target(2000, 100) == 2


def test_the_first_targets_are_capped():
    assert [step_kl_target(20, count) for count in (1, 2, 3, 4, 7)] == [1.5] * 4 + [1]
    assert step_kl_target(20, 1, signal=0.25) == 1


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_a_step_that_goes_too_far_is_shortened(optimizer, model_folder, monkeypatch):
    def target(tokens, count, signal=1.0):
        return 4.0 if count == 1 else 1e-3

    monkeypatch.setattr("ppotune.run.steering.step_kl_target", target)
    options = {"iterations": 2, "mini_batch_size": 4, "optimizer": optimizer}
    _, line = runs.train(model_folder, "run", **STEERED | options).metrics
    assert line["ppo/policy/step_kl_undone"] > 0.01
    assert line["ppo/policy/step_kl"] == pytest.approx(1e-3, rel=1)
    assert line["ppo/policy/step_kl"] > 0


def test_adams_last_step_is_rescaled_exactly():
    def weights(factor):
        ppo = tiny.trainer(tiny.policy("llama"))
        ppo.step(*tiny.batch())
        ppo.optimizer.param_groups[0]["lr"] *= 1 if factor else 0.25
        change = -tiny.weights(ppo.model)
        ppo.step(*tiny.batch(seed=1))
        if factor:
            ppo._engine.backend.rescale_step(factor, damp_momentum=True)
        return change + tiny.weights(ppo.model)

    assert tiny.relative_error(weights(0.25), weights(None)) < 1e-3


def test_the_rate_leaves_its_start_once_the_critics_warm_up_is_over(model_folder, rates_of_updates):
    runs.train(model_folder, "run", iterations=2, critic_warmup_steps=1, **STEERED)
    assert rates_of_updates[:3] == pytest.approx([1e-6] * 3)
    assert rates_of_updates[3] > 1e-5


def test_the_steps_kl_is_that_of_the_saved_model(model_folder, tmp_path):
    seen = []

    def reward(prompts, output_ids, outputs, tokenizer):
        seen.extend(zip(tokenizer(prompts).input_ids, output_ids, strict=True))
        return runs.high_words(outputs)

    (line,) = runs.train(model_folder, tmp_path / "run", reward, iterations=1, **STEERED).metrics
    before, after = map(AutoModelForCausalLM.from_pretrained, (model_folder, tmp_path / "run"))

    def logprobs(model, prompt, response):
        logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(response)), list(response)]

    each = [
        (logprobs(after, *row) - logprobs(before, *row)).square().sum() / 2 for row in seen[-4:]
    ]
    assert line["ppo/policy/step_kl"] == pytest.approx(sum(each).item() / 4, rel=0.02)


def test_a_steered_run_resumes_exactly(model_folder, tmp_path):
    whole = runs.train(model_folder, tmp_path / "whole", **STEERED)
    rates = [line["ppo/learning_rate"] for line in whole.metrics]
    assert 1e-6 < rates[0] < rates[1] < rates[2]
    runs.train(model_folder, tmp_path / "parts", iterations=2, checkpoint_every=2, **STEERED)
    runs.train(model_folder, tmp_path / "parts", resume=True, **STEERED)
    assert runs.log(tmp_path / "parts") == runs.log(tmp_path / "whole")
    assert runs.saved_weights(tmp_path / "parts").equal(runs.saved_weights(tmp_path / "whole"))


def test_a_reward_without_signal_does_not_raise_the_rate(model_folder):
    options = STEERED | {"advantage_estimator": "grpo", "samples_per_prompt": 2, "iterations": 3}
    result = runs.train(model_folder, "run", lambda outputs: [1] * len(outputs), **options)
    assert len({line["ppo/learning_rate"] for line in result.metrics}) == 1


@pytest.mark.filterwarnings("ignore:Skipped an update")
def test_rounding_in_a_step_without_an_update_does_not_raise_the_rate(model_folder, monkeypatch):
    """As under fp16, whose first gradients overflow."""
    monkeypatch.setattr("ppotune.distributed.backend.Backend.step", lambda _: False)
    result = runs.train(model_folder, "run", iterations=3, **STEERED | {"fast_paths": True})
    assert len({line["ppo/learning_rate"] for line in result.metrics}) == 1


def test_a_rate_that_was_given_stays_also_where_resuming_leaves_it_unset(model_folder, tmp_path):
    options = STEERED | {"iterations": 1, "checkpoint_every": 1, "standardise_value_head": False}
    runs.train(model_folder, "run", **options | {"learning_rate": 2e-3})
    unset = {"iterations": 3, "standardise_value_head": None, "value_learning_rate": None}
    result = runs.train(model_folder, "run", resume=True, **options | unset)
    assert [line["ppo/learning_rate"] for line in result.metrics] == [2e-3] * 3
    assert "ppo/policy/step_kl" not in result.metrics[-1]
    assert result.model.v_head.standardisation is None
    (tmp_path / "unset.yaml").write_text("learning_rate: null")
    flags = ["--config", "unset.yaml", "--output-dir", "run", "--resume", "--prompts", "p.txt"]
    assert parse(flags).learning_rate == 2e-3


@pytest.mark.parametrize(
    ("settings", "advantage", "is_skipped"),
    [
        ({}, 1.0, False),
        ({}, -1.0, True),
        ({"learning_rate": 1e-5}, 1.0, True),
        ({"advantage_estimator": "grpo"}, 1.0, True),
    ],
)
def test_a_leap_costs_a_steered_run_its_update_only_if_it_has_a_gradient(
    settings, advantage, is_skipped
):
    config, zeros = RunSettings(**settings).engine_config(), torch.zeros(4)
    logprobs = torch.tensor([8.0, 0, 0, 0], requires_grad=True)
    inputs = LossInputs(*[zeros] * 10, zeros.long())._replace(
        logprobs=logprobs, advantages=zeros + advantage, importance=zeros + 1
    )
    losses = compute_losses(inputs, config, 0.1)
    assert (
        loss_sums(inputs, losses, config, 4)[MEAN_RATIO] > config.update.max_ratio
    ) == is_skipped
    if not is_skipped:
        assert torch.autograd.grad(losses.total.sum(), logprobs)[0][0] == 0


def test_the_saved_head_gives_the_values_of_the_standardised_one(model_folder, tmp_path):
    model = runs.train(model_folder, tmp_path / "run", **STEERED).model
    assert model.v_head.standardisation is not None
    # The file may serve as the config of a run with another model or estimator.
    saved = yaml.safe_load((tmp_path / "run/settings.yaml").read_text())
    assert saved["value_learning_rate"] is saved["standardise_value_head"] is None
    states = torch.randn(5, 32)
    loaded = AutoModelForCausalLMWithValueHead.from_pretrained(tmp_path / "run")
    assert model.v_head(states).std() > 0.01
    torch.testing.assert_close(loaded.v_head(states), model.v_head(states))


def test_standardising_changes_no_value_of_a_head_that_has_learnt(model_folder):
    def first_values(name, standardise):
        model = AutoModelForCausalLMWithValueHead.from_pretrained(model_folder)
        model.v_head.summary.weight.data = torch.linspace(-1, 1, 32)[None]
        options = {"iterations": 1, "mini_batch_size": 4, "standardise_value_head": standardise}
        (line,) = runs.train(model, name, tokenizer=tiny.tokenizer(), **STEERED | options).metrics
        return line["ppo/val/vpred"], line["ppo/val/error"]

    assert first_values("on", True) == pytest.approx(first_values("off", False), abs=1e-5)


def test_the_critic_learns_from_states_whose_mean_dwarfs_their_spread():
    def explained(name, **options):
        model = tiny.policy("gpt2")
        model.v_head.summary.weight.data.zero_()
        model.pretrained_model.transformer.ln_f.bias.data += 30
        prompts, options = ["w1", "w2"] * 8, options | {"max_new_tokens": 1, "batch_size": 8}
        options |= {"iterations": 8, "mini_batch_size": 8, "ppo_epochs": 2, "learning_rate": 1e-9}
        options |= {"tokenizer": tiny.tokenizer()}
        result = runs.train(
            model, name, lambda prompts: [p == "w1" for p in prompts], prompts, **STEERED | options
        )
        return sum(line["ppo/val/var_explained"] for line in result.metrics[-3:]) / 3

    assert explained("on") > 0.5
    assert explained("off", value_learning_rate=1 / 32) < 0.2


@pytest.mark.parametrize("other", [{"advantage_estimator": "grpo"}, {"num_value_layers": 1}])
def test_standardising_is_refused_without_a_bare_value_head(other):
    with pytest.raises(InputError, match="standardise_value_head"):
        RunSettings(standardise_value_head=True, **other)
