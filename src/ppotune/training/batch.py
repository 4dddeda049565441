"""Checks and joins the batches of all ranks, and assigns their rows to the ranks again."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppotune.distributed.balance import balanced_ranks
from ppotune.distributed.comm import Comm
from ppotune.engine_config import EngineConfig, FastPath
from ppotune.errors import InputError
from ppotune.training.stages import Stages
from ppotune.types import TrainBatch, Trajectory, stacked


def joined_batch(
    config: EngineConfig,
    trajectories: Sequence[Trajectory],
    scores: Sequence[Sequence[float]],
    groups: Sequence[Hashable],
    comm: Comm,
) -> tuple[TrainBatch, list[list[float]]]:
    """All ranks' rows that have a token to train on, and each rank's scores as it gave them."""
    own = sent = None
    if kept := {row: each for row, each in enumerate(trajectories) if any(each.trained)}:
        by_token = [_token_scores(row, scores[row], each.trained) for row, each in kept.items()]
        own = TrainBatch.of([*kept.values()], by_token, [groups[row] for row in kept], comm.rank)
        # Trunk states are too large to send.
        sent = replace(own, trajectories=tuple(replace(t, trunk=None) for t in own.trajectories))
    totals = [float(sum(each)) for each in scores]
    messages = comm.all_gather("step", (sent, list(groups), totals))
    parts, all_groups, all_totals = map(list, zip(*messages, strict=True))
    parts[comm.rank] = own
    if not any(parts):
        raise InputError(
            "No row has a token to train on: every response is empty or masked out. Check how "
            "the responses are cut, and response_masks."
        )
    batch = TrainBatch.joined([part for part in parts if part is not None])
    config.kl.check_horizon(len(batch.trajectories))
    if config.advantages.needs_groups:
        _require_groups_of_two(str(config.advantages.estimator), all_groups)
    return batch, all_totals


def _token_scores(row: int, numbers: Sequence[float], mask: Sequence[bool]) -> Tensor:
    """Per-token scores. A masked token's moves to the previous trained token, or else the first."""
    if len(numbers) not in (1, len(mask)):
        raise InputError(
            f"scores[{row}] holds {len(numbers)} numbers. Give one for the response, or one for "
            f"each of its {len(mask)} tokens."
        )
    flags = np.array(mask)
    receivers = np.flatnonzero(flags)[(flags.cumsum() - 1).clip(min=0)]
    scores = np.bincount(receivers[-len(numbers) :], numbers, len(mask))
    return torch.from_numpy(scores).float()


def _require_groups_of_two(estimator: str, by_rank: list[list[Hashable]]) -> None:
    sizes = Counter(chain(*by_rank))
    for rank, groups in enumerate(by_rank):
        for row, group in enumerate(groups):
            if sizes[group] == 1:
                where = f"Row {row} of process {rank}" if len(by_rank) > 1 else f"Row {row}"
                raise InputError(
                    f'{where} is alone in its group, and advantage_estimator="{estimator}" '
                    "compares responses within one. Give each query at least twice, or pass "
                    'group_ids, or use "reinforce++" or "gae".'
                )


def local_rows(batch: TrainBatch, stages: Stages, comm: Comm, *parts: list[int]) -> list[list[int]]:
    """This rank's rows of each part, balanced by token count. Every rank must call it."""
    if comm.world_size == 1:
        return list(parts)
    packs = FastPath.PACKING in stages.models.policy.paths
    messages = comm.all_gather("dealing rows", (stages.pinned_rows(batch), parts, packs))
    pinned = {row: rank for rank, (rows, _, _) in enumerate(messages) for row in rows}
    # Use the main rank's inputs, since ranks that assigned differently would lose or repeat rows.
    _, parts, packs = messages[0]
    start, shares = dict(enumerate(batch.ranks)) | pinned, []
    for part in parts:
        rows = {row: batch.trajectories[row] for row in part}
        ranks = balanced_ranks(rows, start, pinned, comm.world_size, packs=packs)
        shares.append([row for row in part if ranks[row] == comm.rank])
    return shares


def gathered(batch: TrainBatch, rows: list[int], own: TrainBatch | None, comm: Comm) -> TrainBatch:
    """The batch with what each rank has computed. `own` is this rank's result for its `rows`."""
    sent, device = own and (torch.tensor(rows), own.tensors), batch.mask.device
    messages = comm.all_gather_tensors("the end of the log-probs' pass", sent, device)
    numbers, parts = zip(*filter(None, messages), strict=True)
    order = torch.cat(numbers).argsort()
    tensors: dict[str, Any] = {name: stacked([p[name] for p in parts])[order] for name in parts[0]}
    with_states = dict(zip(rows, own.trajectories if own else (), strict=True))
    trajectories = dict(enumerate(batch.trajectories)) | with_states
    return replace(batch, trajectories=tuple(trajectories.values()), **tensors)


def require_finite(batch: TrainBatch) -> None:
    outputs = {
        "policy": batch.logprobs,
        "critic": batch.values,
        "reference": batch.ref_logprobs + batch.penalties,
    }
    is_bad = (batch.mask & ~torch.stack([*outputs.values()]).isfinite()).any(2).cpu()
    for model, rows in zip(outputs, is_bad, strict=True):
        if rows.any():
            raise InputError(
                f"The {model} gives NaN or infinite outputs for row {int(rows.nonzero()[0])}. "
                "Check its weights. If it computes in fp16, as on a T4, load it with dtype=float32."
            )
