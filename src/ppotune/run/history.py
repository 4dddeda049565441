"""What a run has logged so far, and whether that looks healthy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from ppotune.run.logs import EVALUATIONS, METRICS, SAMPLES, Record, read_log
from ppotune.run.settings import RunSettings

_WINDOW = 5
_RUNAWAY_KL_PER_TOKEN = 1.0
_COLLAPSED_ENTROPY_SHARE = 0.2
_MOST_EQUAL_GROUPS = 0.8
_EARLIER_SAMPLES_KEPT = 2000
_SAMPLES_OF_AN_EARLIER_BATCH = 64

T = TypeVar("T")


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most `most` items, evenly spaced."""
    count = min(most, len(items))
    return [items[i * len(items) // count] for i in range(count)]


@dataclass
class Batch:
    """The samples of one iteration or of one evaluation."""

    is_evaluation: bool
    iteration: int
    updates: int
    size: int = 0
    """How many were logged. `samples` may hold fewer."""
    samples: list[Record] = field(default_factory=list)


@dataclass
class History:
    metrics: list[Record] = field(default_factory=list)
    evaluations: list[Record] = field(default_factory=list)
    sample_count: int = 0
    evaluated: list[Batch] = field(default_factory=list)
    """The first evaluation and, if there is another, the latest. Both are whole."""
    latest: Batch | None = None
    """The latest iteration, whole."""
    earlier: list[Batch] = field(default_factory=list)
    """The iterations before that: all of a short run, and evenly spaced ones of a long run."""
    _retired: int = 0
    _stride: int = 1

    @classmethod
    def read(cls, folder: Path) -> "History":
        history = cls(list(read_log(folder / METRICS)), list(read_log(folder / EVALUATIONS)))
        # The samples are by far the largest log, so a copy of a run may lack them.
        if (folder / SAMPLES).exists():
            history.add_texts(read_log(folder / SAMPLES))
        return history

    def add_texts(self, texts: Iterable[Record]) -> None:
        for text in texts:
            batch = self._batch_of(text)
            batch.samples.append(text)
            batch.size += 1
            self.sample_count += 1

    def _batch_of(self, text: Record) -> Batch:
        new = Batch(text["stage"] == "eval", text.get("iteration", 0), text["updates"])
        last = next(reversed(self.evaluated), None) if new.is_evaluation else self.latest
        if last and (last.iteration, last.updates) == (new.iteration, new.updates):
            return last
        if new.is_evaluation:
            self.evaluated[1:] = [new]
        else:
            self.latest = new
            if last:
                self._retire(last)
        return new

    def _retire(self, batch: Batch) -> None:
        if self._retired % self._stride == 0:
            # Not a spread, since the responses to one prompt are neighbours.
            del batch.samples[_SAMPLES_OF_AN_EARLIER_BATCH:]
            self.earlier.append(batch)
            if sum(len(each.samples) for each in self.earlier) > _EARLIER_SAMPLES_KEPT:
                del self.earlier[1::2]
                self._stride *= 2
        self._retired += 1

    def before_and_after(self, most: int) -> list[tuple[Record, Record]]:
        """Responses to the same prompts, spread evenly over the evaluation set."""
        if len(self.evaluated) < 2 or self.evaluated[0].iteration or self.evaluated[0].updates:
            return []
        both = zip(*(batch.samples for batch in self.evaluated), strict=False)
        return spread([(a, b) for a, b in both if self.task(a) == self.task(b)], most)

    @staticmethod
    def task(sample: Record) -> str:
        """What was asked. A chat's rendered text would not do, as a template may add the date."""
        return str(sample.get("prompt_messages") or sample["prompt"])

    def recent(self, name: str) -> float:
        """The mean over the last few iterations, or NaN if they lack the metric."""
        values = (record.get(name) for record in self.metrics[-_WINDOW:])
        return fmean([x for x in values if x is not None and math.isfinite(x)] or [math.nan])

    def ends(self) -> list["History"]:
        """The first and the last few iterations, which do not overlap. A lone one is both."""
        if count := min(_WINDOW, len(self.metrics) // 2):
            return [History(self.metrics[:count]), History(self.metrics[-count:])]
        return [History(self.metrics)] if self.metrics else []

    def series(self, name: str) -> list[float]:
        return [math.nan if (value := r.get(name)) is None else value for r in self.metrics]


def diagnose(history: History, settings: RunSettings) -> list[str]:
    """What looks wrong in the means of the last few iterations, and which setting to try."""
    # Skip the iterations in which every reward gave None, since they have no update.
    history = History([r for r in history.metrics if "objective/kl" in r or not r.get("unscored")])
    if not history.metrics:
        return []
    recent = history.recent
    kl, findings = recent("objective/kl"), []
    entropy, first_entropy = recent("ppo/policy/entropy"), history.series("ppo/policy/entropy")[0]
    watched = ["ppo/policy/entropy", *(["objective/kl"] if settings.has_reference else [])]
    # An iteration without an update logs neither KL nor entropy.
    updated = History([r for r in history.metrics[-_WINDOW:] if "ppo/policy/entropy" in r])
    if not all(math.isfinite(x) for name in watched for x in updated.series(name)):
        findings.append(
            "KL or entropy is not a finite number, so the model may have diverged. Lower "
            "learning_rate, set max_grad_norm, or train in bf16 or fp32 instead of fp16."
        )
    if kl < -0.5:
        findings.append(
            f"KL is negative ({kl:.2f}), so its penalty rewards drift. Responses are not drawn "
            "from the model's own distribution: take top_k, top_p, min_new_tokens and the like "
            "out of generation_kwargs."
        )
    if kl > max(3 * settings.target, _RUNAWAY_KL_PER_TOKEN * recent("reply_tokens")):
        findings.append(
            f"KL is running away ({kl:.1f}, for a target of {settings.target:g}): the model is "
            "leaving its language behind. Raise init_kl_coef or lower learning_rate."
        )
    if entropy < _COLLAPSED_ENTROPY_SHARE * first_entropy:
        findings.append(
            f"Entropy is collapsing (from {first_entropy:.2f} to {entropy:.2f}): the model gives "
            "nearly the same response every time. Raise init_kl_coef or lower learning_rate."
        )
    if settings.batch_size > 1 and recent("reward_std") < 1e-9:
        findings.append(
            "All rewards in a batch are equal, so there is nothing to learn from. Give partial "
            "credit in the reward, or raise batch_size or temperature to find better responses."
        )
    elif (equal := recent("objective/equal_groups")) > _MOST_EQUAL_GROUPS:
        findings.append(
            f"Most groups ({equal:.0%}) have equal rewards, so they give no signal: their prompts "
            "are too easy or too hard. Set dynamic_sampling, raise samples_per_prompt, or give "
            "partial credit in the reward."
        )
    if recent("unfinished") > 0.5 and not settings.has_fixed_length:
        findings.append(
            f"Most responses ({recent('unfinished'):.0%}) are cut off at {settings.max_new_tokens} "
            "tokens. If they should end by themselves, raise max_new_tokens, or set "
            "stop_sequences or unfinished_penalty."
        )
    return findings
