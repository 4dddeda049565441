"""PPO's epochs of optimizer updates."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ppotune.algorithm.losses import token_weights
from ppotune.config import FastPath, PPOConfig
from ppotune.distributed.backend import Backend
from ppotune.errors import warn
from ppotune.forward.cpu import in_place_gradients
from ppotune.forward.patches import checkpointed_blocks
from ppotune.training.batch import own_rows
from ppotune.training.measuring import STEP_KL, step_kl, tells_of_rate
from ppotune.training.metrics import MEAN_RATIO, TokenRecord, Update, variances
from ppotune.training.stages import LossOutput, MiniBatch, Stages, StepPlan
from ppotune.types import TrainBatch


@dataclass
class Updater:
    """The updates of one step."""

    config: PPOConfig
    stages: Stages
    backend: Backend
    shuffler: torch.Generator
    step: StepPlan
    is_at_reference: Callable[[], bool]
    _outputs: list[LossOutput] = field(default_factory=list)

    def run(
        self,
        batch: TrainBatch,
        after_update: Callable[[], bool],
        on_forecast: Callable[[float], None] | None = None,
    ) -> list[Update]:
        """`after_update` is asked each time whether to go on."""
        updates: list[Update] = []
        with self._training() as prepare_gradients:
            for _ in range(self.config.ppo_epochs):
                first = len(updates)
                for mini_batch in self._mini_batches(batch):
                    updates.append(self._update(mini_batch, prepare_gradients))
                    if not after_update():
                        return updates
                    if on_forecast and len(updates) == 1:
                        self._forecast(batch, updates, on_forecast)
                if self.config.early_stopping and self._exceeds_target_kl(updates[first:]):
                    break
        return updates

    def _forecast(
        self, batch: TrainBatch, first: list[Update], tell: Callable[[float], None]
    ) -> None:
        """The step's KL if all its updates go the way of the first. It grows with their square."""
        planned = self.config.ppo_epochs * self._updates_in_epoch(batch)
        if planned > 1 and tells_of_rate(batch, self.step, first):
            tell(step_kl(self.stages.models, self.backend, batch)[STEP_KL] * planned**2)

    def _updates_in_epoch(self, batch: TrainBatch) -> int:
        return math.ceil(len(batch.mask) / self.config.global_backward_batch_size)

    def _update(self, mini_batch: MiniBatch, prepare: Callable[[], None]) -> Update:
        """One optimizer step, unless its gradient cannot be trusted."""
        backend, budget = self.backend, self.stages.models.budget
        work, objection = partial(self._accumulate, mini_batch, prepare), None
        longest = max(mini_batch.batch.trajectories[row].length for row in mini_batch.rows)
        for _ in backend.attempts():
            outputs = budget.within_memory(
                work, longest, trains=True, may_repeat=backend.can_repeat_passes
            )
            metrics = self._summed(mini_batch, outputs)
            if (ratio := metrics[MEAN_RATIO]) > self.config.ratio_threshold:
                backend.skip()
                objection = (
                    f"its mean probability ratio, {ratio:.3g}, is above ratio_threshold "
                    f"({self.config.ratio_threshold:g}). Lower the learning rate."
                )
                break
            if backend.step():
                break
        else:
            objection = (
                "its gradient is not finite. If that goes on, lower the learning rate, or tame the "
                "scores with use_score_scaling or score_clip."
            )
        backend.zero_grad()
        self._outputs += outputs
        if objection:
            warn(f"Skipped an update: {objection}")
        norm = None if objection else backend.grad_norm
        return Update(metrics, mini_batch.tokens, not objection, norm)

    def _accumulate(self, mini_batch: MiniBatch, prepare: Callable[[], None]) -> list[LossOutput]:
        """Add up this rank's part of the gradient, one micro-batch at a time."""
        stages, backend, batch = self.stages, self.backend, mini_batch.batch
        trained, skipped = own_rows(batch, stages, backend.comm, *self._by_gradient(mini_batch))
        backend.zero_grad()
        prepare()
        with self._differentiating():
            batches = stages.micro_batches(batch, trained)
            # The back end calls each pass, since under DDP only the last may exchange gradients.
            passes = [partial(stages.loss, mini_batch, micro_batch) for micro_batch in batches]
            outputs = backend.backward(passes, stages.idle_loss)
            # The metrics still cover every row.
            with torch.no_grad():
                batches = stages.micro_batches(batch, skipped)
                return outputs + [
                    stages.loss(mini_batch, micro_batch)[1] for micro_batch in batches
                ]

    def _by_gradient(self, mini_batch: MiniBatch) -> tuple[list[int], list[int]]:
        """The rows that need a backward pass, and the others."""
        rows = mini_batch.rows
        # Ranks that hold shards of the weights must all make the same passes.
        if self.backend.shards_weights or not self.stages.skips_zero_advantages(self.step.kl_coef):
            return rows, []
        has_advantage = mini_batch.batch.advantages.any(1).tolist()
        return [r for r in rows if has_advantage[r]], [r for r in rows if not has_advantage[r]]

    def token_record(self, device: torch.device) -> TokenRecord:
        """Of all updates so far, on all ranks."""
        own = [(*each.token_index, each.logprobs) for each in self._outputs]
        joined = [torch.cat(column) for column in zip(*own, strict=True)]
        parts = self.backend.comm.all_gather_tensors("the end of a step", joined, device)
        return TokenRecord(*map(torch.cat, zip(*filter(None, parts), strict=True)))

    def _mini_batches(self, batch: TrainBatch) -> Iterator[MiniBatch]:
        counts = batch.mask.sum(1).cpu()
        # Where rows were left out, no few that remain may get a whole update to themselves.
        for rows in self._shuffled(batch.ranks).tensor_split(self._updates_in_epoch(batch)):
            weights, on_device = torch.zeros_like(batch.scores), rows.to(batch.mask.device)
            weights[on_device] = token_weights(batch.mask[on_device], self.config)
            # Asked anew each time, since an update may leave the weights as they were.
            facts = self.step, self.is_at_reference()
            yield MiniBatch(batch, rows.tolist(), weights, int(counts[rows].sum()), *facts)

    def _shuffled(self, ranks: tuple[int, ...]) -> Tensor:
        """A random order in which each rank's rows are spread evenly, so that few must move."""
        owners, places = torch.tensor(ranks), torch.empty(len(ranks), dtype=torch.float64)
        for rank in owners.unique():
            own = (owners == rank).nonzero().squeeze(1)
            order = own[torch.randperm(len(own), generator=self.shuffler)]
            places[order] = (torch.arange(len(own), dtype=torch.float64) + 0.5) / len(own)
        return places.argsort(stable=True)

    def _summed(self, mini_batch: MiniBatch, outputs: list[LossOutput]) -> dict[str, float]:
        batch = mini_batch.batch
        fixed = variances(self.config, batch.returns, batch.values, mini_batch.weights > 0)
        sums = self.backend.comm.all_reduce("the end of an update", [each.sums for each in outputs])
        return sums | {name: value.item() for name, value in fixed.items()}

    def _exceeds_target_kl(self, epoch: list[Update]) -> bool:
        total = sum(each.metrics["ppo/policy/approxkl"] * each.tokens for each in epoch)
        return total / sum(each.tokens for each in epoch) > 1.5 * self.config.target_kl

    @contextmanager
    def _training(self) -> Iterator[Callable[[], None]]:
        policy = self.stages.models.policy
        with ExitStack() as contexts:
            contexts.callback(self.backend.zero_grad)
            if self.step.is_warming_up:
                contexts.enter_context(_frozen(policy.model))
            if FastPath.IN_PLACE_GRADIENTS in policy.paths:
                yield contexts.enter_context(in_place_gradients(policy.model))
            else:
                yield lambda: None

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        models = self.stages.models
        with torch.enable_grad(), models.active(), ExitStack() as contexts:
            if models.budget.is_checkpointed:
                for runner in filter(None, (models.policy, models.critic)):
                    contexts.enter_context(checkpointed_blocks(runner.model))
            yield


@contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    trained = [p for p in model.parameters() if p.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
