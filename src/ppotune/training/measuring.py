"""Extra passes on a few rows, to steer the rate and standardise the value head. All ranks call."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from ppotune.devices import to_device
from ppotune.distributed.backend import Backend
from ppotune.forward.packing import MicroBatch
from ppotune.forward.runner import ForwardOutput
from ppotune.models.value_head import Standardisation
from ppotune.training.models import Models
from ppotune.types import TrainBatch

_FEWEST_ROWS, _FEWEST_TOKENS, _ROWS_FOR_EACH_MEASURED = 8, 80, 16
_ROWS_TO_STANDARDISE_BY = 16


def measured_rows(rows: int, mean_tokens: float) -> int:
    """How many of a step's rows its KL is measured on. Short responses each say little."""
    fewest = max(_FEWEST_ROWS, round(_FEWEST_TOKENS / mean_tokens))
    return min(rows, max(fewest, rows // _ROWS_FOR_EACH_MEASURED))


@torch.no_grad()
def step_kl(models: Models, backend: Backend, batch: TrainBatch) -> float:
    """A response's KL from the old policy to the policy as it is now.

    The estimate is half the squared log-ratio, made linear beyond 1 (Huber), since one rare token
    that the step has memorised would otherwise dominate so few rows.
    """
    rows = _spread(batch, measured_rows(len(batch.mask), int(batch.mask.sum()) / len(batch.mask)))
    total = batch.logprobs.new_zeros(())
    with backend.reading([models.policy.model], []), models.active():
        for micro_batch, output in _own_passes(models, backend, batch, rows):
            index = tuple(to_device(each, total.device) for each in micro_batch.token_index())
            new = output.log_probs(micro_batch)[0].to(total.device)
            each = huber_loss(new, batch.logprobs[index], reduction="none")
            total += torch.where(batch.mask[index], each, 0).sum()
    return backend.comm.all_reduce("the step's KL", [{"kl": total / len(rows)}])["kl"]


@torch.no_grad()
def standardise_value_head(models: Models, backend: Backend, batch: TrainBatch) -> None:
    """Give the head the mean and std of its inputs, once. The predicted values do not change."""
    head = models.value_head
    if head is None or head.standardisation is not None:
        return
    rows = _spread(batch, _ROWS_TO_STANDARDISE_BY)
    with backend.reading([models.policy.model], [head]), models.active():
        start = head.summary.weight[0].to(torch.float32, copy=True)
        moments = torch.zeros(3, len(start), dtype=torch.float64)
        for _, output in _own_passes(models, backend, batch, rows):
            moments += _moments(output.states.float()).cpu()
    count, total, squares = torch.stack(
        backend.comm.all_gather("the value head's inputs", moments)
    ).sum(0)
    mean, mean_square = total / count, squares / count
    variance = (mean_square - mean.square()).clamp(min=0)
    # A dimension, or a whole first batch, that happens to be constant must not be blown up.
    deviation = (variance + variance.mean() + 1e-3 * mean_square.mean()).sqrt()
    head.standardisation = Standardisation(mean.to(start), deviation.to(start), start)


def _moments(states: Tensor) -> Tensor:
    return torch.stack([states.pow(power).sum(0) for power in range(3)])


def _spread(batch: TrainBatch, most: int) -> list[int]:
    total = len(batch.trajectories)
    return [i * total // min(total, most) for i in range(min(total, most))]


def _own_passes(
    models: Models, backend: Backend, batch: TrainBatch, rows: list[int]
) -> Iterator[tuple[MicroBatch, ForwardOutput]]:
    own = {row: batch.trajectories[row] for row in rows if batch.ranks[row] == backend.comm.rank}
    for micro_batch in models.policy.split(own, models.budget.tokens):
        yield micro_batch, models.policy.forward(micro_batch)
