"""What FSDP2 and ZeRO 3 have in common: weights are sharded, so every pass needs every rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ppotune import interrupts
from ppotune.devices import free_bytes
from ppotune.distributed.backend import Backend, Pass, Record
from ppotune.distributed.lockstep import in_lockstep
from ppotune.engine_config import FastPath
from ppotune.errors import warn
from ppotune.models.model_utils import LanguageModel, decoder_start
from ppotune.models.saving import Gather
from ppotune.sampling.weights import StandIns

# The remainder is for the KV cache. The gathered copy is freed before an update needs the memory.
_COPYS_SHARE_OF_FREE_MEMORY = 0.8


def is_matrix(parameter: Tensor) -> bool:
    """Matrices are gathered in the autocast dtype; norms, biases and value heads are not cast."""
    return parameter.ndim > 1 and len(parameter) > 1


class Sharded(Backend, ABC):
    unsupported_fast_paths = frozenset(
        {
            # This would bypass the hooks that reduce gradients across ranks.
            FastPath.IN_PLACE_GRADIENTS,
            # These keep unsharded copies of weights.
            FastPath.CPU_MATMUL,
            FastPath.HALF_WEIGHTS,
            # This saves aliases for the backward pass, which would keep gathered weights alive.
            FastPath.RECOMPUTED_ACTIVATIONS,
            # This reads weights outside their module's forward, where they are still sharded.
            FastPath.FUSED_ADAPTERS,
            # The sampler's copy has no value head.
            FastPath.SAMPLE_REUSE,
        }
    )
    shards_weights = True
    can_repeat_passes = False

    def __init__(self, *arguments: Any) -> None:
        self._copy: tuple[LanguageModel, StandIns] | None = None
        super().__init__(*arguments)
        self.samples_from_copy = FastPath.GATHERED_WEIGHTS in self.config.performance.fast_paths

    @abstractmethod
    def _whole(self, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
        """All-gather a parameter into a copy on the device. Every rank must call this."""

    @abstractmethod
    def _holding(self, modules: Sequence[nn.Module]) -> AbstractContextManager[None]:
        """Keeps these modules' weights gathered, so that they run without a collective."""

    @abstractmethod
    def _without_gathering(self, model: nn.Module) -> AbstractContextManager[None]:
        """Turn off the model's all-gather hooks, so that it runs on its current parameters."""

    def drop_gathered_weights(self) -> None:
        self._copy = None

    def backward(self, passes: Sequence[Pass[Record]], idle: Callable[[], Tensor]) -> list[Record]:
        self._copy = None
        return super().backward(passes, idle)

    @contextmanager
    def reading(
        self, models: Sequence[LanguageModel], whole: Sequence[nn.Module]
    ) -> Iterator[None]:
        self.comm.all_gather("sampling or scoring", None)
        self.drop_gathered_weights()
        with self._holding(whole), in_lockstep(self.comm, models):
            yield

    @contextmanager
    def sampling(self, model: LanguageModel) -> Iterator[None]:
        """Every rank must enter this. With `samples_from_copy`, they then sample independently."""
        if self.samples_from_copy and (self._copy is None or self._copy[0] is not model):
            self._gather_copy(model)
        if self._copy is not None:
            with (
                self.comm.sharing_failures(may_block_others=False),
                self._without_gathering(model),
                self._copy[1].in_use(),
                interrupts.allowed(),
            ):
                yield
        else:
            # transformers runs an encoder by itself, outside its model's forward.
            has_encoder = decoder_start(model) is not None
            with self.reading([], [model]) if has_encoder else self.reading([model], []):
                yield

    def _gather_copy(self, model: LanguageModel) -> None:
        self.drop_gathered_weights()
        dtypes = {
            p: self.autocast if self.autocast and is_matrix(p) else p.dtype
            for p in model.parameters()
        }
        # ZeRO leaves an empty stub in a parameter's place.
        size = sum(getattr(p, "ds_numel", p.numel()) * each.itemsize for p, each in dtypes.items())
        free = min(self.comm.all_gather("gathering weights", free_bytes(self.device)))
        if size <= _COPYS_SHARE_OF_FREE_MEMORY * free:
            copies = {p: self._whole(p, dtype) for p, dtype in dtypes.items()}
            self._copy = model, StandIns(model, copies)
            return
        self.samples_from_copy = False
        if self.comm.is_main:
            warn(
                f"A whole copy of the weights takes {size / 2**30:.3g} GB, and a device has "
                f"{free / 2**30:.3g} GB free. So sampling gathers every block for every token, "
                "which is much slower. Use more devices or an adapter, or accept it by adding "
                f'"{FastPath.GATHERED_WEIGHTS}" to disabled_fast_paths.'
            )

    @contextmanager
    def saving(self, model: nn.Module) -> Iterator[Gather | None]:
        """The main rank requests a few parameters at a time, and the others join each gather."""
        comm, parameters = self.comm, list(model.parameters())
        places = {parameter: place for place, parameter in enumerate(parameters)}
        comm.require_all(
            "save_pretrained or push_to_hub",
            "Under FSDP2 and ZeRO stage 3 each process has a part of the model",
        )
        self.drop_gathered_weights()

        def gather(wanted: Sequence[nn.Parameter]) -> AbstractContextManager[None]:
            comm.all_gather("saving a model", [places[p] for p in wanted])
            return StandIns(model, {p: self._whole(p, p.dtype).cpu() for p in wanted}).in_use()

        if comm.is_main:
            try:
                yield gather
            finally:
                comm.all_gather("saving a model", None)
        else:
            while (asked := comm.all_gather("saving a model", list[int]())[0]) is not None:
                for place in asked:
                    self._whole(parameters[place], parameters[place].dtype)
            yield None
