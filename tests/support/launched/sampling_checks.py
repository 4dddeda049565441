"""Sampling on ranks that differ in their prompts."""

import os
import warnings
from unittest.mock import patch

import tiny
import torch
from transformers import AutoModelForCausalLM

from launched.trainers import RANK, build, draw
from ppotune.distributed import sharded
from ppotune.errors import PPOWarning
from ppotune.models.placement import is_fsdp_launch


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
    backend.local_shard(ppo.model.pretrained_model.lm_head.weight).mul_(-1 if RANK else 1)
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
