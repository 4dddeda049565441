"""On any architecture, sampling, scores and gradients are those of the model's plain forward."""

import families
import pytest
import tiny
import torch
from naive_ppo import NaivePPO, read

from ppotune import AutoModelForSeq2SeqLMWithValueHead

RATE = 0.02


def likeliest(model, query, tokens):
    response = torch.zeros(tokens, dtype=torch.long)
    for place in range(tokens):
        response[place] = read(model, query, response[: place + 1], 1.0)[0][-1].argmax()
    return response.tolist()


@pytest.mark.filterwarnings(
    "ignore:KL is negative", "ignore:.*waits for the GPU", "ignore:.*one row at a time"
)
@pytest.mark.usefixtures("at_a_tiny_scale")
@pytest.mark.parametrize("shared_layers", [None, 1])
@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "t5", "bart"])
def test_sampling_scores_and_gradients(architecture, shared_layers):
    if architecture in tiny.ARCHITECTURES:
        model = tiny.policy(architecture)
    else:
        inner = tiny.seq2seq_model(architecture)
        model = AutoModelForSeq2SeqLMWithValueHead(inner, v_head_init_strategy="normal")
    ppo = tiny.trainer(model, sgd=RATE, ppo_epochs=2, num_shared_layers=shared_layers)
    for path, is_on in families.documented_paths(architecture).items():
        if path not in ("flash_attention", "decode_kernel"):
            assert (path in ppo.fast_paths) == is_on, path
    tiny.jitter(model)
    queries, _, scores = tiny.batch()
    lead = int(model.is_encoder_decoder)

    greedy = ppo.generate(
        queries, return_prompt=False, do_sample=False, max_new_tokens=8, eos_token_id=-1
    )
    assert [row[lead:].tolist() for row in greedy] == [likeliest(model, q, 8) for q in queries]

    options = {"temperature": 1.3, "max_new_tokens": 12, "eos_token_id": list(range(2, 9))}
    drawn = ppo.generate(queries, return_prompt=False, do_sample=True, **options)
    responses = [row[lead:].cpu() for row in drawn]
    naive, start = NaivePPO(ppo.config, model, ppo.ref_model, RATE), tiny.weights(model)
    stats = ppo.step(queries, drawn, scores)
    assert stats["objective/sampler_gap"] < 1e-4
    for name, plain in (("logprobs", naive.model), ("ref_logprobs", naive.reference)):
        for row, (query, response) in enumerate(zip(queries, responses, strict=True)):
            expected = read(plain, query, response, 1.3)[0].cpu().gather(1, response[:, None])
            found = stats[f"objective/{name}"][row, : len(response)]
            assert found == pytest.approx(expected.flatten().tolist(), abs=2e-4)

    naive.step(queries, responses, scores, temperature=1.3)
    assert (
        tiny.relative_error(tiny.weights(model) - start, tiny.weights(naive.model) - start) < 1e-3
    )


def test_the_gradient_of_attention_sinks():
    updates = []
    for fast_paths in (True, False):
        model = tiny.policy("gpt_oss")
        for name, weight in model.pretrained_model.named_parameters():
            weight.requires_grad_(name.endswith("sinks"))
        ppo = tiny.trainer(model, sgd=1, vf_coef=0, fast_paths=fast_paths)
        assert ("packing" in ppo.fast_paths) == fast_paths
        updates.append(tiny.update_of(ppo, *tiny.batch()))
    assert tiny.relative_error(*updates) < 1e-4
