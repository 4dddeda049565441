"""What is particular to a server, beyond the contract: its options, and its failures."""

import threading
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import tiny
import vllm_server
from peft import IA3Config
from test_contract import assert_plain_logprobs

from ppotune import AutoModelForSeq2SeqLMWithValueHead
from ppotune.errors import InputError
from ppotune.sampling.client import Client, ServerError
from ppotune.sampling.params import Request, SamplingParams
from ppotune.sampling.vllm import VllmSampler

ROW, DRAW = Request((9, 8, 7), 0, 5, seed=3), SamplingParams(do_sample=True)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("ppotune.sampling.client._SECONDS_BEFORE_RETRIES", (0, 0))
    with vllm_server.serving(tiny.language_model("llama")) as server:
        yield server


@pytest.fixture
def model():
    return tiny.policy("llama")


@pytest.fixture
def connect(server, model, tmp_path):
    def connected(model=model, url=server.address, timeout=60):
        client = stack.enter_context(closing(Client(url, timeout)))
        sampler = VllmSampler(client, model, tmp_path / "weights")
        sampler.sync_weights(0)
        server.calls.clear()
        return sampler

    with ExitStack() as stack:
        yield connected


def test_raw_log_probs_serve_any_narrowing_at_temperature_one(connect, model):
    sampler = connect()
    params = replace(DRAW, top_k=3, top_p=0.8, stop_ids=(1, 2))
    assert_plain_logprobs(model, sampler.sample([replace(ROW, min_new_tokens=2)], params))
    assert sampler.sample([ROW], replace(DRAW, temperature=0.5))[0].logprobs is None


@pytest.mark.parametrize(
    ("mode", "options", "remedy"),
    [
        ("raw_logprobs", {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ("processed_logprobs", {"top_p": 0.9}, "--logprobs-mode raw_logprobs"),
        ("processed_logprobs", {"top_p": 0.9, "temperature": 0.7}, "temperature alone"),
    ],
)
def test_log_probs_of_the_wrong_kind_have_a_remedy(server, connect, mode, options, remedy):
    server.mode = mode
    assert remedy in connect().info.logprobs_obstacle(replace(DRAW, **options))


def test_a_limit_of_the_servers_own_does_not_shorten_a_response(server, connect, model):
    server.most_tokens = 2
    (drawn,) = connect().sample([ROW], DRAW)
    assert (len(drawn.response), drawn.finish_reason) == (5, "length")
    assert len({body["seed"] for _, body in server.calls}) == 3
    assert_plain_logprobs(model, [drawn])


def test_what_a_server_cannot_honour_is_refused(server, connect):
    sampler = connect()
    for options, name in [
        ({"hf_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"temperature": 0.001}, "temperature below"),
        ({"top_p": 0.5, "min_p": 0.1}, "min_p beside top_p"),
    ]:
        with pytest.raises(InputError, match=name):
            sampler.sample([ROW], replace(DRAW, **options))
    with pytest.raises(InputError, match=r"203 tokens.*--max-model-len"):
        sampler.sample([replace(ROW, max_new_tokens=200)], DRAW)
    assert not server.calls


def test_a_server_that_does_not_suit_the_model_gets_no_weights(server, connect):
    with pytest.raises(InputError, match="Start the server with --enable-lora"):
        connect(tiny.policy("llama", peft_config=tiny.lora()))
    with pytest.raises(InputError, match="causal models only"):
        connect(AutoModelForSeq2SeqLMWithValueHead(tiny.seq2seq_model()))
    server.mode = "raw_logits"
    with pytest.raises(InputError, match="without --logprobs-mode"):
        connect()
    server.lora = True
    with pytest.raises(InputError, match=r"rank 32.*--max-lora-rank"):
        connect(tiny.policy("llama", peft_config=tiny.lora(rank_pattern={"q_proj": 32})))
    with pytest.raises(InputError, match="no adapter but LoRA"):
        connect(tiny.policy("llama", peft_config=IA3Config(task_type="CAUSAL_LM")))
    with pytest.raises(InputError, match="would crash a server with --enable-lora"):
        connect()
    for status, error in ((404, ServerError), (200, InputError)):
        server.fault = lambda path, _, status=status: path == "/server_info" and status
        with pytest.raises(error, match="VLLM_SERVER_DEV_MODE=1"):
            connect()
    assert {path for path, _ in server.calls} == {"/v1/models", "/server_info"}


def test_files_that_the_server_cannot_read_are_named(server, connect):
    server.fault = lambda path, _: path == "/collective_rpc" and 500
    with pytest.raises(ServerError, match=r"able to read .*weights-0 .*sampler_dir"):
        connect()


def test_an_adapter_counts_as_loaded_though_the_first_result_was_lost(server, connect):
    def lose_the_first_result(path, body):
        if is_first := path == "/v1/load_lora_adapter" and not server.loaded:
            server.on_load_lora_adapter(**body)
        return is_first and "hang up"

    server.lora, server.fault = True, lose_the_first_result
    model = tiny.policy("llama", peft_config=tiny.lora(init_lora_weights=False))
    assert_plain_logprobs(model, connect(model).sample([ROW], DRAW))


def test_a_request_is_made_three_times_at_most(server, connect):
    sampler, faults = connect(url=server.address + "/v1/"), iter([503, "hang up", None, None])
    server.fault = lambda *_: next(faults)
    assert sampler.sample([ROW], DRAW)[0].response == sampler.sample([ROW], DRAW)[0].response
    for status, attempts in ((500, 3), ("hang up", 3), (400, 1)):
        server.calls.clear()
        server.fault = lambda *_, status=status: status
        with pytest.raises(ServerError, match="failed at /v1/completions"):
            sampler.sample([ROW], DRAW)
        assert len(server.calls) == attempts


def test_a_server_that_hangs_is_given_up(server):
    ended = threading.Event()
    server.fault = lambda *_: ended.wait(60) and "hang up"
    with closing(Client(server.address, 0.02)) as client:
        with pytest.raises(ServerError, match="raise sampler_timeout"):
            client.run(client.call("/v1/models", remedy=""))
        # Closing does not wait for this one.
        client._timeout = 600
        client.start(client.call("/v1/models", remedy=""))
    ended.set()


def test_an_aborted_response_is_not_taken_for_a_whole_one(server, connect):
    sampler = connect()
    server.on_completions = lambda **_: (200, {"choices": [{"finish_reason": "abort"}]})
    with pytest.raises(ServerError, match="broke off"):
        sampler.sample([ROW, ROW], DRAW)


def test_a_key_is_sent_and_never_shown(server, connect, monkeypatch):
    server.login = "Bearer right-key"
    monkeypatch.setenv("VLLM_API_KEY", "right-key\n")
    assert connect().sample([ROW], DRAW)
    for key, error in (("wrong-key", ServerError), ("wrong-key\nmore", InputError)):
        monkeypatch.setenv("VLLM_API_KEY", key)
        with pytest.raises(error, match="VLLM_API_KEY") as failure:
            connect()
        assert "wrong-key" not in str(failure.value)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"trainable_token_indices": [1]},
    ],
)
def test_an_adapter_that_vllm_cannot_serve_is_refused_at_the_start(option, connect, server):
    server.lora = True
    with pytest.raises(InputError, match=f"cannot serve an adapter with {next(iter(option))}"):
        connect(tiny.policy("llama", peft_config=tiny.lora(**option)))


def test_an_adapter_on_experts_needs_a_server_that_reads_them_fused(connect, server):
    model = tiny.policy("mixtral", peft_config=tiny.lora(target_modules=["w1", "w3", "q_proj"]))
    tiny.jitter(model)
    server.models["base"], server.lora = tiny.language_model("mixtral"), True
    with pytest.raises(InputError, match="--enable-mixed-moe-lora-format"):
        connect(model)
    server.lora = "mixed"
    assert_plain_logprobs(model, connect(model).sample([ROW], DRAW))
