"""What each process of a launch runs: many checks, since starting takes longer than they do.

    launched.py FOLDER MODE/CHECK...

An update case runs the same function as the test does alone, on its share of the rows. Each check
that passes leaves its result in FOLDER/MODE/CHECK/result_PROCESS.json. A launch starts in its first
mode. For each later one, accelerate starts afresh from that mode's template.
"""

import faulthandler
import gc
import json
import os
import shutil
import signal
import sys
import time
import warnings
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import agents
import launching
import pytest
import runs
import tiny
import torch
import vllm_server
from accelerate.state import AcceleratorState
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, pipeline

import ppotune
from ppotune import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    PPOConfig,
    PPOTrainer,
)
from ppotune.compat import trlx
from ppotune.distributed import comm, sharded
from ppotune.distributed.runtime import Runtime
from ppotune.errors import InputError, PPOWarning
from ppotune.models import saving
from ppotune.models.placement import is_fsdp_launch
from ppotune.run.report import page
from ppotune.training.engine import Engine
from ppotune.user_code import retries

RANK = int(os.environ.get("RANK", 0))
COUNT = int(os.environ.get("WORLD_SIZE", 1))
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
# Fetching is slow over gloo, so the other checks do it once an update.
FETCHING_EVERY_WEIGHT = {"all weights", "lora", "t5", "value model", "subclass without a row"}
FETCHING_EVERY_WEIGHT |= {"no usable row on one", "sampling_in_lockstep"}
# For checks that never sample, so that no time goes to the sampler's probe.
NO_SAMPLER = {"disabled_fast_paths": ["decode_loop", "gathered_weights"]}
# Under FSDP2 and alone, these leave a checkpoint after their first step.
RESHARDED = ["adam", "lora", "shared layers", "value model"]
EXPECTED_WARNINGS = {
    "no usable row on one": ["Rows [0, 1] are left out"],
    "subclass without a row": ["Rows [0, 1] are left out"],
    "skipped update": ["Skipped an update: its mean probability ratio"],
    "from_one_process": ["The checkpoint's 1 processes are now 2"],
    "half_precision_base": ["Rows [0, 1] are left out"],
    "main_alone": ["The table of texts lacks"],
    "overflow": ["Skipped an update: its gradient"],
}


class Subclass(PPOTrainer):
    def loss(self, *arguments):
        policy, value, stats = super().loss(*arguments)
        return policy, 2 * value, stats

    def compute_advantages(self, *arguments):
        return super().compute_advantages(*arguments)


def build(architecture="gpt2", sgd=0.05, **options):
    special = {n: options.pop(n, False) for n in ("lora", "reference", "critic", "subclass")}
    if architecture == "t5":
        model = AutoModelForSeq2SeqLMWithValueHead(tiny.seq2seq_model())
    else:
        adapter = tiny.lora(init_lora_weights=False) if special["lora"] else None
        model = tiny.policy(architecture, peft_config=adapter)
    critic = tiny.classifier(["reward"]) if special["critic"] else None
    trained = torch.nn.ModuleList(filter(None, [model, critic])).parameters()
    arguments = {
        "ref_model": tiny.language_model("llama", seed=2) if special["reference"] else None,
        "optimizer": sgd and torch.optim.SGD(trained, lr=sgd, momentum=0.5),
        "num_shared_layers": options.pop("num_shared_layers", None),
        "dataset": options.pop("dataset", None),
    }
    defaults = {"batch_size": 6 // COUNT, "ppo_epochs": 2, "token_budget": 24, "horizon": 20}
    config = PPOConfig(**defaults | {"learning_rate": 1e-3} | options)
    kind = Subclass if special["subclass"] else PPOTrainer
    ppo = kind(config, model, tokenizer=tiny.tokenizer(), value_model=critic, **arguments)
    assert ppo.accelerator.num_processes == COUNT
    if is_fsdp_launch():
        models = torch.nn.ModuleList(filter(None, [ppo.model, ppo.ref_model, ppo.value_model]))
        for parameter in (*models.parameters(), *ppo.optimizer.param_groups[0]["params"]):
            assert isinstance(parameter, DTensor)
            assert len(parameter.to_local()) == (len(parameter) + 1 - RANK) // 2
    return ppo


def weights_here(ppo):
    """The policy's weights as this process computes with them."""
    backend = ppo._engine.backend
    if not backend.shards_weights:
        return tiny.weights(ppo.model)
    return torch.cat([backend._whole(p, torch.float32).flatten() for p in ppo.model.parameters()])


def assert_ranks_agree(ppo):
    first, second = ppo._engine.comm.all_gather("a check", weights_here(ppo))
    assert first.equal(second)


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


def draw(ppo, queries, **options):
    options = {"do_sample": True, "max_new_tokens": 6, "return_prompt": False} | options
    return ppo.generate(queries, **options)


def sample_unevenly(*settings, **common):
    """Processes differ in their prompts, lengths, batches and routes."""
    queries = tiny.batch((1,) * (1 + 2 * RANK), seed=RANK)[0]
    greedy = {"do_sample": False, "max_new_tokens": 2 + 2 * RANK, "eos_token_id": None}
    plain = tiny.language_model()
    expected = [plain.generate(q[None], **greedy)[0, len(q) :].tolist() for q in queries]
    for options in settings:
        ppo = build(**options | common)
        for route in ({"batch_size": 2}, {"max_time": 1e6} if RANK else {}):
            for rows in draw(ppo, queries, generate_ref_response=True, **greedy | route):
                assert [row.tolist() for row in rows] == expected
    for options in ({"architecture": "t5"}, {"lora": True}):
        ppo = build(**options | common, ppo_epochs=1, token_budget=256)
        for route in ({}, {"repetition_penalty": 1.1} if RANK else {}):
            responses = draw(ppo, queries, max_new_tokens=3, **route)
            ppo.step(queries, responses, list(range(len(queries))))
    return ppo


def sampling_in_lockstep(folder):
    ppo = sample_unevenly({}, {"fast_paths": False}, disabled_fast_paths=["gathered_weights"])
    assert {"decode_loop", "gathered_weights"} & set(ppo.fast_paths) == {"decode_loop"}


def sampling_from_a_copy(folder):
    ppo, queries = build("llama", ppo_epochs=1, token_budget=256), tiny.batch((1, 1))[0]
    assert {"gathered_weights", "decode_loop", "packing"} <= set(ppo.fast_paths)
    backend, greedy = ppo._engine.backend, {"do_sample": False, "eos_token_id": None}

    def tokens(**options):
        return [row.tolist() for row in draw(ppo, queries, **greedy | options)]

    def collectives_of(work):
        group = torch.distributed.group.WORLD
        before = group._get_sequence_number_for_group()
        work()
        return group._get_sequence_number_for_group() - before

    assert collectives_of(tokens) == len(list(ppo.model.pretrained_model.parameters()))
    assert collectives_of(lambda: tokens(max_new_tokens=3 + 9 * RANK)) == 0
    ppo.step(*tiny.batch())
    # An edit of one rank's shard reaches all.
    before = tokens()
    backend.local_part(ppo.model.pretrained_model.lm_head.weight).mul_(-1 if RANK else 1)
    edited = tokens()
    ppo.save_pretrained(folder)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    expected = [plain.generate(q[None], max_new_tokens=6, **greedy)[0, len(q) :] for q in queries]
    assert before != edited == [row.tolist() for row in expected]

    with (
        patch.object(sharded, "free_bytes", lambda _: 1000 if RANK else 2**30),
        warnings.catch_warnings(record=True, action="always", category=PPOWarning) as caught,
    ):
        assert tokens() == tokens() == edited
    assert sum("every block for every token" in str(each.message) for each in caught) == 1 - RANK
    assert "gathered_weights" not in ppo.fast_paths


def sampling(folder):
    # Without fast paths, sharded weights are sampled in lockstep, which has a check of its own.
    is_sharded = is_fsdp_launch() or os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") == "3"
    sample_unevenly({}, *([] if is_sharded else [{"fast_paths": False}]))
    ppo = build()
    drawn = draw(ppo, [[1, 2]], max_new_tokens=20, eos_token_id=-1)[0].tolist()
    everyones = ppo._engine.comm.all_gather("a check", drawn)
    assert everyones[0] != everyones[1]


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


def selection(folder):
    """Equal groups are replaced and cut-off responses left out, whichever rank drew them."""

    def reward(prompts, output_ids):
        pairs = zip(prompts, output_ids, strict=True)
        return [sum(ids) * (int(prompt.split()[0][1:]) % 2) for prompt, ids in pairs]

    options = {"advantage_estimator": "grpo", "samples_per_prompt": 4, "batch_size": 8}
    options |= {"dynamic_sampling": True, "dynamic_sampling_rounds": 20, "mask_unfinished": True}
    options |= {"max_new_tokens": 3, "generation_kwargs": {"eos_token_id": list(range(20))}}
    options |= {"mini_batch_size": 8, "iterations": 2, "eval_size": 0}
    with patch.object(Engine, "train_on", autospec=True, side_effect=Engine.train_on) as train_on:
        metrics = runs.train(folder.parents[1] / "model", folder, reward, **options).metrics
    engine, cut_off = train_on.call_args.args[0], 0
    for record, call in zip(metrics, train_on.call_args_list, strict=True):
        rows = [row for own in engine.comm.all_gather("a check", call.args[1]) for row in own]
        assert [row.prompt[0] % 2 for row in rows] == [1] * 16
        assert all(any(row.trained) == (row.finish_reason == "stop") for row in rows)
        lengths = [len(row.response) for row in rows if any(row.trained)]
        assert record["tokens/responses_len_mean"] == pytest.approx(sum(lengths) / len(lengths))
        assert (record["objective/equal_groups"], record["ppo/updates"]) == (0, 1)
        cut_off += len(rows) - len(lengths)
    assert cut_off
    assert sum(record["replaced_groups"] for record in metrics)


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
    # Under fp16, the loss scale has to fall first.
    assert any(ppo.step(*tiny.batch((3, 4, 5)))["ppo/updates"] == 1 for _ in range(12))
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


def main_saves_shards_alone(folder):
    ppo = build(fast_paths=False)
    if ppo.accelerator.is_main_process:
        with (
            patch.object(comm, "_WAIT_TO_SAVE", timedelta(seconds=0.5)),
            pytest.raises(InputError, match="every process must call save_pretrained"),
        ):
            ppo.save_pretrained(folder)
    ppo.accelerator.wait_for_everyone()
    # The processes cannot talk in this group any more.
    comm._side_group.cache_clear()


def saving_in_parts(folder):
    """One has tied weights, and transformers stores the other's experts apart."""
    for architecture in ("gpt2", "mixtral"):
        ppo = build(architecture, fast_paths=False)
        with patch.object(saving, "_PARAMETERS_IN_A_PART", 1):
            ppo.save_pretrained(folder)
        assert len(list(folder.glob("*.safetensors"))) == 3
        model, strays = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(strays.values())
        assert tiny.weights(model).equal(tiny.weights(tiny.language_model(architecture)))


def loading_shards(folder):
    """Nothing is copied or upcast before it is sharded, and all take the main rank's draws."""
    model = AutoModelForCausalLMWithValueHead.from_pretrained(folder.parents[1] / "half")
    assert model.pretrained_model.dtype == torch.bfloat16
    expected = tiny.weights(model.pretrained_model)
    torch.nn.init.constant_(model.pretrained_model.lm_head.weight, 1 + RANK)
    expected[-model.pretrained_model.lm_head.weight.numel() :] = 1
    with patch.object(torch.nn.Parameter, "__deepcopy__", side_effect=AssertionError):
        ppo = tiny.trainer(model)
    for each in (ppo.model, ppo.ref_model):
        whole = [p.full_tensor() for p in each.pretrained_model.parameters()]
        assert {p.dtype for p in whole} == {torch.float32}
        assert torch.cat([p.flatten() for p in whole]).equal(expected)
    before = tiny.outputs(ppo.ref_model)
    ppo.step(*tiny.batch())
    assert tiny.outputs(ppo.ref_model).equal(before)
    assert not tiny.outputs(ppo.model).equal(before)


def half_precision_base(folder):
    """An adapter on frozen bf16 weights, with checkpointed blocks and a process without a row."""
    options = {"dtype": torch.bfloat16, "peft_config": tiny.lora()}
    model = AutoModelForCausalLMWithValueHead.from_pretrained(folder.parents[1] / "half", **options)
    ppo, (queries, responses, scores) = (
        tiny.trainer(model, gradient_checkpointing=True),
        tiny.batch((3, 4)),
    )
    dtypes = {(p.requires_grad, p.dtype) for p in model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    before = tiny.outputs(model)
    assert ppo.step(queries, [[], []] if RANK else responses, scores)["ppo/updates"] == 1
    assert not tiny.outputs(model).equal(before)
    assert_ranks_agree(ppo)


def what_cannot_be_sharded(folder):
    model = tiny.policy()
    with pytest.raises(InputError, match="cannot shard the state of this Adagrad"):
        PPOTrainer(PPOConfig(), model, optimizer=torch.optim.Adagrad(model.parameters()))
    with (
        patch.dict(os.environ, FSDP_TRANSFORMER_CLS_TO_WRAP="GPT2Block,GPT2MLP"),
        pytest.raises(InputError, match="names GPT2MLP"),
    ):
        tiny.trainer(model)
    tiny.trainer(model)
    with pytest.raises(InputError, match="is sharded already"):
        tiny.trainer(model)


def damaged_shard(folder):
    """Each rank checks some of the files, and all hear of the damage."""
    ppo = build()
    ppo.save_checkpoint(folder / "checkpoint")
    if RANK:
        os.truncate(max((folder / "checkpoint").glob("shard-*")), 20)
    ppo.accelerator.wait_for_everyone()
    with pytest.raises(InputError, match="is damaged: shard-00002"):
        ppo.load_checkpoint(folder / "checkpoint")


def reward_models(folder):
    judge, ppo = folder.parents[1] / "judge", build(fast_paths=False)
    plugin = ppo.accelerator.state.deepspeed_plugin
    with plugin.zero3_init_context_manager(enable=False) if plugin else nullcontext():
        sentiment = pipeline("text-classification", str(judge))
    # Unequal numbers of calls would hang if the model were sharded.
    for _ in range(1 + RANK):
        scores = {each["label"]: each["score"] for each in sentiment("w5 w6 <eos>", top_k=None)}
        ours = ppotune.RewardModel(judge, "POSITIVE")(["w5 w6"])
        assert ours == pytest.approx([scores["POSITIVE"]])


def whole_run(folder):
    model, sizes = folder.parents[1] / "model", []
    options = {"checkpoint_every": 2, "eval_size": 1, "eval_every": 2, "lora": True}

    def high_words(outputs):
        sizes.append(len(outputs))
        return runs.high_words(outputs)

    def failing(outputs):
        if RANK and len(sizes) >= 3:
            raise KeyError("only here")
        return high_words(outputs)

    result = runs.train(model, folder / "whole", high_words, **options)
    assert max(sizes) == 4
    assert len(result.metrics) == 4
    sizes.clear()
    failing.__name__ = "high_words"
    with pytest.raises(InputError, match="only here"):
        runs.train(model, folder / "resumed", failing, **options)
    runs.train(model, folder / "resumed", high_words, resume=True, **options)

    def interrupted(outputs):
        if RANK and len(sizes) == 2:
            signal.raise_signal(signal.SIGTERM)
        return high_words(outputs)

    sizes.clear()
    interrupted.__name__ = "high_words"
    with pytest.raises(SystemExit):
        runs.train(model, folder / "stopped", interrupted, **options)
    runs.train(model, folder / "stopped", high_words, resume=True, **options)
    for other in ("resumed", "stopped"):
        runs.assert_same_run(folder / "whole", folder / other)
    texts = [text for text in runs.log(folder / "whole", "samples") if text["stage"] == "train"]
    assert len({text["prompt"] for text in texts[:8]}) == 8


def steered_rate(folder):
    """Gives the rate of each iteration. In two, the second rank has no row to be measured."""

    def high_words(outputs, trainer_state):
        is_idle = RANK and trainer_state.global_step in (0, 2)
        return [None] * len(outputs) if is_idle else runs.high_words(outputs)

    def rates(name, **options):
        options |= {"learning_rate": None, "checkpoint_every": 2, "mini_batch_size": 4}
        options |= {"eval_size": 0, "max_new_tokens": 3, "ppo_epochs": 2}
        metrics = runs.train(folder.parents[1] / "model", folder / name, high_words, **options)
        return [record["ppo/learning_rate"] for record in metrics.metrics]

    def leave_a_killed_run():
        shutil.copytree(folder / "whole", folder / "resumed")
        shutil.rmtree(folder / "resumed" / "checkpoint_4")

    whole, ranks = rates("whole"), comm.Comm.of_this_launch()
    ranks.on_main("a check", leave_a_killed_run)
    with patch.object(Engine, "train_on", autospec=True, side_effect=Engine.train_on) as train_on:
        assert rates("resumed", resume=True) == whole
    assert train_on.call_count == 2
    ranks.all_gather("a check", None)
    runs.assert_same_run(folder / "whole", folder / "resumed")
    return whole


def ending_and_evaluating(folder):
    model, seen = folder.parents[1] / "model", []

    def watch(metrics):
        seen.append(metrics["iteration"])
        return 1 / (metrics["iteration"] - 1) == 1

    options = {"ref_model": model, "callbacks": [watch], "eval_size": 3, "keep_best": False}
    options |= {"eval_samples_per_prompt": 3, "max_new_tokens": 2}
    with pytest.raises(InputError, match="ZeroDivisionError"):
        runs.train(model, folder / "run", **options)
    assert len(runs.train(model, folder / "run", resume=True, **options).metrics) == 2
    assert seen == ([] if RANK else [1, 2])
    assert runs.train(model, folder / "reached", stop_at_reward=0, **options).metrics == []
    result = ppotune.evaluate(
        folder / "run", runs.PROMPTS[:3], runs.high_words, samples_per_prompt=3, max_new_tokens=2
    )
    assert comm.Comm.of_this_launch().all_gather("comparing", result) == [result] * 2


def episodes(folder):
    class Uneven:
        """The second rank's episodes are longer, and no rank can be sent another's instance."""

        def reset(self):
            self.turns = 0

        def step(self, response):
            self.turns += 1
            return "w10", len(response), self.turns > 2 * RANK

    # With one prompt to evaluate on, the first rank has no share.
    options = {"eval_prompts": ["w9"], "batch_size": 2, "max_new_tokens": 2}
    result = agents.train(folder / "run", env=Uneven, **options)
    assert [each["episode/turns"] for each in result.metrics + result.evaluations] == [2, 3, 3]


def served(folder):
    """The first rank also runs the stand-in, which breaks down for a while."""
    model, ranks = folder.parents[1] / "model", comm.Comm.of_this_launch()
    for lora in (False, True):
        with vllm_server.serving(tiny.language_model("llama"), lora=lora) as server:
            url = ranks.all_gather("the address", server.address)[0]
            options = {"sampler_url": url, "overlap": True, "lora": lora, "eval_size": 1}
            server.fault = lambda _, body: (
                len(server.loaded) > 2 and body.get("max_tokens") == 5 and 400
            )
            with pytest.raises(OSError, match="status 400") as failure:
                runs.train(model, folder / str(lora), **options)
            assert "All 3 finished iterations are saved" in failure.value.__notes__[-1]
            server.fault = None
            result = runs.train(model, folder / str(lora), resume=True, **options)
            gaps = [each["objective/sampler_gap"] for each in result.metrics]
            assert [gap < 1e-5 for gap in gaps] == [True, False, False, True]
            assert len(server.loaded) == (0 if RANK else 5)
            ranks.all_gather("the server's end", None)


def adapter_with_biases(folder):
    model = tiny.policy(peft_config=tiny.lora(bias="all", init_lora_weights=False))
    expected = {
        name: w.clone()
        for name, w in get_peft_model_state_dict(
            model.pretrained_model, save_embedding_layers=False
        ).items()
    }
    ppo = tiny.trainer(model)
    ppo.save_pretrained(folder)
    ppo.accelerator.wait_for_everyone()
    saved = load_file(folder / "adapter_model.safetensors")
    assert [name for name, weight in expected.items() if not saved[name].equal(weight)] == []


def signal_in_sampling(folder):
    stopped_in("sampling", folder)


def signal_in_a_reward(folder):
    stopped_in("reward", folder)


def stopped_in(stage, folder):
    """A signal to one rank ends that stage of the second iteration, and all ranks save."""
    model, rewarded, late = tiny.language_model("llama"), [], []

    def interrupt(place):
        if RANK and place == stage and rewarded and runs.log(folder):
            signal.raise_signal(signal.SIGTERM)
            late.append(place)

    def high_words(outputs):
        interrupt("reward")
        rewarded.append(True)
        return runs.high_words(outputs)

    model.get_input_embeddings().register_forward_pre_hook(lambda *_: interrupt("sampling"))
    options = {"eval_size": 0, "generation_kwargs": {"eos_token_id": -1}}
    with pytest.raises(SystemExit):
        runs.train(model, folder, high_words, tokenizer=tiny.tokenizer(), **options)
    # Ranks in lockstep finish the forward pass that they are in.
    assert len(late) <= (stage == "sampling")
    assert (folder / "checkpoint_1/state/checkpoint.json").is_file()


def trlx_script(folder):
    sizes = []

    def reward_fn(samples, outputs, **_):
        sizes.append(len(samples))
        return runs.high_words(outputs)

    model = str(folder.parents[1] / "model")
    train = {"total_steps": 4, "batch_size": 2, "seq_length": 32, "eval_interval": 3}
    config = trlx.default_ppo_config().evolve(
        train=train | {"tracker": None, "checkpoint_dir": str(folder), "checkpoint_interval": 2},
        model={"model_path": model, "num_layers_unfrozen": 1},
        tokenizer={"tokenizer_path": model},
        method={"num_rollouts": 4, "ppo_epochs": 1, "gen_kwargs": {"max_new_tokens": 4}},
    )
    trained = trlx.train(reward_fn=True if RANK else reward_fn, prompts=runs.PROMPTS, config=config)
    assert sizes == ([] if RANK else [2, 8, 8, 2, 2])
    trained.accelerator.unwrap_model(trained.model).save_pretrained(folder / "final")
    trained.accelerator.wait_for_everyone()
    assert runs.saved_weights(folder / "final").equal(
        runs.saved_weights(folder / "checkpoint_4" / "hf_model")
    )


def crash(folder):
    """One process fails in the middle of an update, while the other waits in a collective."""
    comm._WAIT_TO_REPORT_A_FAILURE = timedelta(seconds=2)
    ppo = build()

    def fail(*_):
        if RANK and torch.is_grad_enabled():
            raise ArithmeticError("the planted fault")

    ppo.model.pretrained_model.transformer.h[1].register_forward_hook(fail)
    ppo.step(*tiny.batch())


def enter(mode, is_first):
    """Gives DeepSpeed's settings for sharding."""
    if not is_first:
        os.environ.update(launching.variables(mode))
        AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Runtime(PPOConfig(), []).accelerator
    assert accelerator.mixed_precision == launching.MODES[mode][1]
    if not mode.startswith("zero"):
        return {}
    settings = accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
    assert mode.startswith(f"zero{settings['stage']}")
    assert (settings["offload_optimizer"]["device"] == "cpu") == mode.endswith("offload")
    return settings


def main(root, checks):
    if "ACCELERATE_USE_DEEPSPEED" in os.environ:
        import deepspeed

        # Compiling it takes minutes, and gloo does its work.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # It wants a CPU with fp16 instructions, though torch does without.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    page.CHARTS, retries._SECONDS_BEFORE_RETRIES, entered = {}, (0,), None
    for check in checks:
        (mode, name), folder, started = check.split("/"), root / check, time.perf_counter()
        if mode != entered:
            sharding, entered = enter(mode, is_first=entered is None), mode
        folder.mkdir(parents=True, exist_ok=True)
        # DeepSpeed collects garbage many times for each engine, and would go through every object.
        gc.freeze()
        # ZeRO stage 3 keeps weights below this size on every process between updates.
        kept = 40 if name in FETCHING_EVERY_WEIGHT else 10**5
        sharding["stage3_param_persistence_threshold"] = kept
        print("Checking", check, flush=True)
        # A hang then ends with the place where each process stood.
        faulthandler.dump_traceback_later(int(os.environ.get("CHECK_SECONDS", 180)), exit=True)
        with warnings.catch_warnings(record=True, action="always", category=PPOWarning) as caught:
            result = update(name, folder) if name in CASES else globals()[name](folder)
        ours = [str(each.message) for each in caught if each.category is PPOWarning]
        expected = ("KL is negative", *EXPECTED_WARNINGS.get(name, ()))
        assert not [message for message in ours if not message.startswith(expected)], ours
        (folder / f"result_{RANK}.json").write_text(json.dumps([COUNT, result]))
        print(f"Passed {check} in {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
