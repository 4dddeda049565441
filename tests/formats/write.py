"""Writes what users store, as this version does, into a new folder beside this file.

    PYTHONPATH=tests/support python tests/formats/write.py v2

Run it when a format changes, and never write an existing folder again: test_formats.py shows that
later versions still open each of them.
"""

import json
import os
import sys
from pathlib import Path

import runs
import tiny

import ppotune

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


def go_on(trainer):
    trainer.step(*tiny.batch(seed=1))
    return tiny.outputs(trainer.model).tolist()


def build(folder):
    model = ppotune.AutoModelForCausalLMWithValueHead.from_pretrained(Path(folder, "base"))
    return tiny.trainer(model, use_score_scaling=True, mini_batch_size=2, horizon=10)


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    tiny.saved(tiny.language_model("llama", layers=1, **SIZES), Path("base"))
    trainer = build(".")
    trainer.step(*tiny.batch())
    trainer.save_pretrained("model")
    trainer.save_checkpoint("checkpoint", extra={"own": 7})
    expected = {"model": tiny.outputs(trainer.model).tolist(), "checkpoint": go_on(trainer)}
    Path("expected.json").write_text(json.dumps(expected) + "\n")

    runs.train("base", "run", iterations=2, checkpoint_every=2, keep_best=False, exp_name="run")
    Path("run/report.html").unlink()


if __name__ == "__main__":
    main(Path(__file__).resolve().parent / sys.argv[1])
