"""A hybrid's rows carry their own states through the decode loop."""

import pytest
import tiny
import torch

from ppotune import PPOWarning
from ppotune.sampling import batching
from ppotune.sampling.params import Request, SamplingParams, StopStrings
from ppotune.sampling.state_cache import StateCache

# Groups of prompts of one token, of equal lengths, and that begin with another one.
PROMPTS = [(4,), (5, 6, 7), (5, 6, 8), (5, 6, 7, 9, 10), (11,) * 12, (12, 13, 14)]
STOPS = tuple(range(8))


class Watched:
    """A sampler whose log-probs are checked, and whose prefilled tokens are counted."""

    def __init__(self, architecture):
        self.engine = tiny.trainer(tiny.policy(architecture, layers=3))._engine
        assert "decode_loop" in self.engine.fast_paths
        self.model = self.engine.model.pretrained_model

    def sample(self, prompts, most=7, **options):
        requests = [Request(prompt, 0, most, seed) for seed, prompt in enumerate(prompts)]
        self.prefilled = 0
        with self.model.register_forward_pre_hook(self._count, with_kwargs=True):
            drawn = self.engine.sampler.sample(requests, SamplingParams(True, **options))
        for each in drawn:
            ids = torch.tensor([each.prompt + each.response], device=self.model.device)
            with torch.no_grad():
                plain = self.model(ids[:, :-1], use_cache=False).logits.log_softmax(-1)
            expected = plain.gather(2, ids[:, 1:, None]).flatten()[len(each.prompt) - 1 :]
            assert each.logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
        return drawn

    def _count(self, _, __, inputs):
        if type(inputs["ppotune_attention"]).__name__ == "Prefill":
            self.prefilled += inputs["input_ids"].numel()


@pytest.fixture(params=tiny.HYBRIDS)
def sampler(request, monkeypatch):
    # As on a GPU, rows that have ended stay in the batch for a few steps.
    monkeypatch.setattr(batching, "_steps_between_syncs", lambda _: 3)
    return Watched(request.param)


@pytest.mark.filterwarnings("ignore:.*waits for the GPU")
def test_rows_join_and_leave_and_no_prompt_is_read_twice(sampler):
    drawn = sampler.sample(PROMPTS, n=3, batch_size=2, stop_ids=STOPS)
    assert len({len(each.response) for each in drawn}) > 3
    assert sampler.prefilled <= sum(len(prompt) - 1 for prompt in PROMPTS)

    turns = sampler.sample(PROMPTS, n=2, batch_size=3, stop_ids=STOPS, will_continue=True)
    longest = [max(turns[i : i + 2], key=lambda each: each.length) for i in range(0, 12, 2)]
    sampler.sample([(*each.prompt, *each.response, 20, 21) for each in longest])
    assert sampler.prefilled == 2 * len(PROMPTS)


def test_a_turn_that_a_stop_string_ends_keeps_the_state_at_its_end(monkeypatch):
    monkeypatch.setattr(batching, "_steps_between_syncs", lambda _: 8)
    sampler, stops = Watched("qwen3_5_text"), StopStrings(("w2",), tiny.tokenizer())
    turns = sampler.sample([(30, n) for n in range(8)], 12, stop_strings=stops, will_continue=True)
    assert any(1 < len(each.response) < 8 for each in turns)
    sampler.sample([(*each.prompt, *each.response, 20) for each in turns])
    assert sampler.prefilled == len(turns)


def test_a_layer_that_cannot_resume_reads_a_later_turn_from_its_start(monkeypatch):
    sizes = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
    monkeypatch.setitem(tiny.ARCHITECTURES, "jamba", tiny.ARCHITECTURES["llama"] | sizes)
    sampler = Watched("jamba")
    (turn,) = sampler.sample(PROMPTS[1:2], will_continue=True)
    sampler.sample([(*turn.prompt, *turn.response, 20, 21)], n=2)
    assert sampler.prefilled == turn.length + 1


def test_states_take_only_their_share_of_memory_and_give_it_back(monkeypatch):
    sampler = Watched("qwen3_5_text")
    states, expected = sampler.engine.sampler._policy._own._states, sampler.sample(PROMPTS)
    sampler.engine.sampler.sync()
    assert not states.addresses
    monkeypatch.setattr(batching, "free_bytes", lambda _: 11 * states.bytes_per_row)
    drawn = sampler.sample(PROMPTS, will_continue=True)
    assert [each.response for each in drawn] == [each.response for each in expected]
    assert states.batch_slots == 2


def test_a_state_that_passes_to_the_next_row_is_found(monkeypatch):
    monkeypatch.setattr(StateCache, "load", lambda *_: None)
    with pytest.warns(PPOWarning, match="decode_loop .* failed its probe: its log-probs differ"):
        assert "decode_loop" not in tiny.trainer(tiny.policy("qwen3_5_text")).fast_paths
