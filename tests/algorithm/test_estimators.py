"""The estimators without a critic, the critic's options, and responses from elsewhere."""

import copy
import math

import pytest
import runs
import tiny
import torch
import yaml

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
from ppotune.algorithm.advantages import grpo, importance_weights, reinforce_plus_plus, rloo
from ppotune.algorithm.kl import k3
from ppotune.algorithm.losses import clipped_surrogate, token_weights
from ppotune.errors import InputError, PPOWarning

TOTALS, GROUPS = torch.tensor([1.0, 10, 2, 6, 20]), torch.tensor([0, 1, 0, 0, 1])
PAIRS = [[1, 2], [3], [1, 2], [3]], [[4, 5], [6], [7], [8, 9, 10]]
pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")


def close(tensor, expected):
    return tensor.flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_the_estimators_by_hand():
    assert close(grpo(TOTALS, GROUPS, scale=False), [-2, -5, -1, 3, 5])
    seven, fifty = math.sqrt(7), math.sqrt(50)
    scaled = [-2 / seven, -5 / fifty, -1 / seven, 3 / seven, 5 / fifty]
    assert close(grpo(TOTALS, GROUPS, scale=True), scaled)
    assert close(rloo(TOTALS, GROUPS), [1 - 4, 10 - 20, 2 - 3.5, 6 - 1.5, 20 - 10])
    mask = torch.tensor([[True, False, True], [True, False, False]])
    advantages, returns = reinforce_plus_plus(torch.tensor([[0, 9, 2.0], [3, 9, 9]]), mask, 0.5)
    assert close(returns, [1, 0, 2, 3, 0, 0])
    assert close(advantages, [-1, 0, 0, 1, 0, 0])


def loss_config(**settings):
    return PPOConfig(**settings).engine_config().loss


def test_the_loss_options_by_hand():
    assert close(k3(torch.tensor([0, math.log(2), -math.log(2)])), [0, 0.193147, 0.306853])
    assert k3(torch.linspace(-200, 200, 4001)).isfinite().all()
    assert k3(torch.linspace(-1e-6, 1e-6, 1001)).min() >= 0
    clipped = clipped_surrogate(
        torch.tensor([1.5, 0.5]), torch.tensor([1.0, -1]), loss_config(cliprange_high=0.3)
    )
    assert close(clipped.loss, [-1.3, 0.8])
    mask = torch.tensor([[True, True, True], [True, False, False]])
    assert close(token_weights(mask, loss_config()), [1 / 4] * 4 + [0, 0])
    assert close(
        token_weights(mask, loss_config(loss_averaging="sequence")), [1 / 6] * 3 + [1 / 2, 0, 0]
    )
    constant = loss_config(loss_averaging="constant", loss_length=5)
    assert close(token_weights(mask, constant), [1 / 10] * 4 + [0, 0])
    ours, theirs = torch.tensor([[0.1, 0.9, 0.5], [0.2, 0.1, math.nan]]).log()
    assert close(importance_weights(ours, theirs, 2), [0.5, 2, 1])


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
@pytest.mark.parametrize("score", [0.1, 1e6 / 3])
def test_equal_scores_give_zero_advantages(estimator, score):
    ppo = tiny.trainer(advantage_estimator=estimator, init_kl_coef=0, batch_size=7)
    stats = ppo.step([[1]] * 7, [[2 + row] for row in range(7)], [score] * 7)
    assert not stats["ppo/policy/advantages"].any()


@pytest.mark.parametrize("estimator", ["grpo", "rloo"])
def test_a_group_of_one_is_refused_and_ids_make_other_groups(estimator):
    ppo = tiny.trainer(advantage_estimator=estimator, use_score_scaling=True)
    queries, responses, _ = tiny.batch((1, 1, 1, 1))
    before = tiny.weights(ppo.model)
    with pytest.raises(InputError, match=f'Row 0 is alone.*advantage_estimator="{estimator}"'):
        ppo.step(queries, responses, [1, 2, 3, 4])
    with pytest.raises(InputError, match=r"group_ids\[1\]"):
        ppo.step(queries, responses, [1, 2, 3, 4], group_ids=[0, None, 1, 1])
    assert tiny.weights(ppo.model).equal(before)
    stats = ppo.step(queries, responses, [1, 5, 3, 5], group_ids=torch.tensor([7, 8, 7, 8]))
    assert sorted(stats["ppo/policy/advantages"].round(3).clip(-0.1, 0.1) * 10) == [-1, 0, 0, 1]


def test_a_row_whose_only_partner_is_empty_gets_no_advantage():
    with pytest.warns(PPOWarning, match="left out"):
        stats = tiny.trainer(advantage_estimator="grpo").step([[1], [1]], [[2], []], [1, 0])
    assert stats["ppo/policy/advantages"].tolist() == [0]


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce++"])
def test_a_plain_model_trains_in_place_and_no_value_is_computed(estimator, tmp_path):
    model = tiny.language_model()
    before, ppo = tiny.weights(model), tiny.trainer(model, advantage_estimator=estimator)
    ppo.model.v_head.register_forward_hook(lambda *_: pytest.fail("The value head ran."))
    responses = ppo.generate(PAIRS[0], return_prompt=False, do_sample=True, max_new_tokens=3)
    stats = ppo.step(PAIRS[0], responses, [1, 2, 3, 4])
    assert not tiny.weights(model).equal(before)
    assert not [name for name in stats if "/val" in name]
    ppo.save_pretrained(tmp_path)
    assert tiny.weights(type(model).from_pretrained(tmp_path)).equal(tiny.weights(model).cpu())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"advantage_estimator": "ppo"}, "advantage_estimator must be one of"),
        ({"kl_in_loss": True, "kl_penalty": "full"}, "kl_in_loss"),
        ({"advantage_estimator": "rloo", "critic_warmup_steps": 2}, "needs a critic"),
        ({"advantage_estimator": "grpo", "value_model": tiny.policy}, "value_model cannot"),
        ({"num_value_layers": 3}, "has 2 blocks"),
        ({"value_model": tiny.classifier}, "one output"),
        ({"value_model": tiny.language_model}, "one output"),
        ({"value_model": lambda: tiny.policy(vocab_size=32)}, "same tokenizer"),
        ({"value_learning_rate": 0.5, "sgd": 0.1}, "a group with that rate"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(InputError, match=message):
        tiny.trainer(**{k: v() if callable(v) else v for k, v in settings.items()})


def test_settings_without_effect_are_named():
    with pytest.warns(PPOWarning, match="does not use lam, vf_coef"):
        tiny.trainer(advantage_estimator="grpo", lam=1, vf_coef=1)
    with pytest.warns(PPOWarning, match="group_ids"):
        tiny.trainer().step(*tiny.batch(), group_ids=[0, 0, 1, 1])


@pytest.mark.parametrize(
    "logprobs", [[[-1], [-1]], [[-1, math.nan], [-1]], [[-1, 0.5], [-1]], [[-1, -1]], "no"]
)
def test_bad_sampling_logprobs(logprobs):
    with pytest.raises(InputError, match="sampling_logprobs"):
        tiny.trainer().step([[1], [2]], [[3, 4], [5]], [0, 1], sampling_logprobs=logprobs)


def test_the_policys_own_logprobs_change_nothing():
    queries, responses, scores = tiny.batch()
    first, second = tiny.trainer(sgd=1), tiny.trainer(sgd=1)
    own = first.step(queries, responses, scores)["objective/logprobs"]
    given = [None] + [own[row, : len(responses[row])] for row in (1, 2, 3)]
    stats = second.step(queries, responses, scores, sampling_logprobs=given)
    assert stats["objective/importance_weight"] == pytest.approx(1)
    assert tiny.weights(first.model).allclose(tiny.weights(second.model), atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"num_value_layers": 1}])
def test_the_critic_warms_up_alone_and_at_its_own_rate(settings):
    ppo = tiny.trainer(critic_warmup_steps=1, value_learning_rate=0.02, **settings)
    parts = ppo.model.pretrained_model, (ppo.value_model or ppo.model).v_head

    def largest_moves():
        before = [tiny.weights(part) for part in parts]
        ppo.step(*tiny.batch())
        return [
            (tiny.weights(p) - b).abs().max().item() for p, b in zip(parts, before, strict=True)
        ]

    # Adam's first step moves a weight by the rate.
    assert largest_moves() == pytest.approx([0, 0.02], rel=1e-3)
    assert largest_moves()[0] == pytest.approx(1e-3, rel=1e-3)


def test_a_separate_critic_resumes(tmp_path):
    first, second = (tiny.trainer(value_model=tiny.classifier(["reward"])) for _ in range(2))
    first.step(*tiny.batch())
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    assert tiny.update_of(first, *tiny.batch(seed=1)).equal(
        tiny.update_of(second, *tiny.batch(seed=1))
    )
    assert tiny.weights(first.value_model).equal(tiny.weights(second.value_model))


def toy():
    return AutoModelForCausalLMWithValueHead(tiny.language_model("llama", initializer_range=0.02))


def hits(response):
    """1 for each token from the last quarter of the vocabulary."""
    return (torch.as_tensor(response) >= 48).float().cpu()


def draw(ppo, queries, tokens=6):
    options = {"do_sample": True, "max_new_tokens": tokens, "eos_token_id": -1}
    return ppo.generate(queries, return_prompt=False, **options)


def share(ppo):
    return torch.cat([hits(row) for row in draw(ppo, [[1, 2]] * 128)]).mean()


LEARNING = {"batch_size": 16, "ppo_epochs": 2, "learning_rate": 1e-2, "init_kl_coef": 0.01}


@pytest.mark.parametrize(
    "settings",
    [
        {"advantage_estimator": "grpo", "kl_penalty": "k3"},
        {"advantage_estimator": "grpo", "scale_by_group_std": False},
        {"advantage_estimator": "rloo"},
        {"advantage_estimator": "reinforce++"},
        {"kl_in_loss": True, "entropy_coef": 0.01},
        {"cliprange_high": 0.28, "loss_averaging": "sequence"},
        {"num_value_layers": 1, "critic_warmup_steps": 2, "value_learning_rate": 2e-2},
        {"value_model": lambda: tiny.classifier(["reward"], initializer_range=0.02)},
        {"per_token": True},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_a_toy_model_learns(settings):
    settings = {name: value() if callable(value) else value for name, value in settings.items()}
    per_token = settings.pop("per_token", False)
    ppo, queries = tiny.trainer(toy(), **LEARNING | settings), [[1, 2]] * 16
    for _ in range(25):
        responses = draw(ppo, queries)
        ppo.step(queries, responses, [hits(r) if per_token else hits(r).mean() for r in responses])
    assert share(ppo) > 0.85


def test_the_entropy_bonus_keeps_the_policy_wide():
    def entropy(bonus):
        ppo, queries = tiny.trainer(toy(), **LEARNING, entropy_coef=bonus), [[1, 2]] * 16
        for _ in range(12):
            responses = draw(ppo, queries)
            stats = ppo.step(queries, responses, [hits(r).mean() for r in responses])
        return stats["ppo/policy/entropy"]

    assert entropy(0.5) > entropy(0) + 0.3


def test_a_toy_model_learns_across_turns():
    """The tool's tokens would earn if they were trained on, and only the first turn is judged."""
    ppo, queries, tool = tiny.trainer(toy(), **LEARNING), [[1, 2]] * 16, [7] * 30
    for _ in range(25):
        firsts = [row.tolist() for row in draw(ppo, queries, 3)]
        seconds = draw(ppo, [[1, 2, *first, *tool] for first in firsts], 1)
        episodes = [[*a, *tool, *b.tolist()] for a, b in zip(firsts, seconds, strict=True)]
        masks = [[1] * 3 + [0] * len(tool) + [1]] * 16
        ppo.step(queries, episodes, [hits(first).mean() for first in firsts], masks)
    assert torch.cat([hits(row) for row in draw(ppo, queries * 4, 3)]).mean() > 0.85


def test_a_toy_model_learns_from_an_older_policy():
    ppo, queries = tiny.trainer(toy(), **LEARNING), [[1, 2]] * 16
    for step in range(30):
        if step % 3 == 0:
            server = copy.deepcopy(ppo.model.pretrained_model)
        prompts = torch.tensor(queries, device=server.device)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 6, "eos_token_id": None}
        ids = server.generate(prompts, **options)
        logprobs = server(ids).logits[:, 1:-1].log_softmax(-1).gather(2, ids[:, 2:, None])
        scores = hits(ids[:, 2:]).mean(1)
        stats = ppo.step(queries, ids[:, 2:], scores, sampling_logprobs=logprobs[..., 0])
        assert (stats["objective/importance_weight"] == pytest.approx(1)) == (step % 3 == 0)
    assert share(ppo) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    "rate",
    [lambda share: 2 * share - 0.5, lambda share: round(1 + 4 * share)],
    ids=["signed", "stars"],
)
def test_one_rating_at_a_time(rate):
    config = PPOConfig(batch_size=1, learning_rate=4e-4, init_kl_coef=0.01)
    ppo = PPOTrainer(config, toy())
    for _ in range(400):
        (response,) = draw(ppo, [[1, 2]])
        ppo.step([[1, 2]], [response], [rate(hits(response).mean().item())])
    assert share(ppo) >= 0.93


@pytest.mark.usefixtures("without_charts")
def test_train_draws_several_samples_for_each_prompt(model_folder, tmp_path):
    runs.train(model_folder, tmp_path, advantage_estimator="rloo", batch_size=8, eval_size=0)
    prompts = [text["prompt"] for text in runs.log(tmp_path, "samples")]
    assert prompts == [prompt for prompt in prompts[::4] for _ in range(4)]
    assert len(set(prompts)) == 8
    for bad in (
        {"samples_per_prompt": 3},
        {"samples_per_prompt": 1, "advantage_estimator": "grpo"},
    ):
        with pytest.raises(InputError, match="samples_per_prompt"):
            runs.train(model_folder, tmp_path / "other", **bad)


def test_the_report_of_a_run_without_a_critic(model_folder, tmp_path):
    runs.train(model_folder, tmp_path, advantage_estimator="grpo", iterations=1)
    report = (tmp_path / "report.html").read_text()
    assert "Reward against KL" in report
    assert "Value fit" not in report


@pytest.mark.usefixtures("without_charts")
def test_train_starts_its_critic_from_a_reward_model(model_folder, tmp_path):
    judge = tiny.saved(tiny.classifier(["reward"]), tmp_path / "judge")
    options = {"value_model": judge, "value_learning_rate": 1e-2, "warmup": 1}
    result = runs.train(model_folder, tmp_path / "run", judge, **options)
    assert result.metrics[0]["ppo/val/var"] > 0
    assert not result.model.v_head.summary.weight.any()


@pytest.mark.usefixtures("without_charts")
def test_each_model_gets_the_default_rate_for_what_trains_in_it(model_folder, tmp_path):
    options = {"lora": True, "value_model": model_folder, "learning_rate": None, "iterations": 1}
    # SGD's one update cannot be lengthened, so the rate has no chance to leave its start.
    options |= {"mini_batch_size": 4, "optimizer": "sgd"}
    (line,) = runs.train(model_folder, tmp_path, **options).metrics
    assert line["ppo/learning_rate"] == pytest.approx(5e-4 / 30)
    saved = yaml.safe_load((tmp_path / "settings.yaml").read_text())
    assert (saved["learning_rate"], saved["value_learning_rate"]) == (None, 3e-5)
