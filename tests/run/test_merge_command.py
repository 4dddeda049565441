"""`ppotune merge`."""

import json
import shutil
from pathlib import Path

import pytest
import runs
import tiny
import torch
import transformers as hf
from peft import IA3Config, PeftModel, PromptTuningConfig, get_peft_model

from ppotune import AutoModelForCausalLMWithValueHead
from ppotune.cli.main import main
from ppotune.models.precision import keep_differentiable
from ppotune.run.output_dir import OutputDir

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative", "ignore::UserWarning:peft"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]
Causal = hf.AutoModelForCausalLM


def merge(words):
    main(["merge", *words.split()])


def logits(model):
    ids = torch.tensor([[3, 9, 4, 7]], device=model.device)
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, **extra).logits.detach().cpu()


def assert_merged(adapted, folder="out", kind=Causal, tolerance=1e-5):
    merged, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert tiny.relative_error(logits(merged), logits(adapted)) < tolerance
    with adapted.disable_adapter():
        assert tiny.relative_error(logits(merged), logits(adapted)) > 10 * tolerance


def foreign_adapter(base, config=None, kind=Causal, **options):
    """As PEFT saves it: without a tokenizer or a manifest."""
    model = get_peft_model(kind.from_pretrained(base, **options), config or tiny.lora())
    tiny.jitter(model, 0.05)
    model.save_pretrained("adapter")
    return model


def test_a_run_and_its_best(model_folder, capsys):
    words = tiny.tokenizer(chat_template="its own")
    options = {"iterations": 1, "learning_rate": 0.01, "fast_paths": False}
    result = runs.train(model_folder, "run", lora=True, tokenizer=words, **options)
    merge("run --output-dir out")
    assert_merged(result.model.pretrained_model)
    assert hf.AutoTokenizer.from_pretrained("out").chat_template == "its own"
    assert not [path for path in Path("out").iterdir() if "adapter" in path.name or path.is_dir()]
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1
    assert not AutoModelForCausalLMWithValueHead.from_pretrained("out").is_peft_model

    merge("run/best --output-dir run/merged")
    best = PeftModel.from_pretrained(Causal.from_pretrained(model_folder), "run/best")
    assert tiny.relative_error(logits(Causal.from_pretrained("run/merged")), logits(best)) < 1e-5
    before = runs.contents("run")
    for words in ("run --output-dir run/best", "run/best --output-dir run"):
        with pytest.raises(SystemExit):
            merge(f"{words} --overwrite")
        assert "belongs to a run" in capsys.readouterr().err
    assert runs.contents("run") == before


ADAPTERS = {
    "dora": tiny.lora(use_dora=True),
    "ia3": IA3Config(),
    "tied head": tiny.lora(target_modules=["lm_head"]),
    "tied embeddings": tiny.lora(target_modules=["wte"]),
    "both, kept tied": tiny.lora(target_modules=["wte"], ensure_weight_tying=True),
    "own head": tiny.lora(modules_to_save=["lm_head"]),
    "own tokens": tiny.lora(trainable_token_indices=[3, 4]),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_foreign_adapter(name):
    adapted = foreign_adapter(tiny.saved(tiny.language_model("gpt2"), "base"), ADAPTERS[name])
    merge("adapter --output-dir out")
    assert_merged(adapted)
    assert hf.AutoTokenizer.from_pretrained("out").chat_template == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize("targets", ["all-linear", ["q", "lm_head"]])
def test_an_encoder_decoder_whose_base_has_moved(targets):
    kind, config = hf.AutoModelForSeq2SeqLM, tiny.lora(task_type=None, target_modules=targets)
    adapted = foreign_adapter(tiny.saved(tiny.seq2seq_model(), "base"), config, kind)
    Path("base").rename("moved")
    merge("adapter --output-dir out --base moved")
    assert_merged(adapted, kind=kind)


def test_a_half_precision_base_loses_nothing_unless_asked():
    base = tiny.saved(tiny.language_model("llama").to(torch.bfloat16), "base")
    adapted = foreign_adapter(base, dtype=torch.float32)
    merge("adapter --output-dir out")
    assert_merged(adapted)
    merge("adapter --output-dir out --overwrite --dtype auto")
    assert Causal.from_pretrained("out").dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("is_stored_so", [False, True])
def test_a_quantised_base(is_stored_so, model_folder):
    pytest.importorskip("bitsandbytes")
    base, options = model_folder, {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True)}
    if is_stored_so:
        base, options = tiny.saved(Causal.from_pretrained(base, **options), "base"), {}
    # Left alone, bitsandbytes may pick a CPU kernel that computes in bf16.
    adapted = foreign_adapter(base, **options)
    keep_differentiable(adapted)
    flags = " --load-in-4bit --bnb-4bit-quant-type fp4 --bnb-4bit-use-double-quant False"
    merge("adapter --output-dir out" + flags * (not is_stored_so))
    assert_merged(adapted, tolerance=1e-3)
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())


def test_the_base_is_asked_for_at_its_revision(hub, monkeypatch):
    tiny.policy("llama").push_to_hub("tester/base", tokenizer=tiny.tokenizer())
    adapted = foreign_adapter("tester/base", tiny.lora(revision="v2"))
    asked, load = [], Causal.from_pretrained
    monkeypatch.setattr(
        Causal, "from_pretrained", lambda *a, **k: asked.append(k.get("revision")) or load(*a, **k)
    )
    merge("adapter --output-dir out")
    assert asked == ["v2"]
    assert_merged(adapted)


def test_only_our_files_are_replaced_and_never_an_input(model_folder, capsys):
    AutoModelForCausalLMWithValueHead.from_pretrained(model_folder).save_pretrained("base")
    foreign_adapter("base")
    Path("out").mkdir()
    Path("out/README.md").write_text("mine")
    merge("adapter --output-dir out")
    merge("adapter --output-dir out --overwrite")
    assert Path("out/README.md").read_text() == "mine"
    shutil.copytree(model_folder, "theirs")
    Path("link").symlink_to("base")
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(Causal.from_pretrained("base"), prompt).save_pretrained("virtual")
    tiny.saved(tiny.language_model("llama", hidden_size=16), "narrow")
    before = runs.contents(".")
    refusals = {
        "adapter --output-dir out": "Set --overwrite",
        "adapter --output-dir adapter --overwrite": "would replace the input",
        "adapter --output-dir link --overwrite": "would replace the input",
        "adapter --output-dir theirs --overwrite": "ppotune did not write",
        "adapter --output-dir out/README.md": "is a file",
        "adapter --output-dir busy": "Another run is writing",
        "adapter --output-dir new --base narrow": "Check that this is its base",
        "adapter --output-dir new --revision v2": "is a folder",
        "base --output-dir new": "no adapter",
        "./absent --output-dir new": "absent",
        "virtual --output-dir new": "virtual tokens",
    }
    for words, message in refusals.items():
        with OutputDir(Path("busy"), "best").locked(), pytest.raises(SystemExit):
            merge(words)
        assert message in capsys.readouterr().err
    assert runs.contents(".") == before
    assert not Path("new").exists()


@pytest.mark.parametrize("flags", ["", " --no-load-in-4bit"])
def test_a_quantised_runs_adapter_is_merged_into_the_base_that_it_trained_on(flags, model_folder):
    pytest.importorskip("bitsandbytes")
    options = {"lora": True, "load_in_4bit": True, "iterations": 1, "eval_size": 0}
    trained = runs.train(model_folder, "run", **options).model.pretrained_model
    merge("run --output-dir out" + flags)
    on_the_original = PeftModel.from_pretrained(Causal.from_pretrained(model_folder), "run")
    assert_merged(on_the_original if flags else trained, tolerance=1e-3)
