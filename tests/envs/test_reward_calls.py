"""How rewards are called: TRL's arguments, None, async, retries and time limits."""

import asyncio
import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tiny

from ppotune import InputError, PPOWarning
from ppotune.data.rows import RowReader
from ppotune.rewards.combined import Reward, RewardConfig
from ppotune.rewards.context import RewardContext
from ppotune.rollouts import Rollout, scores_by_reward
from ppotune.run.records import reward_metrics
from ppotune.run.settings import RunSettings
from ppotune.types import Trajectory

CHAT = [{"role": "user", "content": "w7"}]


def batch_of(responses, rows=None, ids=(8, 9, 8, 9), **episode):
    prompts = map(RowReader(), rows or [CHAT] * len(responses))
    return [
        Rollout(prompt, Trajectory((7,), ids), "w7", response, True, False, **episode)
        for prompt, response in zip(prompts, responses, strict=True)
    ]


def judged(rewards, batch=None, **settings):
    """The rollouts with their scores."""
    batch = batch or batch_of([" w8", " w9"])
    context = RewardContext(
        tokenizer=tiny.tokenizer(extra_special_tokens=["w5"]),
        columns=set(batch[0].row.columns),
        present_columns=set(batch[0].row.columns),
        stop_sequences=(),
        is_training=True,
        global_step=3,
        max_steps=10,
    )
    reward = Reward.build(rewards, RewardConfig.of(RunSettings(**settings)), context.columns)
    scores = reward(batch, context)
    return [replace(each, score=score) for each, score in zip(batch, scores, strict=True)]


def totals(*arguments, **settings):
    return [each.reward for each in judged(*arguments, **settings)]


def arguments_for(batch, **settings):
    seen = {}

    def reward(completions, **others):
        seen.update(others, completions=completions)
        return [0] * len(completions)

    judged(reward, batch, **settings)
    return seen


def test_trls_own_rewards_score_as_they_do_when_called_directly():
    pytest.importorskip("math_verify")
    trl = pytest.importorskip("trl.rewards")
    responses = [r"<think>a</think>\boxed{\frac{2}{4}}", r"\boxed{3}", r"<think>b</think>\boxed{1}"]
    solutions = [r"$\frac{1}{2}$", "$4$", ""]
    batch = batch_of(responses, [{"prompt": CHAT, "solution": each} for each in solutions])
    rewards = {
        "accuracy": trl.accuracy_reward,
        "reasoning": trl.reasoning_accuracy_reward,
        "format": trl.think_format_reward,
        "cosine": trl.get_cosine_scaled_reward(max_len=8),
        "repetition": trl.get_repetition_penalty_reward(ngram_size=2),
        "overlong": trl.get_soft_overlong_punishment(max_completion_len=5, soft_punish_cache=2),
    }
    direct = {
        "completions": [[{"role": "assistant", "content": each}] for each in responses],
        "completion_ids": [[8, 9, 8, 9]] * 3,
        "solution": solutions,
    }
    # The limit passes while the grader's process starts, which must not shift the later grades.
    with pytest.raises(InputError, match="TimeoutError"):
        judged(trl.accuracy_reward, batch, reward_timeout=0.03, reward_retries=0)
    scored = judged(rewards, batch)
    by_reward, extras = scores_by_reward(scored), scored[2].score.extras
    for name, reward in rewards.items():
        assert [None if math.isnan(x) else x for x in by_reward[name]] == reward(**direct)
    assert by_reward["accuracy"] == pytest.approx([1, 0, math.nan], nan_ok=True)
    assert scored[2].reward == pytest.approx(1 - 1 / 3 - 0.5)
    assert extras["gold_parsed"] == extras["reasoning/gold_parsed"]


def test_a_function_for_trl_gets_trls_arguments():
    seen = arguments_for(batch_of([" w8"], [{"prompt": CHAT, "outputs": 4}]))
    state, _, _ = map(seen.pop, ("trainer_state", "log_metric", "log_extra"))
    assert (state.global_step, state.max_steps) == (3, 10)
    assert seen == {
        "prompts": [CHAT],
        "completions": [[{"role": "assistant", "content": " w8"}]],
        "completion_ids": [[8, 9, 8, 9]],
        "outputs": [4],
    }
    seen = arguments_for(batch_of([" w8"], ["w6  w7"]))
    assert (seen["prompts"], seen["completions"]) == (["w6  w7"], [" w8"])


def test_an_episode_gives_its_messages_and_its_environment():
    messages, world = [{"role": "assistant", "content": "a"}, {"role": "tool", "content": "b"}], []
    batch = batch_of(["a"], messages=messages, environment=world)
    seen = arguments_for(batch)
    assert seen["completions"] == [messages]
    assert seen["environments"][0] is world
    assert totals(lambda environments: [environments[0] is world], batch) == [1]


def test_a_completion_keeps_its_tags_but_not_its_end():
    seen = arguments_for(batch_of([" w8"], ids=(5, 8, tiny.EOS)), keep_special_tokens=True)
    assert seen["completions"][0][0]["content"].split() == ["w5", "w8"]


@pytest.mark.parametrize("name", ["completions", "completion_ids"])
def test_a_column_of_one_of_trls_names_keeps_its_meaning(name):
    rewards = {
        "completions": lambda completions, prompts, **_: [completions[0] * (prompts == ["w7"])],
        "completion_ids": lambda completion_ids, **rest: [completion_ids[0] * ("outputs" in rest)],
    }
    assert totals(rewards[name], batch_of(["a"], [{"prompt": CHAT, name: 5}])) == [5]


def test_a_reward_cannot_change_the_messages_that_another_gets():
    def appending(prompts, completions):
        prompts[0].extend(completions[0])
        return [len(prompts[0])]

    assert totals([appending, appending], batch_of(["a"])) == [4]


def test_rewards_of_one_name_are_all_counted():
    def one():
        return [1, 1]

    def one_3():
        return [1, 1]

    assert totals([one_3, one, one]) == [3, 3]


def test_none_adds_nothing_and_ranks_join_their_logs():
    def logging(outputs, log_metric, log_extra):
        log_metric("size", len(outputs))
        log_extra("text", outputs)
        return [None, 2, None]

    rewards = [(logging, 0.5), lambda outputs: [3, None, None]]
    first, second = (judged(rewards, batch_of(list(texts))) for texts in ("abc", "def"))
    both = first + second
    assert [each.reward for each in both] == pytest.approx([3, 1, math.nan] * 2, nan_ok=True)
    assert [reward_metrics(both)[name] for name in ("unscored", "metrics/size")] == [2, 3]
    assert [each.score.extras for each in both] == [{"text": text} for text in "abcdef"]
    with pytest.warns(PPOWarning, match="log_extra 1 values of text for 2"):
        judged(lambda log_extra: log_extra("text", [1]) or [0, 0])


def test_async_rewards_run_at_once_on_one_loop_even_inside_another():
    meeting, loops = asyncio.Barrier(2), set()

    async def meets(completions, **_):
        loops.add(asyncio.get_running_loop())
        await meeting.wait()
        return [1, 2]

    class Judge:
        async def __call__(self, outputs):
            return await meets(outputs)

    def plain(outputs):
        return [threading.current_thread() is threading.main_thread()] * 2

    async def cell():
        return totals([meets, plain, Judge()], reward_timeout=30, reward_retries=0)

    assert asyncio.run(cell()) == asyncio.run(cell()) == [3, 5]
    assert len(loops) == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_only_the_failed_reward_is_repeated_and_with_its_whole_batch(is_async, monkeypatch):
    calls, pauses = [], []
    monkeypatch.setattr("ppotune.user_code.retries._SECONDS_BEFORE_RETRIES", (1, 4))
    monkeypatch.setattr(time, "sleep", pauses.append)

    def flaky(outputs, log_metric):
        calls.append(len(outputs))
        log_metric("calls", calls.count(2))
        if calls.count(2) < 4:
            raise ConnectionError("503")
        return [1, 1]

    async def awaited(outputs, log_metric):
        return flaky(outputs, log_metric)

    rewards = [awaited if is_async else flaky, lambda: calls.append("sound") or [1, 1]]
    metrics = reward_metrics(judged(rewards, reward_retries=3))
    assert (metrics["reward"], metrics["metrics/calls"], pauses) == (2, 4, [1, 4, 4])
    calls.clear()
    with pytest.raises(
        InputError, match=r"ConnectionError \(503\).*batch of 2.*last of 3 attempts"
    ):
        judged(rewards)
    assert sorted(map(str, calls)) == ["2", "2", "2", "sound"]


def hangs(outputs):
    signal.alarm(0)
    try:
        time.sleep(60)
    except Exception:
        return [0, 0]


async def hangs_awaiting(outputs):
    await asyncio.sleep(60)


@pytest.mark.parametrize("reward", [hangs, hangs_awaiting])
def test_a_reward_that_hangs_is_stopped_and_tried_again(reward):
    with pytest.raises(InputError, match=r"TimeoutError.*reward_timeout=0.05.*last of 2"):
        judged(reward, reward_timeout=0.05, reward_retries=1)
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


def test_a_limit_that_cannot_be_kept_is_reported():
    with ThreadPoolExecutor(1) as pool, pytest.warns(PPOWarning, match="main thread"):
        assert pool.submit(totals, lambda: [1, 2], reward_timeout=9).result() == [1, 2]


def test_a_wrong_signature_is_refused_before_a_classifier_loads(tmp_path):
    with pytest.raises(InputError, match="needs an argument solution"):
        judged(lambda completions, solution: [], reward_model=str(tmp_path / "absent"))
