"""A step without a reference, rows without a gradient, and the balancing loss's settings."""

from pathlib import Path

import pytest
import tiny

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer
from ppotune.errors import InputError, PPOWarning
from ppotune.training.stages import Stages

NO_KL = {"use_reference": False, "init_kl_coef": 0}
GRPO = NO_KL | {"advantage_estimator": "grpo"}
QUERIES, RESPONSES = [[1, 2], [1, 2], [3], [3]], [[4, 5], [6], [7], [8, 9, 10]]
V1 = Path(__file__).parents[1] / "formats" / "v1"
pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")


def scalars(stats):
    return {k: v for k, v in stats.items() if type(v) is float and "time/" not in k}


def test_without_a_reference_only_its_metrics_are_missing(monkeypatch):
    full = tiny.trainer(init_kl_coef=0).step(*tiny.batch())
    monkeypatch.delattr("ppotune.training.prepare_models.frozen_copy")
    ppo = tiny.trainer(**NO_KL)
    stats = ppo.step(*tiny.batch())
    assert ppo.ref_model is None
    assert full.keys() - stats.keys() == {
        f"objective/{n}" for n in ("kl", "kl_dist", "ref_logprobs")
    }
    assert scalars(stats).items() <= scalars(full).items()


def test_what_needs_a_reference_is_refused_without_one():
    with pytest.raises(InputError, match=r"init_kl_coef is 0\.2, and without a reference"):
        PPOConfig(use_reference=False)
    with pytest.raises(InputError, match="ref_model would lie idle"):
        tiny.trainer(ref_model=tiny.language_model(), **NO_KL)
    ppo = tiny.trainer(**NO_KL)
    with pytest.raises(InputError, match="generate_ref_response needs a reference"):
        ppo.generate([[1]], generate_ref_response=True, max_new_tokens=1)
    ppo.kl_ctl.value = 0.1
    with pytest.raises(InputError, match=r"kl_ctl\.value is 0\.1"):
        ppo.step(*tiny.batch())
    ppo.config.use_reference = True
    with pytest.raises(InputError, match="use_reference has changed"):
        ppo.step(*tiny.batch())


def test_a_checkpoints_reference_is_passed_over_if_kl_is_off(tmp_path):
    first, second = tiny.trainer(init_kl_coef=0), tiny.trainer(**NO_KL)
    first.step(*tiny.batch())
    first.save_checkpoint(tmp_path / "with")
    second.load_checkpoint(tmp_path / "with")
    assert tiny.update_of(first, *tiny.batch(seed=1)).allclose(
        tiny.update_of(second, *tiny.batch(seed=1)), atol=1e-6
    )
    second.save_checkpoint(tmp_path / "without")
    with pytest.raises(InputError, match="differ in their trained weights"):
        first.load_checkpoint(tmp_path / "without")
    old = tiny.trainer(AutoModelForCausalLMWithValueHead.from_pretrained(V1 / "base"), **NO_KL)
    with pytest.raises(InputError, match="The checkpoint's KL coefficient is"):
        old.load_checkpoint(V1 / "checkpoint")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {0, 1}),
        ({"advantage_estimator": "rloo", "init_kl_coef": 0.1, "use_reference": True}, {0, 1}),
        ({"entropy_coef": 0.1}, {0, 1, 2, 3}),
        ({"init_kl_coef": 0.1, "use_reference": True}, {0, 1, 2, 3}),
        ({"disabled_fast_paths": ["zero_advantage"]}, {0, 1, 2, 3}),
    ],
    ids=str,
)
def test_which_rows_get_a_backward_pass(settings, expected, monkeypatch):
    rows, loss = set(), Stages.loss

    def watched(self, mini_batch, batch):
        output = loss(self, mini_batch, batch)
        rows.update(batch.rows if output[0].requires_grad else ())
        return output

    monkeypatch.setattr(Stages, "loss", watched)
    ppo = tiny.trainer(**GRPO | settings)
    assert ppo.step(QUERIES, RESPONSES, [1, 0, 5, 5])["objective/equal_groups"] == 0.5
    assert rows == expected
    assert ("zero_advantage" in ppo.fast_paths) == (len(expected) == 2)


def test_skipping_rows_keeps_the_metrics_and_adams_momentum():
    fast, plain = (
        tiny.trainer(tiny.policy("llama"), disabled_fast_paths=off, **GRPO)
        for off in ([], ["zero_advantage"])
    )
    start = tiny.weights(fast.model)
    for scores, share in (([1, 0, 5, 5], 0.5), ([2, 2, 5, 5], 1), ([1, 0, 0, 1], 0)):
        ours, theirs = (scalars(ppo.step(QUERIES, RESPONSES, scores)) for ppo in (fast, plain))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
        assert ours["objective/equal_groups"] == share
    assert tiny.relative_error(*(tiny.weights(p.model) - start for p in (fast, plain))) < 1e-2


def test_the_balancing_loss_is_the_models_own_if_its_config_asks():
    def step(asks, coef):
        model = tiny.policy("mixtral", output_router_logits=asks, router_aux_loss_coef=0.5)
        return tiny.trainer(model, router_aux_loss_coef=coef, **GRPO).step(
            QUERIES, RESPONSES, [0] * 4
        )

    for asks, coef, expected in ((True, None, 0.5), (True, 0.1, 0.1)):
        stats = step(asks, coef)
        assert stats["ppo/loss/total"] == pytest.approx(expected * stats["ppo/loss/router"])
        assert stats["ppo/grad_norm"] > 0
    for asks, coef in ((False, None), (True, 0)):
        assert step(asks, coef)["ppo/grad_norm"] == 0


def test_a_balancing_loss_that_cannot_apply_is_named():
    with pytest.raises(InputError, match="GPT2LMHeadModel has no routers"):
        tiny.trainer(router_aux_loss_coef=0.1)
    with pytest.warns(PPOWarning, match="torch_compile has no effect beside the balancing"):
        ppo = tiny.trainer(tiny.policy("mixtral"), router_aux_loss_coef=0.1, torch_compile=True)
    ppo.loss = lambda *arguments: PPOTrainer.loss(ppo, *arguments)
    with pytest.warns(PPOWarning, match="the balancing loss is left out"):
        ppo.step(*tiny.batch())


def test_a_loss_length_that_is_not_used_is_named():
    with pytest.warns(PPOWarning, match="loss_length has no effect"):
        tiny.trainer(loss_length=8)


def test_rows_that_remain_are_split_evenly(monkeypatch):
    sizes, loss = [], Stages.loss

    def noting(self, mini_batch, micro_batch):
        sizes.append(len(mini_batch.rows))
        return loss(self, mini_batch, micro_batch)

    monkeypatch.setattr(Stages, "loss", noting)
    ppo = tiny.trainer(batch_size=8, mini_batch_size=4, ppo_epochs=1)
    with pytest.warns(PPOWarning, match="left out"):
        ppo.step([[1, 2]] * 8, [[3]] * 8, [1.0] * 8, [[0]] * 3 + [[1]] * 5)
    assert sizes == [3, 2]


def test_single_pass_is_listed_only_where_a_batch_is_one_update():
    for size, is_listed in ((4, True), (2, False)):
        ppo = tiny.trainer(batch_size=4, mini_batch_size=size, ppo_epochs=1, **GRPO)
        assert ("single_pass" in ppo.fast_paths) == is_listed


def test_a_clip_that_cispo_does_not_read_gets_a_warning():
    with pytest.warns(PPOWarning, match="cliprange_high alone"):
        tiny.trainer(policy_loss="cispo", cliprange=0.05, cliprange_high=0.3)
