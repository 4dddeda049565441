"""Loading and saving sharded weights."""

import os
from contextlib import nullcontext
from datetime import timedelta
from unittest.mock import patch

import pytest
import tiny
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, pipeline

import ppotune
from launched.trainers import RANK, assert_ranks_agree, build
from ppotune import (
    AutoModelForCausalLMWithValueHead,
    PPOConfig,
    PPOTrainer,
)
from ppotune.distributed import comm
from ppotune.errors import InputError
from ppotune.models import saving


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
        model, loading_info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(loading_info.values())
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
