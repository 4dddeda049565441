"""report.html: one file, with no script and nothing to fetch.

Its charts use no pyplot, so a user's own figures are left alone.
"""

import io
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ppotune.run.report.history import History, diagnose
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import as_yaml
from ppotune.text import printable

_SAMPLES_SHOWN = 24
_BLUE, _ORANGE = "#2463a8", "#d1690f"
_VALUE_FIT = "ppo/val/var_explained"
_STAGES = {"Sampling": "time/sample", "Reward": "time/reward", "Training": "time/train"}


def render_report(history: History, settings: RunSettings, status: str) -> str:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    template = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    titles = _titles_for(history)
    return environment.from_string(template).render(
        model=settings.model,
        status=status,
        history=history,
        findings=diagnose(history, settings),
        charts={title: b64encode(_draw(title, history)).decode() for title in titles},
        pairs=history.before_and_after(_SAMPLES_SHOWN),
        settings=as_yaml(settings),
    )


def _reward(axes: Any, history: History) -> None:
    _line(axes, history, "reward", "training batches")
    if history.evaluations:
        # By updates, since an evaluation may fall inside an iteration.
        places = np.interp(
            [record["updates"] for record in history.evaluations],
            [0, *history.series("updates")],
            [0, *history.series("iteration")],
        )
        rewards = [record["reward"] for record in history.evaluations]
        axes.plot(places, rewards, "o--", color=_ORANGE, label="evaluation", markersize=4)
    axes.legend(frameon=False)


def _reward_against_kl(axes: Any, history: History) -> None:
    kl, rewards = history.series("objective/kl"), history.series("reward")
    order = history.series("iteration")
    axes.scatter(
        kl, rewards, c=order, cmap="Blues", vmin=-len(order) / 2, s=16, rasterized=len(kl) > 999
    )
    axes.set_xlabel("KL (darker is later)")


def _value_fit(axes: Any, history: History) -> None:
    _line(axes, history, _VALUE_FIT)
    axes.set_ylim(max(axes.get_ylim()[0], -1), 1)


def _time_spent(axes: Any, history: History) -> None:
    seconds = {stage: sum(history.series(name)) for stage, name in _STAGES.items()}
    seconds["Evaluation"] = sum(record["time/evaluate"] for record in history.evaluations)
    axes.bar_label(axes.barh(list(seconds), list(seconds.values()), color=_BLUE), fmt=" %.0f")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("seconds")


def _line(axes: Any, history: History, name: str, label: str | None = None) -> None:
    marker = "." if len(history.metrics) < 30 else None
    axes.plot(
        history.series("iteration"), history.series(name), color=_BLUE, marker=marker, label=label
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("iteration")


CHARTS: dict[str, Callable[[Any, History], None]] = {
    "Reward": _reward,
    "KL from the starting model": partial(_line, name="objective/kl"),
    "Reward against KL": _reward_against_kl,
    "Entropy of a token": partial(_line, name="ppo/policy/entropy"),
    "Tokens in a response": partial(_line, name="reply_tokens"),
    "Value fit (variance explained)": _value_fit,
    "Where the time went": _time_spent,
}


def _titles_for(history: History) -> list[str]:
    """Of the charts that there is something to draw in."""
    if not history.metrics:
        return []
    lacking = {
        "KL": np.isnan(history.series("objective/kl")).all(),
        "Value fit": np.isnan(history.series(_VALUE_FIT)).all(),
    }
    return [title for title in CHARTS if not any(lacking[n] and n in title for n in lacking)]


def _draw(title: str, history: History) -> bytes:
    figure = Figure(figsize=(4.4, 2.9))
    figure.subplots_adjust(left=0.2, right=0.97, top=0.96, bottom=0.17)
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    CHARTS[title](axes, history)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", facecolor="white", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
