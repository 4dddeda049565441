"""The recurrent and convolution states of a hybrid model's rows, one set for each batch slot."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ppotune.forward.mixers import Forward, Mixer, rerouted

Snapshot = list[Tensor]
"""A copy of all of one row's states. An empty list stands for zeros, which a row starts from."""


class StateCache:
    """Does nothing for a model without mixers. A last set takes the idle batch slot's writes."""

    def __init__(self, mixers: Sequence[Mixer]) -> None:
        self._mixers, self._runs = mixers, list[tuple[Tensor, int]]()
        self.bytes_per_row = sum(s.shape[1:].numel() * s.itemsize for m in mixers for s in m.empty)
        self.resize(0)

    def resize(self, batch_slots: int) -> None:
        """The contents are lost."""
        self.batch_slots, self._pools = 0, dict[Mixer, list[Tensor]]()
        for mixer in self._mixers if batch_slots else ():
            self._pools[mixer] = [s.new_zeros(batch_slots + 1, *s.shape[1:]) for s in mixer.empty]
        self.batch_slots = batch_slots

    @property
    def addresses(self) -> list[tuple[int, int]]:
        """CUDA graphs stay valid for as long as these do not change."""
        return [(pool.data_ptr(), len(pool)) for pool in self._all_pools]

    def save(self, batch_slot: int) -> Snapshot:
        return [pool[batch_slot].clone() for pool in self._all_pools]

    def load(self, batch_slot: int, snapshot: Snapshot) -> None:
        for place, pool in enumerate(self._all_pools):
            pool[batch_slot].copy_(snapshot[place]) if snapshot else pool[batch_slot].zero_()

    def expect(self, runs: Iterable[tuple[Tensor, int]]) -> None:
        """Say whose tokens the next pass holds: in turn, some batch slots with a length each."""
        if self._mixers:
            self._runs = [(slots.clamp(max=self.batch_slots), length) for slots, length in runs]

    def attached(self) -> AbstractContextManager[None]:
        return rerouted(self._mixers, self._mix)

    @property
    def _all_pools(self) -> list[Tensor]:
        return [pool for pools in self._pools.values() for pool in pools]

    def _mix(self, mixer: Mixer, forward: Forward, packed: Tensor) -> Tensor:
        """Rows of one length form a batch. There is no padding, which would enter the states."""
        pools, outputs = self._pools[mixer], []
        parts = packed[0].split([len(slots) * length for slots, length in self._runs])
        for (slots, length), part in zip(self._runs, parts, strict=True):
            states = [pool.index_select(0, slots) for pool in pools]
            output, states = mixer.run(forward, part.unflatten(0, (-1, length)), states)
            for pool, state in zip(pools, states, strict=True):
                pool.index_copy_(0, slots, state)
            outputs.append(output.flatten(0, 1))
        return (torch.cat(outputs) if outputs[1:] else outputs[0])[None]
