"""What the checks build, on one process or on several."""

import os

import tiny
import torch
from torch.distributed.tensor import DTensor

from ppotune import (
    AutoModelForSeq2SeqLMWithValueHead,
    PPOConfig,
    PPOTrainer,
)
from ppotune.models.placement import is_fsdp_launch

RANK = int(os.environ.get("RANK", 0))
COUNT = int(os.environ.get("WORLD_SIZE", 1))
# For checks that never sample, so that no time goes to the sampler's probe.
NO_SAMPLER = {"disabled_fast_paths": ["decode_loop", "gathered_weights"]}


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


def draw(ppo, queries, **options):
    options = {"do_sample": True, "max_new_tokens": 6, "return_prompt": False} | options
    return ppo.generate(queries, **options)
