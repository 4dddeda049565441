"""`ppotune eval` and `ppotune.evaluate`."""

import json
from pathlib import Path

import agents
import pytest
import runs
import tiny
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

import ppotune
from ppotune import InputError
from ppotune.cli.main import main
from ppotune.run.records import as_json
from ppotune.sampling.batching import DecodeLoop

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]
REWARD = """
import os
print("loading")
def right(outputs):
    print("judging")
    os.write(1, b"from below Python")
    return [output.strip() >= "w3" for output in outputs]
def size(outputs):
    return {"size": [len(output) for output in outputs]}
"""


def evaluate(model, reward=runs.high_words, prompts=runs.PROMPTS[:6], **settings):
    return ppotune.evaluate(
        model, prompts, reward, **{"max_new_tokens": 3, "chat": False} | settings
    )


def responses(model, **settings):
    seen = []
    evaluate(model, lambda outputs: seen.extend(outputs) or [0] * len(outputs), **settings)
    return [text.strip() for text in seen]


@pytest.fixture
def command(model_folder):
    Path("prompts.txt").write_text("\n".join(runs.PROMPTS[:8]))
    Path("judge.py").write_text(REWARD)
    inputs = f"--model {model_folder} --prompts prompts.txt --reward judge.py:right"
    return f"eval {inputs} --max_new_tokens 2 --no-fast-paths".split()


def test_json_stands_alone_on_stdout(command, model_folder, capfd):
    more = f"--samples-per-prompt 3 --metric-fn judge.py:size --baseline {model_folder} --json"
    main([*command, *more.split()])
    printed = capfd.readouterr()
    result = json.loads(printed.out)
    assert all(text in printed.err for text in ("loading", "judging", "from below Python"))
    assert result["reward_low"] < result["reward"] < result["reward_high"]
    assert result["reward"] == pytest.approx(result["pass@1"]) == result["reward/right"]
    assert result["pass@1"] < result["pass@2"] <= result["pass@3"]
    assert "pass@4" not in result
    assert result["baseline"]["metrics/size"] == result["metrics/size"] > 0
    assert result["difference_low"] < result["difference"] == 0 < result["difference_high"]


def test_the_table_and_an_interval_of_one_prompt(command, model_folder, capsys):
    main([*command, "--greedy", "--baseline", model_folder])
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert (rows["reward"][-3], rows["prompts"]) == ("0", ["8", "8"])
    Path("prompts.txt").write_text("w1")
    main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["reward_low"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora", "lora is a setting of training"),
        ("--gredy", "Did you mean greedy?"),
        ("--greedy --temperature 2", "exclude each other"),
        ("--samples-per-prompt 0", "samples_per_prompt must be"),
        ("--baseline ./absent", "Cannot load the model ./absent"),
        ("--reward judge.py", "FILE.py:FUNCTION"),
    ],
)
def test_bad_flags(flags, message, command, capsys):
    with pytest.raises(SystemExit):
        main([*command, "--json", *flags.split()])
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err, "judging" in printed.err) == ("", True, False)


def test_it_repeats_a_runs_last_evaluation_from_the_runs_settings(model_folder):
    Path("held.txt").write_text("\n".join(runs.PROMPTS[:5]))
    options = {"eval_samples_per_prompt": 3, "eval_generation_kwargs": {"max_new_tokens": 4}}
    options |= {"eval_prompts": "held.txt", "system_prompt": "w9", "iterations": 1, "lora": True}
    last = runs.train(model_folder, "run", **options).evaluations[-1]
    result = ppotune.evaluate("run", reward=runs.high_words, config="run/settings.yaml")
    names = ["reward", "reward_low", "reward_high", "reply_tokens"]
    assert [result[name] for name in names] == [last[name] for name in names]


def test_a_flag_beats_the_sampling_options_of_a_file(model_folder):
    options = {"do_sample": False, "temperature": 0.01, "stop_strings": ["w"]}
    Path("run.yaml").write_text(json.dumps({"eval_generation_kwargs": options}))
    flags = {"temperature": 2.0, "stop_sequences": ["w63"], "fast_paths": False}
    assert responses(model_folder, config="run.yaml", **flags) == responses(model_folder, **flags)


@pytest.mark.filterwarnings("ignore:This model samples one row")
@pytest.mark.parametrize("kind", ["causal", "seq2seq", "adapter", "virtual tokens"])
def test_greedy_responses_are_transformers_own(kind, model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    if kind == "seq2seq":
        model = tiny.seq2seq_model("bart")
    elif kind == "adapter":
        model = get_peft_model(model, tiny.lora(init_lora_weights=False))
    elif kind == "virtual tokens":
        model = get_peft_model(
            model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        )
    words, expected = tiny.tokenizer(), []
    for prompt in runs.PROMPTS[:6]:
        ids = model.eval().generate(**words(prompt, return_tensors="pt"), max_new_tokens=3)[0]
        expected.append(
            words.decode(ids[1 if kind == "seq2seq" else 2 :], skip_special_tokens=True)
        )
    assert responses(tiny.saved(model, "model"), greedy=True) == expected


def test_a_loaded_model_is_sampled_fast_and_left_as_it_was(monkeypatch):
    model = tiny.language_model("llama").to(torch.bfloat16).train()
    sizes, sample = [], DecodeLoop.sample
    monkeypatch.setattr(DecodeLoop, "sample", lambda *a: sizes.append(len(a[1])) or sample(*a))
    before, state = tiny.weights(model), torch.get_rng_state()
    evaluate(model, tokenizer=tiny.tokenizer(), samples_per_prompt=2)
    assert sizes[-1] == 12
    assert (model.dtype, model.training) == (torch.bfloat16, True)
    assert tiny.weights(model).equal(before)
    assert torch.get_rng_state().equal(state)
    assert list(Path().iterdir()) == []


def test_a_quantised_model_needs_no_adapter(model_folder):
    pytest.importorskip("bitsandbytes")
    options = {"greedy": True, "fast_paths": False}
    assert responses(model_folder, load_in_4bit=True, **options) != responses(
        model_folder, **options
    )


def test_parts_change_no_number_and_each_binary_reward_has_its_pass_at_k(model_folder, monkeypatch):
    rewards = {"count": runs.high_words, "right": lambda outputs: [" w3" in o for o in outputs]}
    other = tiny.saved(tiny.language_model("llama", layers=1), "other")
    options = {"samples_per_prompt": 2, "baseline": other}
    whole = evaluate(model_folder, rewards, iter(runs.PROMPTS[:6]), **options)
    monkeypatch.setattr("ppotune.run.evaluation.api._SAMPLES_AT_A_TIME", {"cpu": 4})
    assert as_json(evaluate(model_folder, rewards, **options)) == as_json(whole)
    assert [name for name in whole if "@" in name] == ["pass@1/right", "pass@2/right"]
    assert whole["difference"] == pytest.approx(whole["reward"] - whole["baseline"]["reward"])


@pytest.mark.parametrize("kind", [{"env": agents.Game}, {"tools": [agents.add]}])
def test_episodes(kind):
    model = tiny.language_model("llama", vocab_size=len(agents.WORDS))
    rows = [{"prompt": f"w{i}", "goal": i} for i in range(9, 20)]
    result = evaluate(model, prompts=rows, tokenizer=agents.tokenizer(), max_turns=2, **kind)
    assert 1 < result["episode/turns"] <= 2


def test_an_endless_stream_is_refused(model_folder):
    with pytest.raises(InputError, match="evaluation takes all"):
        evaluate(model_folder, prompts=iter(lambda: "w1", None))


def test_a_run_on_chats_takes_other_prompts_of_plain_text_as_chats(model_folder):
    chats = [[{"role": "user", "content": prompt}] for prompt in runs.PROMPTS]
    runs.train(model_folder, "run", prompts=chats, chat=None, iterations=1)
    result = ppotune.evaluate("run", ["w1 w2"], runs.high_words, return_responses=True)
    assert result["responses"][0].get("prompt_messages") == chats[0]
