"""What a run makes of its prompts, from the source to the reward, the logs and a checkpoint."""

import shutil
from itertools import count
from pathlib import Path

import pytest
import runs
import tiny
import torch
from tokenizers.processors import TemplateProcessing

from ppotune import InputError, PPOWarning, RewardModel

V1 = Path(__file__).parents[1] / "formats/v1"
pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]


def test_rewards_and_logs_get_the_users_own_text(model_folder, tmp_path):
    own, seen = "w7  {ünknown}", set()

    def reward(prompts, samples, outputs):
        seen.update(prompts)
        assert samples == [own + output for output in outputs]
        return runs.high_words(outputs)

    runs.train(model_folder, tmp_path, reward, [own], eval_size=0, iterations=1)
    assert seen == {record["prompt"] for record in runs.log(tmp_path, "samples")} == {own}


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        for number in count():
            assert number < 10_000, "It is being read to its end."
            yield f"w{number % 60 + 1} w{number // 60 % 60 + 1}"


def test_a_run_on_an_endless_stream_resumes(model_folder, tmp_path):
    options = {"prompts": Endless(), "checkpoint_every": 1, "eval_size": 2, "keep_best": False}
    runs.train(model_folder, tmp_path / "whole", iterations=2, **options)
    runs.train(model_folder, tmp_path / "parts", iterations=1, **options)
    runs.train(model_folder, tmp_path / "parts", iterations=2, resume=True, **options)
    whole, parts = (
        [record for record in runs.log(tmp_path / name, "samples") if record["stage"] == "train"]
        for name in ("whole", "parts")
    )
    assert parts == whole
    assert [record["prompt"] for record in whole] == [f"w{n} w1" for n in range(1, 9)]


def test_a_version_1_run_resumes_on_prompts_that_are_now_read_differently(tmp_path):
    def resume(prompts):
        return runs.train(V1 / "base", tmp_path / "run", prompts=prompts, resume=True, iterations=3)

    shutil.copytree(V1 / "run", tmp_path / "run")
    with pytest.raises(InputError, match="prompts are not those"):
        resume(runs.PROMPTS[1:])
    dolly = [{"instruction": "w7", "context": prompt} for prompt in runs.PROMPTS]
    with pytest.warns(PPOWarning, match="read some prompts differently"):
        assert len(resume(dolly).metrics) == 3
    with pytest.raises(InputError, match="prompts are not those"):
        resume(dolly[1:])


def test_the_encoding_is_a_setting(model_folder, tmp_path):
    (tmp_path / "a.txt").write_bytes("Café 5 €".encode("cp1252"))
    options = {"encoding": "cp1252", "eval_size": 0, "iterations": 1}
    runs.train(model_folder, tmp_path / "run", prompts=tmp_path / "a.txt", **options)
    assert runs.log(tmp_path / "run", "samples")[0]["prompt"] == "Café 5 €"
    with pytest.raises(InputError, match="encoding is for text files"):
        runs.train(model_folder, tmp_path / "other", **options)


@pytest.mark.parametrize("name", ["lora_rank", "batch_size"])
def test_a_size_that_would_fill_the_memory_is_refused(name, tmp_path):
    with pytest.raises(InputError, match=f"{name} must be less than"):
        runs.train(tmp_path / "absent", tmp_path, prompts=None, lora=True, **{name: 10**9})


def test_a_reward_model_encodes_as_the_policy_does():
    words = tiny.tokenizer(bos_token="w63", chat_template=tiny.CHAT_TEMPLATE)
    marks = TemplateProcessing("w63 $A", special_tokens=[("w63", 63)])
    words.backend_tokenizer.post_processor = marks
    reward = RewardModel(tiny.classifier(["reward"]), tokenizer=words, max_length=4)
    assert reward(["w63 w7"]) == reward(["w7"])
    long, cut = ([{"role": "user", "content": content}] for content in ("w6 w7 w8 w9", "w8 w9"))
    assert reward([long]) == reward([cut])
