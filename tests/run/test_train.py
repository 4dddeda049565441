import gc
import math
import random
import re
import weakref

import pytest
import runs
import tiny
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppotune
from ppotune.errors import InputError
from ppotune.training.engine import Engine

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]


@pytest.mark.parametrize("settings", [{}, {"lora": True}, {"num_layers_unfrozen": 1}], ids=str)
def test_a_run_learns_and_its_folder_opens(settings, model_folder, tmp_path):
    quick = {"iterations": 12, "batch_size": 16, "mini_batch_size": 8, "learning_rate": 1e-2}
    result = runs.train(
        model_folder, tmp_path, eval_size=12, init_kl_coef=0.01, **quick, **settings
    )
    assert [record["iteration"] for record in runs.log(tmp_path)] == list(range(1, 13))
    assert [record["iteration"] for record in result.evaluations] == [0, 10, 12]
    assert result.evaluations[-1]["reward"] > result.evaluations[0]["reward"] + 1
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([[1, 2, 3]])).logits
    assert logits.flatten().allclose(tiny.outputs(result.model)[:-3], atol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path).eos_token == "<eos>"
    texts = runs.log(tmp_path, "samples")
    seen, held_out = ({t["prompt"] for t in texts if t["stage"] == s} for s in ("train", "eval"))
    assert (len(seen), len(held_out), seen & held_out) == (18, 12, set())


def test_an_encoder_decoder_model_and_a_loaded_one(tmp_path):
    folder = tiny.saved(tiny.seq2seq_model(), tmp_path / "t5")
    assert runs.train(folder, tmp_path / "a", lora=True).model.is_encoder_decoder
    result = runs.train(tiny.language_model(), tmp_path / "b", tokenizer=tiny.tokenizer())
    assert len(result.metrics) == 4


def test_the_reward_gets_what_its_signature_takes(model_folder, tmp_path):
    calls = []

    def everything(**arguments):
        calls.append(arguments)
        return torch.zeros(len(arguments["samples"]))

    rows = [
        {"prompt": f"w{i}", "number": i} | ({"rare": [i]} if i == 5 else {}) for i in range(1, 9)
    ]
    rewards = [everything, lambda number, outputs: number]
    stops = {"generation_kwargs": {"eos_token_id": list(range(20))}, "batch_size": 8}
    runs.train(model_folder, tmp_path, rewards, rows, eval_prompts=rows, iterations=1, **stops)
    evaluation, training, _ = calls
    assert set(training) == {
        "samples",
        "prompts",
        "outputs",
        "output_ids",
        "finished",
        "tokenizer",
        "number",
        "rare",
    }
    assert training["prompts"] == [f"w{i}" for i in training["number"]]
    assert training["rare"] == [[5] if i == 5 else None for i in training["number"]]
    assert training["samples"] == list(map(str.__add__, training["prompts"], training["outputs"]))
    ended = [ids[-1] < 20 for ids in training["output_ids"]]
    assert any(ended)
    assert training["finished"] == ended
    assert not any("<eos>" in output for output in training["outputs"] + evaluation["outputs"])


def test_training_uses_the_sampled_ids_and_stops_at_stop_sequences(
    model_folder, tmp_path, monkeypatch
):
    judged, trained, step = [], [], Engine.step

    def reward(outputs, output_ids, finished):
        assert all(finished)
        judged.extend(zip(outputs, output_ids, strict=True))
        return list(map(len, outputs))

    def spy(engine, trajectories, *rest, **options):
        trained.extend(list(each.response) for each in trajectories)
        return step(engine, trajectories, *rest, **options)

    monkeypatch.setattr(Engine, "step", spy)
    runs.train(
        model_folder, tmp_path, reward, stop_sequences=["w4"], max_new_tokens=60, eval_size=0
    )
    assert trained == [ids for _, ids in judged]
    stops = {0, 4, *range(40, 50)}
    for output, ids in judged:
        assert "w4" not in output
        assert [token in stops for token in ids] == [False] * (len(ids) - 1) + [True]


def test_a_weighted_sum_is_logged_in_parts_with_the_penalty(model_folder, tmp_path):
    rewards = {
        "two": (lambda outputs: [2] * len(outputs), 0.5),
        "tokens": lambda output_ids: [[1] * len(i) for i in output_ids],
    }
    raw = {"use_score_scaling": False, "use_score_norm": False}
    for record in runs.train(model_folder, tmp_path, rewards, unfinished_penalty=3, **raw).metrics:
        assert (record["reward/two"], record["reward/tokens"]) == (2, record["reply_tokens"])
        expected = 1 + record["reply_tokens"] - 3 * record["unfinished"]
        assert (record["reward"], record["ppo/mean_scores"]) == pytest.approx((expected, expected))


def raising(prompts, trouble):
    return [1 / (prompt != trouble) for prompt in prompts]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (raising, r"ZeroDivisionError.*test_train.py, line \d+ on a batch of 4"),
        (
            lambda prompts, trouble: [math.nan if p == trouble else 0 for p in prompts],
            "prompt '{}'.* is nan",
        ),
        (lambda prompts, trouble: [0], "returned 1 scores for 4 samples"),
        (lambda prompts, trouble: None, "returned None for 4 samples"),
    ],
)
def test_a_failing_reward_names_its_sample_and_loses_nothing(
    fault, message, model_folder, tmp_path
):
    runs.train(model_folder, tmp_path / "whole", eval_size=0)
    trouble = runs.log(tmp_path / "whole", "samples")[9]["prompt"]

    def high_words(prompts, outputs):
        return fault(prompts, trouble) if trouble in prompts else runs.high_words(outputs)

    with pytest.raises(InputError, match=message.format(trouble)) as failure:
        runs.train(model_folder, tmp_path / "broken", high_words, eval_size=0)
    assert "All 2 finished iterations are saved" in failure.value.__notes__[0]
    runs.train(model_folder, tmp_path / "broken", eval_size=0, resume=True)
    runs.assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_evaluation_leaves_training_alone_and_keeps_the_best_model(model_folder, tmp_path):
    def noisy(outputs):
        return [random.random() for _ in outputs]

    def metrics(outputs):
        return {"length": list(map(len, outputs)), "noise": torch.rand(3)}

    often = runs.train(
        model_folder, tmp_path / "a", [runs.high_words, noisy], eval_every=1, metric_fn=metrics
    )
    seldom = runs.train(model_folder, tmp_path / "b", [runs.high_words, noisy], keep_best=False)
    assert tiny.weights(often.model).equal(tiny.weights(seldom.model))
    assert all(record["metrics/length"] > 0 for record in often.evaluations)
    assert not (tmp_path / "b/best").exists()
    best = max(often.evaluations, key=lambda record: record["reward"])["iteration"]
    card = (tmp_path / "a/best/README.md").read_text()
    assert re.findall(r"Steps</td><td>(\d+)", card) == ([str(best)] if best else [])


@pytest.mark.parametrize("optimizer", ["adamw", "adam_8bit", "adamw_8bit", "lion", "sgd"])
def test_optimizers_by_name_resume_exactly(optimizer, model_folder, tmp_path):
    settings = {"optimizer": optimizer, "optimizer_kwargs": {"weight_decay": 0.01}, "eval_size": 0}
    settings["optimizer_kwargs"] |= {"min_8bit_size": 256} if "8bit" in optimizer else {}
    whole = runs.train(model_folder, tmp_path / "whole", **settings)
    runs.train(model_folder, tmp_path / "parts", iterations=2, checkpoint_every=2, **settings)
    runs.train(model_folder, tmp_path / "parts", resume=True, **settings)
    runs.assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert abs(whole.metrics[-1]["objective/kl"]) > 1e-4


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup": 1}, [0.5, 1, 0.75, 0.25]),
    ],
)
def test_schedules_by_name(settings, factors, model_folder, tmp_path):
    metrics = runs.train(model_folder, tmp_path, **settings).metrics
    assert [record["ppo/learning_rate"] / 1e-3 for record in metrics] == pytest.approx(factors)


def test_a_run_saves_settings_that_repeat_it_without_secrets(model_folder, tmp_path):
    secret = {"wandb": {"api_key": "a_secret"}}
    runs.train(model_folder, tmp_path / "a", seed=3, tracker_kwargs=secret, stop_sequences=["1e3"])
    assert yaml.safe_load((tmp_path / "a/settings.yaml").read_text())["seed"] == 3
    assert not any(
        b"a_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
    config = tmp_path / "a/settings.yaml"
    ppotune.train(None, runs.PROMPTS, runs.high_words, output_dir=tmp_path / "b", config=config)
    runs.assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learning_rat": 1}, "Did you mean learning_rate"),
        ({"reward": None}, "reward is missing"),
        ({"reward": lambda text: 0}, "needs an argument text.*samples, prompts, outputs"),
        ({"reward_label": "x"}, "reward_label has no effect"),
        ({"num_layers_unfrozen": 3}, "has 2 blocks"),
        ({"max_new_tokens": 128}, "context of 128"),
        ({"generation_kwargs": {"top_q": 1}}, "top_q"),
        ({"optimizer_kwargs": {"decay": 1}}, "optimizer_kwargs"),
        ({"eval_size": 30}, "leaves none"),
        ({"model_name": "x"}, "model_name is for scripts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_run_writes_nothing(arguments, message, model_folder, tmp_path):
    with pytest.raises(InputError, match=message):
        runs.train(model_folder, tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_another_run_is_never_overwritten_unasked(model_folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    runs.train(model_folder, tmp_path, checkpoint_every=3)
    for settings, message in [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 1}, "has seed=0, and this one 1"),
        ({"resume": True, "prompts": runs.PROMPTS[1:]}, "prompts are not those"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.train(model_folder, tmp_path, **settings)
    assert len(runs.log(tmp_path)) == 4
    runs.train(model_folder, tmp_path, overwrite=True, iterations=1, checkpoint_minutes=0)
    assert (len(runs.log(tmp_path)), list(tmp_path.glob("checkpoint_*"))) == (1, [])
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(InputError, match="kept no checkpoint"):
        runs.train(model_folder, tmp_path, resume=True)


@pytest.mark.parametrize("eval_size", [0, 2])
def test_a_reward_that_never_works_leaves_the_folder_as_it_was(eval_size, model_folder, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def broken(outputs):
        return [1 / 0]

    with pytest.raises(InputError, match="ZeroDivisionError"):
        runs.train(model_folder, tmp_path, broken, eval_size=eval_size)
    runs.train(model_folder, tmp_path, iterations=1)
    before = contents()
    with pytest.raises(InputError, match="ZeroDivisionError"):
        runs.train(model_folder, tmp_path, broken, eval_size=eval_size, overwrite=True)
    assert contents() == before


def test_prompts_are_tokenised_only_when_drawn(model_folder, tmp_path, monkeypatch):
    words, texts = tiny.tokenizer(), []
    call = type(words).__call__
    monkeypatch.setattr(
        type(words), "__call__", lambda s, text, **o: texts.append(text) or call(s, text, **o)
    )
    runs.train(model_folder, tmp_path, prompts=runs.PROMPTS * 1000, tokenizer=words, eval_size=2)
    assert len(texts) <= 4 * 4 + 2 * 2 + 1


def test_an_iteration_does_not_keep_the_rollouts_of_the_one_before(model_folder, tmp_path):
    alive, counts = weakref.WeakSet(), []

    class Game:
        def reset(self):
            alive.add(self)

        def step(self, response):
            gc.collect()
            counts.append(len(alive))
            return None, len(response), True

    runs.train(model_folder, tmp_path, None, env=Game, iterations=3, eval_size=0)
    assert max(counts) == 4
