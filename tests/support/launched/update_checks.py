"""Updates and checkpoints. An update case runs the same on one process and on two."""

from datetime import timedelta
from unittest.mock import patch

import pytest
import runs
import tiny
import torch
from transformers import AutoModelForCausalLM

from launched.trainers import COUNT, NO_SAMPLER, RANK, assert_ranks_agree, build, draw
from ppotune import (
    AutoModelForCausalLMWithValueHead,
)
from ppotune.distributed import comm
from ppotune.errors import InputError
from ppotune.models.placement import is_fsdp_launch

CASES = {
    "all weights": {"use_score_scaling": True, "whiten_rewards": True, "max_grad_norm": 0.5},
    "adam": {"sgd": None, "architecture": "llama"},
    "separate reference": {"reference": True, "kl_penalty": "full"},
    "shared layers": {"num_shared_layers": 1, "gradient_checkpointing": True},
    "lora": {"lora": True, "architecture": "llama"},
    "t5": {"architecture": "t5"},
    "grpo": {"advantage_estimator": "grpo", "loss_averaging": "sequence", "entropy_coef": 0.1},
    "rloo": {"advantage_estimator": "rloo", "off_policy": True},
    "reinforce++": {"advantage_estimator": "reinforce++", "kl_penalty": "k3"},
    "no reference": {
        "advantage_estimator": "grpo",
        "use_reference": False,
        "init_kl_coef": 0,
        "equal": True,
    },
    "experts": {
        "architecture": "mixtral",
        "router_aux_loss_coef": 0.5,
        "loss_averaging": "constant",
    },
    "value model": {"critic": True, "critic_warmup_steps": 1},
    "value layers": {"num_value_layers": 1},
    "subclass": {"subclass": True},
    "no usable row on one": {"empty": True},
    "subclass without a row": {"subclass": True, "empty": True},
    "early stop": {"early_stopping": True, "target_kl": 1e-6, "ppo_epochs": 4},
    "skipped update": {"ratio_threshold": 1.001, "sgd": 0.5, "ppo_epochs": 3},
}
# Under FSDP2 and alone, these leave a checkpoint after their first step.
RESHARDED = ["adam", "lora", "shared layers", "value model"]


def update(name, folder, checkpoint=None):
    """Two steps on six uneven rows, of which one process has four long ones.

    A checkpoint takes the place of the first.
    """
    options = dict(CASES[name])
    is_empty, is_off_policy = options.pop("empty", False), options.pop("off_policy", False)
    is_equal = options.pop("equal", False)
    ppo, history = build(**options | NO_SAMPLER), []
    if checkpoint:
        ppo.load_checkpoint(checkpoint)
    ppo.save_pretrained(folder / "before")
    for seed in range(bool(checkpoint), 2):
        if seed and name in RESHARDED and (COUNT == 1 or is_fsdp_launch()):
            ppo.save_checkpoint(folder / "checkpoint")
        queries, responses, scores = tiny.batch((9, 12, 7, 11, 1, 2), seed)
        if "advantage_estimator" in options:
            queries[3:] = queries[:3]
        if is_equal:
            # No row of the second process has an advantage.
            scores[4:] = scores[1:3]
        if is_empty:
            responses[4:] = [[], []]
        own = slice(None) if COUNT == 1 else (slice(4), slice(4, 6))[RANK]
        sampled = [[-4.0] * len(r) for r in responses[own]] if is_off_policy else None
        stats = ppo.step(queries[own], responses[own], scores[own], sampling_logprobs=sampled)
        history.append({k: v for k, v in stats.items() if type(v) is float and "time/" not in k})
    ppo.save_pretrained(folder / "after")
    return history


def from_one_process(folder):
    return update("adam", folder, folder.parents[1] / "checkpoint")


def learning(folder):
    model = tiny.language_model("llama", initializer_range=0.02)
    model = AutoModelForCausalLMWithValueHead(model)
    ppo = tiny.trainer(model, batch_size=8, ppo_epochs=2, learning_rate=1e-2, init_kl_coef=0.01)
    for _ in range(20):
        responses = draw(ppo, [[1, 2]] * 8, max_new_tokens=4, eos_token_id=-1)
        stats = ppo.step([[1, 2]] * 8, responses, [(r >= 48).float().mean() for r in responses])
    assert stats["ppo/mean_scores"] > 0.7
    for name in ("objective/logprobs", "ppo/policy/advantages", "ppo/policy/ratio"):
        assert stats[name].dtype == "float32"
    assert_ranks_agree(ppo)
    ppo.save_pretrained(folder)


def resuming(folder):
    rows = [[1 + row, 2] for row in range(13)]
    for options in ({}, {"lora": True}, {"num_shared_layers": 1, "num_value_layers": 1}):
        options |= {"sgd": None, "dataset": rows, "use_score_scaling": True}
        options |= {"batch_size": 2, "mini_batch_size": 1, "ppo_epochs": 1, "token_budget": 256}

        def go(ppo, steps):
            for _, queries in zip(range(steps), ppo.dataloader, strict=False):
                responses = draw(ppo, queries)
                ppo.step(queries, responses, [row.float().mean() for row in responses])
            return queries

        first = build(**options)
        seen = first._engine.comm.all_gather("a check", go(first, 1))
        assert not set(map(tuple, seen[0])) & set(map(tuple, seen[1]))
        first.save_checkpoint(folder / "checkpoint", extra=RANK)
        first.dataloader.load_state_dict(first.dataloader.state_dict())
        go(first, 1)
        first.save_pretrained(folder / "whole")
        second = build(**options)
        assert second.load_checkpoint(folder / "checkpoint") == RANK
        go(second, 1)
        second.save_pretrained(folder / "resumed")
        second.accelerator.wait_for_everyone()
        assert runs.saved_weights(folder / "whole").equal(runs.saved_weights(folder / "resumed"))
        second.accelerator.wait_for_everyone()


def uneven_step(folder, is_sampled=False, **options):
    """The update, and a row for each rank: its tokens in the reference, in the update, and in the
    update's first block.
    """
    ppo = build("llama", batch_size=4, token_budget=512, **options)
    queries, responses, scores = tiny.batch((1, 2, 1, 2) if RANK else (50, 40, 45, 42), RANK)
    # The guard makes passes of its own in the first step.
    ppo.step(queries, responses, scores)
    if is_sampled:
        lengths = map(len, responses)
        responses = draw(ppo, queries, length_sampler=lengths.__next__, eos_token_id=-1)
    ppo.save_pretrained(folder / "before")
    policy, reference = (each.pretrained_model.model for each in (ppo.model, ppo.ref_model))
    tokens = [0, 0, 0]
    for column, module in enumerate([reference.norm, policy.norm, policy.layers[0].mlp]):

        def count(_, args, column=column):
            tokens[column] += args[0].shape[1] * (not column or torch.is_grad_enabled())

        module.register_forward_pre_hook(count)
    ppo.step(queries, responses, scores)
    ppo.save_pretrained(folder / "after")
    everyones = torch.tensor(ppo._engine.comm.all_gather("a check", tokens))
    return runs.saved_weights(folder / "after") - runs.saved_weights(folder / "before"), everyones


def balanced_tokens(folder):
    """The first rank brings nearly all tokens. Dealing them out leaves the update as it is."""
    cases = [{"mini_batch_size": 2}, {"is_sampled": True}, {"num_shared_layers": 1}]
    for number, options in enumerate(cases):
        update, tokens = uneven_step(folder / f"dealt {number}", **options)
        with patch("ppotune.training.batch.balanced_ranks", lambda _, start, *__, **___: start):
            expected, undealt = uneven_step(folder / f"undealt {number}", **options)
        assert tiny.relative_error(update, expected) < 1e-3
        assert (undealt[0] > 0.8 * undealt.sum(0))[:2].all()
        assert (tokens.amax(0) <= 0.56 * undealt.sum(0)).all()
        assert (tokens.sum(0) <= 1.05 * undealt.sum(0)).all()
    # Rows stay with the trunk states that sampling left, so the frozen block never runs again.
    _, tokens = uneven_step(folder / "pinned", is_sampled=True, num_shared_layers=1)
    assert tokens.equal(undealt)
    assert not tokens[:, 2].any()


def own_seeds(folder):
    """Scripts add the rank to the seed, which must not change how the rows are shuffled."""
    queries, responses, scores = tiny.batch((9, 2, 5), seed=RANK)
    trainers = (build(seed=seed, mini_batch_size=1) for seed in (0, RANK))
    first, second = (ppo.step(queries, responses, scores)["ppo/loss/total"] for ppo in trainers)
    assert first == second


def warm_up_with_adam(folder):
    """Adam's first step moves a weight by the rate, however long the policy has stood still."""
    ppo = build("llama", sgd=None, critic_warmup_steps=4, ppo_epochs=1, **NO_SAMPLER)
    ppo.save_pretrained(folder / "before")
    for _ in range(5):
        ppo.step(*tiny.batch((3, 4, 5)))
    ppo.save_pretrained(folder / "after")
    ppo.accelerator.wait_for_everyone()
    before, after = (runs.saved_weights(folder / name) for name in ("before", "after"))
    assert (after - before).abs().median().item() == pytest.approx(1e-3, rel=0.01)


def bad_input(folder):
    ppo, (queries, responses, scores) = build(), tiny.batch()
    if ppo._engine.backend.shards_weights:
        with pytest.raises(InputError, match="is empty"):
            draw(ppo, [[]] if RANK else queries)
        ppo.model.generate(queries[0][None], max_new_tokens=2 + 3 * RANK)
    with pytest.raises(InputError, match=r"scores\[0\] is nan"):
        ppo.step(queries, responses, [float("nan")] * 4 if RANK else scores)
    assert ppo.step(queries, responses, scores)["ppo/updates"] == 4


def overflow(folder):
    """A gradient that is not finite on one process skips the update on all."""
    ppo = build(ppo_epochs=1, token_budget=256, **NO_SAMPLER)
    ppo.save_pretrained(folder / "before")

    def poison(_, __, output):
        return output if not (RANK and output.requires_grad) else Poison.apply(output)

    with ppo.model.pretrained_model.transformer.ln_f.register_forward_hook(poison):
        assert ppo.step(*tiny.batch((3, 4, 5)))["ppo/updates"] == 0
    ppo.save_pretrained(folder / "after")
    ppo.accelerator.wait_for_everyone()
    assert runs.saved_weights(folder / "before").equal(runs.saved_weights(folder / "after"))
    # Under DeepSpeed's fp16, the loss scale has to fall first.
    steps = 12 if ppo.accelerator.state.deepspeed_plugin else 1
    assert any(ppo.step(*tiny.batch((3, 4, 5)))["ppo/updates"] == 1 for _ in range(steps))
    assert_ranks_agree(ppo)


class Poison(torch.autograd.Function):
    @staticmethod
    def forward(_, states):
        return states.clone()

    @staticmethod
    def backward(_, grad):
        return grad * torch.nan


def main_alone(folder):
    logging = {"log_with": "tensorboard", "project_kwargs": {"logging_dir": str(folder)}}
    ppo, (queries, responses, _) = build(**logging), tiny.batch((2, 3, 4))
    scores = [10.0 * RANK] * 3
    stats = ppo.step(queries, responses, scores)
    if not ppo._engine.backend.shards_weights and ppo.accelerator.is_main_process:
        draw(ppo, queries)
        ppo.save_pretrained(folder / "model")
        AutoModelForCausalLM.from_pretrained(folder / "model")
    if ppo.accelerator.is_main_process:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        ppo.log_stats(stats, {}, scores)
        events = EventAccumulator(str(folder / "ppotune")).Reload()
        assert events.Scalars("env/reward_mean")[0].value == 5
    ppo.accelerator.wait_for_everyone()


def crash(folder):
    """One process fails in the middle of an update, while the other waits in a collective."""
    comm._WAIT_TO_REPORT_A_FAILURE = timedelta(seconds=2)
    ppo = build()

    def fail(*_):
        if RANK and torch.is_grad_enabled():
            raise ArithmeticError("the planted fault")

    ppo.model.pretrained_model.transformer.h[1].register_forward_hook(fail)
    ppo.step(*tiny.batch())
