"""Dynamic sampling, masking of cut-off responses, and a run without a reference."""

import math
import shutil
from pathlib import Path

import pytest
import runs
import yaml

from ppotune.errors import InputError, PPOWarning
from ppotune.run.history import History, diagnose
from ppotune.run.report import charts, page
from ppotune.run.settings import RunSettings
from ppotune.training.engine import Engine

GROUPS = {"advantage_estimator": "grpo", "samples_per_prompt": 2, "batch_size": 8, "eval_size": 0}
V1 = Path(__file__).parents[1] / "formats" / "v1"
pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]


@pytest.fixture
def steps(monkeypatch):
    """The trajectories and the scores of each call of the engine."""
    calls, step = [], Engine.step

    def watched(self, trajectories, scores, groups):
        calls.append((trajectories, [sum(each) for each in scores]))
        return step(self, trajectories, scores, groups)

    monkeypatch.setattr(Engine, "step", watched)
    return calls


def differs_for_odd_prompts(prompts):
    """Within a group, 0 and the prompt's first token if that is odd. Otherwise two zeros."""
    firsts = [int(prompt.split()[0][1:]) for prompt in prompts]
    return [first * (first % 2) * (row % 2) for row, first in enumerate(firsts)]


def test_equal_groups_are_replaced_with_new_prompts(model_folder, tmp_path, steps):
    seen = []

    def reward(prompts):
        seen.append(prompts[::2])
        return differs_for_odd_prompts(prompts)

    settings = {"dynamic_sampling": True, "dynamic_sampling_rounds": 20, "iterations": 2}
    metrics = runs.train(model_folder, tmp_path, reward, **GROUPS | settings).metrics
    for trajectories, scores in steps:
        assert scores == [each.prompt[0] * (row % 2) for row, each in enumerate(trajectories)]
    assert [record["objective/equal_groups"] for record in metrics] == [0, 0]
    drawn = [prompt for call in seen for prompt in call]
    assert len(set(drawn)) == len(drawn) == 8 + sum(r["replaced_groups"] for r in metrics) > 8
    first = differs_for_odd_prompts([prompt for prompt in seen[0] for _ in range(2)])
    assert metrics[0]["reward"] == sum(first) / 8 < sum(steps[0][1]) / 8


def test_groups_that_are_still_equal_after_the_last_round_stay(model_folder, tmp_path):
    settings = GROUPS | {"dynamic_sampling": True, "iterations": 1}
    (record,) = runs.train(model_folder, tmp_path, lambda outputs: [1] * 8, **settings).metrics
    assert (record["replaced_groups"], record["objective/equal_groups"]) == (3 * 4, 1)


def test_a_resumed_run_goes_on_at_the_same_prompt(model_folder, tmp_path):
    settings = GROUPS | {"dynamic_sampling": True, "init_kl_coef": 0, "checkpoint_every": 1}
    for name, iterations, resume in (("whole", 2, False), ("parts", 1, False), ("parts", 2, True)):
        own = settings | {"iterations": iterations, "resume": resume}
        runs.train(model_folder, tmp_path / name, differs_for_odd_prompts, **own)
    assert runs.log(tmp_path / "parts")[0]["replaced_groups"]
    for log in ("metrics", "samples"):
        assert runs.log(tmp_path / "whole", log) == runs.log(tmp_path / "parts", log)
    assert runs.saved_weights(tmp_path / "whole").equal(runs.saved_weights(tmp_path / "parts"))


def test_a_response_that_is_cut_off_has_no_say_in_the_update(model_folder, tmp_path, steps):
    settings = GROUPS | {"samples_per_prompt": 8, "mask_unfinished": True, "iterations": 1}
    settings |= {"max_new_tokens": 3, "generation_kwargs": {"eos_token_id": list(range(16))}}
    for if_cut in (0, 100):

        def reward(output_ids, if_cut=if_cut):
            return [ids[-1] if ids[-1] < 16 else if_cut for ids in output_ids]

        (record,) = runs.train(model_folder, tmp_path / str(if_cut), reward, **settings).metrics
        assert 0 < record["unfinished"] < 1
        assert record["ppo/grad_norm"] > 0
    assert all(any(each.trained) == (each.finish_reason == "stop") for each in steps[0][0])
    assert runs.saved_weights(tmp_path / "0").equal(runs.saved_weights(tmp_path / "100"))


def test_an_iteration_that_is_wholly_cut_off_has_no_update(model_folder, tmp_path):
    settings = {
        "mask_unfinished": True,
        "generation_kwargs": {"eos_token_id": -1},
        "progress": True,
    }
    with pytest.warns(PPOWarning, match="Every response of an iteration was cut off"):
        metrics = runs.train(model_folder, tmp_path, iterations=2, **settings).metrics
    assert [record["updates"] for record in metrics] == [0, 0]
    (finding,) = diagnose(History(metrics), RunSettings())
    assert "raise max_new_tokens" in finding


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dynamic_sampling": True, "advantage_estimator": "gae"}, "dynamic_sampling needs groups"),
        ({"dynamic_sampling_rounds": 5}, "no effect without dynamic_sampling"),
        ({"mask_unfinished": True, "unfinished_penalty": 1}, "exclude each other"),
        ({"use_reference": False}, "init_kl_coef is 0.1"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        RunSettings(**settings)


def test_the_constant_divisor_of_a_run_is_its_longest_response():
    assert RunSettings(loss_averaging="constant", max_new_tokens=7).engine_config().loss.length == 7


def test_a_run_without_kl_builds_no_reference(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr("ppotune.training.prepare_models.frozen_copy")
    monkeypatch.setattr(page, "CHARTS", {"KL": charts.CHARTS["Reward against KL"]})
    result = runs.train(model_folder, tmp_path, init_kl_coef=0, iterations=1, progress=True)
    assert math.isnan(result.metrics[0]["objective/kl"])
    shown = "".join(capsys.readouterr())
    assert "tokens/s" in shown
    assert "KL" not in shown
    assert "<img" not in (tmp_path / "report.html").read_text()


def test_an_older_run_without_kl_resumes_with_its_reference(tmp_path):
    shutil.copytree(V1 / "run", tmp_path / "run")
    file = tmp_path / "run" / "settings.yaml"
    file.write_text(file.read_text().replace("init_kl_coef: 0.1", "init_kl_coef: 0.0"))
    result = runs.train(V1 / "base", tmp_path / "run", resume=True, iterations=3)
    assert math.isfinite(result.metrics[-1]["objective/kl"])
    saved = yaml.safe_load(file.read_text())
    assert [saved[n] for n in ("init_kl_coef", "use_reference", "router_aux_loss_coef")] == [
        0,
        1,
        0,
    ]
