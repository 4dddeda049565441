"""What a run does with rewards that are written for TRL, or that do not always apply."""

import datetime
import math

import numpy as np
import pytest
import runs
import tiny

from ppotune import InputError, PPOWarning
from ppotune.training.stages import Stages

pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")


@pytest.mark.usefixtures("without_charts")
def test_the_logs_hold_scores_columns_and_what_rewards_log(model_folder, tmp_path):
    def steps(completions, trainer_state, log_metric, log_extra, **_):
        log_metric("share", trainer_state.global_step / trainer_state.max_steps)
        log_extra("said", [each[0]["content"] for each in completions])
        return [trainer_state.global_step] * len(completions)

    async def metrics(outputs, log_metric):
        log_metric("logged", 2)
        return {"returned": [1]}

    odd = {
        "day": datetime.date(2020, 1, 2),
        "array": np.array([1, np.nan]),
        "keys": {(1,): "\ud800"},
    }
    rows = [{"prompt": "w7"} | odd]
    rewards = {"steps": (steps, 2), "never": lambda outputs: [None] * len(outputs)}
    options = {"chat": True, "eval_prompts": rows, "iterations": 2, "metric_fn": metrics}
    stops = {"generation_kwargs": {"eos_token_id": list(range(8))}}
    result = runs.train(model_folder, tmp_path, rewards, rows, **options, **stops)
    assert [r["metrics/share"] for r in result.metrics + result.evaluations] == [0, 0.5, 0, 1]
    assert [result.evaluations[0][f"metrics/{name}"] for name in ("logged", "returned")] == [2, 1]
    samples = runs.log(tmp_path, "samples")
    assert {each["finish_reason"] for each in samples} == {"stop", "length"}
    last = samples[-1]
    assert (last["reward"], last["rewards"]) == (4, {"steps": 2, "never": None})
    assert last["extra"] == {"said": last["reply"]}
    assert last["columns"] == {"day": "2020-01-02", "array": [1, None], "keys": {"(1,)": "\\ud800"}}


@pytest.mark.usefixtures("without_charts")
def test_an_unscored_sample_stays_out_of_its_group(model_folder, tmp_path, monkeypatch):
    advantages, compute = [], Stages.compute_advantages

    def spy(*arguments):
        rollout = compute(*arguments)
        advantages.extend(rollout.advantages[:, 0].tolist())
        return rollout

    monkeypatch.setattr(Stages, "compute_advantages", spy)
    scores = [5, None, 7, 9, None, None, 3, None]
    options = {"advantage_estimator": "grpo", "scale_by_group_std": False, "eval_size": 0}
    options |= {"use_score_scaling": False, "use_score_norm": False, "batch_size": 8}
    (record,) = runs.train(model_folder, tmp_path, lambda: scores, iterations=1, **options).metrics
    assert advantages == pytest.approx([-2, 0, 2, 0])
    assert (record["unscored"], record["reward"], record["ppo/mean_scores"]) == (4, 6, 6)
    assert [each["reward"] for each in runs.log(tmp_path, "samples")] == scores


def test_a_run_goes_on_past_batches_without_any_score(model_folder, tmp_path):
    def sometimes(outputs, trainer_state):
        return runs.high_words(outputs) if trainer_state.global_step == 1 else [None] * len(outputs)

    options = {"iterations": 3, "eval_every": 1, "progress": True}
    with pytest.warns(PPOWarning, match="None for a whole batch") as caught:
        result = runs.train(model_folder, tmp_path, sometimes, **options)
    assert sum(each.category is PPOWarning for each in caught) == 1
    assert [(r["unscored"], r["updates"]) for r in result.metrics] == [(4, 0), (0, 2), (4, 2)]
    assert [math.isnan(r["reward"]) for r in result.evaluations] == [True, False, True, True]
    assert (tmp_path / "best").is_dir()
    assert "diverged" not in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("without_charts")
@pytest.mark.filterwarnings("ignore:Every reward gave None")
def test_a_reward_that_never_applies_stops_the_run(model_folder, tmp_path):
    with pytest.raises(InputError, match="None for all samples of over 20 iterations"):
        runs.train(model_folder, tmp_path, lambda: [None] * 4, iterations=30, eval_size=0)


@pytest.mark.usefixtures("without_charts")
def test_a_retried_reward_changes_nothing_in_the_run(model_folder, tmp_path):
    calls = []

    def high_words(outputs):
        calls.append(outputs)
        if len(calls) % 2:
            raise ConnectionError("503")
        return runs.high_words(outputs)

    rewards = {"flaky": high_words, "sound": runs.high_words}
    flaky, sound = (
        runs.train(model_folder, tmp_path / name, reward, iterations=2, eval_size=0)
        for name, reward in rewards.items()
    )
    assert tiny.weights(flaky.model).equal(tiny.weights(sound.model))
    assert len(calls) == 4
