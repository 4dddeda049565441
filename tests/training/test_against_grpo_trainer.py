"""On one fixed batch, each loss gives the gradients of the installed TRL's GRPOTrainer.

Both take two steps of SGD on it, so that in the second the ratios are not 1 and clipping acts.
"""

import os
from unittest import mock

import pytest
import tiny
import torch
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

RATE, LONGEST, GROUP_SIZE = 0.02, 12, 3
QUERIES = [[5, 6, 7]] * 3 + [[8]] * 3 + [[9, 10]] * 3
RESPONSES = [each.tolist() for each in tiny.batch((2, 12, 4, 8, 1, 5, 3, 7, 6))[1]]
SCORES = [3.0, 0.0, -1.0, 0.0, 4.0, 4.0, 2.0, 2.0, 2.0]
CASES = {
    "grpo": (
        {"loss_averaging": "sequence", "init_kl_coef": 0.3, "use_reference": True},
        {"loss_type": "grpo", "beta": 0.3},
    ),
    "dapo": ({"cliprange_high": 0.1}, {"loss_type": "dapo", "epsilon_high": 0.1}),
    "dr. grpo": (
        {"loss_averaging": "constant", "loss_length": LONGEST, "scale_by_group_std": False},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
    ),
    "gspo": (
        {"policy_loss": "gspo", "loss_averaging": "sequence"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    ),
    # For this loss alone, TRL's epsilon_high is the cap itself.
    "cispo": (
        {"policy_loss": "cispo", "cliprange": 0.2, "cliprange_high": 0.1},
        {"loss_type": "cispo", "epsilon_high": 1.1},
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:KL is negative", "ignore:.*rollout_func")


def fixed_rollouts(prompts, trainer):
    rows = [int(group) * GROUP_SIZE + i % GROUP_SIZE for i, group in enumerate(prompts)]
    return {
        "prompt_ids": [QUERIES[row] for row in rows],
        "completion_ids": [RESPONSES[row] for row in rows],
        "logprobs": None,
    }


def fixed_scores(completion_ids, **_):
    return [SCORES[RESPONSES.index(ids)] for ids in completion_ids]


def trls_update(folder, output_dir, options):
    config = trl.GRPOConfig(
        output_dir=output_dir,
        per_device_train_batch_size=len(QUERIES),
        num_generations=GROUP_SIZE,
        num_iterations=2,
        max_steps=2,
        max_completion_length=LONGEST,
        epsilon=0.05,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
        **options,
    )
    trainer = trl.GRPOTrainer(
        folder,
        fixed_scores,
        config,
        datasets.Dataset.from_dict({"prompt": ["0", "1", "2"]}),
        processing_class=tiny.tokenizer(pad_token="<eos>"),
        rollout_func=fixed_rollouts,
    )
    tiny.jitter(trainer.model)
    start = tiny.weights(trainer.model)
    trainer.train()
    return tiny.weights(trainer.model) - start


@pytest.mark.parametrize("name", CASES)
def test_a_loss_has_trls_gradients(name, model_folder, tmp_path):
    settings, options = CASES[name]
    common = {"advantage_estimator": "grpo", "kl_penalty": "k3", "cliprange": 0.05}
    common |= {"batch_size": 9, "ppo_epochs": 2, "init_kl_coef": 0, "use_reference": False}
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    ppo = tiny.trainer(model, sgd=RATE, **common | settings)
    tiny.jitter(model)
    start = tiny.weights(model)
    assert 0 < ppo.step(QUERIES, RESPONSES, SCORES)["ppo/policy/clipfrac"] < 0.5

    # TRL runs on the CPU wherever ours ran, and accelerate has one state for a process.
    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ):
        theirs = trls_update(model_folder, tmp_path, options)
    assert tiny.relative_error(tiny.weights(model) - start, theirs) < 1e-3
