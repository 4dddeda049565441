"""What one step does to the weights, in the cases that are easy to get silently wrong."""

import numpy as np
import pytest
import tiny
import torch
from naive_ppo import read

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
from ppotune.errors import PPOWarning
from ppotune.training.models import Models

pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")


def logprobs_of(model, query, response, temperature=1.0):
    logprobs, _ = read(model, query.cpu(), response.cpu(), temperature)
    return logprobs.detach().cpu()[range(len(response)), response.cpu()]


@pytest.mark.parametrize(("mini_batch_size", "accumulation"), [(1, 4), (2, 2)])
@pytest.mark.parametrize("budget", [1, 20, 1000])
def test_every_split_gives_the_same_update(mini_batch_size, accumulation, budget):
    split = {"mini_batch_size": mini_batch_size, "gradient_accumulation_steps": accumulation}
    found = tiny.update_of(tiny.trainer(sgd=1, token_budget=budget, **split), *tiny.batch())
    assert tiny.relative_error(found, tiny.update_of(tiny.trainer(sgd=1), *tiny.batch())) < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_rows_does_not_matter(seed):
    batch, order = tiny.batch(seed=seed), np.random.default_rng(seed).permutation(4)
    shuffled = [[column[row] for row in order] for column in batch]
    updates = [tiny.update_of(tiny.trainer(sgd=1), *each) for each in (batch, shuffled)]
    assert tiny.relative_error(*updates) < 1e-4


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_row_is_scored_as_if_alone(side):
    ppo, (queries, responses, scores) = tiny.trainer(), tiny.batch()
    ppo.tokenizer.padding_side = side
    alone = logprobs_of(ppo.model, queries[0], responses[0])
    found = ppo.step(queries, responses, scores)["objective/logprobs"][0]
    assert found == pytest.approx([*alone.tolist(), *[0] * 10], abs=1e-5)


def test_every_update_is_clipped():
    ppo = tiny.trainer(sgd=1, max_grad_norm=1e-3)
    norms = [tiny.update_of(ppo, *tiny.batch(seed=seed)).norm().item() for seed in range(3)]
    assert norms == pytest.approx([1e-3] * 3, rel=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_train_in_fp32(dtype):
    def update(upcast):
        model = tiny.policy("llama").to(dtype)
        # A GPU would otherwise compute the one in half precision.
        settings = {"learning_rate": 1e-5, "accelerator_kwargs": {"mixed_precision": "no"}}
        ppo = tiny.trainer(model.float() if upcast else model, **settings)
        return tiny.update_of(ppo, *tiny.batch())

    assert tiny.relative_error(update(upcast=False), update(upcast=True)) < 1e-4


def test_dropout_is_off_and_modes_are_restored():
    model = tiny.policy(resid_pdrop=0.5, attn_pdrop=0.5).train()
    model.pretrained_model.transformer.h[0].eval()
    modes = [module.training for module in model.modules()]
    ppo = tiny.trainer(model)
    stats = ppo.step(*tiny.batch())
    assert stats["ppo/policy/ratio"] == pytest.approx(1, abs=1e-5)
    first, second = (ppo.generate([1, 2], do_sample=False, eos_token_id=-1) for _ in range(2))
    assert first.equal(second)
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("score", [100, -100])
@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("settings", [{}, {"use_score_scaling": True, "use_score_norm": True}])
def test_a_single_rating_keeps_its_sign(score, length, settings):
    model = AutoModelForCausalLMWithValueHead(tiny.language_model())
    ppo = tiny.trainer(model, batch_size=1, learning_rate=1e-4, **settings)
    (query,), (response,), _ = tiny.batch([length])
    before = logprobs_of(model, query, response).sum()
    stats = ppo.step([query], [response], [score])
    assert (logprobs_of(model, query, response).sum() - before) * score > 0
    assert all(np.isfinite(value).all() for value in stats.values())


def test_an_update_over_the_ratio_threshold_takes_no_optimizer_step():
    ppo = tiny.trainer()
    ppo.step(*tiny.batch())
    ppo.config.ratio_threshold = 0.5
    with pytest.warns(PPOWarning, match="ratio_threshold"):
        assert not tiny.update_of(ppo, *tiny.batch()).any()


def test_a_gradient_that_is_not_finite_is_skipped():
    ppo = tiny.trainer()
    ppo.model.v_head.summary.bias.register_hook(lambda grad: grad * torch.inf)
    with pytest.warns(PPOWarning, match="not finite"):
        assert not tiny.update_of(ppo, *tiny.batch()).any()


@pytest.mark.parametrize(("target_kl", "updates"), [(1e-9, 2), (100, 6)])
def test_early_stopping_ends_after_an_epoch(target_kl, updates):
    ppo = tiny.trainer(mini_batch_size=2, ppo_epochs=3, early_stopping=True, target_kl=target_kl)
    assert ppo.step(*tiny.batch())["ppo/updates"] == updates


def test_accumulation_holds_on_the_loaders_last_batch():
    config = PPOConfig(batch_size=4, mini_batch_size=1, gradient_accumulation_steps=2, ppo_epochs=1)
    ppo = PPOTrainer(config, tiny.policy(), dataset=list(range(8)))
    assert [ppo.step(*tiny.batch())["ppo/updates"] for _ in ppo.dataloader] == [2, 2]


def test_eos_trains_when_it_is_also_the_pad_token():
    ppo = PPOTrainer(
        PPOConfig(ppo_epochs=1), tiny.policy(), None, tiny.tokenizer(pad_token="<eos>")
    )
    stats = ppo.step([[1], [2]], [[5, tiny.EOS], [tiny.EOS]], [1, 0])
    assert len(stats["ppo/policy/advantages"]) == 3


def test_scores_for_each_token():
    queries, responses, scores = tiny.batch()
    at_end = [[0] * (len(r) - 1) + [s] for r, s in zip(responses, scores, strict=True)]
    expected = tiny.update_of(tiny.trainer(sgd=1), queries, responses, scores)
    assert tiny.update_of(tiny.trainer(sgd=1), queries, responses, at_end).equal(expected)

    ppo = tiny.trainer(AutoModelForCausalLMWithValueHead(tiny.language_model()), lam=1)
    stats = ppo.step([[1]], [[2, 3, 4]], [[1, 2, 4]], [[1, 0, 1]])
    # The masked token's score goes to the token before it, so the returns are 7 and 4.
    assert (stats["ppo/returns/mean"], stats["ppo/mean_scores"]) == pytest.approx((5.5, 7))


def test_the_scheduler_advances_once_a_step():
    model = tiny.policy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    ppo = PPOTrainer(PPOConfig(batch_size=4), model, optimizer=optimizer, lr_scheduler=scheduler)
    rates = [ppo.step(*tiny.batch())["ppo/learning_rate"] for _ in range(3)]
    assert rates == pytest.approx([0.01, 0.005, 0.0025])


def test_statistics_have_their_types():
    stats = tiny.trainer(ppo_epochs=2).step(*tiny.batch())
    shapes = {key: value.shape for key, value in stats.items() if type(value) is not float}
    assert shapes == {
        "objective/kl_dist": (4,),
        "objective/logprobs": (4, 12),
        "objective/ref_logprobs": (4, 12),
        "ppo/policy/advantages": (52,),
        "ppo/policy/ratio": (52,),
        "tokens/queries_dist": (4,),
        "tokens/responses_dist": (4,),
    }
    stages = "forward_pass compute_rewards compute_advantages optimize_step calc_stats total"
    assert all(stats[f"time/ppo/{stage}"] > 0 for stage in stages.split())


def test_step_works_under_no_grad_and_leaves_the_model_clean():
    ppo = tiny.trainer(num_shared_layers=1, gradient_checkpointing=True)
    with torch.no_grad():
        assert tiny.update_of(ppo, *tiny.batch()).any()
    for module in [*ppo.model.modules(), *ppo.ref_model.modules()]:
        assert "forward" not in vars(module)
        assert not module._forward_pre_hooks
    assert all(p.grad is None for p in ppo.model.parameters())


def test_running_out_of_memory_halves_the_budget_and_keeps_the_update(monkeypatch):
    expected = tiny.update_of(tiny.trainer(sgd=1), *tiny.batch())
    ppo, score, calls = tiny.trainer(sgd=1, token_budget=40), Models.forward, []

    def fail_second_pass(scorer, group, **options):
        calls.append(scorer.budget.tokens)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return score(scorer, group, **options)

    monkeypatch.setattr(Models, "forward", fail_second_pass)
    with pytest.warns(PPOWarning, match="token_budget"):
        found = tiny.update_of(ppo, *tiny.batch())
    assert calls[:3] == [40, 40, 20]
    assert tiny.relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"num_shared_layers": 1}])
def test_a_toy_model_learns(settings):
    model = AutoModelForCausalLMWithValueHead(tiny.language_model("llama", initializer_range=0.02))
    ppo = tiny.trainer(
        model, batch_size=16, ppo_epochs=2, learning_rate=1e-2, init_kl_coef=0.01, **settings
    )
    shares = []
    for _ in range(20):
        queries = [[1, 2]] * 16
        options = {"do_sample": True, "max_new_tokens": 4, "eos_token_id": -1}
        responses = ppo.generate(queries, return_prompt=False, **options)
        scores = [(response >= 48).float().mean() for response in responses]
        shares.append(ppo.step(queries, responses, scores)["ppo/mean_scores"])
    assert shares[0] < 0.4
    assert shares[-1] > 0.85


def test_a_reference_does_not_count_among_the_weights_that_train():
    alone = tiny.trainer(tiny.policy("llama"))._engine.trained_weights
    beside = tiny.trainer(tiny.policy("llama"), ref_model=tiny.policy("llama"))
    assert beside._engine.trained_weights == alone
