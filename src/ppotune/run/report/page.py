"""Renders report.html and the comparison page. Each is one self-contained file of limited size."""

import json
import math
from base64 import b64encode
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, Template
from markupsafe import Markup, escape

from ppotune.run.estimates import by_prompt, paired_difference
from ppotune.run.history import Batch, History, diagnose, spread
from ppotune.run.logs import Record
from ppotune.run.report import wording
from ppotune.run.report.charts import CHARTS, Runs, colours, on_dark
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import as_yaml
from ppotune.text import printable

_PAIRS_SHOWN = 6
_MOST_CHARTS_OF_A_KIND = 12
_MOST_CHARACTERS = 6000
_MOST_BYTES_OF_SAMPLES = 2_500_000
_MOST_BYTES_OF_THE_LATEST = 1_500_000
_MOST_BYTES_OF_AN_EVALUATION = 300_000
# Too large a batch has its texts cut to these lengths in turn, before it loses any row.
_TEXT_LENGTHS = (_MOST_CHARACTERS, 2000, 600)


class Gain(NamedTuple):
    """The mean change in reward between two evaluations, and its 95% interval."""

    mean: float
    low: float
    high: float
    prompts: int


class Caveat(NamedTuple):
    """A reason why runs do not compare."""

    sentence: str
    by_run: Mapping[str, str]
    """What each run has, by its name."""
    figures: tuple[str, ...] = ()
    """What it makes meaningless side by side: any of evaluation, training and kl."""


def render_report(history: History, settings: RunSettings, status: str, name: str) -> str:
    script = files(__package__).joinpath("templates/samples.js").read_text(encoding="utf-8")
    return _template("report").render(
        name=name,
        model=settings.model,
        status=status,
        history=history,
        gain=_gain(history),
        doubts=_doubts(history, settings.stop_at_reward),
        highest=_highest(history.evaluations),
        findings=diagnose(history, settings),
        pairs=history.before_and_after(_PAIRS_SHOWN),
        batches=_batches(history),
        settings=escape(printable(_clipped(as_yaml(settings), 5 * _MOST_CHARACTERS))),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        **_charts({colours(1)[0]: history}, set()),
    )


def render_comparison(
    histories: Mapping[str, History],
    differing: Mapping[str, Record],
    shared: Record,
    caveats: Sequence[Caveat],
) -> str:
    """`histories` is keyed by name. `differing` maps a setting to its values by that name."""
    palette = colours(len(histories))
    goals = differing.get("stop_at_reward", dict.fromkeys(histories, shared.get("stop_at_reward")))
    runs = [
        {"name": name, "colour": colour, "history": history}
        | {"gain": _gain(history), "doubts": _doubts(history, goals.get(name))}
        for colour, (name, history) in zip(palette, histories.items(), strict=True)
    ]
    unlike = {figure for caveat in caveats for figure in caveat.figures}
    return _template("comparison").render(
        runs=runs,
        differing=differing,
        shared=shared,
        caveats=caveats,
        unlike=unlike,
        **_charts(dict(zip(palette, histories.values(), strict=True)), unlike),
    )


def render_evaluation(result: Record, rows: list[Record], total: int, names: list[str]) -> str:
    """`rows` are those of the `total` responses that are shown, and `names` the models'."""
    figures = [(name, wording.difference_key(name)) for name in wording.figure_names(result)]
    sentences = wording.gain_sentences(result)
    return _template("evaluation").render(
        result=result, figures=figures, sentences=sentences, rows=rows, total=total, names=names
    )


def _gain(history: History) -> Gain | None:
    """From the first evaluation to the latest, over the prompts that have a score in both."""
    if len(history.evaluated) < 2:
        return None
    before, after = (batch.samples for batch in history.evaluated)
    samples = before + after
    keys = _prompt_keys(before, after)
    # Each grid spans both evaluations, so that a prompt has the same row in the two.
    scores = np.array([sample["reward"] for sample in samples], dtype=float)
    is_later = np.arange(len(samples)) >= len(before)
    later, earlier = (
        by_prompt(np.where(is_own & np.isfinite(scores), scores, np.nan).tolist(), keys)
        for is_own in (is_later, ~is_later)
    )
    prompts = int((np.isfinite(later).any(1) & np.isfinite(earlier).any(1)).sum())
    return Gain(*paired_difference(later, earlier), prompts) if prompts else None


def _prompt_keys(before: list[Record], after: list[Record]) -> Sequence[Hashable]:
    """For the samples of both evaluations, a key that the responses to one task share."""
    tasks = list(map(History.task, before + after))
    rows = [str(sample.get("columns")) for sample in before + after]
    half = len(before)
    is_played = "messages" in before[0] and rows[:half] == rows[half:]
    if not is_played or (tasks[:half] == tasks[half:] and len({*tasks}) > 1):
        return tasks
    # An environment hides the task or draws it anew, so only the row can pair two episodes.
    return rows if len({*rows}) > 1 else [*range(half)] * 2


def _doubts(history: History, goal: float | None) -> list[str]:
    """Why the gain between the first and the latest evaluation may mislead."""
    if len(history.evaluations) < 2:
        return []
    first, last, doubts = history.evaluations[0], history.evaluations[-1], []
    if goal is not None and last.get("reward", math.nan) >= goal:
        doubts.append(
            "The run ended because this evaluation reached stop_at_reward, so its score and the "
            "gain tend to be too high. Measure the model again on other prompts."
        )
    if any(name.startswith("reward/") for name in first.keys() ^ last.keys()):
        doubts.append("The rewards changed during the run, so the gain is not the model's alone.")
    if abs(last.get("unfinished", math.nan) - first.get("unfinished", math.nan)) > 0.1:
        doubts.append(
            f"The share of responses that are cut off went from {_share(first['unfinished'])} to "
            f"{_share(last['unfinished'])}, so some of the change may be due to length alone. "
            "To see how much, run ppotune eval with a baseline."
        )
    return doubts


def _highest(evaluations: list[Record]) -> Record | None:
    """The best evaluation, if a reader of the curve might take it for the result."""
    scored = [each for each in evaluations if math.isfinite(each.get("reward", math.nan))]
    best = max(reversed(scored), key=lambda each: each["reward"], default=None)
    return best if best in evaluations[1:-1] else None


def _charts(runs: Runs, unlike: set[str]) -> dict[str, Any]:
    """The charts that have data, and how many were left out for being too many of a kind.

    Args:
        unlike: The figures that do not compare between these runs.
    """
    records = [r for history in runs.values() for r in (*history.evaluations, *history.metrics)]
    names = dict.fromkeys(chain.from_iterable(records))
    drawn, left_out = [], 0
    for title, kind in CHARTS.items():
        is_family = kind.metric.endswith("/")
        own = [n for n in names if n.startswith(kind.metric)] if is_family else [kind.metric]
        is_lone_reward = kind.metric == "reward/" and len(own) == 1
        if is_lone_reward and all(r.get(own[0]) == r.get("reward") for r in records):
            continue
        left_out += len(own[_MOST_CHARTS_OF_A_KIND:])
        warning = "Not comparable between these runs." if unlike & {*kind.figures} else ""
        for metric in own[:_MOST_CHARTS_OF_A_KIND]:
            chart = kind._replace(metric=metric)
            if any(map(chart.has_values, runs.values())):
                svg = Markup(b64encode(chart.svg(runs)).decode())
                name = title.format(metric.removeprefix(kind.metric))
                drawn.append((name, chart.hint, warning, svg))
    return {"charts": drawn, "charts_left_out": left_out}


def _batches(history: History) -> list[tuple[str, Batch, list[Markup]]]:
    """Each batch that the page holds, with a key and its rows. The newest comes first."""
    kept = [(batch, _rows(batch, _MOST_BYTES_OF_AN_EVALUATION)) for batch in history.evaluated]
    if history.latest:
        kept.append((history.latest, _rows(history.latest, _MOST_BYTES_OF_THE_LATEST)))
    room = _MOST_BYTES_OF_SAMPLES - sum(_size(rows) for _, rows in kept)
    # By reversed bits: 0, 4, 2, 6, 1 and so on. They then span the run, wherever the room ends.
    for _, batch in sorted(enumerate(history.earlier), key=lambda each: f"{each[0]:016b}"[::-1]):
        rows = _rows(batch, _MOST_BYTES_OF_AN_EVALUATION)
        if (room := room - _size(rows)) < 0:
            break
        kept.append((batch, rows))
    kept.sort(key=lambda each: (each[0].iteration, each[0].updates, each[0].is_evaluation))
    return [
        (f"{'eval' if b.is_evaluation else 'train'}-{b.iteration}-{b.updates}", b, rows)
        for b, rows in reversed(kept)
    ]


def _rows(batch: Batch, most_bytes: int) -> list[Markup]:
    module: Any = _template("parts").module
    # A row's markup alone takes over 300 bytes.
    samples = spread(batch.samples, most_bytes // 300)
    for length in _TEXT_LENGTHS:
        rows = [module.sample_row(sample, length) for sample in samples]
        if _size(rows) <= most_bytes:
            break
    while len(rows) > 1 and (size := _size(rows)) > most_bytes:
        rows = spread(rows, max(1, len(rows) * most_bytes // size))
    return rows


def _size(rows: list[Markup]) -> int:
    return sum(len(row.encode()) for row in rows)


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"call": _call, "clipped": _clipped, "moment": _moment}
    environment.filters |= {"number": _number, "on_dark": on_dark, "share": _share, "said": _said}
    return environment.get_template(f"{name}.html.jinja")


def _shown(value: Any) -> str:
    """Every value in a template passes through here, and is then escaped."""
    return value if isinstance(value, Markup) else printable(_clipped(value))


def _clipped(value: Any, most: int = _MOST_CHARACTERS) -> str:
    """A long text loses its middle, since a prompt's question and a response's result come last."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) <= most:
        return text
    end = most // 2 - 20
    return f"{text[:end]} [… {len(text) - 2 * end:,} characters …] {text[-end:]}"


def _said(content: Any) -> Any:
    """A message's text, with a word in place of each part that is not text."""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return content or ""
    return "".join(str(part.get("text", f"[{part.get('type')}]")) for part in content)


def _call(call: Any) -> str:
    """A call in a user's prompt may have any form that the chat template takes."""
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"{name}({_clipped(arguments)})"
    return _clipped(call)


def _moment(record: Record) -> str:
    """When an evaluation was made. One may fall inside the first iteration."""
    if iteration := record.get("iteration"):
        return f"after iteration {iteration}"
    return f"after update {record['updates']}" if record.get("updates") else "at the start"


def _number(value: Any, sign: str = "") -> str:
    if not isinstance(value, int | float) or math.isnan(value):
        return "none"
    is_plain = value == 0 or 1e-3 <= abs(value) < 1e6
    return f"{value:{sign}z.3f}" if is_plain else f"{value:{sign}.2e}"


def _share(value: Any) -> str:
    if _number(value) == "none":
        return "none"
    # Rounding must not turn a few into none, or most into all.
    return f"{value:.1%}" if 0 < min(value, 1 - value) < 0.01 else f"{value:.0%}"
