"""The caller's own optimizer and scheduler, memory options and trackers."""

import json
import sys

import bitsandbytes
import pytest
import tiny
import torch

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer, core
from ppotune.errors import PPOWarning

pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")


@pytest.mark.parametrize(
    "kind",
    [torch.optim.SGD, torch.optim.AdamW, bitsandbytes.optim.Adam8bit, bitsandbytes.optim.Lion],
)
def test_an_optimizer_built_before_layers_were_frozen(kind):
    model = tiny.policy(hidden_size=64)
    optimizer = kind(model.parameters(), lr=1e-3, weight_decay=0.1)
    config = PPOConfig(batch_size=4, init_kl_coef=0)
    ppo = PPOTrainer(config, model, optimizer=optimizer, num_shared_layers=1)
    reference, batch = tiny.weights(ppo.ref_model), (*tiny.batch((3, 3))[:2], [5, -5])
    first, second = (ppo.step(*batch)["objective/logprobs"].sum(1) for _ in range(2))
    assert second[0] - second[1] > first[0] - first[1]
    assert tiny.weights(ppo.ref_model).equal(reference)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_plateau_scheduler_watches_the_mean_score(mode):
    model = tiny.policy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.5, patience=0)
    ppo = PPOTrainer(PPOConfig(), model, optimizer=optimizer, lr_scheduler=scheduler)
    rates = [ppo.step([[1]], [[2]], [score])["ppo/learning_rate"] for score in (1, 2, 1, 1)]
    assert rates == [0.01, 0.01, 0.01, 0.005]
    with pytest.raises(ValueError, match="lr_scheduler drives another"):
        PPOTrainer(PPOConfig(), model, lr_scheduler=scheduler)


@pytest.mark.parametrize("peft_config", [None, tiny.lora()])
def test_gradient_checkpointing_keeps_fewer_activations(peft_config):
    def bytes_kept(options, **settings):
        base, kind = tiny.language_model("llama", 4), AutoModelForCausalLMWithValueHead
        model = kind.from_pretrained(base, peft_config=peft_config, **options)
        # That path has hooks of its own, which would hide the blocks' tensors from these.
        settings["disabled_fast_paths"] = ["recomputed_activations"]
        ppo, sizes = tiny.trainer(model, **settings), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes) or t, lambda t: t
        ):
            ppo.step(*tiny.batch((25,) * 4))
        return sum(sizes)

    plain = bytes_kept({"use_gradient_checkpointing": False})
    assert bytes_kept({}, gradient_checkpointing=True) < plain / 4
    as_in_trl = {"use_gradient_checkpointing": True, "gradient_checkpointing_kwargs": {}}
    assert bytes_kept(as_in_trl) < plain / 4


@pytest.mark.parametrize("wanted", [False, True])
def test_optimize_cuda_cache_empties_the_cache(wanted, monkeypatch):
    ppo, calls = tiny.trainer(optimize_cuda_cache=wanted), []
    monkeypatch.setattr(core.gc, "collect", lambda: calls.append("collect"))
    ppo.step(*tiny.batch())
    with core.PPODecorators.empty_device_cache():
        pass
    assert calls == ["collect"] * 2 * wanted


TEXTS = {"query": ["<b>a|b</b>", "two"], "response": ["*x*", "y"]}


def logged_twice(**settings):
    """Once with texts, and once with none and with bf16 figures."""
    ppo = tiny.trainer(tracker_project_name="project", **settings)
    stats = ppo.step(*tiny.batch((2, 3)))
    ppo.log_stats(stats, TEXTS, [torch.tensor(1.0), torch.tensor(2.0)])
    halves = {"own/one": torch.tensor(2.0).bfloat16(), "own/many": torch.ones(3).bfloat16()}
    with pytest.warns(PPOWarning, match="table of texts lacks"):
        ppo.log_stats(stats | halves, {}, torch.tensor([3.0, 5.0]).bfloat16())
    return ppo


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    ppo = logged_twice(log_with="tensorboard", project_kwargs={"logging_dir": tmp_path})
    ppo.accelerator.end_training()
    events = EventAccumulator(str(tmp_path / "project")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("env/reward_mean")] == [(0, 1.5), (1, 4)]
    assert events.Scalars("own/one")[0].value == 2
    assert events.Histograms("env/reward_dist")[-1].histogram_value.sum == 8
    table = events.Tensors("game_log/text_summary")[0].tensor_proto.string_val[0]
    assert b"<td>&lt;b&gt;a|b&lt;/b&gt;</td><td>*x*</td><td>1.0</td>" in table


def test_wandb(tmp_path, monkeypatch):
    import wandb
    from wandb_files import history

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    logged_twice(log_with="wandb").accelerator.end_training()
    wandb.teardown()
    assert [row["env/reward_mean"] for row in history(tmp_path)] == [1.5, 4]
    (table,) = tmp_path.glob("wandb/offline-*/files/media/table/game_log*.json")
    table = json.loads(table.read_text())
    assert table["columns"] == ["query", "response", "reward"]
    assert table["data"] == [["<b>a|b</b>", "*x*", 1], ["two", "y", 2]]


def test_trackio():
    from trackio.sqlite_storage import SQLiteStorage

    logged_twice(
        log_with="trackio", tracker_kwargs={"trackio": {"name": "run"}}
    ).accelerator.end_training()
    assert [row["env/reward_mean"] for row in SQLiteStorage.get_logs("project", "run")] == [1.5, 4]


def test_mlflow(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    logged_twice(log_with="mlflow").accelerator.end_training()
    run = mlflow.last_active_run()
    found = mlflow.MlflowClient().get_metric_history(run.info.run_id, "env/reward_mean")
    assert [(each.step, each.value) for each in found] == [(0, 1.5), (1, 4)]
    assert run.data.params["batch_size"] == "4"


def test_a_missing_dependency_names_its_extra(monkeypatch, model_folder):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ValueError, match=r"\[wandb\]"):
        tiny.trainer(log_with="wandb")
    with pytest.raises(ValueError, match=r"\[quantization\]"):
        type(tiny.policy()).from_pretrained(model_folder, load_in_8bit=True)
    with pytest.raises(ValueError, match="log_with"):
        tiny.trainer(log_with="wandbb")


@pytest.mark.parametrize(
    ("option", "value", "refusal"),
    [
        ("VERSION", "1", "FSDP 1 is not supported"),
        ("OFFLOAD_PARAMS", "true", "fsdp_offload_params is true, but nothing is offloaded"),
        ("AUTO_WRAP_POLICY", "SIZE_BASED_WRAP", "each block is a unit"),
        ("SHARDING_STRATEGY", "HYBRID_SHARD", "sharded over all processes"),
        ("RESHARD_AFTER_FORWARD", "full_shard", "must be true or false"),
        ("IGNORED_MODULES", "lm_head", "every module is sharded"),
    ],
)
def test_fsdp_options_that_would_be_ignored_are_refused(monkeypatch, option, value, refusal):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_VERSION", "2")
    monkeypatch.setenv(f"FSDP_{option}", value)
    with pytest.raises(ValueError, match=refusal):
        tiny.trainer()


def test_fsdp2_is_refused_on_a_torch_that_is_too_old_for_it(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_VERSION", "2")
    method = "torch.distributed.fsdp.FSDPModule.set_reduce_scatter_unused_params"
    monkeypatch.delattr(method, raising=False)
    with pytest.raises(ValueError, match=r"Install torch 2\.13 or later"):
        tiny.trainer()
