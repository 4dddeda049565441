"""Writes what users store, as this version does, into a new folder beside this file.

    PYTHONPATH=tests/support python tests/formats/write.py NAME

The name is the format's version, or the commit of the release that wrote the folder.
v2 holds sharded checkpoints, which need a launch:

    ACCELERATE_USE_CPU=true PYTHONPATH=tests/support accelerate launch --num_processes 2 \\
        --config_file examples/accelerate_configs/fsdp2.yaml --mixed_precision no \\
        tests/formats/write.py v2

Run it when a format changes, and never write an existing folder again: test_formats.py shows that
later versions still open each of them.
"""

import json
import os
import sys
from pathlib import Path

import runs
import tiny
from accelerate import PartialState

import ppotune

RANK, COUNT = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


def go_on(trainer):
    """The first process has all the rows, so that any number of them takes the same step."""
    queries, responses, scores = tiny.batch(seed=1)
    trainer.step(queries, [[]] * 4 if RANK else responses, scores)
    return tiny.outputs(trainer.model).tolist()


def build(folder):
    model = ppotune.AutoModelForCausalLMWithValueHead.from_pretrained(Path(folder, "base"))
    return tiny.trainer(model, use_score_scaling=True, mini_batch_size=2 // COUNT, horizon=10)


def main(folder):
    with PartialState(cpu=True).main_process_first():
        if not RANK:
            folder.mkdir()
            tiny.saved(tiny.language_model("llama", layers=1, **SIZES), folder / "base")
    os.chdir(folder)
    trainer = build(".")
    trainer.step(*tiny.batch())
    trainer.save_pretrained("model")
    trainer.save_checkpoint("checkpoint", extra={"own": 7})
    expected = {"model": tiny.outputs(trainer.model).tolist(), "checkpoint": go_on(trainer)}
    Path("expected.json").write_text(json.dumps(expected) + "\n")

    steered = {"iterations": 2, "checkpoint_every": 2, "learning_rate": None}
    runs.train("base", "run", keep_best=False, exp_name="run", **steered)
    if not RANK:
        make_portable(Path("run"))


def make_portable(run):
    (run / "report.html").unlink()
    manifest = run / "ppotune-run.json"
    elsewhere = json.loads(manifest.read_text()) | {"working_directory": "/project"}
    manifest.write_text(json.dumps(elsewhere) + "\n")


if __name__ == "__main__":
    main(Path(__file__).resolve().parent / sys.argv[1])
