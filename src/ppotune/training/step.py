"""The optimizer updates on one batch: PPO's epochs and minibatches."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from ppotune.algorithm.losses import token_weights
from ppotune.distributed.backend import Backend
from ppotune.engine_config import FastPath
from ppotune.errors import warn
from ppotune.forward.cpu import in_place_gradients
from ppotune.forward.patches import checkpointed_blocks
from ppotune.training import measuring
from ppotune.training.batch import local_rows
from ppotune.training.metrics import MEAN_RATIO, TokenRecord, Update, variances
from ppotune.training.prepare_models import ReferenceMatch
from ppotune.training.stages import LossOutput, MiniBatch, Stages, StepPlan
from ppotune.types import Metrics, TrainBatch


class Step:
    """A batch whose advantages are known. Iterating over `updates` trains on it.

    Every rank must take the same number of updates, and may stop before the last.
    """

    def __init__(
        self,
        batch: TrainBatch,
        mean_score: float,
        scores_by_rank: list[list[float]],
        plan: StepPlan,
        stages: Stages,
        backend: Backend,
        shuffler: torch.Generator,
        reference_match: ReferenceMatch,
    ) -> None:
        self.batch, self.plan, self.stages = batch, plan, stages
        self.mean_score, self.scores_by_rank = mean_score, scores_by_rank
        """Scores before scaling. The mean is over the rows that train; the lists have all rows."""
        self._config, self._backend, self._shuffler = stages.config, backend, shuffler
        self._reference_match, self._outputs = reference_match, list[list[LossOutput]]()
        self.updates = self._epochs()
        self.taken: list[Update] = []
        self.metrics: Metrics = {}
        """The engine fills these in once the updates have ended."""

    def run(self) -> None:
        """Take all updates."""
        for _ in self.updates:
            pass

    @property
    def planned_updates(self) -> int:
        return self._config.update.epochs * self._updates_in_epoch

    def measure_kl(self) -> float | None:
        """The KL per response that the updates so far caused. None if none moved the policy."""
        if self.plan.is_warming_up or not any(each.is_applied for each in self.taken):
            return None
        with self._backend.comm.sharing_failures():
            return measuring.step_kl(self.stages.models, self._backend, self.batch)

    @property
    def can_rescale(self) -> bool:
        """Whether all that this step has done so far is one update whose length can be changed."""
        return [each.is_applied for each in self.taken] == [True] and self._backend.can_rescale_step

    def rescale(self, factor: float, *, damp_momentum: bool) -> None:
        """See `Backend.rescale_step`."""
        self._backend.rescale_step(factor, damp_momentum=damp_momentum)
        self.stages.models.version += 1

    def _epochs(self) -> Generator[Update, None, None]:
        with self._training() as prepare_gradients:
            for _ in range(self._config.update.epochs):
                first = len(self.taken)
                for mini_batch in self._mini_batches():
                    self.taken.append(self._update(mini_batch, prepare_gradients))
                    yield self.taken[-1]
                if self._exceeds_target_kl(self.taken[first:]):
                    break

    def _update(self, mini_batch: MiniBatch, prepare: Callable[[], None]) -> Update:
        """One optimizer step, which is skipped if its gradient cannot be trusted."""
        backend, budget, limit = (
            self._backend,
            self.stages.models.budget,
            self._config.update.max_ratio,
        )
        work, objection = partial(self._accumulate, mini_batch, prepare), None
        longest = max(self.batch.trajectories[row].length for row in mini_batch.rows)
        for _ in backend.attempts():
            outputs = budget.within_memory(
                work, longest, trains=True, may_repeat=backend.can_repeat_passes
            )
            metrics = self._summed(mini_batch, outputs)
            if (ratio := metrics[MEAN_RATIO]) > limit:
                backend.skip()
                objection = (
                    f"its mean probability ratio, {ratio:.3g}, is above ratio_threshold "
                    f"({limit:g}). Lower the learning rate."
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
        self.stages.models.version += 1
        self._outputs.append(outputs)
        if objection:
            warn(f"Skipped an update: {objection}")
        norm = None if objection else backend.grad_norm
        return Update(metrics, mini_batch.tokens, not objection, norm)

    def _accumulate(self, mini_batch: MiniBatch, prepare: Callable[[], None]) -> list[LossOutput]:
        """Add up this rank's part of the gradient, one micro-batch at a time."""
        stages, backend, batch = self.stages, self._backend, self.batch
        trained, skipped = local_rows(batch, stages, backend.comm, *self._by_gradient(mini_batch))
        backend.zero_grad()
        prepare()
        with self._differentiating():
            micro_batches = stages.micro_batches(batch, trained)
            # The back end calls each pass, since under DDP only the last may all-reduce gradients.
            passes = [partial(stages.loss, mini_batch, each) for each in micro_batches]
            outputs = backend.backward(passes, stages.dummy_loss)
            # The metrics still cover every row.
            with torch.no_grad():
                micro_batches = stages.micro_batches(batch, skipped)
                return outputs + [stages.loss(mini_batch, each)[1] for each in micro_batches]

    def _by_gradient(self, mini_batch: MiniBatch) -> tuple[list[int], list[int]]:
        """The rows that need a backward pass, and the others."""
        rows = mini_batch.rows
        # Ranks that hold shards of the weights must all make the same passes.
        if self._backend.shards_weights or not self.stages.skips_zero_advantages(self.plan.kl_coef):
            return rows, []
        has_advantage = self.batch.advantages.any(1).tolist()
        return [r for r in rows if has_advantage[r]], [r for r in rows if not has_advantage[r]]

    def token_record(self, start: int = 0) -> TokenRecord:
        """The log-probs that the updates from `start` on have computed, gathered from all ranks."""
        own = [(*each.token_index, each.logprobs) for each in chain(*self._outputs[start:])]
        joined = [torch.cat(column) for column in zip(*own, strict=True)]
        comm, device = self._backend.comm, self.batch.mask.device
        parts = comm.all_gather_tensors("the end of a step", joined, device)
        return TokenRecord(*map(torch.cat, zip(*filter(None, parts), strict=True)))

    @property
    def _updates_in_epoch(self) -> int:
        rows = self._config.update.minibatch_size * self._backend.comm.world_size
        return math.ceil(len(self.batch.mask) / rows)

    def _mini_batches(self) -> Iterator[MiniBatch]:
        batch, counts = self.batch, self.batch.mask.sum(1).cpu()
        # Split evenly, so that a few remaining rows never get a whole update to themselves.
        for rows in self._shuffled(batch.ranks).tensor_split(self._updates_in_epoch):
            weights, on_device = torch.zeros_like(batch.scores), rows.to(batch.mask.device)
            weights[on_device] = token_weights(
                batch.mask[on_device], self._config.loss, rows.tolist()
            )
            # Checked each time, since an update may leave the weights as they were.
            facts = self.plan, self._reference_match.holds()
            yield MiniBatch(batch, rows.tolist(), weights, int(counts[rows].sum()), *facts)

    def _shuffled(self, ranks: tuple[int, ...]) -> Tensor:
        """A random order in which each rank's rows are spread evenly, so that few must move."""
        owners, places = torch.tensor(ranks), torch.empty(len(ranks), dtype=torch.float64)
        for rank in owners.unique():
            own = (owners == rank).nonzero().squeeze(1)
            order = own[torch.randperm(len(own), generator=self._shuffler)]
            places[order] = (torch.arange(len(own), dtype=torch.float64) + 0.5) / len(own)
        return places.argsort(stable=True)

    def _summed(self, mini_batch: MiniBatch, outputs: list[LossOutput]) -> dict[str, float]:
        batch, comm = self.batch, self._backend.comm
        fixed = variances(self._config, batch.returns, batch.values, mini_batch.weights > 0)
        sums = comm.all_reduce("the end of an update", [each.sums for each in outputs])
        return sums | {name: value.item() for name, value in fixed.items()}

    def _exceeds_target_kl(self, epoch: list[Update]) -> bool:
        if (target := self._config.update.target_kl) is None:
            return False
        total = sum(each.metrics["ppo/policy/approxkl"] * each.tokens for each in epoch)
        return total / sum(each.tokens for each in epoch) > 1.5 * target

    @contextmanager
    def _training(self) -> Iterator[Callable[[], None]]:
        """Gives the function that prepares the gradients' buffers for an update."""
        policy = self.stages.models.policy
        with ExitStack() as contexts:
            contexts.callback(self._backend.zero_grad)
            if self.plan.is_warming_up:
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
