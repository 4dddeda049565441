import math

import numpy as np
import pytest
import tiny
import torch

from ppotune import core


def test_length_sampler_excludes_its_upper_bound():
    sampler = core.LengthSampler(2, 5)
    assert {sampler() for _ in range(100)} == {2, 3, 4}
    with pytest.raises(ValueError, match=r"LengthSampler\(3, 4\)"):
        core.LengthSampler(3, 3)


def test_logprobs_and_entropy():
    logits = torch.tensor([[[0.0, math.log(3), -math.inf]]])
    assert core.logprobs_from_logits(logits, torch.tensor([[1]])).item() == pytest.approx(
        math.log(0.75)
    )
    assert core.logprobs_from_logits(logits, None, gather=False).shape == (1, 1, 3)
    assert core.entropy_from_logits(logits).item() == pytest.approx(0.562335)


def test_tensor_helpers():
    values = torch.tensor([1.0, 3.0, 5.0])
    assert core.whiten(values).tolist() == pytest.approx([-1, 0, 1])
    assert core.whiten(values, shift_mean=False).tolist() == pytest.approx([2, 3, 4])
    assert core.clip_by_value(values, torch.full((3,), 2.0), 4).tolist() == [2, 3, 4]
    assert core.masked_mean(values[None], torch.tensor([[1, 1, 0]]), axis=1).tolist() == [2]
    assert core.masked_var(values, torch.tensor([1, 1, 0]), unbiased=False) == 1


def test_dict_helpers():
    assert core.flatten_dict({"a": {"b": {"c": 1}}, "d": 2}) == {"a/b/c": 1, "d": 2}
    stacked = core.stack_dicts([{"a": torch.ones(2)}, {"a": torch.tensor(5.0)}])
    assert stacked["a"].tolist() == [[1, 1], [5, -1]]
    plain = core.stats_to_np({"one": torch.tensor(2.0).bfloat16(), "many": torch.ones(2)})
    assert (type(plain["one"]), type(plain["many"])) == (float, np.ndarray)
    assert core.convert_to_scalar({"a": torch.ones(1), "b": "text"}) == {"a": 1.0, "b": "text"}


def test_respond_to_batch_never_stops_early():
    assert core.respond_to_batch(tiny.policy(), torch.ones(8, 2).long(), txt_len=40).shape == (
        8,
        40,
    )
