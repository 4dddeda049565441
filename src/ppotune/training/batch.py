"""Checks and joins the batches of all ranks, which make one step together."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ppotune.config import PPOConfig
from ppotune.distributed.comm import Comm
from ppotune.errors import InputError
from ppotune.types import Rollout, Trajectory


@dataclass(frozen=True)
class BatchMeta:
    """What all ranks need to know of a batch before any work is done."""

    groups: list[Hashable]
    scores: list[float]
    """Each row's total, as it was given."""
    rows: int
    """How many have a token to train on."""
    longest_response: int
    is_off_policy: bool


def checked_rollout(
    config: PPOConfig,
    trajectories: Sequence[Trajectory],
    scores: Sequence[Sequence[float]],
    groups: Sequence[Hashable],
    comm: Comm,
    device: torch.device,
) -> tuple[Rollout | None, BatchMeta]:
    """This rank's rows that have a token to train on, if any has, and the facts of all ranks'."""
    kept = {row: each for row, each in enumerate(trajectories) if any(each.trained)}
    by_token = [_token_scores(row, scores[row], each.trained) for row, each in kept.items()]
    own = BatchMeta(
        list(groups),
        [float(sum(each)) for each in scores],
        len(kept),
        max(len(each.response) for each in trajectories),
        any(each.policy_version is None and each.logprobs is not None for each in kept.values()),
    )
    metas = comm.exchange("step", own)
    meta = BatchMeta(
        [group for each in metas for group in each.groups],
        [score for each in metas for score in each.scores],
        sum(each.rows for each in metas),
        max(each.longest_response for each in metas),
        any(each.is_off_policy for each in metas),
    )
    if not meta.rows:
        raise InputError(
            "No row has a token to train on: every response is empty or masked out. Check how "
            "the responses are cut, and response_masks."
        )
    config.check_horizon(meta.rows)
    if config.compares_in_groups:
        _require_groups_of_two(config.advantage_estimator, metas, Counter(meta.groups))
    if not kept:
        return None, meta
    own_groups = [groups[row] for row in kept]
    return Rollout.of(list(kept.values()), by_token, own_groups, comm.rank, device), meta


def _token_scores(row: int, numbers: Sequence[float], mask: Sequence[bool]) -> Tensor:
    """A score for each token. A masked token's goes to the trained one before, or to the first."""
    if len(numbers) not in (1, len(mask)):
        raise InputError(
            f"scores[{row}] holds {len(numbers)} numbers. Give one for the response, or one for "
            f"each of its {len(mask)} tokens."
        )
    flags = np.array(mask)
    receivers = np.flatnonzero(flags)[(flags.cumsum() - 1).clip(min=0)]
    scores = np.bincount(receivers[-len(numbers) :], numbers, len(mask))
    return torch.from_numpy(scores).float()


def _require_groups_of_two(
    estimator: str, metas: list[BatchMeta], sizes: Counter[Hashable]
) -> None:
    for rank, meta in enumerate(metas):
        for row, group in enumerate(meta.groups):
            if sizes[group] == 1:
                where = f"Row {row} of process {rank}" if len(metas) > 1 else f"Row {row}"
                raise InputError(
                    f'{where} is alone in its group, and advantage_estimator="{estimator}" '
                    "compares responses within one. Give each query at least twice, or pass "
                    'group_ids, or use "reinforce++" or "gae".'
                )


def joined(own: Rollout | None, comm: Comm, device: torch.device) -> Rollout:
    """The rows of all ranks, in order. Only this one's keep their trunk states."""
    if own is not None and comm.world_size == 1:
        return own
    parts = comm.exchange_tensors(
        "the end of the log-probs' pass", own and own.without_states(), device
    )
    parts[comm.rank] = own
    return Rollout.joined([part for part in parts if part is not None])


def require_finite(rollout: Rollout) -> None:
    outputs = {
        "policy": rollout.logprobs,
        "critic": rollout.values,
        "reference": rollout.ref_logprobs + rollout.penalties,
    }
    is_bad = (rollout.mask & ~torch.stack([*outputs.values()]).isfinite()).any(2).cpu()
    for model, rows in zip(outputs, is_bad, strict=True):
        if rows.any():
            raise InputError(
                f"The {model} gives NaN or infinite outputs for row {int(rows.nonzero()[0])}. "
                "Check its weights, and if it is in float16, load it in bfloat16 or float32."
            )
