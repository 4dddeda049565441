"""Runs that sample on a server: syncing, its check, overlap, stops and secrets."""

import base64
import logging
import threading
from contextlib import ExitStack
from pathlib import Path

import agents
import pytest
import runs
import tiny
import torch
import vllm_server

from ppotune.data.rows import RowReader
from ppotune.data.splits import load_prompt_sets
from ppotune.errors import InputError
from ppotune.run.settings import RunSettings
from ppotune.sampling.client import ServerError
from ppotune.training.stages import Stages

pytestmark = pytest.mark.usefixtures("without_charts")
# Probing the fast paths takes longer than the rest.
QUICK = {"eval_size": 0, "iterations": 2, "mini_batch_size": 4, "fast_paths": False}
QUICK |= {"max_new_tokens": 3}


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr("ppotune.sampling.client._SECONDS_BEFORE_RETRIES", (0,))
    monkeypatch.setattr("ppotune.run.serving._CHECKED_TOKENS", 6)

    def started(model=None, **options):
        model = model or tiny.language_model("llama")
        return stack.enter_context(vllm_server.serving(model, **options))

    with ExitStack() as stack:
        yield started


@pytest.fixture
def without_pages(monkeypatch):
    """Cards and reports take longer than these runs do."""
    monkeypatch.setattr("ppotune.models.wrappers.card_text", lambda *_: "")
    monkeypatch.setattr("ppotune.run.report.live.render_report", lambda *_, **__: "")


@pytest.fixture
def train(model_folder, tmp_path, without_pages):
    def run(server, reward=runs.high_words, folder="run", **settings):
        defaults = QUICK | {"sampler_url": server.address}
        return runs.train(model_folder, tmp_path / folder, reward, **defaults | settings)

    return run


@pytest.fixture
def steps(monkeypatch):
    """Each step's rollout, with its importance weights."""
    rollouts, original = [], Stages.with_importance

    def with_importance(self, rollout):
        rollouts.append(original(self, rollout))
        return rollouts[-1]

    monkeypatch.setattr(Stages, "with_importance", with_importance)
    return rollouts


def gap(rollout):
    return (rollout.logprobs - rollout.sampler_logprobs)[rollout.mask].abs().max().item()


def first_prompts(count):
    reader = RowReader.of(RunSettings())
    prompts, _ = load_prompt_sets(runs.PROMPTS, None, reader, eval_size=0, seed=0, encoding=None)
    return [prompt.content for prompt in prompts.draw(0, count, seed=0)]


@pytest.mark.parametrize("lora", [False, True])
def test_each_batch_comes_from_the_latest_weights(serve, train, steps, lora, tmp_path):
    server, shared = serve(lora=lora), tmp_path / "shared"
    shared.mkdir()
    (shared / "notes.txt").write_text("mine")
    held = []

    def reward(outputs):
        held.append(len(list(shared.glob("*/*/*/*.safetensors"))))
        return runs.high_words(outputs)

    result = train(server, reward, lora=lora, eval_size=2, sampler_dir=str(shared), fast_paths=lora)
    assert [gap(step) < 1e-4 for step in steps] == [True] * 2
    assert (len(result.evaluations), len(server.loaded), set(held)) == (2, 3, {1})
    assert list(server.models) == ["base"]
    assert all(0 < each["time/sync"] < each["time/sample"] for each in result.metrics)
    assert [path.name for path in shared.iterdir()] == ["notes.txt"]


def test_the_gap_of_a_server_in_half_precision_is_weighed(serve, train, steps):
    train(serve(tiny.language_model("llama").bfloat16()), critic_warmup_steps=1, learning_rate=1e-5)
    # The first step leaves the policy as it is, and the server does not count as stale for that.
    assert len(steps) == 2
    for step in steps:
        ratios = (step.logprobs - step.sampler_logprobs).exp()
        assert gap(step) > 1e-3
        assert step.importance[step.mask].equal(ratios[step.mask])


def test_a_stale_server_is_caught_though_rounding_hides_the_gap(serve, train, steps):
    server = serve(tiny.language_model("llama").bfloat16())
    server.fault = lambda path, _: path == "/collective_rpc" and 200
    with pytest.raises(ServerError, match="weights are stale") as failure:
        train(server, learning_rate=1e-5)
    assert len(steps) == 1
    assert "All 1 finished iterations are saved" in failure.value.__notes__[0]


def test_another_base_model_stops_the_run_before_it_starts(serve, train, tmp_path):
    server = serve(tiny.language_model("llama", seed=1), lora=True)
    with pytest.raises(ServerError, match="does not have the policy's weights"):
        train(server, lora=True)
    assert not (tmp_path / "run").exists()
    assert train(server, lora=True, sampler_tolerance=50, iterations=1).metrics
    with pytest.raises(ServerError, match="another vocabulary"):
        train(serve(tiny.language_model("llama", vocab_size=999), lora=True), folder="b", lora=True)


def test_training_refuses_options_under_which_it_gets_no_log_probs(serve, train):
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        train(serve(), temperature=0.7)


def test_the_last_iteration_of_an_overlap_logs_that_it_did_not_sync(serve, train):
    lines = train(serve(lora=True), lora=True, overlap=True).metrics
    assert [line["time/sync"] > 0 for line in lines] == [True, False]


def test_overlap_samples_during_the_update_with_weights_one_step_old(serve, train, monkeypatch):
    server, steps, original = serve(lora=True), [], Stages.with_importance
    arrived, updating = threading.Semaphore(0), threading.Semaphore(0)

    def hold_the_second_batch(path, body):
        if body.get("max_tokens") == 3 and len(rewarded) == 1:
            arrived.release()
            assert updating.acquire(timeout=60)

    def with_importance(self, rollout):
        if not steps:
            assert all(arrived.acquire(timeout=60) for _ in range(4))
            updating.release(4)
        steps.append(original(self, rollout))
        return steps[-1]

    def reward(outputs):
        rewarded.append(threading.current_thread())
        return runs.high_words(outputs)

    server.fault, rewarded = hold_the_second_batch, []
    monkeypatch.setattr(Stages, "with_importance", with_importance)
    train(server, reward, overlap=True, lora=True, iterations=3, learning_rate=0.01)
    assert set(rewarded) == {threading.main_thread()}
    used = [body["model"] for _, body in server.calls if body.get("max_tokens") == 3]
    assert used == [server.loaded[version] for version in (0, 0, 1) for _ in range(4)]
    assert [gap(step) > 1e-2 for step in steps] == [False, True, True]
    last = steps[-1]
    ratios = (last.logprobs - last.sampler_logprobs).exp()[last.mask]
    assert last.importance[last.mask].equal(ratios.clamp(max=2))


@pytest.mark.usefixtures("without_pages")
def test_no_sync_falls_within_an_episode(serve, steps, tmp_path):
    server, threads = serve(tiny.language_model("llama", vocab_size=len(agents.WORDS))), set()

    class Game(agents.Game):
        def step(self, response):
            threads.add(threading.current_thread())
            return super().step(response)

    options = {"overlap": True, "eval_every": 1, "iterations": 2}
    options |= {"sampler_url": server.address, "max_new_tokens": 2, "fast_paths": False}
    options["eval_prompts"] = [{"prompt": "w9", "goal": 9}]
    agents.train(tmp_path, env=Game, **options)
    assert threads == {threading.main_thread()}
    assert gap(steps[0]) < 1e-4 < gap(steps[1])
    # The first weights are the reference's, and have drawn every turn of the second batch.
    step = steps[1]
    assert any(not all(each.trained) for each in step.trajectories)
    assert torch.allclose(step.sampler_logprobs[step.mask], step.ref_logprobs[step.mask], atol=1e-4)


def test_a_dead_server_costs_no_iteration_and_no_prompt(serve, train, tmp_path):
    server = serve()

    def die_in_the_third_batch(path, body):
        return sum(each.get("max_tokens") == 3 for _, each in server.calls) > 9 and "hang up"

    server.fault = die_in_the_third_batch
    with pytest.raises(ServerError, match="Check that it runs") as failure:
        train(server, overlap=True, iterations=4)
    assert "All 2 finished iterations are saved" in failure.value.__notes__[0]
    # As a run that was killed leaves it.
    (left := Path(server.loaded[0]).parent).mkdir(parents=True)
    train(serve(), resume=True, iterations=4)
    texts = runs.log(tmp_path / "run", "samples")
    assert [text["prompt"] for text in texts] == first_prompts(16)
    assert not left.parent.exists()


def test_a_run_that_a_callback_ends_leaves_its_next_batch_to_the_resumed_one(
    serve, train, tmp_path
):
    server, options = serve(), {"overlap": True, "iterations": 3, "checkpoint_every": 1}
    assert len(train(server, callbacks=[lambda _: True], **options).metrics) == 1
    train(server, resume=True, **options)
    assert [text["prompt"] for text in runs.log(tmp_path / "run", "samples")] == first_prompts(12)


def test_replaced_groups_take_their_own_prompts_and_no_sync(serve, train):
    options = {"samples_per_prompt": 2, "dynamic_sampling": True, "dynamic_sampling_rounds": 1}
    server, judged, syncs = serve(), [], []

    def reward(prompts):
        judged.extend(prompts[::2])
        syncs.append(len(server.loaded))
        return [0] * len(prompts)

    train(server, reward, overlap=True, **options)
    assert judged == first_prompts(8)
    assert syncs == [1] * 4


def test_a_password_is_sent_and_kept_nowhere(serve, model_folder, tmp_path, caplog):
    server, options = serve(), QUICK | {"iterations": 1, "checkpoint_every": 1}
    server.login = "Basic " + base64.b64encode(b"me:hunter2/@").decode()
    url = server.address.replace("//", "//me:hunter2%2F@@")
    with caplog.at_level(logging.DEBUG):
        runs.train(model_folder, tmp_path, sampler_url=url, **options)
    files = runs.contents(tmp_path)
    assert server.address.encode() in files[tmp_path / "settings.yaml"]
    assert not [path for path, content in files.items() if b"hunter2" in content]
    assert "hunter2" not in caplog.text + repr(RunSettings(sampler_url=url))
    with pytest.raises(ServerError, match="with its user and password"):
        runs.train(model_folder, tmp_path, resume=True, **options)


@pytest.mark.parametrize(
    "url",
    ["me:hunter2@host", "http://me:hunter2", "http://me:hunter2/x@host", "http://host?key=hunter2"],
)
def test_a_malformed_url_is_refused_without_being_shown(url):
    with pytest.raises(InputError, match="http://HOST:PORT") as failure:
        RunSettings(sampler_url=url)
    assert "hunter2" not in str(failure.value)


def test_overlap_needs_a_server():
    with pytest.raises(InputError, match="overlap has no effect without sampler_url"):
        RunSettings(overlap=True)
