"""`ppotune rate` without a browser. The tests take the worker's steps themselves."""

import json
import shutil
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import httpx
import pytest
import runs
import tiny
import torch
from accelerate.state import AcceleratorState
from datasets import load_dataset
from transformers import AutoModelForCausalLM

import ppotune
from ppotune import InputError, PPOWarning
from ppotune.cli.main import main
from ppotune.data.rows import Prompt
from ppotune.rating.ratings import Rating, RatingLog, Response
from ppotune.rating.server import serving
from ppotune.rating.settings import Flags, rating_settings
from ppotune.rating.start import opened

pytestmark = [
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
    pytest.mark.filterwarnings("ignore:KL is negative"),
]


@pytest.fixture
def start(model_folder):
    Path("prompts.txt").write_text("\n".join(runs.PROMPTS))
    usual = {"model": model_folder, "prompts": "prompts.txt", "max_new_tokens": 8}
    return lambda **flags: started(**usual | {"learning_rate": 1e-2} | flags)


@contextmanager
def started(output_dir="rated", **flags):
    AcceleratorState._reset_state(reset_partial_state=True)
    with opened(rating_settings(Flags(output_dir=output_dir, **flags))) as worker:
        yield worker


def settle(worker):
    while worker.work():
        pass
    return json.loads(worker.desk.view)


def rate(worker, *choices, stays=False):
    """As a quick rater does, who leaves the worker no time to save."""
    desk = worker.desk
    for choice in choices:
        while not desk.pair.is_ready:
            assert worker.work()
        own = choice(desk.pair) if callable(choice) else choice
        with desk.changing():
            desk.choose(desk.pair.number, own, stays)


def weights(worker):
    settle(worker)
    return tiny.weights(worker.learner._engine.model.pretrained_model)


def log_probs(worker, responses):
    settle(worker)
    model, found = worker.learner._engine.model.pretrained_model, []
    for each in responses:
        ids = torch.tensor(each.prompt_ids + each.ids)
        picked = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        found.append(picked[-len(each.ids) :].sum().item())
    return torch.tensor(found)


def test_what_each_choice_teaches_and_that_undo_takes_it_back(start):
    with start(learning_rate=1e-3) as worker:
        desk, first = worker.desk, weights(worker)
        responses = desk.pair.responses
        before = log_probs(worker, responses)
        for choice, signs in {
            "a": [1, -1],
            "b": [-1, 1],
            "tie": [0, 0],
            "neither": [-1, -1],
        }.items():
            rate(worker, choice)
            assert (log_probs(worker, responses) - before).sign().tolist() == signs
            desk.undo()
            assert weights(worker).equal(first)
            assert (desk.pair.responses, desk.pair.is_ready) == (responses, True)
            assert Path("rated/ratings.jsonl").read_text() == ""
        with pytest.raises(InputError, match="no rating to take back"):
            desk.undo()


def test_the_ratings_alone_decide_the_model(start):
    with start() as worker:
        rate(worker, "a", "tie", "b")
        worker.finish()
        rate(worker, "b", "a")
        worker.finish()
        worker.desk.undo()
        rate(worker, "neither", "a")
        # Left as a kill leaves it, with ratings that no checkpoint has.
        shutil.copytree("rated", "killed")
        expected, next_prompt = weights(worker), worker.desk.pair.prompt
    with started("killed") as worker:
        assert weights(worker).equal(expected)
        assert worker.desk.pair.prompt == next_prompt
        worker.finish()
    newest = sorted(Path("killed/rating_state").iterdir())
    assert (len(newest), newest[-1].name[0]) == (3, "6")
    (newest[-1] / "state.pt").write_text("damaged")
    with pytest.warns(PPOWarning, match="learned again"), started("killed") as worker:
        assert weights(worker).equal(expected)


def test_the_next_pair_comes_before_the_update_and_grows_in_steps(start):
    with start(max_new_tokens=20) as worker:
        settle(worker)
        rate(worker, "a")
        worker.work()
        assert (worker.desk.pair.is_ready, worker.learner.lag(worker.desk.taught.ratings)) == (
            True,
            1,
        )

        tuned = worker.tuned
        tuned.params = type(tuned.params)(do_sample=False, will_continue=True)
        steps = [each[0] for each in tuned.stream(worker.desk.pair.prompt, 1)]
        model, prompt = worker.learner._engine.model, torch.tensor([steps[0].prompt_ids])
        whole = model.generate(prompt, max_new_tokens=20, do_sample=False, eos_token_id=-1)
        assert [len(each.ids) for each in steps] == [6, 12, 18, 20]
        assert steps[-1].prompt_ids + steps[-1].ids == tuple(whole[0].tolist())

        worker.desk.try_again()
        worker.desk.stop()
        settle(worker)
        assert max(len(each.ids) for each in worker.desk.pair.responses) == 6


def test_a_taste_is_learned_and_the_folder_is_a_model(start, model_folder, capsys):
    def taste(pair):
        first, second = (sum(token >= 32 for token in each.ids) for each in pair.responses)
        return "tie" if first == second else "a" if first > second else "b"

    with start(system_prompt="w9") as worker:
        rate(worker, *[taste] * 40)
        worker.desk.set_mode(is_blind=True)
        taught = weights(worker)
        rate(worker, *[taste] * 20)
        tally, blind = settle(worker)["tally"], runs.log("rated", "blind")
        assert weights(worker).equal(taught)
        assert "tuned" not in json.dumps(settle(worker)["pair"])
        assert {each["tuned"] for each in blind} == {"a", "b"}
        assert tally["wins"] == sum(each["choice"] == each["tuned"] for each in blind)
        assert tally["decided"] + tally["ties"] == 20
        assert 0.5 < tally["interval"][0] < tally["wins"] / tally["decided"] <= tally["interval"][1]
        ids = torch.tensor([[1, 2, 3]])
        logits = worker.learner._engine.model(ids)[0]

    with started(blind=True) as worker:
        assert settle(worker)["tally"] == tally
        assert worker.desk.pair.prompt.content[0] == {"role": "system", "content": "w9"}
    main(["merge", "rated", "--output-dir", "merged"])
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(ids).logits, logits, atol=1e-3, rtol=0)

    def high(output_ids):
        return [sum(token >= 32 for token in ids) for ids in output_ids]

    assert ppotune.evaluate("rated", reward=high, baseline=model_folder)["difference_low"] > 0


def test_a_chat_goes_on_and_trl_reads_the_file(start, model_folder):
    from trl import RewardConfig, RewardTrainer

    with start(prompts=None) as worker:
        desk = worker.desk
        desk.say("w5")
        rate(worker, "b")
        desk.say("w6")
        desk.say("w7")
        rate(worker, "neither", "tie")
        with pytest.raises(InputError, match="no longer waiting"):
            desk.choose(1, "a")
    first, neither, tie = lines = runs.log("rated", "ratings")
    texts = [each["text"] for each in first["responses"]]
    assert [first[side][0]["content"] for side in ("rejected", "chosen")] == texts
    assert tie["prompt"] == [*first["prompt"], *first["chosen"], {"role": "user", "content": "w7"}]
    assert (neither["prompt"], tie["chosen"]) == (tie["prompt"], tie["rejected"])
    with started() as worker:
        assert [turn["text"] for turn in settle(worker)["chat"]] == [
            turn["content"] for turn in tie["prompt"] + tie["chosen"]
        ]

    pairs = load_dataset("json", data_files="rated/ratings.jsonl", split="train", cache_dir="cache")
    options = RewardConfig("work", bf16=False, max_steps=1, report_to="none", save_strategy="no")
    trainer = RewardTrainer(model_folder, options, train_dataset=pairs)
    assert trainer.train().training_loss > 0
    for row, line in zip(trainer.train_dataset, lines, strict=True):
        assert (row["chosen_ids"] != row["rejected_ids"]) == (line is first)


@pytest.mark.parametrize("kind", ["plain text and all weights", "encoder-decoder"])
def test_other_kinds_of_model(kind, start):
    flags = {"chat": False, "lora": False}
    if kind == "encoder-decoder":
        flags = {"model": tiny.saved(tiny.seq2seq_model(), "t5", chat_template=None)}
    with start(**flags) as worker:
        before = weights(worker)
        rate(worker, "a", stays=True)
        worker.desk.say(" w9")
        (line,) = runs.log("rated", "ratings")
        assert worker.desk.pair.prompt == Prompt(f"w1 w2{line['chosen']} w9", {})
        assert not weights(worker).equal(before)
        worker.desk.set_mode(is_blind=True)
        rate(worker, "a")
        assert settle(worker)["tally"]["decided"] == 1


def test_blind_mode_opens_the_result_of_a_run_and_changes_none_of_it(model_folder):
    chats = [[{"role": "user", "content": prompt}] for prompt in runs.PROMPTS]
    settings = {"iterations": 1, "learning_rate": 0.5, "mini_batch_size": 4}
    runs.train(model_folder, "run", prompts=chats, **settings)
    before = runs.contents("run")
    for flags in (
        {"output_dir": None, "model": "run"},
        {"output_dir": "run", "model": model_folder},
    ):
        settings = rating_settings(Flags(blind=True, **flags))
        assert (settings.run.model, settings.original["model"]) == ("run", model_folder)
    with started("run", blind=True) as worker:
        desk, sides = worker.desk, (worker.tuned, worker.original())
        for side in sides:
            side.params = type(side.params)(do_sample=False)
        desk.say("w5")
        rate(worker, lambda pair: pair.tuned)
        assert settle(worker)["note"] == "You chose the tuned model."
        with pytest.raises(InputError, match="only compares"):
            desk.set_mode(is_blind=False)
    (line,) = runs.log("run", "blind")
    for name, response in zip(
        ("run", model_folder), line["responses"][:: 1 if line["tuned"] == "a" else -1], strict=True
    ):
        model, prompt = (
            AutoModelForCausalLM.from_pretrained(name),
            torch.tensor([[2, 5, tiny.EOS, 3]]),
        )
        assert (
            model.generate(prompt, max_new_tokens=5, eos_token_id=-1)[0, 4:].tolist()
            == response["ids"]
        )
    assert line["responses"][0] != line["responses"][1]
    assert runs.contents("run").items() > before.items()


def test_only_our_own_page_is_answered(start):
    with start() as worker, socket.create_server(("127.0.0.1", 0)) as listener:
        settle(worker)
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        choice = {"number": 1, "choice": "a"}
        with serving(worker.desk, listener), httpx.Client(base_url=f"http://{host}") as client:
            for headers in (
                *({"Origin": x} for x in ("http://elsewhere.test", "null", "http://127.0.0.1:1")),
                {"Host": "elsewhere.test", "Origin": "http://elsewhere.test"},
                {"Host": "localhost.elsewhere.test"},
                {"Sec-Fetch-Site": "same-site"},
            ):
                assert client.post("/choose", json=choice, headers=headers).status_code == 403
                assert client.get("/events", headers=headers).status_code == 403
            for wrong in ([], {}, choice | {"choice": "c"}):
                assert client.post("/choose", json=wrong).status_code == 400
            assert "is empty" in client.post("/say", json={"text": " "}).text
            assert client.get("/choose").status_code == 405
            assert "frame-ancestors 'none'" in client.get("/").headers["Content-Security-Policy"]
            assert not worker.desk.taught.ratings
            own = {"Origin": f"http://{host}"}
            codes = [client.post("/choose", json=choice, headers=own).status_code for _ in "12"]
            assert codes == [204, 409]
        assert len(runs.log("rated", "ratings")) == 1


def test_a_file_that_was_cut_short_or_edited():
    path, pair = Path("ratings.jsonl"), (Response("a\u2028\n"), Response("é"))
    first, second = (Rating("p", choice, pair, 1.0, True, 0) for choice in "ab")
    for content in (first.line() + second.line()[:40], first.line()[:-1], first.line() + b"\n"):
        path.write_bytes(content)
        log = RatingLog(path)
        log.add(second)
        assert path.read_bytes() == first.line() + second.line()
        assert (log.pop(), RatingLog(path).ratings) == (second, [first])
    for content in (b"{\n" + first.line(), b'{"prompt": "p", "chosen": "a"}', b"my notes"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="line 1: this is no rating"):
            RatingLog(path)


def test_a_folder_keeps_its_model_and_has_one_writer(start):
    with start(), pytest.raises(InputError, match="Another run is writing"), start():
        pass
    for name, value in {"model": "other", "lora_rank": 4, "lora": False}.items():
        with pytest.raises(InputError, match=f"were made with {name}="):
            rating_settings(Flags(output_dir="rated", **{name: value}))
    with started(learning_rate=0.5) as worker:
        assert worker.learner._engine.learning_rate == 0.5


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--model m", "--output-dir is missing"),
        ("--output-dir new", "--model is missing"),
        ("--model m --output-dir theirs", "already holds a run, a model or other ratings"),
        ("--model m --output-dir new --baseline b", "no effect without --blind"),
        ("--model m --output-dir new --prompt-column q", "no effect without --prompts"),
        ("--model m --output-dir new --blind", "Give that as --baseline"),
        ("--model m --output-dir new --blind --learning-rate 1", "no effect with --blind"),
        ("--model m --output-dir new --max-new-tokens 0", "max_new_tokens must"),
        ("--model m --output-dir new --chat-template-kwargs {", "is no JSON"),
        ("--model m --output-dir new --port {port}", "Give another --port"),
    ],
)
def test_mistakes(flags, error, capsys):
    Path("theirs").mkdir()
    Path("theirs/ratings.jsonl").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit):
        main(["rate", *flags.replace("{port}", str(taken.getsockname()[1])).split()])
    assert error in capsys.readouterr().err
    assert not Path("new").exists()


def test_a_missing_extra_gives_its_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SystemExit):
        main(["rate", "--model", "m", "--output-dir", "new"])
    assert "ppotune[rate]" in capsys.readouterr().err


def test_a_deleted_rating_is_forgotten_although_the_next_has_the_same_responses(start):
    def line(prompt):
        pair = Response("w5", True, prompt, (5,)), Response("w6", True, prompt, (6,))
        return Rating("p", "a", pair, 1.0, False, 1).line()

    def trained_on(folder, lines):
        Path(folder, "ratings.jsonl").write_bytes(lines)
        with started(folder) as worker:
            worker.finish()
            return weights(worker)

    with start():
        shutil.copytree("rated", "fresh")
    trained_on("rated", line((1, 2)))
    assert trained_on("rated", line((3, 4))).equal(trained_on("fresh", line((3, 4))))


def test_a_model_that_could_not_be_saved_is_saved_on_stopping(start, monkeypatch):
    with start() as worker:
        rate(worker, "a")
        with monkeypatch.context() as patch:
            full = Mock(side_effect=OSError("No space left"))
            patch.setattr(worker.learner._engine.model, "save_pretrained", full)
            assert settle(worker)["error"] == "No space left"
        worker.finish()
    assert Path("rated/adapter_model.safetensors").is_file()


def test_a_typed_backslash_and_n_is_a_line_break(monkeypatch):
    Path("prompts.txt").write_text("w1")
    monkeypatch.setattr("ppotune.rating.start.serve", serve := Mock())
    flags = r"--system-prompt One.\nTwo. --prompt-template {q}\nA: --prompts prompts.txt --port 0"
    main(["rate", "--model", "m", "--output-dir", "new", *flags.split()])
    run = serve.call_args.args[0].run
    assert (run.system_prompt, run.prompt_template) == ("One.\nTwo.", "{q}\nA:")
