"""Makes ppotune take a CPU for an NVIDIA card, with stand-ins for the CUDA calls.

ppotune's own code is all real, the Triton kernel too if it is asked for. Nothing here can show
real graph capture, the flash kernel itself, compiled GPU code, NCCL or speed.
"""

import ctypes
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from unittest.mock import Mock, patch

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ppotune.devices import Hardware
from ppotune.forward.attention import Options, padded_attention

aten = torch.ops.aten
GB = 2**30
T4, A100 = (7, 5), (8, 0)
HALF = torch.float16, torch.bfloat16


def _flash_scores(query, key, query_starts, key_starts, scale, window):
    """(heads, queries, keys). A segment's last query lines up with its last key."""

    def places(starts):
        segments = torch.repeat_interleave(starts.diff().long())
        return segments, starts[1:][segments] - torch.arange(len(segments))

    (asking, queries_left), (offering, keys_left) = places(query_starts), places(key_starts)
    back = keys_left - queries_left[:, None]
    is_seen = (asking[:, None] == offering) & (back >= 0)
    if window is not None:
        is_seen &= back <= window
    scores = _by_head(query, query) @ _by_head(key, query).mT * scale
    return scores.masked_fill(~is_seen, -torch.inf)


def _by_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


@torch.autocast("cpu", enabled=False)
def _flash_forward(q, k, v, q_starts, k_starts, most_q, most_k, dropout, is_causal, _, **options):
    # What the real kernel refuses, or silently gets wrong.
    assert q.dtype in HALF
    assert q.dtype == k.dtype == v.dtype
    assert q_starts.dtype == k_starts.dtype == torch.int32
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.shape[-1] % 8 == 0
    assert q_starts.diff().max() <= most_q
    assert k_starts.diff().max() <= most_k
    assert is_causal
    assert not dropout
    scores = _flash_scores(
        q, k, q_starts, k_starts, options["scale"], options.get("window_size_left")
    )
    output = torch.empty_like(q).copy_((scores.softmax(-1) @ _by_head(v, q)).transpose(0, 1))
    seeds = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, scores.logsumexp(-1), *seeds, q.new_empty(0)


@torch.autocast("cpu", enabled=False)
def _flash_backward(grad, q, k, v, output, log_totals, q_starts, k_starts, *_, **options):
    """Like the real kernel, it trusts the output and the log of the totals that it is given."""
    scale, grad = options["scale"], _by_head(grad, q)
    scores = _flash_scores(q, k, q_starts, k_starts, scale, options.get("window_size_left"))
    weights, mean = (scores - log_totals[..., None]).exp(), (grad * _by_head(output, q)).sum(-1)
    by_score = scale * weights * (grad @ _by_head(v, q).mT - mean[..., None])
    by_head = by_score @ _by_head(k, q), by_score.mT @ _by_head(q, q), weights.mT @ grad
    return tuple(
        torch.empty_like(like).copy_(each.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1))
        for each, like in zip(by_head, (q, k, v), strict=True)
    )


# torch has no CPU kernels of these names, so they can stay registered.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_flash_attention_forward", _flash_forward, "CPU")
_LIBRARY.impl("_flash_attention_backward", _flash_backward, "CPU")


def decode_in_torch(
    query, key, value, address, block_table, batch_slots, positions, scale, window, softcap, sinks
):
    """What the kernel does, a hundred times as fast as the interpreter, which also lacks bf16."""
    columns = torch.arange(int(positions.max()) + 1).minimum(positions[:, None])
    paths, new = block_table[batch_slots[:, None], columns].long(), torch.cat([key, value], -1)
    memory = (ctypes.c_char * ((int(paths.max()) + 1) * new[0].nbytes)).from_address(int(address))
    pool = torch.frombuffer(memory, dtype=new.dtype).view(-1, *new.shape[1:])
    pool[paths[:, -1]] = new
    options = Options(scale, window or None, softcap or None, sinks)
    keys, values = pool[paths].chunk(2, -1)
    output = padded_attention(query[:, None], keys, values, positions[:, None], options)
    return output[:, 0].contiguous()


def _layer_norm(states, shape, weight=None, bias=None, eps=1e-5):
    """CUDA's autocast runs it in fp32."""
    tensors = states, weight, bias
    if torch.is_autocast_enabled("cpu"):
        tensors = tree_map_only(torch.Tensor, torch.Tensor.float, tensors)
    return torch.layer_norm(tensors[0], shape, *tensors[1:], eps)


def _waits(*_, **__):
    raise RuntimeError("called a synchronizing CUDA operation")


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it replays kernels at the addresses that they had, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.kernels, self.replays, self._overwritten = [], 0, []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        options = options or {}
        if self._needs_the_host(operator, arguments):
            _waits()
        given = dict(zip((a.name for a in operator._schema.arguments), arguments, strict=False))
        for each in operator._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                written = tree_leaves((given | options)[each.name])
                self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        if operator is torch.ops.ppotune.decode_attention.default:
            # What it writes through its pointer could not be taken back.
            output = arguments[0].new_zeros(arguments[0].shape)
        else:
            output = operator(*arguments, **options)
        if not operator.is_view and operator is not aten._unsafe_view.default:
            pinned = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options, output))
            self.kernels.append((operator, *pinned))
        return output

    @staticmethod
    def _needs_the_host(operator, arguments):
        if operator is aten.index.Tensor:
            return any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if operator is aten.lift_fresh.default:
            return arguments[0].ndim > 0
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return not tags.isdisjoint(operator.tags)

    @contextmanager
    def capturing(self):
        """A capture computes nothing, so whatever was overwritten is put back."""
        try:
            with patch.multiple(torch.Tensor, tolist=_waits, numpy=_waits, cpu=_waits), self:
                yield
        finally:
            while self._overwritten:
                torch.Tensor.copy_(*self._overwritten.pop())

    def replay(self):
        self.replays += 1
        with torch.autocast("cpu", enabled=False):
            for operator, arguments, options, outputs in self.kernels:
                results = tree_leaves(operator(*arguments, **options))
                for output, result in zip(tree_leaves(outputs), results, strict=True):
                    if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                        output.copy_(result)

    def pool(self):
        return 0, 1


class TensorCores(TorchDispatchMode):
    """Half-precision matmuls that add up in fp32, at fp32's speed. For models of real size."""

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        matmuls = aten.mm, aten.addmm, aten.addmm_, aten.bmm
        if operator.overloadpacket not in matmuls or arguments[0].dtype not in HALF:
            return operator(*arguments, **options or {})
        options = dict(options or {})
        is_in_place = operator.overloadpacket is aten.addmm_
        output = arguments[0] if is_in_place else options.pop("out", None)
        result = operator.overloadpacket(*(each.float() for each in arguments), **options)
        return result.to(arguments[0].dtype) if output is None else output.copy_(result)


@dataclass
class Cuda:
    """As much of `torch.cuda` as ppotune calls."""

    memory: int
    allocated: int = 0
    segments: list = field(default_factory=list)
    graphs: list = field(default_factory=list)

    def CUDAGraph(self):
        self.graphs.append(Graph())
        return self.graphs[-1]

    def graph(self, graph, *_, **__):
        return graph.capturing()

    def memory_allocated(self, _):
        return self.allocated + sum(each["allocated_size"] for each in self.segments)

    def memory_reserved(self, _):
        return self.allocated + sum(each["total_size"] for each in self.segments)

    def mem_get_info(self, device):
        return self.memory - self.memory_reserved(device), self.memory

    def memory_snapshot(self):
        return self.segments

    def __post_init__(self):
        self.Stream = self.current_stream = self.set_sync_debug_mode = Mock()
        self.stream = self.device = nullcontext
        self.get_sync_debug_mode = self.current_device = lambda: 0
        self.get_allocator_backend = lambda: "native"


class _TorchWith:
    def __init__(self, cuda):
        self.cuda = cuda

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def emulated(capability, memory=16 * GB, *, real_kernel=False):
    """Gives the card's `Cuda`. The real kernel needs TRITON_INTERPRET=1, and takes no bf16."""
    cuda, hardware = Cuda(memory), Hardware("cuda", capability, memory)
    kernel = import_module("ppotune.sampling.kernel")
    with ExitStack() as patches:
        enter = patches.enter_context
        enter(patch.object(Hardware, "of", lambda _: hardware))
        enter(patch.object(functional, "layer_norm", _layer_norm))
        for module in ("devices", "sampling.graphs", "sampling.kernel"):
            enter(patch(f"ppotune.{module}.torch", _TorchWith(cuda)))
        if not real_kernel:
            enter(patch.object(kernel, "decode_attention", decode_in_torch))
        yield cuda
