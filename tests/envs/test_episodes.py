"""Tools and environments in a run."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from itertools import compress
from pathlib import Path

import agents
import pytest
import runs
import tiny
import torch
from agents import IDS, Game, add, call

import ppotune
from ppotune.errors import InputError
from ppotune.training.engine import Engine
from ppotune.training.sampler import PolicySampler

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts", "in_tmp_path"),
]
TEMPLATES = {"plain": agents.PLAIN, "thinking": agents.THINKING}


def length(outputs):
    return [len(output) for output in outputs]


@pytest.fixture
def seen(monkeypatch):
    """What the engine samples and what it is given to train on."""
    record = {"turns": [], "will_continue": []}
    sample, step = PolicySampler.sample, Engine.step

    def sampling(self, requests, params):
        turns = sample(self, requests, params)
        record["turns"] += turns
        record["will_continue"].append(params.will_continue)
        return turns

    def training(self, trajectories, scores, groups):
        record.update(trajectories=trajectories, scores=scores)
        return step(self, trajectories, scores, groups)

    monkeypatch.setattr(PolicySampler, "sample", sampling)
    monkeypatch.setattr(Engine, "step", training)
    return record


@pytest.fixture
def script(monkeypatch):
    """Makes the model say these turns, each a list of words, in every episode."""

    def install(*turns):
        sample = PolicySampler.sample

        def scripted(self, requests, params):
            def said(each):
                words = turns[each.prompt.count(IDS["<assistant>"]) - 1]
                ids, reason = tuple(map(IDS.get, words)), "stop" if "<eos>" in words else "length"
                each = replace(each.without_states(), logprobs=None)
                return replace(each, response=ids, finish_reason=reason)

            return list(map(said, sample(self, requests, params)))

        monkeypatch.setattr(PolicySampler, "sample", scripted)

    return install


def messages():
    return [record["messages"] for record in runs.log("run", "samples")]


@pytest.mark.parametrize("kind", [{"env": Game}, {"tools": [add]}], ids=["env", "tools"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_ids_are_the_sampled_ones_and_only_they_are_trained(template, kind, seen):
    sizes = {"batch_size": 16, "mini_batch_size": 16, "max_new_tokens": 12}
    agents.train("run", length, TEMPLATES[template], **kind | sizes)
    tokenizer, joined = agents.tokenizer(), 0
    for episode in seen["trajectories"]:
        ids, start = episode.prompt + episode.response, len(episode.prompt)
        turns = [
            turn
            for turn in seen["turns"][2:]
            if (turn.prompt + turn.response) == ids[: len(turn.prompt) + len(turn.response)]
        ]
        sampled = {len(t.prompt) + i - start: p for t in turns for i, p in enumerate(t.logprobs)}
        assert list(compress(range(len(ids)), episode.trained)) == sorted(sampled)
        assert episode.logprobs[sorted(sampled)].tolist() == pytest.approx(
            [sampled[place].item() for place in sorted(sampled)]
        )
        assert (~episode.logprobs.isnan()).tolist() == list(episode.trained)
        assert episode.trained[-1]
        assert episode.policy_version == 0
        if len(turns) > 1:
            assert (episode.values, episode.trunk) == (None, None)
            joined += tuple(tokenizer.encode(tokenizer.decode(ids))) != ids
    assert joined, "No episode had several turns and ids that its text would not give."
    assert seen["will_continue"][2:4] == [True, True]
    assert not any(seen["will_continue"][4:])


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_update_is_the_policy_gradient_of_the_sampled_tokens(template, seen):
    options = {"advantage_estimator": "rloo", "init_kl_coef": 0.0, "mini_batch_size": 4}
    options |= {"optimizer": "sgd", "use_score_scaling": False, "use_score_norm": False}
    result = agents.train("run", None, TEMPLATES[template], env=Game, tools=[add], **options)
    model = tiny.language_model("llama", vocab_size=len(agents.WORDS))
    totals = torch.tensor([sum(each) for each in seen["scores"]])
    for each, advantage in zip(seen["trajectories"], totals - totals.mean(), strict=True):
        ids = torch.tensor(each.prompt + each.response)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        (advantage * logprobs[len(each.prompt) - 1 :][torch.tensor(each.trained)].sum()).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters()])
    found = tiny.weights(result.model.pretrained_model) - tiny.weights(model)
    assert not all(all(each.trained) for each in seen["trajectories"])
    assert tiny.relative_error(found / found.norm(), expected / expected.norm()) < 5e-3


@pytest.mark.parametrize("is_async", [False, True])
def test_a_turns_reward_lands_on_its_last_token(is_async, script, seen):
    class Twice:
        def reset(self, **row):
            assert row.keys() == {"prompt", "goal"}
            self.heard = []
            return " w19"

        def step(self, response):
            self.heard.append(response.strip())
            return "w10 <eos>", len(self.heard), len(self.heard) == 3

        def get_reward(self):
            return 10 * (self.heard == ["w11", "w12 w13", "w14"])

    class Awaited(Twice):
        async def step(self, response):
            return super().step(response)

    script(["w11", "<eos>"], ["w12", "w13"], ["w14", "<eos>"])
    result = agents.train("run", env=Awaited if is_async else Twice)
    episode, decode = seen["trajectories"][0], agents.tokenizer().decode
    assert decode(episode.prompt).endswith("w19 <eos> w9 <assistant>")
    # The observation's spelling of <eos> is an unknown word, w1. The cut-off turn is closed.
    between = "w9 <user> w10 w1 <eos> w9 <assistant>"
    assert decode(episode.response) == f"w11 <eos> {between} w12 w13 <eos> {between} w14 <eos>"
    assert seen["scores"][0] == [0, 1, *[0] * 7, 0, 2, *[0] * 8, 0, 13]
    assert [m["role"] for m in messages()[0]] == ["assistant", "user"] * 2 + ["assistant"]
    assert (result.metrics[0]["episode/turns"], result.metrics[0]["reply_tokens"]) == (3, 6)


def test_without_a_chat_template_observations_follow_as_they_are(seen):
    agents.train("run", template=None, env=Game)
    episode = max(seen["trajectories"], key=lambda each: each.trained.count(False))
    observed = list(compress(episode.response, (not flag for flag in episode.trained)))
    assert observed[:2] == [IDS["w10"], IDS["w11"]]


def test_trls_kind_of_environment(script):
    class Counter:
        def reset(self, goal, **_):
            self.count, self.thread = 0, threading.current_thread()

        def act(self) -> int:
            """Count."""
            assert threading.current_thread() is self.thread
            self.count += 1
            return self.count

        def get_reward(self):
            return self.count

    script([call("act"), call("act"), "<eos>"], [call("add", '{"a":1,"b":9}')], ["w9", "<eos>"])
    result = agents.train("run", environment_factory=Counter, tools=[add])
    results = [(m["name"], m["content"]) for m in messages()[-1] if m["role"] == "tool"]
    assert results == [("act", "1"), ("act", "2"), ("add", "w10")]
    assert messages()[0][3]["tool_calls"][0]["function"]["arguments"] == {"a": 1, "b": 9}
    metrics = result.metrics[0]
    assert (metrics["reward/Counter"], metrics["episode/tool_calls"]) == (2, 3)
    assert metrics["unfinished"] == 0


def test_a_call_is_not_made_while_the_model_thinks(script):
    script([call("act"), "</think>", call("add", '{"a":1,"b":9}'), "<eos>"], ["w9", "<eos>"])
    agents.train("run", length, agents.THINKING, tools=[add])
    assert [message.get("name") for message in messages()[0]] == [None, "add", None]
    assert messages()[0][0]["reasoning_content"] == call("act")


def tool(body):
    def act():
        """Act."""
        return body()

    return act


@pytest.mark.parametrize(
    ("is_method", "word", "body", "expected"),
    [
        (False, call("act"), lambda: 1 / 0, "{'error': 'division by zero'}"),
        (True, call("act"), sys.exit, "SystemExit"),
        (False, call("act"), lambda: time.sleep(30), "tool_timeout of 0.3 seconds"),
        (True, call("act"), lambda: time.sleep(30), "tool_timeout of 0.3 seconds"),
        (True, call("act"), lambda: asyncio.sleep(30), "tool_timeout of 0.3 seconds"),
        (False, call("act"), lambda: "\ud800" + "x" * 10**7, "?" + "x" * 76 + "..."),
        (False, call("absent"), None, "Tool absent not found."),
        (False, "<tool_call>{broken</tool_call>", None, "malformed"),
    ],
    ids=["raises", "exits", "hangs", "method hangs", "async", "megabytes", "unknown", "malformed"],
)
def test_a_tools_trouble_goes_back_to_the_model(word, body, expected, is_method, script):
    class Owner:
        def reset(self):
            pass

        def act(self):
            """Act."""
            return body()

    script([word, "<eos>"], ["w9", "<eos>"])
    kind = {"environment_factory": Owner} if is_method else {"tools": [tool(body)]}
    limits = {"tool_timeout": 0.3, "max_observation_chars": 80, "batch_size": 2}
    result = agents.train("run", length, **kind | limits)
    assert all(expected in each[1]["content"] and len(each) == 3 for each in messages())
    assert result.metrics[0]["episode/tool_errors"] == ("..." not in expected)


@pytest.mark.parametrize("barrier", [threading.Barrier, asyncio.Barrier])
def test_slow_tools_are_awaited_together_in_a_notebook_too(barrier, script):
    script([call("act"), "<eos>"], ["w9", "<eos>"])

    async def cell():
        agents.train("run", length, tools=[tool(barrier(4).wait)], tool_timeout=10)

    asyncio.run(cell())
    assert sorted(each[1]["content"] for each in messages()) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("limit", "turns"), [({"max_turns": 2}, 2), ({"max_episode_tokens": 15}, 1)], ids=str
)
def test_an_episode_that_meets_a_limit_is_unfinished(limit, turns, script, seen):
    script(*[[call("act"), "<eos>"]] * 3)
    metrics = agents.train("run", length, tools=[tool(lambda: "w9 w9")], **limit).metrics[0]
    assert (metrics["episode/turns"], metrics["unfinished"]) == (turns, 1)
    assert messages()[0][-1]["role"] == "assistant"
    assert seen["trajectories"][0].finish_reason == "length"


def test_a_turn_is_shortened_to_fit_the_episode(seen):
    never_stop = {"generation_kwargs": {"eos_token_id": -1}}
    agents.train("run", env=Game, max_episode_tokens=21, batch_size=8, **never_stop)
    assert max(len(each.prompt + each.response) for each in seen["trajectories"]) == 21


def untyped(a):
    """Without types."""


def environment(**methods):
    return type("Mine", (), {"reset": Game.reset, "step": Game.step} | methods)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tools": [untyped]}, "tool untyped .* missing a type hint"),
        ({"tools": [lambda: 0]}, "no docstring"),
        ({"tools": [add, add]}, "Two tools have the name add"),
        ({"tools": [{"name": "add"}]}, "A tool is a function, not this dict"),
        ({"env": Game()}, "env is a class"),
        ({"env": Game, "environment_factory": Game}, "exclude each other"),
        ({"env": environment(step=None)}, "Mine.step .* no such method"),
        ({"env": environment(step=lambda self: 0)}, "Mine.step .* takes the response"),
        ({"env": environment(reset=lambda self, level: 0)}, "Mine.reset .*level.* prompt, goal"),
        ({"env": environment(get_reward=lambda self, x: 0)}, "Mine.get_reward"),
        ({"env": environment(__init__=lambda self, x: None)}, "Making the environment Mine"),
        ({"environment_factory": Game}, "tool Game.step"),
        ({"max_turns": 2}, "max_turns has no effect without"),
        ({"tools": [add], "reward": None}, "A reward is missing"),
        ({"tools": [add], "template": None}, "Tools need a chat template"),
        (
            {"tools": [add], "template": agents.PLAIN.replace("in tools", "in none")},
            "does not show the tool add",
        ),
        ({"tools": [add], "template": "add " + tiny.CHAT_TEMPLATE}, "drops tool calls"),
        ({"tools": [add], "template": agents.PLAIN.replace("l_call>", ">")}, "cannot be read"),
    ],
)
@pytest.mark.filterwarnings("ignore:The chat template has no place")
def test_bad_input_is_refused_before_a_model_loads(given, message):
    given = {"reward": length, "template": agents.PLAIN} | given
    tokenizer, rows = agents.tokenizer(given.pop("template")), [{"prompt": "w9", "goal": 9}]
    with pytest.raises(InputError, match=message):
        ppotune.train("./absent", rows, output_dir="run", tokenizer=tokenizer, eval_size=0, **given)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"step": lambda self, response: 1 / 0}, r"Mine.step raised ZeroDivisionError .* line \d"),
        ({"step": lambda self, response: "w9"}, r"Return \(observation, reward, done\)"),
        ({"step": lambda self, response: ("", float("nan"), True)}, "from Mine.step is nan"),
        ({"reset": lambda self: ("w9", {})}, "Mine.reset returned"),
    ],
)
def test_an_environments_own_fault_stops_the_run(methods, message):
    with pytest.raises(InputError, match=message):
        agents.train("run", env=environment(**methods))


RESUMABLE = {
    "env": f"{agents.__file__}:Game",
    "tools": [f"{agents.__file__}:add"],
    "iterations": 4,
    "checkpoint_every": 2,
    "eval_prompts": [{"prompt": "w9", "goal": 10}],
}
KILLED = """
import os, signal, agents, test_episodes
from ppotune.run.report import page
from ppotune.training.sampler import PolicySampler

page.CHARTS, sample = {}, PolicySampler.sample
def dying(self, requests, params):
    if self.models.version >= 3 and requests[0].prompt.count(agents.IDS["<assistant>"]) > 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample(self, requests, params)
PolicySampler.sample = dying
agents.train("killed", **test_episodes.RESUMABLE)
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="only a CPU gives identical bits")
def test_a_run_that_is_killed_between_turns_resumes_to_the_same_weights():
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    variables = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    child = subprocess.run([sys.executable, "-c", KILLED], env=variables, timeout=300)
    assert child.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match=r"had the tools and the environment \['Game', 'add'\]"):
        agents.train("killed", resume=True, **RESUMABLE | {"tools": []})
    # The saved settings name the environment and the tool.
    unnamed = {name: value for name, value in RESUMABLE.items() if name not in ("env", "tools")}
    agents.train("killed", resume=True, **unnamed)
    agents.train("whole", **RESUMABLE)
    runs.assert_same_run("whole", "killed")
    assert runs.log("whole", "evaluations")[-1]["episode/turns"] >= 1
