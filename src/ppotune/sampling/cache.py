"""A key-value cache that is allocated once and never copied whole."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer


class PreallocatedLayer(DynamicLayer):
    """One layer's keys and values, as views of (rows, heads, capacity, size) buffers."""

    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers = keys, values
        self.device, self.dtype, self.is_initialized = keys.device, keys.dtype, True
        self._expose(len(keys), length)

    def _expose(self, rows: int, length: int) -> tuple[Tensor, Tensor]:
        self._rows, self._length = rows, length
        keys, values = (buffer[:rows, :, :length] for buffer in self._buffers)
        self.keys, self.values = keys, values
        return keys, values

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        end = self._length + key_states.shape[2]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[: self._rows, :, self._length : end] = states
        return self._expose(self._rows, end)

    def keep(self, order: list[int]) -> None:
        """Keep these rows, in this order. Only those that change place are copied."""
        moves = [(place, row) for place, row in enumerate(order) if place != row]
        if moves:
            places, rows = map(list, zip(*moves, strict=True))
            for buffer in self._buffers:
                buffer[places, :, : self._length] = buffer[rows, :, : self._length]
        self._expose(len(order), self._length)
