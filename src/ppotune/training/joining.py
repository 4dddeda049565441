"""Checks and joins the batches of all processes, which make one step together."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from ppotune.config import PPOConfig
from ppotune.distributed.comm import Comm
from ppotune.errors import InputError, warn
from ppotune.types import Assessment, stacked


@dataclass(frozen=True)
class BatchMeta:
    """What the other processes need to know of one's batch before any work is done."""

    groups: list[Hashable]
    scores: list[float]
    """Each row's total, as it was given."""
    kept: list[int]
    """The rows that have a token to train on."""


def check_outlines(config: PPOConfig, outlines: list[BatchMeta], own: BatchMeta) -> None:
    """Every process comes to the same verdict."""
    rows = sum(len(outline.kept) for outline in outlines)
    if not rows:
        raise InputError(
            "No row has a token to train on: every response is empty or masked out. Check how "
            "the responses are cut, and response_masks."
        )
    config.check_horizon(rows)
    if config.compares_in_groups:
        _require_company(config.advantage_estimator, outlines)
    if left_out := sorted(set(range(len(own.groups))) - set(own.kept)):
        warn(f"Rows {left_out} are left out, since their responses are empty or wholly masked.")


def _require_company(estimator: str, outlines: list[BatchMeta]) -> None:
    sizes = Counter(group for outline in outlines for group in outline.groups)
    for process, outline in enumerate(outlines):
        for row, group in enumerate(outline.groups):
            if sizes[group] == 1:
                where = f"Row {row} of process {process}" if len(outlines) > 1 else f"Row {row}"
                raise InputError(
                    f'{where} is alone in its group, and advantage_estimator="{estimator}" '
                    "compares responses within one. Give each query at least twice, or pass "
                    'group_ids, or use "reinforce++" or "gae".'
                )


def joined(own: Assessment | None, comm: Comm, device: torch.device) -> Assessment:
    """The rows of all processes, in order. Only this one's keep their trunk states."""
    if own is not None and comm.world_size == 1:
        return own
    message = own and ([row.bare() for row in own.rollout.rows], own.tensors())
    parts = comm.exchange_tensors("the end of scoring", message, device)
    if own is not None:
        parts[comm.rank] = list(own.rollout.rows), own.tensors()
    rows, tensors = zip(*filter(None, parts), strict=True)
    columns = [stacked(column) for column in zip(*tensors, strict=True)]
    return Assessment.of([row for some in rows for row in some], columns)
