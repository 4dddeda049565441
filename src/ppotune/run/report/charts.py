"""The charts of one run or of several, as SVG.

Titles and legends are left to the page, so matplotlib never reads a user's text as mathematics or
lacks a glyph for it. Nothing here uses pyplot, so a user's own figures are left alone.
"""

import colorsys
import io
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps, style
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from ppotune.run.history import History
from ppotune.run.logs import Record

_MOST_POINTS = 200
# Beyond this, matplotlib's arithmetic on an axis may overflow.
_LARGEST = 1e100
_PALETTE = ("#2463a8", "#d1690f", "#1b8a5a", "#b8336a", "#7a5cc4", "#5b6675", "#a68a00", "#17a2b8")
# The colours of page.css, each with its twin in the dark theme.
_PAPER, _INK, _FAINT, _RULE = "#ffffff", "#1c2430", "#566170", "#dde2e8"
_ON_DARK = {_PAPER: "#14181e", _INK: "#e3e8ef", _FAINT: "#a3aebd", _RULE: "#2f3742"}
_COLOUR = re.compile("(?:(?<=fill: )|(?<=stroke: ))#([0-9a-f]{6})")
_STYLE = {
    **dict.fromkeys(("text.color", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _FAINT),
    "svg.fonttype": "none",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.formatter.limits": (-3, 6),
}
_STAGES = {"Sampling": "time/sample", "Reward": "time/reward", "Training": "time/train"}

Values = NDArray[np.float64]
Runs = Mapping[str, History]
"""Each run's history, keyed by its colour in the charts."""


def colours(count: int) -> list[str]:
    if count <= len(_PALETTE):
        return list(_PALETTE[:count])
    return list(map(to_hex, colormaps["turbo"].resampled(count)(range(count))))


def on_dark(colour: str) -> str:
    """The colour's twin in the dark theme. A curve keeps its hue, and gets lighter."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*to_rgb(colour))
    lighter = colorsys.hls_to_rgb(hue, max(lightness, 0.68), saturation)
    return _ON_DARK.get(colour) or to_hex(lighter)


def _themed(svg: str) -> str:
    """Have the chart follow the reader's theme.

    It keeps a background of its own, so it is readable where a browser tells no image the theme.
    """
    twins = "".join(f"--{c}: {on_dark('#' + c)};" for c in dict.fromkeys(_COLOUR.findall(svg)))
    sheet = f"<style>@media (prefers-color-scheme: dark) {{ svg {{ {twins} }} }}</style>"
    return _COLOUR.sub(r"var(--\1, #\1)", svg).replace("</svg>", f"{sheet}</svg>")


def column(records: list[Record], name: str) -> Values:
    values = np.array([record.get(name) for record in records], dtype=float)
    return np.where(np.abs(values) < _LARGEST, values, np.nan)


def _thinned(x: Values, y: Values, low: Values, high: Values) -> tuple[Values, ...]:
    """Neighbours are averaged, and their extremes are kept, so that no spike is lost."""
    x, y, low, high = (values[~np.isnan(x + y)] for values in (x, y, low, high))
    starts = np.linspace(0, len(x), min(len(x), _MOST_POINTS), endpoint=False, dtype=int)
    counts = np.diff(starts, append=len(x))
    means = (np.add.reduceat(values, starts) / counts for values in (x, y))
    return *means, np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)


def _curve(axes: Any, points: tuple[Values, ...], colour: str, line: str, marker: str) -> None:
    x, y, low, high = _thinned(*points)
    axes.plot(x, y, line, color=colour, marker=marker if len(x) < 30 else "", markersize=4)
    if (high > low).any():
        axes.fill_between(x, low, high, color=colour, alpha=0.18)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("iteration")


def _training(axes: Any, runs: Runs, metric: str) -> None:
    for colour, history in runs.items():
        x, y = column(history.metrics, "iteration"), column(history.metrics, metric)
        _curve(axes, (x, y, y, y), colour, "-", ".")


def _evaluation(axes: Any, runs: Runs, metric: str) -> None:
    for colour, history in runs.items():
        y, low, high = (column(history.evaluations, metric + end) for end in ("", "_low", "_high"))
        _curve(axes, (_evaluation_places(history), y, low, high), colour, "--", "o")


def _evaluation_places(history: History) -> Values:
    """Each evaluation's x, in iterations. One inside an iteration is placed by its update count."""
    done, updates = (column(history.evaluations, name) for name in ("iteration", "updates"))
    ends, made = (np.append(0, column(history.metrics, name)) for name in ("iteration", "updates"))
    before, after = np.interp(done, ends, made), np.interp(done + 1, ends, made)
    places: Values = done + np.clip((updates - before) / np.maximum(after - before, 1), 0, 1)
    return places


def _both(axes: Any, runs: Runs, metric: str) -> None:
    _training(axes, runs, metric)
    _evaluation(axes, runs, metric)


def _share(axes: Any, runs: Runs, metric: str) -> None:
    _both(axes, runs, metric)
    axes.set_ylim(-0.03, 1.03)


def _value_fit(axes: Any, runs: Runs, metric: str) -> None:
    _training(axes, runs, metric)
    axes.set_ylim(max(axes.get_ylim()[0], -1), 1)


def _reward_against(axes: Any, runs: Runs, metric: str) -> None:
    for colour, history in runs.items():
        x, y = column(history.metrics, metric), column(history.metrics, "reward")
        x, y, _, _ = _thinned(x, y, y, y)
        if len(x):
            axes.scatter(x, y, color=colour, alpha=np.linspace(1, 0.25, len(x))[::-1], s=16, lw=0)
    axes.set_xlabel("KL")


def _time_spent(axes: Any, runs: Runs, _: str) -> None:
    height = 0.8 / len(runs)
    for index, (colour, history) in enumerate(runs.items()):
        seconds = [np.nansum(column(history.metrics, name)) for name in _STAGES.values()]
        seconds.append(np.nansum(column(history.evaluations, "time/evaluate")))
        places = np.arange(len(seconds)) - 0.4 + index * height
        bars = axes.barh(places, seconds, height, align="edge", color=colour)
        if len(runs) < 4:
            axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set_yticks(range(len(_STAGES) + 1), [*_STAGES, "Evaluation"])
    axes.invert_yaxis()
    axes.margins(x=0.25)
    axes.locator_params("x", nbins=4)
    axes.grid(False)
    axes.set_xlabel("seconds")


class Chart(NamedTuple):
    metric: str
    """A trailing slash means one chart for each metric with this prefix, named in the title."""
    hint: str
    plot: Callable[[Any, Runs, str], None] = _both
    figures: tuple[str, ...] = ()
    """What must be alike for the curves of several runs to compare, as a `Caveat` names it."""

    def has_values(self, history: History) -> bool:
        training = [] if self.plot is _evaluation else history.metrics
        evaluations = [] if self.plot is _training else history.evaluations
        return bool(np.isfinite(column(training + evaluations, self.metric)).any())

    def svg(self, runs: Runs) -> bytes:
        file = io.StringIO()
        with style.context(["default", _STYLE]):
            figure = Figure(figsize=(4.4, 2.8))
            figure.subplots_adjust(left=0.19, right=0.95, top=0.92, bottom=0.17)
            axes = figure.subplots()
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", color=_RULE)
            axes.set_axisbelow(True)
            axes.locator_params("y", nbins=5)
            self.plot(axes, runs, self.metric)
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        return _themed(file.getvalue()).encode()


CHARTS = {
    "Reward in training": Chart("reward", "The mean of each batch.", _training, ("training",)),
    "Reward in evaluation": Chart(
        "reward", "A band is the 95% interval.", _evaluation, ("evaluation",)
    ),
    "Reward: {}": Chart("reward/", "Before its weight in the sum."),
    "Metric: {}": Chart("metrics/", "From metric_fn or log_metric."),
    "Groups without signal": Chart(
        "objective/equal_groups", "The share of trained groups with equal rewards.", _share
    ),
    "KL from the reference": Chart("objective/kl", "Summed over a response.", figures=("kl",)),
    "KL to the teacher": Chart("teacher_kl", "Summed over a response."),
    "Reward against KL": Chart(
        "objective/kl", "Fainter is earlier.", _reward_against, ("training", "kl")
    ),
    "Learning rate": Chart("ppo/learning_rate", "The optimizer's, in each iteration."),
    "KL of one iteration": Chart("ppo/policy/step_kl", "How far each iteration moved the policy."),
    "Entropy of a token": Chart("ppo/policy/entropy", "Near 0, the responses hardly vary."),
    "Value fit": Chart(
        "ppo/val/var_explained", "The variance that the critic explains.", _value_fit
    ),
    "Tokens in a response": Chart("reply_tokens", "Only sampled tokens count."),
    "Responses cut off": Chart("unfinished", "The share that met a length limit.", _share),
    "Turns in an episode": Chart("episode/turns", "Only the model's turns count."),
    "Where the time went": Chart("time/train", "Summed over the run.", _time_spent),
}
