"""On the same responses and rewards, the trainers give the installed TRL's weights and log."""

import pytest

beside_trl = pytest.importorskip("beside_trl")

LOGGED_DIFFERENTLY = {
    # TRL logs the mean of the two generations' figures.
    "two generations": [
        *(
            f"completions/{a}_{b}length"
            for a in ("min", "mean", "max")
            for b in ("", "terminated_")
        ),
        *("epoch", "reward_std", "rewards/high/std", "rewards/even/std"),
    ],
    # TRL's loss has a constant for each masked row, and its rewards' spread includes KL.
    "rloo normalised": ["loss", "train_loss", "frac_reward_zero_std"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return beside_trl.saved_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", beside_trl.CASES)
def test_a_few_steps_give_trls_weights_and_metrics(name, model, tmp_path):
    options = beside_trl.CASES[name]
    ours, theirs = beside_trl.assert_same(model, tmp_path, **options)
    # TRL logs the mean of its micro-batches' means, and ppotune the mean over the update.
    is_one_pass = options.get("gradient_accumulation_steps") == 1
    by_token = [n for n in theirs[0] if "clip_ratio" in n or n in ("kl", "entropy")]
    others = LOGGED_DIFFERENTLY.get(name, [])
    beside_trl.assert_same_logs(ours, theirs, but=others + ([] if is_one_pass else by_token))
