"""Writes an adapter's stopped run and checkpoint, on a bf16 base, into a folder of write.py's.

    PYTHONPATH=tests:tests/support python tests/formats/write_adapters.py 69893de

A quantised base is not stored, so a later version has to quantise it as this one did.
"""

import json
import os
import sys
from pathlib import Path

import runs
import tiny
import torch
from formats import write

import ppotune

LOADING = {"lora": {"dtype": torch.bfloat16}, "qlora": {"load_in_4bit": True}}
RUN = {"lora": True, "lora_rank": 2, "load_in_4bit": True, "keep_best": False, "exp_name": "run"}


def build(folder, **loading):
    model = ppotune.AutoModelForCausalLMWithValueHead.from_pretrained(
        Path(folder, "base"), peft_config=tiny.lora(r=2), **loading
    )
    return tiny.trainer(model)


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    model = tiny.language_model("llama", layers=1, attention_bias=True, **write.SIZES)
    tiny.jitter(model)
    # Too small for fp16, like a few weights of every real model.
    model.get_input_embeddings().weight.data[1, 0] = 1e-9
    tiny.saved(model.bfloat16(), "base")
    expected = {}
    for name, loading in LOADING.items():
        trainer = build(".", **loading)
        trainer.step(*tiny.batch())
        trainer.save_checkpoint(name)
        expected[name] = tiny.outputs(trainer.model).tolist()

    result = runs.train("base", "run", iterations=2, checkpoint_every=2, **RUN)
    expected["run"] = tiny.outputs(result.model).tolist()
    write.make_portable(Path("run"))
    # An adapter records the absolute path of its base.
    config = Path("run/adapter_config.json")
    config.write_text(config.read_text().replace(str(Path("base").resolve()), "base"))
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(__file__).resolve().parent / sys.argv[1] / "adapters")
