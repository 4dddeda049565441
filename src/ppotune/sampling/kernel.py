"""Decode attention over the paged KV cache, in Triton."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import torch
import triton
import triton.language as tl
from torch import Tensor

from ppotune.devices import Hardware

# A few long rows would leave most of the GPU idle, so their keys are split among programs.
_PROGRAMS_THAT_FILL_A_GPU = 512
_MIN_KEYS_PER_SPLIT = 1024


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    address: Tensor,
    block_table: Tensor,
    batch_slots: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Cache each row's new key and value, and attend over the row. q, k, v: (rows, heads, size)."""
    (rows, heads, size), key_heads, width = query.shape, key.shape[1], block_table.shape[1]
    splits = max(1, min(width // _MIN_KEYS_PER_SPLIT, _PROGRAMS_THAT_FILL_A_GPU // len(key)))
    output = query.new_empty(splits, rows, heads, size, dtype=torch.float32 if splits > 1 else None)
    log_totals = query.new_empty(splits, rows, heads, 1, dtype=torch.float32)
    padded_size = max(16, triton.next_power_of_2(size))
    # The tensors may be slices of one matmul's output.
    strides = [stride for part in (query, key, value) for stride in part.stride()]
    with torch.cuda.device(query.device):
        _kernel[rows, key_heads, splits](
            *(query, key, value, address, block_table, batch_slots, positions, output, log_totals),
            *(*strides, width, scale, sinks),
            WINDOW=window,
            SOFTCAP=softcap,
            SHARING=heads // key_heads,
            KEY_HEADS=key_heads,
            SIZE=size,
            PADDED_SHARING=max(16, triton.next_power_of_2(heads // key_heads)),
            PADDED_SIZE=padded_size,
            **_tuning(padded_size * query.itemsize, query.device),
        )
    return output[0] if splits == 1 else (output * log_totals.softmax(0)).sum(0).to(query.dtype)


def _tuning(key_bytes: int, device: torch.device) -> dict[str, int]:
    # Before Ampere, Triton multiplies without tensor cores, so registers are scarce.
    if Hardware.of(device).capability < (8, 0):
        return {"BLOCK": 16, "num_warps": 4 if key_bytes < 256 else 8, "num_stages": 3}
    return {"BLOCK": max(16, min(128, 2**14 // key_bytes)), "num_warps": 4, "num_stages": 3}


@triton.jit
def _capped(scores, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
    return scores


@triton.jit
def _kernel(
    query, key, value, address, block_table, batch_slots, positions, output, log_totals,
    query_row, query_head, query_step, key_row, key_head, key_step,
    value_row, value_head, value_step, width, scale, sinks,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, SHARING: tl.constexpr, KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SHARING: tl.constexpr, PADDED_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One program serves one key head of one row, with all the query heads that share it."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + row).to(tl.int32)
    path = block_table + tl.load(batch_slots + row) * width
    pool = tl.multiple_of(tl.load(address).to(tl.pointer_type(query.dtype.element_ty)), 16)
    pool += head * 2 * SIZE
    kv_slot_size: tl.constexpr = KEY_HEADS * 2 * SIZE

    members, dims = tl.arange(0, PADDED_SHARING), tl.arange(0, PADDED_SIZE)
    heads, is_dim = head * SHARING + members, dims < SIZE
    is_real = (members < SHARING)[:, None] & is_dim[None, :]
    query += row * query_row + heads[:, None] * query_head + dims[None, :] * query_step
    q = tl.load(query, is_real, 0.0)
    new_key = tl.load(key + row * key_row + head * key_head + dims * key_step, is_dim, 0.0)
    new_value = tl.load(
        value + row * value_row + head * value_head + dims * value_step, is_dim, 0.0
    )
    new_kv_slot = pool + tl.load(path + position).to(tl.int64) * kv_slot_size + dims
    tl.store(new_kv_slot, new_key, is_dim & (split == 0))
    tl.store(new_kv_slot + SIZE, new_value, is_dim & (split == 0))

    # The online softmax starts from the new token and any sink, which only the first split counts.
    top = _capped(tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, SOFTCAP)
    total = tl.zeros([PADDED_SHARING], tl.float32) + (split == 0).to(tl.float32)
    sums = total[:, None] * new_value.to(tl.float32)[None, :]
    if sinks is not None:
        sink = tl.load(sinks + heads, members < SHARING, 0.0).to(tl.float32)
        higher = tl.maximum(top, sink)
        total *= tl.exp(top - higher) + tl.exp(sink - higher)
        sums *= tl.exp(top - higher)[:, None]
        top = higher

    first = position * 0
    if WINDOW > 0:
        first = tl.maximum(position - WINDOW + 1, 0)
    share = tl.cdiv(position - first, tl.num_programs(2))
    end = tl.minimum(first + (split + 1) * share, position)
    for start in range(first + split * share, end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        is_seen = places < end
        kv_slots = pool + tl.load(path + places, is_seen, 0).to(tl.int64)[:, None] * kv_slot_size
        is_loaded = is_seen[:, None] & is_dim[None, :]
        keys = tl.load(kv_slots + dims[None, :], is_loaded, 0.0)
        values = tl.load(kv_slots + SIZE + dims[None, :], is_loaded, 0.0)
        scores = _capped(tl.dot(q, tl.trans(keys), input_precision="ieee") * scale, SOFTCAP)
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        sums = sums * decay[:, None]
        sums += tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top = new_top

    own = (split * tl.num_programs(0) + row) * (KEY_HEADS * SHARING) + heads
    means = sums / tl.maximum(total, 1e-30)[:, None]
    tl.store(output + own[:, None] * SIZE + dims[None, :], means, is_real)
    tl.store(log_totals + own, top + tl.log(total), members < SHARING)
