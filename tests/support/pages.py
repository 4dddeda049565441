"""Reads the HTML pages that ppotune writes."""

from html.parser import HTMLParser

from matplotlib.figure import Figure

HOSTILE = '</script><img src=x onerror="f()"> $\\frac{$ {0} [bold]x[/bold] \x1b[2J :smile:'
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


class Page(HTMLParser):
    """Its tags, its text, and the text of each cell of each table row."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.rows, self._is_in_cell = [], "", [], False
        self.feed(html)
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        self._is_in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self.rows[-1][-1] += data

    @property
    def sources(self):
        named = [a[key] for _, a in self.tags for key in ("src", "href") if key in a]
        return [source for source in named if not source.startswith("#")]

    @property
    def charts(self):
        return [a["alt"].removeprefix("A chart of ") for tag, a in self.tags if tag == "img"]


def plotted(chart, runs):
    """The axes that a chart is drawn on."""
    axes = Figure().subplots()
    chart.plot(axes, runs, chart.metric)
    return axes
