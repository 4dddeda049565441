import pytest
import tiny
import torch
from naive_ppo import read
from transformers import GenerationConfig, LogitsProcessorList, SuppressTokensLogitsProcessor

from ppotune.core import LengthSampler
from ppotune.errors import PPOWarning
from ppotune.sampling import batching

STOPS = list(range(8))
SAMPLE = {"return_prompt": False, "do_sample": True, "max_new_tokens": 6}
# An option that only transformers implements, set so that it changes next to nothing.
ROUTES = {"loop": {}, "transformers": {"repetition_penalty": 1 + 1e-9}}
either_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def lists(rows):
    return [row.tolist() for row in rows]


def one_by_one(model, queries, **options):
    inputs = [query[None].to(model.pretrained_model.device) for query in queries]
    options |= {"do_sample": False, "pad_token_id": 0}
    return lists(model.generate(x, attention_mask=torch.ones_like(x), **options)[0] for x in inputs)


@either_route
@pytest.mark.filterwarnings("ignore:.*waits for the GPU", "ignore:.*one row at a time")
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_text_equals_transformers_on_each_prompt_alone(architecture, route):
    ppo, (queries, _, _) = tiny.trainer(tiny.policy(architecture)), tiny.batch((1,) * 6)
    queries.append(queries[1])
    options = {"max_new_tokens": 14, "eos_token_id": STOPS}
    assert lists(ppo.generate(queries, **options, **route)) == one_by_one(
        ppo.model, queries, **options
    )


@pytest.mark.filterwarnings("ignore:.*one row at a time")
def test_copies_stay_apart_in_a_model_whose_cache_mixes_rows():
    ppo, query = tiny.trainer(tiny.policy("rwkv")), tiny.batch()[0][0]
    options = {"max_new_tokens": 8, "eos_token_id": -1}
    copies = ppo.generate([query], do_sample=True, top_k=1, num_return_sequences=3, **options)
    assert lists(copies) == lists(ppo.generate([query], **options)) * 3


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 12},
        {"max_length": 14, "min_length": 12, "eos_token_id": list(range(32))},
        {"max_new_tokens": 9, "min_new_tokens": 5, "eos_token_id": list(range(32))},
        {"max_new_tokens": 9, "repetition_penalty": 1.5},
        {"max_new_tokens": 9, "no_repeat_ngram_size": 1},
        {"max_new_tokens": 9, "bad_words_ids": [[i] for i in range(1, 30)]},
        {"max_new_tokens": 4, "num_beams": 2},
        {
            "max_new_tokens": 4,
            "logits_processor": LogitsProcessorList([SuppressTokensLogitsProcessor(range(40))]),
        },
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("settings", [{}, {"fast_paths": False}, {"token_budget": 6}], ids=str)
def test_options_mean_what_they_mean_in_transformers(options, settings):
    ppo, (queries, _, _) = tiny.trainer(**settings), tiny.batch()
    found = ppo.generate(queries, batch_size=3, **options)
    assert lists(found) == one_by_one(ppo.model, queries, **options)


def test_rows_that_finish_between_syncs_are_cut(monkeypatch):
    ppo, (queries, _, _) = tiny.trainer(), tiny.batch((1,) * 8)
    options = {"max_new_tokens": 20, "eos_token_id": STOPS}
    monkeypatch.setattr(batching, "_steps_between_syncs", lambda device: 5)
    assert lists(ppo.generate(queries, **options)) == one_by_one(ppo.model, queries, **options)


@either_route
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 2.0}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}]
)
def test_draws_follow_the_distribution(options, route, monkeypatch):
    monkeypatch.setattr("ppotune.sampling.tokens._BLOCK", 10)
    ppo = tiny.trainer()
    logprobs, _ = read(
        ppo.model, torch.tensor([3]), torch.tensor([1]), options.get("temperature", 1)
    )
    expected, order = logprobs[0].detach().cpu().exp().sort(descending=True)
    expected[expected.cumsum(0) - expected >= options.get("top_p", 2)] = 0
    expected[expected < options.get("min_p", 0) * expected[0]] = 0
    expected[options.get("top_k", 64) :] = 0
    options = SAMPLE | options | route | {"max_new_tokens": 1, "num_return_sequences": 6000}
    counts = ppo.generate([3], **options).cpu().flatten().bincount(minlength=64)[order]
    assert not counts[expected == 0].any()
    assert (counts > 0).sum() >= 0.9 * (expected > 0).sum()
    assert (counts / 6000 - expected / expected.sum()).abs().max() < 0.025


@either_route
def test_a_checkpoints_own_top_k_does_not_narrow_sampling(route):
    ppo = tiny.trainer()
    ppo.model.pretrained_model.generation_config.top_k = 1
    with pytest.warns(PPOWarning, match="top_k"):
        drawn = ppo.generate([[3]] * 20, **SAMPLE, **route)
    assert len({row[0].item() for row in drawn}) > 3


@either_route
def test_policy_and_reference_score_at_the_sampling_temperature(route):
    ppo, (queries, _, scores) = tiny.trainer(), tiny.batch()
    responses = [
        ppo.generate(q, temperature=t, **SAMPLE, **route)[0]
        for q, t in zip(queries, (0.7, 1.3) * 2, strict=True)
    ]
    expected = [
        read(ppo.model, q, r.cpu(), t)[0][0, r[0]].item()
        for q, r, t in zip(queries, responses, (0.7, 1.3) * 2, strict=True)
    ]
    stats = ppo.step(queries, responses, scores)
    assert stats["objective/logprobs"][:, 0] == pytest.approx(expected, abs=1e-4)
    assert stats["objective/ref_logprobs"][:, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore:KL is negative")
@pytest.mark.parametrize(
    "edit",
    [
        tiny.jitter,
        lambda model: model.v_head.summary.weight.data.neg_(),
        lambda model: model.pretrained_model.transformer.wpe.weight.data[3, :4].add_(1),
    ],
)
def test_weights_edited_after_sampling_are_noticed(edit):
    def update(**settings):
        ppo, (queries, _, scores) = (
            tiny.trainer(sgd=1, num_shared_layers=1, **settings),
            tiny.batch(),
        )
        responses = ppo.generate(queries, **SAMPLE)
        edit(ppo.model)
        return tiny.update_of(ppo, queries, responses, scores)

    assert tiny.relative_error(update(), update(disabled_fast_paths=["sample_reuse"])) < 1e-4


def test_sampling_spares_work(monkeypatch):
    monkeypatch.setattr(batching, "_steps_between_syncs", lambda device: 1)
    ppo, tokens = (
        tiny.trainer(
            tiny.policy("llama", use_cache=False), batch_size=8, gradient_checkpointing=True
        ),
        [],
    )
    # The first step checks a row against the plain forward.
    ppo.step(*tiny.batch())
    embeddings = ppo.model.pretrained_model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel()))
    queries = [[9, 9, 9, 1], [9, 9, 9, 2, 3]] * 4
    responses = ppo.generate(queries, eos_token_id=STOPS, **SAMPLE)
    assert len(set(map(len, responses))) > 1
    # The prompts are read once, but for the last token, from which each row takes its first step.
    assert sum(tokens) == 4 + sum(map(len, responses))
    tokens.clear()
    ppo.step(queries, responses, range(8))
    assert len(tokens) == (1 if "sample_reuse" in ppo.fast_paths else 2)


@either_route
def test_stop_tokens_count_only_among_new_tokens(route):
    options = SAMPLE | route | {"return_prompt": True, "max_new_tokens": 30, "eos_token_id": STOPS}
    for row in lists(tiny.trainer().generate([[9, 0, 3, 9]] * 8, **options)):
        assert row[:4] == [9, 0, 3, 9]
        assert not set(row[4:-1]) & set(STOPS)
        assert row[-1] in STOPS or len(row) == 34


@either_route
def test_stop_strings_end_a_response_at_the_token_that_completes_them(route):
    ppo, stops = tiny.trainer(), [f"w{i}" for i in range(50, 64)]
    options = SAMPLE | route | {"max_new_tokens": 40, "eos_token_id": -1, "stop_strings": stops}
    for row in lists(ppo.generate([[55, 9], [9]] * 4, **options)):
        assert max(row[:-1], default=0) < 50 <= row[-1]


@either_route
@pytest.mark.parametrize("never", [-1, 100000, None])
def test_the_habits_of_old_scripts(never, route):
    habits = {
        "top_k": 0.0,
        "top_p": 1.0,
        "min_length": -1,
        "pad_token_id": 0,
        "eos_token_id": never,
    }
    options = SAMPLE | route | habits | {"max_new_tokens": 40}
    assert {len(row) for row in tiny.trainer().generate([[1]] * 8, **options)} == {40}


def test_a_generation_config_whole_or_spread():
    ppo, config = tiny.trainer(), GenerationConfig(max_new_tokens=3, min_new_tokens=3)
    assert ppo.generate([1], generation_config=config).shape == (1, 4)
    assert ppo.generate([1], **config.to_dict()).shape == (1, 4)
    assert ppo.generate([1], generation_config=config, max_new_tokens=2).shape == (1, 3)
    assert config.max_new_tokens == 3


@either_route
def test_several_responses_for_each_prompt_keep_their_order(route):
    options = SAMPLE | route | {"return_prompt": True, "num_return_sequences": 2}
    rows = tiny.trainer().generate([[7, 7, 7], [5], [6, 6]], batch_size=2, **options)
    assert [row[0].item() for row in rows] == [7, 7, 5, 5, 6, 6]


@either_route
def test_a_length_is_drawn_for_each_prompt(route):
    rows = tiny.trainer().generate(
        [[1]] * 30, LengthSampler(2, 5), eos_token_id=-1, **SAMPLE, **route
    )
    assert {len(row) for row in rows} == {2, 3, 4}


def test_padding_in_and_out():
    ppo, options = tiny.trainer(), {"max_new_tokens": 2, "eos_token_id": -1}
    plain = lists(ppo.generate([[5], [6, 7]], **options))
    ids, mask = torch.tensor([[0, 5], [6, 7]]), torch.tensor([[0, 1], [1, 1]])
    padding = {"remove_padding": False, "pad_to_multiple_of": 5, "pad_token_id": 9}
    padded = ppo.generate(ids, attention_mask=mask, **options, **padding)
    assert lists(padded) == [[*plain[0], 9, 9], [*plain[1], 9]]


def test_a_response_ends_with_the_context():
    with pytest.warns(PPOWarning, match="only 2 tokens"):
        assert tiny.trainer().generate([1] * 126, eos_token_id=-1).shape == (1, 128)


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        ([[1], []], {}, r"query_tensor\[1\] is empty"),
        ([1] * 128, {}, "fills the model's context"),
        ([1, 2, 3], {"max_length": 3}, "max_length=3"),
        ([1], {"do_sample": True, "temperature": 0}, "temperature"),
        ([1], {"max_new_token": 3}, "max_new_token"),
        ([1], {"output_scores": True}, "output_scores"),
        ([1], {"num_return_sequences": 2}, "do_sample=True"),
    ],
)
def test_a_refused_call_changes_nothing_of_the_callers(query, options, message):
    ppo = tiny.trainer(tiny.policy().train())
    with pytest.raises(ValueError, match=message):
        ppo.generate(query, **options)
    assert (ppo.tokenizer.padding_side, ppo.tokenizer.pad_token) == ("right", None)
    assert all(module.training for module in ppo.model.modules())


def test_negative_kl_is_blamed_on_the_option_that_causes_it():
    ppo, queries = tiny.trainer(), [[1]] * 4
    # The policy longs to stop, and min_new_tokens makes it go on with tokens that it dislikes.
    head = ppo.model.pretrained_model.lm_head
    head.bias = torch.nn.Parameter(torch.zeros(64, device=head.weight.device))
    head.bias.data[tiny.EOS] = 10
    responses = ppo.generate(queries, min_new_tokens=6, **SAMPLE)
    with pytest.warns(PPOWarning, match="KL is negative.*min_new_tokens"):
        ppo.step(queries, responses, range(4))


def test_training_on_greedy_responses_by_accident_gets_a_warning():
    ppo = tiny.trainer()
    with pytest.warns(PPOWarning, match="do_sample=True"):
        ppo.step([[1]], ppo.generate([[1]], return_prompt=False), [1])


@pytest.mark.parametrize("shared_layers", [None, 1])
def test_what_is_kept_between_calls_follows_the_weights(shared_layers, monkeypatch):
    """The prefix and the packed weights both, after an edit that moves no version counter."""
    monkeypatch.setattr("ppotune.forward.cpu._SMALLEST_WEIGHT", 1)
    monkeypatch.setattr("ppotune.forward.cpu._ROWS_LEFT_TO_MKL", 0)
    ppo, read = tiny.trainer(tiny.policy("llama"), num_shared_layers=shared_layers), []
    model = ppo.model.pretrained_model
    embeddings, system = model.get_input_embeddings(), list(range(1, 21))
    options = {"do_sample": False, "max_new_tokens": 32, "eos_token_id": None}

    def tokens_read_for(prompt):
        ids = torch.tensor([prompt], device=ppo.current_device)
        expected = model.generate(ids, **options)
        with embeddings.register_forward_pre_hook(lambda _, args: read.append(args[0].numel())):
            read.clear()
            assert ppo.generate(ids, **options).equal(expected)
        return sum(read) - 31

    assert [tokens_read_for([*system, last, 5]) for last in (30, 31, 31)] == [22, 2, 1]
    model.model.layers[0].mlp.down_proj.weight.data.mul_(-3)
    assert tokens_read_for([*system, 31, 5]) == 22


def test_a_row_that_ends_with_the_context_may_wait_in_the_loop(monkeypatch):
    monkeypatch.setattr("ppotune.sampling.batching._steps_between_syncs", lambda _: 8)
    options = {"return_prompt": False, "do_sample": True, "max_new_tokens": 12, "eos_token_id": -1}
    with pytest.warns(PPOWarning, match="context ends"):
        responses = tiny.trainer().generate([[5] * 126, [6]], **options)
    assert list(map(len, responses)) == [2, 12]


@pytest.mark.filterwarnings("ignore:KL is negative")
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_call_in_inference_mode_leaves_the_sampler_fit_for_others(precision):
    ppo = tiny.trainer(tiny.policy("llama"), accelerator_kwargs={"mixed_precision": precision})
    queries, _, scores = tiny.batch()
    for is_inference in (True, False):
        with torch.inference_mode(is_inference):
            responses = ppo.generate(queries, do_sample=True, max_new_tokens=3, return_prompt=False)
        assert ppo.step(queries, responses, scores)["objective/sampler_gap"] < 0.05


@pytest.mark.parametrize(
    "option", [{"guidance_scale": 3.0}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_other_forward_passes_of_transformers_are_not_taken_for_the_policys(option):
    ppo, queries = tiny.trainer(batch_size=1), [[5, 6, 5, 6, 5, 6, 7, 5]]
    paths = ppo.fast_paths
    responses = ppo.generate(queries, eos_token_id=-1, **SAMPLE, **option)
    assert ppo.step(queries, responses, [1.0]).get("objective/sampler_gap", 0) < 1e-3
    assert ppo.fast_paths == paths
