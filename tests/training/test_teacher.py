"""On-policy distillation."""

import agents
import pytest
import runs
import tiny
import torch
from transformers import AutoModelForCausalLM

import ppotune
from ppotune import InputError
from ppotune.cli.main import main
from ppotune.run.listeners import Trackers

pytestmark = pytest.mark.usefixtures("without_charts")
ONE_UPDATE = {"iterations": 1, "batch_size": 6, "eval_size": 0, "max_new_tokens": 5, "chat": False}
ONE_UPDATE |= {"optimizer": "sgd", "learning_rate": 0.1, "progress": False, "temperature": 0.8}


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    return tiny.saved(tiny.language_model("gpt2", seed=5), tmp_path_factory.mktemp("teacher"))


def logprobs(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / 0.8).log_softmax(-1)[range(len(response)), response]


@pytest.mark.parametrize("has_reward", [False, True])
def test_a_tokens_advantage_gains_the_teachers_logprob_minus_the_policys(
    has_reward, model_folder, teacher_folder, tmp_path, monkeypatch
):
    seen = []
    monkeypatch.setattr(Trackers, "on_rollouts", lambda _, rollouts: seen.extend(rollouts))
    settings = ONE_UPDATE | {"teacher_model": teacher_folder, "teacher_coef": 0.5}
    if has_reward:
        settings |= {"reward": runs.high_words, "advantage_estimator": "rloo", "init_kl_coef": 0}
        settings |= {"samples_per_prompt": 6, "use_score_scaling": False}
    result = ppotune.train(model_folder, runs.PROMPTS, output_dir=tmp_path, **settings)

    student, teacher = map(AutoModelForCausalLM.from_pretrained, (model_folder, teacher_folder))
    rewards = torch.tensor([each.reward * has_reward for each in seen])
    loss, kl = 0, []
    for each, advantage in zip(seen, (rewards - rewards.mean()) * 6 / 5, strict=True):
        own, theirs = (logprobs(m, each.prompt_ids, each.response_ids) for m in (student, teacher))
        kl.append((own - theirs).detach())
        loss = loss - ((advantage - 0.5 * kl[-1]) * own).sum()
    (loss / sum(map(len, kl))).backward()
    expected = -0.1 * torch.cat([p.grad.flatten() for p in student.parameters()])
    update = tiny.weights(result.model.pretrained_model) - tiny.weights(student)
    assert tiny.relative_error(update, expected) < 1e-3
    assert result.metrics[0]["teacher_kl"] == pytest.approx(
        torch.cat(kl).sum().item() / 6, rel=1e-4
    )


def test_a_teacher_alone_from_the_command_line(model_folder, teacher_folder, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("\n".join(runs.PROMPTS))
    flags = ["--model", model_folder, "--teacher-model", teacher_folder, "--max-new-tokens=4"]
    flags += ["--prompts", str(tmp_path / "prompts.txt"), "--eval-samples-per-prompt=16"]
    main(["check", *flags])
    assert "teacher" in capsys.readouterr().out
    flags += ["--learning-rate=0.01", "--eval-every=3"]
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    main(["train", *flags, "--iterations=6", "--output-dir", str(whole)])
    assert (
        "reinforce++, with no critic and no reference; a teacher, alone" in capsys.readouterr().out
    )
    evaluations = runs.log(whole, "evaluations")
    assert all(each["reward"] == pytest.approx(-each["teacher_kl"]) for each in evaluations)
    assert evaluations[-1]["teacher_kl"] < 0.8 * evaluations[0]["teacher_kl"]
    assert (whole / "best" / "model.safetensors").is_file()
    assert ppotune.evaluate(str(whole), baseline=model_folder)["difference"] > 0

    main(["train", *flags, "--iterations=3", "--output-dir", str(stopped)])
    with pytest.raises(InputError, match="The teacher_model is not the one"):
        ppotune.train(output_dir=stopped, resume=True, teacher_model=model_folder, iterations=6)
    main(["train", "--resume", "--iterations=6", "--output-dir", str(stopped)])
    assert runs.saved_weights(stopped).equal(runs.saved_weights(whole))


def test_a_teacher_that_cannot_serve_is_refused(model_folder, tmp_path):
    def train(model=model_folder, **settings):
        runs.train(model, tmp_path / "out", tokenizer=tiny.tokenizer(), **settings)

    other = tiny.saved(tiny.language_model("llama"), tmp_path / "other")
    agents.tokenizer().save_pretrained(other)
    with pytest.raises(InputError, match="teacher_model has another vocabulary"):
        train(teacher_model=other)
    with pytest.raises(InputError, match="predicts 32 tokens"):
        train(teacher_model=tiny.language_model("llama", vocab_size=32))
    with pytest.raises(InputError, match="the teacher reads at most 5"):
        train(
            teacher_model=tiny.language_model("llama", max_position_embeddings=5), fast_paths=False
        )
    with pytest.raises(InputError, match="shares weights that train"):
        train(model := tiny.language_model("llama"), teacher_model=model)
    with pytest.raises(InputError, match="teacher_coef has no effect"):
        train(teacher_coef=2)
    for name, value in {"unfinished_penalty": 1.0, "reward_weights": [2.0]}.items():
        with pytest.raises(InputError, match=f"{name} has no effect with a teacher alone"):
            train(reward=None, teacher_model=model_folder, **{name: value})


@pytest.mark.skipif(torch.accelerator.is_available(), reason="The kernel is a CPU's.")
def test_a_4_bit_teacher_keeps_its_layout_on_a_cpu_with_bf16(model_folder, tmp_path, monkeypatch):
    layers = pytest.importorskip("bitsandbytes.nn.modules")
    monkeypatch.setattr(layers, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(layers, "_convert_weight_packed_for_cpu", lambda *_: pytest.fail("Packed."))
    settings = ONE_UPDATE | {"teacher_model": model_folder, "lora": True, "load_in_4bit": True}
    result = ppotune.train(model_folder, runs.PROMPTS, output_dir=tmp_path, **settings)
    assert result.metrics[0]["teacher_kl"] == pytest.approx(0, abs=1e-3)
