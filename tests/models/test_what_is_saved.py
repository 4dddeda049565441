"""Whatever is saved reloads to the trained logits, and stops where training stopped."""

import re
from pathlib import Path

import families
import peft
import pytest
import runs
import tiny
import torch
import transformers as hf
import yaml
from safetensors.torch import load_file, save_file

from ppotune import AutoModelForCausalLMWithValueHead as Wrapper
from ppotune.cli.main import main
from ppotune.errors import InputError

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")
IDS = torch.tensor([[5, 6, 7, 8]])
TEXT = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "eos_token_id": 0}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}
PROCESSOR = '{"image_processor_type": "Qwen2VLImageProcessor", "max_pixels": 12544}'


def multimodal(family, folder="base"):
    """Saves a tiny checkpoint of a family with a vision tower."""
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    linear |= {"layer_types": ["linear_attention", "full_attention"]}
    qwens = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    qwens |= {"out_hidden_size": 32, "num_position_embeddings": 16}
    per_layer = {"vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 4}
    text, tower = {
        "qwen3_5": (linear, qwens),
        "gemma3": ({}, TOWER | {"image_size": 8, "patch_size": 4}),
        "gemma4": (
            per_layer | {"global_head_dim": 16},
            TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        ),
    }[family]
    config = hf.AutoConfig.for_model(family, text_config=TEXT | text, vision_config=tower)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    families.tokenizer("qwen2").save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(PROCESSOR)
    return folder


@torch.no_grad()
def logits(model):
    return getattr(model, "pretrained_model", model).eval()(input_ids=IDS).logits


def assert_same(found, expected):
    torch.testing.assert_close(logits(found), logits(expected), atol=1e-4, rtol=1e-4)


def run_card(folder):
    """Runs the card's first example, and gives its variables."""
    variables = {}
    exec(re.search(r"(?s)```python\n(.*?)```", Path(folder, "README.md").read_text())[1], variables)
    return variables


def by_ids(output_ids):
    return [ids[0] / 64 for ids in output_ids]


def lora(**options):
    return {"peft_config": {"r": 2, "target_modules": "all-linear"} | options}


WAYS = {
    "all weights": {},
    "top block": {"num_layers_unfrozen": 1},
    "lora": {"lora": True},
    "dora": lora(use_dora=True),
    "pissa": lora(init_lora_weights="pissa"),
    "olora": lora(init_lora_weights="olora"),
    "fast pissa": lora(init_lora_weights="pissa_niter_4"),
    "fast pissa, rs": lora(
        init_lora_weights="pissa_niter_1", use_rslora=True, rank_pattern={"q_proj": 3}
    ),
}


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *(("llama", way) for way in WAYS),
        *((family, way) for family in ("qwen3_5", "gemma3") for way in ("all weights", "lora")),
    ],
)
def test_what_is_saved_has_the_trained_logits_and_stop_tokens(family, way, model_folder):
    base = model_folder if family == "llama" else multimodal(family)
    words = hf.AutoTokenizer.from_pretrained(base)
    stops = {"generation_kwargs": {"eos_token_id": [0, 9]}, "stop_sequences": [words.decode(11)]}
    trained = runs.train(
        base, "run", by_ids, iterations=2, eval_size=0, learning_rate=1e-2, **stops, **WAYS[way]
    )
    original = Wrapper.from_pretrained(base)
    assert (logits(trained.model) - logits(original)).abs().max() > 1e-2
    folders = ["run"]
    if trained.model.is_peft_model:
        main(["merge", "run", "--output-dir", "merged", "--dtype", "float32"])
        folders.append("merged")
    for folder in folders:
        ours = Wrapper.from_pretrained(folder)
        assert_same(ours, trained.model)
        assert ours.pretrained_model.generation_config.eos_token_id == [0, 9, 11]
        assert (
            family == "llama" or Path(folder, "preprocessor_config.json").read_text() == PROCESSOR
        )
    theirs = run_card("run")
    assert theirs["model"].config.model_type == hf.AutoConfig.from_pretrained(base).model_type
    assert_same(theirs["model"], trained.model)
    generate = hf.pipeline("text-generation", folders[-1])
    families.always_saying(generate.model, 9)
    ids = generate("w5", max_new_tokens=4, return_tensors=True)[0]["generated_token_ids"]
    assert ids == [*words.encode("w5"), 9]


def test_a_tower_is_kept_as_it_was():
    runs.train(multimodal("qwen3_5"), "run", by_ids, iterations=1, eval_size=0)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("base", "run"))
    assert before.keys() == after.keys()
    tower = [name for name in before if "visual" in name]
    assert tower
    assert all(before[name].equal(after[name]) for name in tower)


def test_a_critic_with_its_own_blocks_has_no_copy_of_a_frozen_tower():
    policy = Wrapper.from_pretrained(multimodal("gemma3"), freeze_towers=True)
    critic = tiny.trainer(policy, num_value_layers=1).value_model
    tower = [weight for name, weight in critic.named_parameters() if "vision_tower" in name]
    assert tower
    assert set(tower) <= set(policy.parameters())
    assert not any(weight.requires_grad for weight in tower)


@pytest.mark.parametrize("kind", [hf.AutoModelForImageTextToText, hf.AutoModelForCausalLM])
def test_anothers_adapter_opens_on_the_class_that_it_was_made_on(kind):
    base = str(Path(multimodal("qwen3_5")).resolve())
    tuned = peft.get_peft_model(kind.from_pretrained(base), tiny.lora())
    tiny.jitter(tuned, 0.2)
    tuned.save_pretrained("sft")
    assert_same(Wrapper.from_pretrained("sft"), tuned)
    main(["merge", "sft", "--output-dir", "merged", "--dtype", "float32"])
    assert_same(kind.from_pretrained("merged"), tuned)
    assert len(runs.train("sft", "run", iterations=1).metrics) == 1


def test_a_run_that_began_on_the_language_model_alone_resumes_on_it():
    base, settings = multimodal("qwen3_5"), {"lora": True, "eval_size": 0}
    runs.train(base, "run", iterations=1, model_class="causal_lm", **settings)
    saved = yaml.safe_load(Path("run/settings.yaml").read_text())
    del saved["model_class"]
    Path("run/settings.yaml").write_text(yaml.safe_dump(saved))
    model = runs.train(base, "run", iterations=2, resume=True, **settings).model
    assert type(model.pretrained_model.get_base_model()) is hf.Qwen3_5ForCausalLM


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapters_weight_that_finds_no_place_is_an_error(model_folder):
    tuned = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(model_folder), tiny.lora())
    tuned.save_pretrained("sft")
    weights = load_file("sft/adapter_model.safetensors")
    moved = {name.replace("layers.1", "layers.7"): weight for name, weight in weights.items()}
    save_file(moved, "sft/adapter_model.safetensors")
    with pytest.raises(InputError, match=r"14 weights of the adapter.*layers\.7.*no place"):
        Wrapper.from_pretrained("sft")


def test_a_base_that_was_changed_at_random_before_wrapping_is_refused():
    config = tiny.lora(init_lora_weights="pissa_niter_4")
    model = peft.get_peft_model(tiny.language_model("llama"), config)
    with pytest.raises(InputError, match="pissa_niter_4"):
        tiny.trainer(Wrapper(model))


@pytest.mark.parametrize("form", ["chat", "rendered", "env"])
@pytest.mark.parametrize(
    ("family", "end"), [("gemma3", "<end_of_turn>"), ("qwen2_5_base", "<|im_end|>")]
)
def test_a_response_ends_at_the_templates_end_of_turn(family, end, form):
    class Once:
        def reset(self):
            return None

        def step(self, response):
            return None, 0.0, True

    words, prompts = families.tokenizer(family), [[{"role": "user", "content": "Hi"}]]
    if form == "rendered":
        prompts = words.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True)
    stop = words.convert_tokens_to_ids(end)
    model = families.always_saying(families.model_for(words), stop)
    settings = {"env": Once, "prompts": ["Hi"]} if form == "env" else {"prompts": prompts}
    runs.train(
        model, "run", tokenizer=words, iterations=1, eval_size=0, fast_paths=False, **settings
    )
    assert {each["finish_reason"] for each in runs.log("run", "samples")} == {"stop"}
    assert runs.log("run")[0]["reply_tokens"] == 1
    assert hf.GenerationConfig.from_pretrained("run").eos_token_id == [words.eos_token_id, stop]


def test_plain_text_does_not_end_at_a_chats_token():
    words = families.tokenizer("gemma3")
    model = families.always_saying(families.model_for(words), words.get_vocab()["<end_of_turn>"])
    runs.train(model, "run", tokenizer=words, iterations=1, eval_size=0, fast_paths=False)
    assert runs.log("run")[0]["unfinished"] == 1


@pytest.mark.parametrize(
    ("own", "options", "expected"),
    [(7, {}, [7, 0]), (None, {}, [0]), (0, {"eos_token_id": 9}, [9]), (0, {"eos_token_id": -1}, 0)],
)
def test_a_trainers_model_is_saved_with_the_stop_tokens_of_its_responses(own, options, expected):
    ppo = tiny.trainer(tiny.policy(eos_token_id=own))
    ppo.generate([[1, 2]], do_sample=True, max_new_tokens=2, **options)
    ppo.generate([[1, 2]], max_new_tokens=2, eos_token_id=[] if expected == 0 else 33)
    ppo.save_pretrained("saved")
    assert (
        hf.AutoModelForCausalLM.from_pretrained("saved").generation_config.eos_token_id == expected
    )


def test_the_card_says_what_was_done_and_its_example_works(model_folder):
    settings = {"advantage_estimator": "grpo", "batch_size": 8, "chat": True, "iterations": 3}
    runs.train(model_folder, "run", lora=True, generation_kwargs={"eos_token_id": 9}, **settings)
    card = Path("run/README.md").read_text()
    assert "An adapter, tuned with GRPO" in card
    assert "<td>Responses</td><td>24</td>" in card
    assert not re.search(r"value head|PPO\b|1600|vf_coef|Once upon", card)
    assert "eos_token_id=[9]" in card
    assert run_card("run")["inputs"]["input_ids"].tolist() == [[2, 1, 0, 3]]


@pytest.mark.parametrize(("family", "target"), [("qwen3_moe", "gate_proj"), ("gemma4", "q_proj")])
def test_lora_targets_have_the_names_that_users_know(family, target):
    if family == "gemma4":
        multimodal(family)
    else:
        experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
        config = hf.AutoConfig.for_model(family, **TEXT | experts)
        tiny.saved(hf.AutoModelForCausalLM.from_config(config), "base")
    targets = [target, "up_proj"]
    trained = runs.train(
        "base", "run", by_ids, lora=True, lora_targets=targets, iterations=1, eval_size=0
    )
    assert not logits(trained.model).equal(logits(Wrapper.from_pretrained("base")))
    assert_same(Wrapper.from_pretrained("run"), trained.model)


def test_a_damaged_manifest_is_named():
    tiny.policy().save_pretrained("saved")
    Path("saved/ppotune.json").write_text('{"format_')
    with pytest.raises(InputError, match=r"ppotune\.json is damaged"):
        Wrapper.from_pretrained("saved")
