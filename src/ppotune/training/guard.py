"""Now and then, compares the fast paths with the plain forward on real rows, as probes can miss."""

from dataclasses import dataclass, replace

from ppotune.devices import is_out_of_memory
from ppotune.engine_config import FastPath
from ppotune.errors import warn
from ppotune.forward.probe import Probe
from ppotune.forward.runner import ModelRunner
from ppotune.training.models import Models
from ppotune.types import TrainBatch, Trajectory

_STEPS_BETWEEN_CHECKS = 32
# These fast paths change neither the model's inputs nor its blocks.
_SAFEST_PATHS = frozenset({FastPath.BATCHING, FastPath.RESPONSE_HEAD, FastPath.CHUNKED_HEAD})


@dataclass
class Guard:
    models: Models
    may_skip: bool
    """Whether this rank may skip a check that runs out of memory, without telling the others."""
    _steps_since_check: int = 0
    _longest_checked: int = 0
    _was_compiled: bool = False

    def passes(self, batch: TrainBatch, sampling: ModelRunner) -> bool:
        """Turn off faulty fast paths. False if the states from sampling cannot be trusted.

        It checks in the first step, in every 32nd, when rows have doubled in length, and when
        compiling has come on.
        """
        rows, is_compiled = dict(enumerate(batch.trajectories)), self.models.policy.compiler.is_on
        longest = max(rows, key=lambda row: rows[row].length)
        self._steps_since_check += 1
        is_new = (
            rows[longest].length > 2 * self._longest_checked or is_compiled > self._was_compiled
        )
        if not is_new and self._steps_since_check < _STEPS_BETWEEN_CHECKS:
            return True
        self._steps_since_check, self._was_compiled = 0, is_compiled
        self._longest_checked = max(self._longest_checked, rows[longest].length)
        before, is_sampler_right = self.models.runners, True
        try:
            for role, runner in before.items():
                if runner.paths:
                    probe = self._check_runner(role, rows, longest)
                    if role == "policy":
                        is_sampler_right = _check_sampler(probe, rows[longest], sampling)
        except RuntimeError as failure:
            # The plain forward holds a whole row's logits, which training never does.
            if not is_out_of_memory(failure) or not self.may_skip:
                raise
        return is_sampler_right and all(before[n] is r for n, r in self.models.runners.items())

    def _check_runner(self, role: str, rows: dict[int, Trajectory], longest: int) -> Probe:
        """Check the micro-batch that holds the longest row. Compare that row, and the shortest,
        which the long one might disturb.
        """
        runner, budget = self.models.runners[role], self.models.budget.tokens
        micro_batch = next(each for each in runner.split(rows, budget) if longest in each.rows)
        shortest = min(micro_batch.rows, key=lambda row: rows[row].length)
        order = list(dict.fromkeys([longest, shortest, *micro_batch.rows]))
        members = {number: rows[row] for number, row in enumerate(order)}
        probe = Probe(runner, [_as_sampled(members[n]) for n in range(len({longest, shortest}))])
        while runner.paths and (fault := probe.fault(runner, runner.split(members, budget))):
            runner, remedy = _simpler(runner)
            setattr(self.models, role, runner)
            warn(
                f"On a real row, the fast pass of the {role} is wrong: {fault}. Training goes on "
                f"{remedy}, more slowly."
            )
        return probe


def _check_sampler(probe: Probe, longest: Trajectory, sampling: ModelRunner) -> bool:
    fits = longest.length <= (sampling.length_limit or longest.length)
    fault = probe.sampler_fault() if fits and FastPath.DECODE_LOOP in sampling.paths else None
    if fault:
        warn(
            f"On a real row, the sampler is wrong: {fault}. Sampling goes on through "
            "transformers, more slowly."
        )
    return fault is None


def _as_sampled(trajectory: Trajectory) -> Trajectory:
    """Drop an off-policy row's log-probs, which say nothing about the local sampler."""
    return replace(trajectory, logprobs=None) if trajectory.policy_version is None else trajectory


def _simpler(runner: ModelRunner) -> tuple[ModelRunner, str]:
    if runner.compiler.is_on:
        runner.compiler.turn_off()
        return runner, "without torch.compile"
    if runner.paths - _SAFEST_PATHS:
        return replace(runner, paths=runner.paths & _SAFEST_PATHS, trunk=None), "without packing"
    return runner.plain(), "one row at a time"
