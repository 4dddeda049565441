"""The value head: one value for each hidden state."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ppotune.errors import InputError


class Standardisation(NamedTuple):
    """Statistics that standardise the head's input, with one entry per hidden dimension."""

    mean: Tensor
    deviation: Tensor
    start: Tensor
    """The head's weight when standardisation began. This part still applies to the raw states."""


class ValueHead(nn.Module):
    """A linear layer that autocast leaves in fp32.

    Hidden states can share a mean that is many times their spread, and Adam then fits nothing but
    that mean. With a `standardisation`, later weight updates apply to standardised states. The head
    stays linear in the raw states, and `folded_state_dict` returns the equivalent weights.
    """

    def __init__(
        self, hidden_size: int, dropout: float | None, init_strategy: str | None, init_std: float
    ) -> None:
        super().__init__()
        if init_strategy not in (None, "normal"):
            raise InputError(
                f'v_head_init_strategy must be None or "normal", but is {init_strategy!r}.'
            )
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.summary = nn.Linear(hidden_size, 1, dtype=torch.float32)
        self.standardisation: Standardisation | None = None
        # Start at zero: random values would swamp the scores in the first advantages.
        nn.init.zeros_(self.summary.weight)
        nn.init.zeros_(self.summary.bias)
        if init_strategy == "normal":
            nn.init.normal_(self.summary.weight, std=init_std)

    def forward(self, states: Tensor) -> Tensor:
        """(..., hidden) states to (..., 1) values."""
        weight = self.summary.weight
        with torch.autocast(weight.device.type, enabled=False):
            states, rest = self.dropout(states), 0.0
            if self.standardisation is not None:
                mean, deviation, start = (each.to(weight.device) for each in self.standardisation)
                raw = states.to(mean)
                states = (raw - mean) / deviation
                rest = (raw - states) @ start[:, None]
            values: Tensor = self.summary(states.to(weight)).float() + rest
        return values

    def folded_state_dict(self) -> dict[str, Tensor]:
        """The state dict with the standardisation folded into the weight and the bias."""
        weights = self.state_dict()
        if self.standardisation is None:
            return weights
        weight, bias = weights["summary.weight"], weights["summary.bias"]
        mean, deviation, start = (each.to(weight.device) for each in self.standardisation)
        learnt = (weight - start) / deviation
        return {"summary.weight": start + learnt, "summary.bias": bias - learnt @ mean}

    def restore(self, weights: dict[str, Tensor]) -> None:
        expected = {key: tuple(value.shape) for key, value in self.state_dict().items()}
        found = {key: tuple(value.shape) for key, value in weights.items()}
        if found != expected:
            raise InputError(
                f"The saved value head holds {found}, but this model's needs {expected}. To start "
                "a new head, load the model with transformers and pass the model itself."
            )
        self.load_state_dict(weights)
        self.standardisation = None
