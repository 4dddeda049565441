"""Trains with ppotune's trainer, and then with the installed TRL's on the same responses."""

import os
import warnings
from itertools import cycle
from unittest import mock

import datasets
import pytest
import tiny
import torch
import transformers
import trl

import ppotune
from ppotune.data.chats import texts_of

PROMPTS = [" ".join(f"w{n}" for n in range(start, start + 1 + start % 3)) for start in range(4, 11)]
USUAL = {
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "num_generations": 3,
    "max_completion_length": 9,
    "max_steps": 3,
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0.0,
    "epsilon": 0.05,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "disable_tqdm": True,
}
# One generation in each step, and two steps on each.
TWICE = {"num_iterations": 2}
LOSSES = ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo")
AT_ONCE = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}
CASES = {
    **{
        f"{loss}, {scale}": {"loss_type": loss, "scale_rewards": scale, "beta": 0.2, **TWICE}
        for loss, scale in zip(LOSSES, cycle(("group", "batch", "none")))
    },
    "defaults": {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_grad_norm": 1.0},
    "schedule": {
        "optim": "adamw_torch",
        "learning_rate": 1e-3,
        "weight_decay": 0.5,
        "adam_beta2": 0.9,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 1,
        "max_steps": 5,
    },
    "epochs": {"max_steps": -1, "num_train_epochs": 1.5, "seed": 7},
    "in order": {"shuffle_dataset": False, "temperature": 0.7, "max_grad_norm": 0.1},
    "clips": {"epsilon_high": 0.1, "delta": 1.15, "num_iterations": 3, "beta": 0.1, **AT_ONCE},
    "capped": {"loss_type": "cispo", "epsilon_high": 1.05, "num_iterations": 3, **AT_ONCE},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 0.01,
        **AT_ONCE,
        **TWICE,
    },
    "plain k3": {"beta": 0.5, "use_bias_correction_kl": False, **TWICE},
    "truncated": {"mask_truncated_completions": True, "beta": 0.2, **TWICE},
    "truncated bnpo": {"mask_truncated_completions": True, "loss_type": "bnpo"},
    "unscored": {"unscored": True, "beta": 0.2, "reward_weights": [0.5, 2.0], "loss_type": "grpo"},
    "gdpo": {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 3.0]},
    "two generations": {"steps_per_generation": 1, "scale_rewards": "batch", "max_steps": 3},
    "two updates": {"steps_per_generation": 4, "beta": 0.2, "max_steps": 4},
    "lora": {"lora": True, "beta": 0.2, "learning_rate": 0.3, **TWICE},
    "chats and a reward model": {"chats": True, "reward_model": True},
    "rloo": {"method": "RLOO", "learning_rate": 0.01, "epsilon": 0.2, **TWICE, **AT_ONCE},
    "rloo normalised": {
        "method": "RLOO",
        "learning_rate": 0.01,
        "normalize_advantages": True,
        "reward_clip_range": (0.5, 2.0),
        "mask_truncated_completions": True,
        "unscored": True,
    },
}
# A group spans both ranks.
FOR_TWO_RANKS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "num_generations": 4,
}
_TIMED = ("step_time", "train_runtime", "train_samples_per_second", "train_steps_per_second")


def saved_model(folder):
    """Several tokens end a response, so that lengths vary and some responses are cut off."""
    model = tiny.language_model("llama", initializer_range=0.1)
    model.generation_config.eos_token_id = [tiny.EOS, *range(56, 64)]
    return tiny.saved(model, folder, pad_token="<eos>")


def run(library, model, output_dir, batches, **options):
    """The change of the weights, and the log. ppotune fills `batches`, and TRL replays them."""
    options = USUAL | options
    method, has_gaps = options.pop("method", "GRPO"), options.pop("unscored", False)
    prompts = PROMPTS
    if options.pop("chats", False):
        prompts = [[{"role": "user", "content": text}] for text in PROMPTS]
    rows = options.pop("rows", [{"prompt": prompt} for prompt in prompts])

    def high(prompts, completion_ids, **_):
        if library is ppotune:
            batches.extend(zip(prompts, completion_ids, strict=True))
        return [None if has_gaps and ids[0] % 3 == 0 else max(ids) / 20 for ids in completion_ids]

    def even(completion_ids, **_):
        return [None if has_gaps and ids[0] % 6 == 0 else ids[0] % 2 for ids in completion_ids]

    rewards, tokenizers = [high, even], None
    if options.pop("reward_model", False):
        rewards[1] = tiny.classifier(labels=["score"])
        rewards[1].name_or_path = rewards[1].config._name_or_path = "owner/judge"
        tokenizers = [None, tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)]
    adapter = tiny.lora() if options.pop("lora", False) else None
    trainer = getattr(library, f"{method}Trainer")(
        model,
        rewards,
        getattr(library, f"{method}Config")(str(output_dir), **options),
        datasets.Dataset.from_list(rows),
        reward_processing_classes=tokenizers,
        peft_config=adapter,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if library is trl:
        _replay(trainer, batches)
    start = tiny.weights(trainer.model)
    trainer.train()
    return tiny.weights(trainer.model) - start, trainer.state.log_history


def _text(prompt):
    return prompt if isinstance(prompt, str) else texts_of(prompt)


def _replay(trainer, batches):
    generate, single_turn = trainer._generate, trainer._generate_single_turn

    def recorded(prompts):
        taken = [batches.pop(0) for _ in prompts]
        assert [_text(prompt) for prompt, _ in taken] == list(map(_text, prompts))

        def turn(*arguments, **options):
            result, ids = single_turn(*arguments, **options), [ids for _, ids in taken]
            return (ids, *result[1:]) if isinstance(result, tuple) else ids

        trainer._generate_single_turn = turn
        return generate(prompts)

    trainer._generate = recorded


def assert_same(model, output_dir, **options):
    batches = []
    # Each library deals a generation's rows out to the updates at random.
    with (
        mock.patch.dict(os.environ),
        mock.patch(
            "ppotune.training.step.Step._shuffled", lambda _, ranks: torch.arange(len(ranks))
        ),
        mock.patch("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda rows: rows),
        warnings.catch_warnings(action="ignore", category=FutureWarning),
    ):
        ours, our_log = run(ppotune, model, output_dir / "ours", batches, **options)
        assert len({len(ids) for _, ids in batches}) > 1 or "rows" in options
        theirs, their_log = run(trl, model, output_dir / "theirs", batches, **options)
    assert not batches
    assert tiny.relative_error(ours, theirs) < 1e-3
    return our_log, their_log


def assert_same_logs(our_log, their_log, but=()):
    for ours, theirs in zip(our_log, their_log, strict=True):
        for name in theirs.keys() - {*_TIMED, "total_flos", *but}:
            assert ours[name] == pytest.approx(theirs[name], rel=2e-3, abs=2e-5), name
