"""trlX's schedule, which changes the loop through its hooks."""

import signal

import pytest
import runs
import tiny
import torch

from ppotune.compat import trlx

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]


def test_a_signal_in_an_evaluation_inside_an_iteration_loses_no_update(model_folder, tmp_path):
    def train(name, reward_fn, **asking):
        sizes = {"total_steps": 8, "batch_size": 4, "eval_interval": 3, "tracker": None}
        config = trlx.default_ppo_config().evolve(
            train=sizes
            | {"checkpoint_dir": tmp_path / name, "trainer_kwargs": {"progress": False} | asking},
            model={"model_path": model_folder},
            tokenizer={"tokenizer_path": model_folder},
            method={"num_rollouts": 8, "ppo_epochs": 2, "scale_reward": "ref"}
            | {"gen_kwargs": {"max_new_tokens": 4}},
        )
        return trlx.train(reward_fn=reward_fn, prompts=runs.PROMPTS, config=config).model

    calls = []

    def high_words(outputs):
        calls.append(len(outputs))
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
            calls.append("too late")
        return runs.high_words(outputs)

    with pytest.raises(SystemExit):
        train("stopped", high_words)
    assert calls == [4, 8, 4]
    # Every version has stored the reference deviation under this key.
    own = torch.load(tmp_path / "stopped/checkpoint_4/state/process_0.pt")
    assert own["extra"]["score_memory"]["ref_std"] > 0
    resumed, whole = train("stopped", runs.high_words, resume=True), train("whole", runs.high_words)
    assert tiny.weights(resumed).allclose(tiny.weights(whole), atol=1e-6)
