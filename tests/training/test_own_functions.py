"""A user's own policy loss or advantage estimator goes the way that ours do."""

from pathlib import Path

import pytest
import runs
import tiny
import torch
import yaml

from ppotune import InputError
from ppotune.algorithm import estimators, losses
from ppotune.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")
QUERIES, RESPONSES, SCORES = tiny.batch()
BATCH = QUERIES[:2] * 2, RESPONSES, SCORES


def update(**settings):
    return tiny.update_of(tiny.trainer(sgd=0.1, ppo_epochs=2, **settings), *BATCH)


def own_ppo(inputs, config):
    ratio = inputs.log_ratio.exp()
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -torch.minimum(ratio * inputs.advantages, bounded * inputs.advantages)


def own_rloo(inputs, config):
    is_other = (inputs.groups[:, None] == inputs.groups) & ~torch.eye(len(inputs.groups)).to(
        inputs.mask
    )
    return inputs.totals - (is_other * inputs.totals).sum(1) / is_other.sum(1)


def own_gae(inputs, config):
    return estimators.gae(inputs, config)


own_gae.needs_critic = True


@pytest.mark.parametrize(
    ("own", "ours"),
    [
        ({"policy_loss": own_ppo}, {}),
        ({"policy_loss": losses.gspo}, {"policy_loss": "gspo"}),
        ({"advantage_estimator": own_rloo}, {"advantage_estimator": "rloo"}),
        ({"advantage_estimator": own_gae, "lam": 0.5}, {"lam": 0.5}),
    ],
)
def test_it_gives_the_update_of_ours(own, ours):
    assert tiny.relative_error(update(**own), update(**ours)) < 1e-4


def test_a_loss_with_a_gradient_at_zero_advantage_is_not_skipped():
    settings = {"advantage_estimator": "rloo", "init_kl_coef": 0, "sgd": 0.1}
    ppo = tiny.trainer(policy_loss=lambda inputs, _: -inputs.logprobs, **settings)
    assert tiny.update_of(ppo, *BATCH[:2], [1] * 4).any()


def test_a_loss_of_the_entropy_alone():
    settings = {"policy_loss": lambda inputs, _: inputs.entropy, "entropy_coef": 0.1}
    assert tiny.relative_error(update(**settings), update(**settings, fast_paths=False)) < 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy_loss": lambda inputs, _: inputs.logprobs.mean()}, "each token's loss"),
        ({"policy_loss": lambda inputs, _: inputs.advantages}, "has no gradient"),
        ({"policy_loss": lambda inputs, _: (inputs.logprobs, 0.5)}, "where it was clipped"),
        ({"policy_loss": lambda inputs, _: (inputs.logprobs, inputs.logprobs[0])}, "was clipped"),
        ({"policy_loss": lambda inputs, _: (inputs.logprobs,) * 3}, "each token's loss"),
        ({"advantage_estimator": lambda inputs, _: (inputs.totals,) * 3}, r"of shape \(4,\)"),
        ({"advantage_estimator": lambda inputs, _: [0, 0, 0, 0]}, r"of shape \(4,\)"),
        ({"advantage_estimator": lambda inputs, _: inputs.totals[:2]}, r"of shape \(4,\)"),
        ({"advantage_estimator": lambda inputs, _: inputs.totals / 0}, "not finite"),
        ({"policy_loss": "absent.py:loss"}, "no file absent.py"),
    ],
)
def test_a_mistake_in_one_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        update(**settings)


@pytest.mark.usefixtures("in_tmp_path", "without_charts")
def test_from_a_file_it_is_saved_with_the_run_and_resumes(model_folder, tmp_path, monkeypatch):
    Path("own.py").write_text(Path(__file__).read_text())
    Path("prompts.txt").write_text("\n".join(runs.PROMPTS))
    flags = "--policy-loss own.py:own_ppo --advantage-estimator own.py:own_rloo --batch-size 8"
    flags += " --prompts prompts.txt --max-new-tokens 3 --checkpoint-every 1 --iterations 1"
    reward = f"--reward={runs.__file__}:high_words"
    main(["train", "--model", model_folder, reward, "--output-dir=run", *flags.split()])
    monkeypatch.chdir("run")
    main(["train", "--output-dir", str(tmp_path / "run"), "--resume", "--iterations=2"])
    assert [record["ppo/updates"] for record in runs.log(".")] == [1, 1]
    assert (
        len({text["prompt"] for text in runs.log(".", "samples") if text["stage"] == "train"}) == 4
    )


@pytest.mark.usefixtures("without_charts")
def test_a_function_must_be_given_again_to_resume(model_folder, tmp_path):
    runs.train(model_folder, tmp_path, policy_loss=own_ppo, iterations=1, checkpoint_every=1)
    saved = yaml.safe_load((tmp_path / "settings.yaml").read_text())
    assert saved["policy_loss"] == "<function own_ppo>"
    with pytest.raises(InputError, match=r"policy_loss must be .* but is '<function own_ppo>'"):
        runs.train(model_folder, tmp_path, resume=True)
    assert len(runs.train(model_folder, tmp_path, resume=True, policy_loss=own_ppo).metrics) == 4
