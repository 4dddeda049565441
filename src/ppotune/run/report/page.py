"""Renders report.html and the comparison page. Each is one self-contained file of limited size."""

import json
import math
from base64 import b64encode
from collections.abc import Mapping
from functools import cache
from hashlib import sha256
from importlib.resources import files
from itertools import chain
from typing import Any

from jinja2 import Environment, PackageLoader, Template
from markupsafe import Markup, escape

from ppotune.run.evaluation import wording
from ppotune.run.history import History, diagnose, spread
from ppotune.run.logs import Record
from ppotune.run.report.charts import CHARTS, Runs, colours
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import as_yaml
from ppotune.text import printable

_PAIRS_SHOWN = 6
_MOST_CHARTS_OF_A_KIND = 12
_MOST_CHARACTERS = 6000
_MOST_BYTES_OF_SAMPLES = 1_500_000


def render_report(history: History, settings: RunSettings, status: str) -> str:
    script = files(__package__).joinpath("templates/samples.js").read_text(encoding="utf-8")
    return _template("report").render(
        model=settings.model,
        status=status,
        history=history,
        findings=diagnose(history, settings),
        pairs=history.before_and_after(_PAIRS_SHOWN),
        rows=_rows(history.samples()),
        settings=escape(printable(_clipped(as_yaml(settings), 5 * _MOST_CHARACTERS))),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        **_charts({colours(1)[0]: history}),
    )


def render_comparison(
    runs: Mapping[str, History], differing: Mapping[str, Record], shared: Record
) -> str:
    """`runs` is keyed by name. `differing` maps each setting that differs to its values by run."""
    palette = colours(len(runs))
    return _template("comparison").render(
        runs=list(zip(runs, palette, runs.values(), strict=True)),
        differing=differing,
        shared=shared,
        **_charts(dict(zip(palette, runs.values(), strict=True))),
    )


def render_evaluation(result: Record, rows: list[Record], total: int, names: list[str]) -> str:
    """`rows` are those of the `total` responses that are shown, and `names` the models'."""
    figures = [(name, wording.difference_key(name)) for name in wording.figure_names(result)]
    sentences = wording.gain_sentences(result)
    return _template("evaluation").render(
        result=result, figures=figures, sentences=sentences, rows=rows, total=total, names=names
    )


def _charts(runs: Runs) -> dict[str, Any]:
    """The charts that have data, and how many were left out for being too many of a kind."""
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
        for metric in own[:_MOST_CHARTS_OF_A_KIND]:
            chart = kind._replace(metric=metric)
            if any(map(chart.has_values, runs.values())):
                svg = Markup(b64encode(chart.svg(runs)).decode())
                drawn.append((title.format(metric.removeprefix(kind.metric)), chart.hint, svg))
    return {"charts": drawn, "charts_left_out": left_out}


def _rows(samples: list[Record]) -> list[Markup]:
    """The table's rows. If it is too large, rows are dropped, so that the rest stay readable."""
    module: Any = _template("parts").module
    rows = list(map(module.sample_row, samples))
    while len(rows) > 1 and (size := len("".join(rows).encode())) > _MOST_BYTES_OF_SAMPLES:
        rows = spread(rows, max(1, len(rows) * _MOST_BYTES_OF_SAMPLES // size))
    return rows


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"call": _call, "clipped": _clipped, "number": _number}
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


def _call(function: Record) -> str:
    return f"{function['name']}({_clipped(function['arguments'])})"


def _number(value: Any) -> str:
    if not isinstance(value, int | float) or math.isnan(value):
        return "none"
    return f"{value:z.3f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.2e}"
