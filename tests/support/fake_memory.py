"""Counts the memory of a run on a model of real size, without doing its arithmetic."""

import weakref
from functools import cache
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_LARGE = 2**21
_MATMULS = aten.mm, aten.addmm, aten.addmm_, aten.bmm


class _Layout(NamedTuple):
    shape: tuple
    strides: tuple
    dtype: torch.dtype

    def empty(self, device):
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def _mapped(function, kind, value):
    """torch's pytree functions would take most of the time."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return tuple([_mapped(function, kind, each) for each in value])
    return value


def _tensors(value):
    found = []
    _mapped(found.append, torch.Tensor, value)
    return found


def _is_fake(tensor):
    """Indices always stay real, since the host reads them."""
    is_index = tensor.dtype in (torch.int32, torch.int64)
    return not is_index and tensor.untyped_storage().nbytes() >= _LARGE


class FakeMemory(TorchDispatchMode):
    """Large tensors are fake: torch's meta kernels give their shapes, and nothing fills them.

    The rest is computed, so the real code runs from end to end. A small result of a matmul or of a
    fake input is all ones. It sees neither fragmentation nor the workspaces of kernels.
    """

    def __init__(self, cuda, *, computes=False):
        """With `computes` nothing is fake, and it only counts."""
        super().__init__()
        self._computes = computes
        self.cuda, self.peak, self._counted = cuda, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        options = options or {}
        call = arguments, tuple(options.items())
        inputs = _tensors(call)
        is_meta = any(t.is_meta for t in inputs) or options.get("device") == torch.device("meta")
        if is_meta or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*arguments, **options)
        layouts = _mapped(lambda t: _Layout(t.shape, t.stride(), t.dtype), torch.Tensor, call)
        known = None if self._computes else _meta_call(operator, *layouts)
        is_matmul = operator.overloadpacket in _MATMULS or operator.namespace == "bitsandbytes"
        if known and (is_matmul or any(map(_is_fake, inputs + _tensors(known[1])))):
            real = dict(zip(known[0], inputs, strict=True))
            output = _mapped(lambda t: real[t] if t in real else _faked(t), torch.Tensor, known[1])
        else:
            output = operator(*arguments, **options)
        for each in _tensors(output):
            self._count(each.untyped_storage())
        return output

    def _count(self, storage):
        if storage not in self._counted:
            if self.cuda.allocated + storage.nbytes() > self.cuda.memory:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self._counted.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.cuda.allocated += size
        self.peak = max(self.peak, self.cuda.allocated)


@cache
def _meta_call(operator, arguments, options):
    """Its input tensors and its output, or None if the output's shape depends on the data."""
    call = _mapped(lambda layout: layout.empty("meta"), _Layout, (arguments, options))
    options = dict(call[1])
    if any(each.name == "device" and each.kwarg_only for each in operator._schema.arguments):
        options["device"] = "meta"
    try:
        return _tensors(call), operator(*call[0], **options)
    except (NotImplementedError, RuntimeError):
        return None


def _faked(meta):
    tensor = _Layout(meta.shape, meta.stride(), meta.dtype).empty("cpu")
    return tensor if _is_fake(tensor) else tensor.fill_(tensor.is_floating_point())
