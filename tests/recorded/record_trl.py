"""Records what TRL 0.11.4 computes and saves, for the tests. Run it with `make record`.

Right padding, SGD and one minibatch avoid the cases in which TRL is wrong. Its score scaling
crashes, so only the naive PPO checks ours.
"""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import torch
import trl
from peft import LoraConfig
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).resolve().parent
RATE = 0.05
VOCABULARY = 24
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
_SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "gpt2": _COMMON | _SIZES | {"max_position_embeddings": 24},
    "llama": _COMMON | _SIZES | {"intermediate_size": 16},
}
CASES = {
    "defaults": ("gpt2", {}),
    "llama": ("llama", {"horizon": 20, "target": 0.01}),
    "abs": ("gpt2", {"kl_penalty": "abs", "adap_kl_ctrl": False}),
    "mse": ("gpt2", {"kl_penalty": "mse", "gamma": 0.9, "lam": 0.8}),
    "whiten": ("gpt2", {"whiten_rewards": True}),
    "full": ("llama", {"kl_penalty": "full", "cliprange": 0.05, "cliprange_value": 0.02}),
    "scores": ("gpt2", {"score_clip": 0.8}),
}


def draw_batch(rng, equal_lengths):
    def rows(longest):
        lengths = [longest if equal_lengths else rng.randint(2, longest) for _ in range(4)]
        return [[rng.randrange(1, VOCABULARY) for _ in range(length)] for length in lengths]

    return {"queries": rows(6), "responses": rows(9), "scores": [rng.gauss(1, 2) for _ in range(4)]}


def snapshot(model, prefix):
    return {f"{prefix}/{name}": p.detach().clone() for name, p in model.named_parameters()}


def record(name, architecture, settings):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **MODELS[architecture])
    )
    model = trl.AutoModelForCausalLMWithValueHead.from_pretrained(base)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="1"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", padding_side="right")
    settings = {"batch_size": 4, "mini_batch_size": 4, "ppo_epochs": 2} | settings
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    trainer = trl.PPOTrainer(trl.PPOConfig(**settings), model, None, tokenizer, optimizer=optimizer)
    weights, steps, rng = snapshot(model, f"{name}/start"), [], random.Random(0)
    for _ in range(3):
        # When TRL whitens rewards, padding earns some too.
        batch = draw_batch(rng, equal_lengths="whiten_rewards" in settings)
        stats = trainer.step(*([torch.tensor(row) for row in column] for column in batch.values()))
        floats = {k: np.asarray(v).item() for k, v in stats.items() if np.size(v) == 1}
        steps.append(batch | {"stats": {k: v for k, v in floats.items() if "time/" not in k}})
    case = {"architecture": architecture, "model": MODELS[architecture], "settings": settings}
    return case | {"rate": RATE, "steps": steps}, weights | snapshot(model, f"{name}/end")


def save_folders():
    """One model in each of TRL's formats, and what each computes for the same tokens."""
    shutil.rmtree("trl_folders", ignore_errors=True)
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt2", **MODELS["gpt2"])
    AutoModelForCausalLM.from_config(config).save_pretrained("trl_folders/base")
    lora = LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    formats = {
        "single": (None, {}),
        "shards": (None, {"max_shard_size": "4KB"}),
        "pickle": (None, {"safe_serialization": False}),
        "pickle_shards": (None, {"safe_serialization": False, "max_shard_size": "4KB"}),
        "lora": (lora, {}),
    }
    outputs = {}
    for name, (adapter, options) in formats.items():
        wrapper = trl.AutoModelForCausalLMWithValueHead
        model = wrapper.from_pretrained("trl_folders/base", peft_config=adapter).eval()
        folder = Path("trl_folders", name)
        folder.mkdir()
        model.save_pretrained(str(folder), **options)
        (folder / "README.md").unlink(missing_ok=True)
        logits, _, values = model(torch.tensor([[1, 2, 3]]))
        outputs[name] = {"logits": logits[0, -1].tolist(), "values": values[0].tolist()}
    Path("trl_folders/outputs.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    assert trl.__version__ == "0.11.4"
    os.chdir(HERE)
    save_folders()
    cases, weights = {}, {}
    for name, case in CASES.items():
        cases[name], recorded = record(name, *case)
        weights |= recorded
    (HERE / "trl_steps.json").write_text(json.dumps(cases) + "\n")
    save_file(weights, HERE / "trl_weights.safetensors")
