"""report.html: one file, with no script and nothing to fetch."""

from base64 import b64encode
from importlib.resources import files

from jinja2 import Environment

from ppotune.run.charts import draw, titles_for
from ppotune.run.health import diagnose
from ppotune.run.history import History
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import as_yaml
from ppotune.text import printable

_SAMPLES_SHOWN = 24


def render_report(history: History, settings: RunSettings, status: str) -> str:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    template = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    titles = titles_for(history)
    return environment.from_string(template).render(
        model=settings.model,
        status=status,
        history=history,
        findings=diagnose(history, settings),
        charts={title: b64encode(draw(title, history)).decode() for title in titles},
        pairs=history.before_and_after(_SAMPLES_SHOWN),
        settings=as_yaml(settings),
    )
