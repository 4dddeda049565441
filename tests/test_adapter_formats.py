"""A quantised base is not stored, so it must be quantised again as it was in training."""

import json
import shutil
from pathlib import Path

import pytest
import runs
import tiny
import torch
from formats import write_adapters
from transformers import AutoModelForCausalLM

from ppotune import AutoModelForCausalLMWithValueHead, InputError
from ppotune.cli.main import main
from ppotune.engine_config import NF4
from ppotune.models.options import four_bit_options
from ppotune.upgrade import FP4

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")
load = AutoModelForCausalLMWithValueHead.from_pretrained


@pytest.fixture(autouse=True)
def among_the_stored_files(tmp_path, monkeypatch):
    stored = Path(write_adapters.__file__).parent / "69893de" / "adapters"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))


def expected(name):
    return pytest.approx(json.loads(Path("expected.json").read_text())[name], abs=0.02)


@pytest.mark.parametrize(("name", "options"), [("lora", {}), ("qlora", FP4)])
def test_a_checkpoint(name, options):
    trainer = write_adapters.build(".", **write_adapters.LOADING[name], **options)
    trainer.load_checkpoint(name)
    assert tiny.outputs(trainer.model).tolist() == expected(name)


def test_a_checkpoint_on_another_kind_of_four_bits_names_its_own():
    with pytest.raises(InputError, match="bnb_4bit_quant_type='fp4', bnb_4bit_use_double_quant=F"):
        write_adapters.build(".", load_in_4bit=True).load_checkpoint("qlora")


def test_a_run_resumes_on_the_base_that_it_had():
    result = runs.train("base", "run", iterations=3, resume=True, **write_adapters.RUN)
    assert [record["iteration"] for record in result.metrics] == [1, 2, 3]
    assert four_bit_options(result.model) == FP4


def test_a_saved_adapter_loads_and_merges_on_the_base_that_it_had():
    model = load("run", load_in_4bit=True)
    assert tiny.outputs(model).tolist() == expected("run")
    main(["merge", "run", "--output-dir", "merged", "--load-in-4bit"])
    ids = torch.tensor([[1, 2, 3]])
    merged = AutoModelForCausalLM.from_pretrained("merged")(ids.to("cpu")).logits
    assert tiny.relative_error(merged, model(ids.to(model.pretrained_model.device))[0].cpu()) < 0.01


@pytest.mark.parametrize(("given", "kind"), [({}, NF4), (FP4, FP4)])
def test_so_does_a_new_one(given, kind):
    runs.train("base", "new", iterations=1, **write_adapters.RUN, **given)
    assert four_bit_options(load("new", load_in_4bit=True)) == kind
