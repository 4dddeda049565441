"""Steers the learning rate by KL, if the user gave none. docs/learning.md has the measurements."""

import math
from collections.abc import Callable

import torch

from ppotune.training.step import Step

_FIRST_KL, _LAST_KL, _MOST_KL = 4.0, 0.3, 1.5
_SHORT_RESPONSE = 10
_LEAST_TOKEN_KL = 1e-3
_SEARCH_ITERATIONS = 8
_LARGEST_CHANGE, _LEAST_GAIN = 32.0, 0.5
_LOWEST_SHARE_OF_START = 0.1
# Adam moves every weight by about the rate. Beyond this it scrambles them, whatever the KL says.
_HIGHEST_ADAPTIVE_RATE = 2e-3
_TOO_FAR, _NEAR, _TRIES = 3.0, 1.4, 4


def step_kl_target(tokens: float, count: int, signal: float = 1.0) -> float:
    """The KL per response that an iteration should cause, after `count` measurements.

    It starts high, since Adam's first steps are its largest, and a rate that suits those is too low
    later. But a very long step fits one batch's noise, and so buys less reward for its KL. In a
    long response, bf16 rounding alone adds up to some KL, which the target must exceed.

    `signal` is the share of the responses that have an advantage. When most groups are all right or
    all wrong, a step of the full length would rest on a few responses.
    """
    response = max(_LAST_KL, 2 * _FIRST_KL / (count + 1)) * min(1, tokens / _SHORT_RESPONSE)
    return max(min(signal * response, _MOST_KL), _LEAST_TOKEN_KL * tokens)


def rate_change(step_kl: float, target: float, count: int) -> float:
    """The factor for the rate after the `count`th measurement.

    KL grows with the square of the rate. The first measurement is applied in full, and later
    ones, which are as noisy, are averaged with those before.
    """
    gain = max(1 / count, _LEAST_GAIN)
    change = math.pow(target / step_kl, gain / 2)
    return min(max(change, 1 / _LARGEST_CHANGE), _LARGEST_CHANGE)


class SteeredLR(torch.optim.lr_scheduler.LambdaLR):
    """A schedule that steers the first parameter group's base rate by each iteration's KL.

    The rate moves freely at first, and later stays below the highest one found then. A converged
    policy moves little, and raising the rate to make it move would only add noise.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, factor: Callable[[int], float]) -> None:
        super().__init__(optimizer, factor)
        self.measurements = 0
        self.highest = float(self.base_lrs[0])
        self.lowest = _LOWEST_SHARE_OF_START * self.highest

    @property
    def _ceiling(self) -> float:
        return math.inf if isinstance(self.optimizer, torch.optim.SGD) else _HIGHEST_ADAPTIVE_RATE

    def after_update(self, step: Step, tokens: float) -> None:
        """Steer once, after the run's first update. `tokens` is the mean response length."""
        is_first = not self.measurements and len(step.taken) == 1 and step.planned_updates > 1
        if is_first and (signal := _signal(step)) and (kl := step.measure_kl()) is not None:
            # If all updates go the way of the first, KL grows with the square of their number.
            self.leave_start(kl * step.planned_updates**2, tokens, signal)

    def after_step(self, step: Step, tokens: float) -> dict[str, float]:
        """Correct the step if it can be, set the next rate, and give this iteration's metrics."""
        group, signal = self.optimizer.param_groups[0], _signal(step)
        metrics = {"ppo/learning_rate": float(group["lr"])}
        if (kl := step.measure_kl()) is None:
            return metrics
        share = float(group["lr"] / self.base_lrs[0])
        target = step_kl_target(tokens, self.measurements + 1) * share**2
        if signal and not self.measurements and step.can_rescale:
            first = step_kl_target(tokens, 1, signal) * share**2
            kl = _fit(step, kl, first, self._ceiling / float(self.base_lrs[0]))
            self.base_lrs[0], metrics["ppo/learning_rate"] = group["lr"] / share, group["lr"]
        if signal:
            self.steer(kl, tokens, signal)
        # Also without a signal, since Adam's momentum then still moves the weights.
        if kl > _TOO_FAR * target and step.can_rescale:
            metrics["ppo/policy/step_kl_undone"] = kl
            kl = _fit(step, kl, target, 1.0, damp_momentum=True)
        return metrics | {"ppo/policy/step_kl": kl}

    def leave_start(self, forecast_kl: float, tokens: float, signal: float = 1.0) -> None:
        """Steer in the middle of the first iteration, so that its other updates are not wasted.

        The forecast overestimates KL, most of all in bf16, so it may only raise the rate.
        """
        group, base = self.optimizer.param_groups[0], float(self.base_lrs[0])
        share = float(group["lr"]) / base
        if forecast_kl < step_kl_target(tokens, 1, signal) * share**2:
            self.steer(forecast_kl, tokens, signal)
            group["lr"] = share * self.base_lrs[0]

    def steer(self, step_kl: float, tokens: float, signal: float = 1.0) -> None:
        """Call after an iteration and before `self.step()`, with the same numbers on every rank."""
        base, used = float(self.base_lrs[0]), float(self.optimizer.param_groups[0]["lr"])
        if not (0 < step_kl < math.inf and used):
            return
        self.measurements += 1
        # Scale the KL to the base rate, so that steering does not undo a warm-up or a decay.
        at_base = step_kl * (base / used) ** 2
        target = step_kl_target(tokens, self.measurements, signal)
        rate = base * rate_change(at_base, target, self.measurements)
        if self.measurements <= _SEARCH_ITERATIONS:
            self.highest = min(max(self.highest, rate), self._ceiling)
        self.base_lrs[0] = min(max(rate, self.lowest), self.highest)


def _signal(step: Step) -> float:
    return step.batch.advantages.any(1).float().mean().item()


def _fit(
    step: Step, kl: float, target: float, most: float, *, damp_momentum: bool = False
) -> float:
    """Rescale the step, up to `most` times, until its KL is near the target. Gives that KL."""
    for _ in range(_TRIES):
        factor = min(math.sqrt(target / kl), _LARGEST_CHANGE, most) if 0 < kl < math.inf else 1
        if 1 / _NEAR < factor < _NEAR:
            break
        step.rescale(factor, damp_momentum=damp_momentum)
        kl, most = step.measure_kl() or 0.0, most / factor
    return kl
