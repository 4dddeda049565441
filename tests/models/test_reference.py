import copy

import pytest
import tiny
import torch
from peft import get_peft_model

from ppotune import AutoModelForCausalLMWithValueHead, create_reference_model

pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")
GREEDY = {"return_prompt": False, "do_sample": False, "max_new_tokens": 8, "eos_token_id": -1}


def own_names(model, reference):
    shared = set(reference.parameters())
    return {name for name, p in model.pretrained_model.named_parameters() if p not in shared}


@pytest.mark.parametrize(
    ("architecture", "trained"),
    [
        ("gpt2", ("transformer.h.2.", "transformer.ln_f")),
        ("llama", ("model.layers.2.", "model.norm", "lm_head")),
        ("bloom", ("transformer.h.2.", "transformer.ln_f")),
        (
            "opt",
            tuple(f"model.decoder.{x}" for x in ("layers.2.", "final_layer_norm", "project_out")),
        ),
    ],
)
def test_shared_layers_are_stored_once_and_the_reference_never_changes(architecture, trained):
    ppo = tiny.trainer(tiny.policy(architecture, layers=3), num_shared_layers=2)
    names = dict(ppo.model.pretrained_model.named_parameters())
    assert own_names(ppo.model, ppo.ref_model) == {n for n in names if n.startswith(trained)}
    before = tiny.weights(ppo.ref_model)
    assert tiny.update_of(ppo, *tiny.batch()).any()
    assert tiny.weights(ppo.ref_model).equal(before)


@pytest.mark.parametrize("sampled", [False, True])
def test_shared_layers_run_once(sampled):
    model = tiny.policy()
    ppo = tiny.trainer(model, create_reference_model(model, 1), ppo_epochs=3)
    queries, responses, scores = tiny.batch((20, 12, 4, 8))
    # The first step checks a row against the plain forward.
    ppo.step(queries, responses, scores)
    if sampled:
        responses = ppo.generate(queries, return_prompt=False, do_sample=True)
    runs = []
    model.pretrained_model.transformer.h[0].ln_1.register_forward_hook(lambda *_: runs.append(1))
    ppo.step(queries, responses, scores)
    assert len(runs) == (0 if sampled and "sample_reuse" in ppo.fast_paths else 1)


def test_a_pattern_names_the_blocks():
    model = tiny.policy()
    reference = create_reference_model(model, 1, pattern="transformer.h.{layer}")
    assert not any(".h.0." in name for name in own_names(model, reference))
    with pytest.raises(ValueError, match=r"It has: transformer\.h\.\{layer\}"):
        create_reference_model(model, 1, pattern="model.layers.{layer}")


def test_a_lora_reference_costs_one_adapter():
    ppo = tiny.trainer(tiny.policy("llama", peft_config=tiny.lora()))
    assert ppo.is_peft_model
    assert all("lora_" in name for name in own_names(ppo.model, ppo.ref_model))


@pytest.mark.parametrize("peft_config", [None, tiny.lora()])
def test_an_explicit_plain_reference_is_used(peft_config):
    reference = tiny.language_model("gpt2", seed=5)
    ppo = tiny.trainer(tiny.policy("llama", peft_config=peft_config), reference)
    logits = reference(torch.tensor([[1, 2]], device=reference.device)).logits
    stats = ppo.step([[1, 2]], [[3]], [1])
    assert stats["objective/ref_logprobs"][0, 0] == pytest.approx(
        logits[0, 1].log_softmax(0)[3].item()
    )


def test_kl_starts_at_zero_from_a_trained_adapter():
    adapted = get_peft_model(tiny.language_model("llama"), tiny.lora())
    tiny.jitter(adapted, 0.3)
    ppo = tiny.trainer(AutoModelForCausalLMWithValueHead.from_pretrained(adapted))
    assert ppo.step(*tiny.batch())["objective/kl"] == pytest.approx(0, abs=1e-5)
    assert abs(ppo.step(*tiny.batch())["objective/kl"]) > 1e-3


def test_the_references_responses_are_its_own_under_lora():
    ppo, (queries, _, _) = tiny.trainer(tiny.policy("llama", peft_config=tiny.lora())), tiny.batch()
    original = torch.stack(ppo.generate(queries, **GREEDY))
    tiny.jitter(ppo.model, 0.3)
    ours, theirs = map(torch.stack, ppo.generate(queries, generate_ref_response=True, **GREEDY))
    assert theirs.equal(original)
    assert not ours.equal(original)


@pytest.mark.parametrize("alias", [lambda m: m, lambda m: m.pretrained_model, copy.copy])
def test_the_policy_cannot_be_its_own_reference(alias):
    model = tiny.policy()
    with pytest.raises(ValueError, match="shares weights"):
        tiny.trainer(model, alias(model))


@pytest.mark.filterwarnings("ignore:num_shared_layers freezes")
@pytest.mark.parametrize("reference", [lambda: None, tiny.policy])
def test_unfreezing_after_the_trainer_is_built_is_refused(reference):
    ppo = tiny.trainer(tiny.policy(), reference(), num_shared_layers=1)
    ppo.model.requires_grad_(True)
    with pytest.raises(ValueError, match="Choose what trains first"):
        ppo.step(*tiny.batch())


def test_a_frozen_adapter_is_refused_with_the_remedy():
    adapted = get_peft_model(tiny.language_model("llama"), tiny.lora(inference_mode=True))
    with pytest.raises(ValueError, match="is_trainable=True"):
        tiny.trainer(AutoModelForCausalLMWithValueHead(adapted))
