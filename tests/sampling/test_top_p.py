"""`top_p` keeps exactly the tokens that a sort of the vocabulary would."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ppotune.sampling import tokens

KINDS = {
    "flat": lambda noise: 0.01 * noise,
    "peaked": lambda noise: 8 * noise,
    "far from zero": lambda noise: 3 * noise - 300,
    "tied": lambda noise: noise.round(),
    "mostly barred": lambda noise: noise.masked_fill(noise < 2, -torch.inf),
}


def kept(logits, temperature, top_p, monkeypatch):
    """Which tokens are left to draw from."""
    seen = []
    monkeypatch.setattr(tokens, "_draw", lambda s, _: seen.append(s) or (s.argmax(1), None))
    rules, numbers = (
        tokens.Rules(False, False, 0, True, False),
        torch.tensor([temperature, top_p, 0]),
    )
    tokens.choose_tokens(logits, None, None, None, numbers, rules)
    return seen[0].isfinite()


def kept_by_sorting(logits, temperature, top_p):
    ordered = logits.double().sort(descending=True).values
    last = ((ordered / temperature).softmax(1).cumsum(1) < top_p).sum(1, keepdim=True)
    return logits >= ordered.gather(1, last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_against_a_sort(kind, dtype, monkeypatch):
    logits = KINDS[kind](torch.randn(6, 3000)).to(dtype)
    for temperature, top_p in [(1.0, 0.9), (0.5, 0.5), (2.0, 0.99), (1.0, 1e-6)]:
        ours = kept(logits, temperature, top_p, monkeypatch)
        assert ours.equal(kept_by_sorting(logits, temperature, top_p))


def test_nothing_is_sorted(monkeypatch):
    names = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), options=None):
            names.add(operator.overloadpacket.__name__)
            return operator(*arguments, **options or {})

    with Watch():
        kept(torch.randn(2, 100), 1.0, 0.9, monkeypatch)
    assert "cumsum" in names
    assert names.isdisjoint({"sort", "argsort", "topk", "kthvalue"})
