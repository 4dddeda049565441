"""The start and the end of trackers' runs, and the names that they take."""

import os
import tomllib
from pathlib import Path

import pytest
import runs
import tiny

from ppotune import InputError

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]
TEXTS = {"query": ["a"], "response": ["b"]}


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    """With a file store, and without MLflow's switch for those."""
    mlflow = pytest.importorskip("mlflow")
    clean = {name: value for name, value in os.environ.items() if "ALLOW_FILE_STORE" not in name}
    monkeypatch.setattr(os, "environ", clean | {"MLFLOW_TRACKING_URI": str(tmp_path / "store")})
    yield mlflow
    while mlflow.active_run():
        mlflow.end_run()


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    yield wandb
    wandb.teardown()


def mlflow_runs(mlflow):
    found = mlflow.search_runs(experiment_names=["ppotune"], output_format="list")
    return sorted(found, key=lambda run: run.info.start_time)


def wandb_values(wandb, key):
    """For each run, what it logged under `key`, all sorted."""
    from wandb_files import records

    wandb.teardown()
    values = {}
    for log in Path("wandb").glob("offline-*/*.wandb"):
        items = [item for record in records(log.read_bytes()) for item in record.history.item]
        own = [float(i.value_json) for i in items if key in (i.key, *i.nested_key)]
        values.setdefault(log.stem, []).extend(own)
    return sorted(map(sorted, values.values()))


def train(model_folder, score, **settings):
    def constant(outputs):
        return [score] * len(outputs)

    return runs.train(model_folder, f"run{score}", constant, iterations=1, **settings)


def test_mlflows_default_store_works_with_the_extra_alone(mlflow):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extra = {each.partition(">")[0] for each in project["optional-dependencies"]["mlflow"]}
    assert extra >= {"alembic", "sqlalchemy"}
    del os.environ["MLFLOW_TRACKING_URI"]
    tiny.trainer(log_with="mlflow").log_stats({"reward": 1, "reward/part": 2}, TEXTS, [3])
    assert mlflow_runs(mlflow)[0].data.metrics.items() >= {"reward": 1, "reward/part": 2}.items()


def test_an_mlflow_store_that_cannot_open_is_named(mlflow):
    os.environ["MLFLOW_TRACKING_URI"] = "nonsense://store"
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
        tiny.trainer(log_with="mlflow")


def test_mlflow_takes_any_metrics_name(mlflow):
    ppo = tiny.trainer(log_with="mlflow")
    ppo.log_stats({"pass@1": 1, "a+b": 2, "a*b": 3, "../up": 4, "x/y": 5, "z": 6}, TEXTS, [0])
    ppo.log_stats({"x": 7, "z/y": 8, "flag": True, "long" * 99: 9}, TEXTS, [0])
    expected = {"pass_at_1": 1, "a_b_": 2, "a_b": 3, "_/up": 4, "x/y": 5, "z": 6, "x_": 7}
    expected |= {"z_y": 8, "flag": 1, "long" * 60: 9}
    assert mlflow_runs(mlflow)[0].data.metrics.items() >= expected.items()


def test_each_trainer_has_its_own_mlflow_run_inside_the_scripts(mlflow):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    outer = mlflow.start_run().info.run_id
    first, second = tiny.trainer(log_with="mlflow"), tiny.trainer(log_with="mlflow")
    first.log_stats({}, TEXTS, [1])
    second.log_stats({}, TEXTS, [2])
    found = mlflow_runs(mlflow)
    assert [run.data.metrics["env/reward_mean"] for run in found] == [1, 2]
    assert [run.info.status for run in found] == ["FINISHED", "RUNNING"]
    assert [run.data.tags["mlflow.parentRunId"] for run in found] == [outer] * 2


def test_a_tracker_that_the_script_starts_itself_is_written_to(mlflow):
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    ppo = tiny.trainer(accelerator_kwargs={"log_with": "mlflow"})
    ppo.accelerator.init_trackers("ppotune")
    ppo.log_stats({}, TEXTS, [1])
    assert mlflow_runs(mlflow)[0].data.metrics["env/reward_mean"] == 1


def test_each_trainer_has_its_own_wandb_run(wandb):
    first, second = tiny.trainer(log_with="wandb"), tiny.trainer(log_with="wandb")
    for ppo, score in [(first, 1), (second, 2), (first, 3)]:
        ppo.log_stats({}, TEXTS, [score])
    assert wandb_values(wandb, "env/reward_mean") == [[1, 3], [2]]


def test_train_ends_its_mlflow_run(mlflow, model_folder):
    train(model_folder, 1, log_with="mlflow", metric_fn=lambda outputs: {"pass@1": [0.5]})
    with pytest.raises(InputError, match="nan"):
        train(model_folder, float("nan"), log_with="mlflow")
    done, failed = mlflow_runs(mlflow)
    assert (done.info.status, failed.info.status) == ("FINISHED", "FAILED")
    expected = {"reward": 1, "reward_constant": 1, "eval/metrics/pass_at_1": 0.5}
    assert done.data.metrics.items() >= expected.items()


def test_train_ends_its_wandb_run_and_not_the_scripts(wandb, model_folder):
    train(model_folder, 1, log_with="wandb", eval_size=0)
    assert wandb.run is None
    with wandb.init() as own:
        train(model_folder, 2, log_with="wandb", eval_size=0)
        own.log({"reward": 3})
    assert wandb_values(wandb, "reward") == [[1], [2, 3]]
