"""The critic: one number for each hidden state."""

import torch
from torch import Tensor, nn

from ppotune.errors import InputError


class ValueHead(nn.Module):
    """A linear layer that autocast leaves in fp32."""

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
        # Random values would swamp the scores in the first advantages.
        nn.init.zeros_(self.summary.weight)
        nn.init.zeros_(self.summary.bias)
        if init_strategy == "normal":
            nn.init.normal_(self.summary.weight, std=init_std)

    def forward(self, states: Tensor) -> Tensor:
        """(..., hidden) states to (..., 1) values."""
        weight = self.summary.weight
        with torch.autocast(weight.device.type, enabled=False):
            values: Tensor = self.summary(self.dropout(states).to(weight))
        return values.float()

    def restore(self, weights: dict[str, Tensor]) -> None:
        expected = {key: tuple(value.shape) for key, value in self.state_dict().items()}
        found = {key: tuple(value.shape) for key, value in weights.items()}
        if found != expected:
            raise InputError(
                f"The saved value head holds {found}, but this model's needs {expected}. To start "
                "a new head, load the model with transformers and pass the model itself."
            )
        self.load_state_dict(weights)
