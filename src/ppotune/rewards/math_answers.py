"""Finds the final answer in a text. math-verify then reads it as mathematics, and compares it.

math-verify's own search takes one value out of a list of guesses, so it is not used.
"""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from ppotune.user_code.concurrency import can_interrupt

_SECONDS = 5
_PLACES, _FEWEST_DIGITS = 6, 4
_LONGEST_VALUE = 1000
_SIGNS = str.maketrans("\N{MINUS SIGN}\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}", "-**")
_DIGITS = r"(?:\d+(?:(?:,|\{,\})\d{3}(?!\d))*(?:\.\d+)?|\.\d+)"
_NUMBER = rf"-?(?:\\?[$€£])?-?{_DIGITS}(?:[eE][-+]?\d+)?(?: ?\\?%)?"
_SCIENTIFIC = re.compile(
    r"\s*(-?(?:\d*\.)?\d+)(?:[eE]|\s*(?:\\times|\\cdot|[*x])\s*10\^\{?)([-+]?\d{1,3})\}?\s*"
)
_LEADING_ZEROS = re.compile(r"(?<!\d)0?\.(0*)[1-9]")
_SYMBOL = r"(?:π|(?:√|sqrt)(?:\([^()\n]+\)|\d+(?:\.\d+)?))"
_MIXED = r"-?\d++(?: \d+/\d+| ?\\[dt]?frac\{\d+\}\{\d+\})"
_TERM = rf"(?:{_MIXED}|{_NUMBER}|-?{_SYMBOL})(?:{_SYMBOL}|[²³])*"
_OR = r"\b(?:or|maybe|perhaps|possibly|alternatively)\b"
_AS_LATEX = {
    "π": r"\\pi ",
    r"(?:√|(?<![a-z\\])sqrt)(?:\(([^()]+)\)|(\d+(?:\.\d+)?))": r"\\sqrt{\1\2}",
    r"(?<=\d) (\d+)/(\d+)": r"\\frac{\1}{\2}",
    r"(?<=\d)²": "^2",
    r"(?<=\d)³": "^3",
    # math-verify would drop "\text{ or 19}" as a unit.
    rf"\\(?:text|mbox|mathrm)\{{[^{{}}]*{_OR}([^{{}}]*)\}}": r", \1",
    r"\\?[$€£]": "",
}
_OPERATOR = r"(?:[-+*÷]|\\times|\\cdot|\\div|x(?= ?\d))"
_VALUE = re.compile(
    r"\\(?:boxed|fbox) ?(?P<box>\{)"
    r"|\$\$(?P<display>.{1,1000}?)\$\$|\\\[(?P<bracket>.{1,1000}?)\\\]|\\\((?P<round>.{1,1000}?)\\\)"
    # Unlike two prices, inline math holds no word, and no digit follows it.
    r"|(?<!\\)\$(?P<inline>(?:\\[a-zA-Z]++(?:\{[a-zA-Z ]*\})?|(?![a-zA-Z]{3})[^$\n])++)\$(?!\d)"
    r"|(?P<fraction>-?\\[dt]?frac\{[^{}]+\}\{[^{}]+\})"
    rf"|(?<![\w.])(?P<plain>{_TERM}(?: ?(?:{_OPERATOR}|[/^]) ?{_TERM})*)",
    re.DOTALL,
)
# Before a word or a numbered title, #### is a heading in Markdown.
_HASHES = re.compile(r"####(?![ \t]*(?:\**[A-Za-z]{2}|\d+[.)] +\S))")
_STATED = re.compile(r"(?i)\banswers? (?:is|are|[wc]ould be)\b:?|(?<!the )\banswers?\** ?[:=]")
_DENIAL = re.compile(r"(?i)(?:\b(?:can)?not|n['\u2019]t|≠|!=|\\neq?)(?: be| equal| to)*[ *]*\Z")
_NUMERAL_OF_AN_ITEM = re.compile(r"(?m)^ *\d+[.)] +(?=[-$\d]\S*$)")
_BETWEEN_GUESSES = re.compile(
    rf"(?i)[ \t,;|&*()\"']*(?:and )?\**|[^.\n]{{0,30}}[.\s]*{_OR}[^.:\n]{{0,30}}"
)
_BETWEEN_CLAUSES = re.compile(r"([^,;.\n]*)(?:[,;] |\. (?=\w))([^,;.\n]*)")
_BETWEEN_LINES = re.compile(r"[\s,;.*•-]*")
_BETWEEN_SIDES = re.compile(r"[^.,;\n]{0,20}=[\s*]*")


class _Value(NamedTuple):
    latex: str
    start: int
    end: int
    is_boxed: bool


def is_right(response: str, answer: str) -> bool:
    """Whether all that the response offers as its final answer is `answer`."""
    from math_verify import verify

    response, answer = response.translate(_SIGNS), answer.translate(_SIGNS)
    right, given = _right_answer(answer), list(dict.fromkeys(_final_answers(response)))
    if re.fullmatch(_NUMBER, right) and any(map(_is_not_worked_out, given)):
        return False

    def is_equal(latex: str) -> bool:
        # At a fixed number of places, all tiny numbers would be equal.
        zeros = _LEADING_ZEROS.findall(f"{_written_out(right)} {_written_out(latex)}")
        places = max([_PLACES, *(len(each) + _FEWEST_DIGITS for each in zeros)])
        return bool(verify(_parsed(right), _parsed(latex), places, timeout_seconds=_time_limit()))

    # Several values are right together if the answer is their set, as with an equation's roots.
    return bool(given) and (all(map(is_equal, given)) or is_equal(", ".join(given)))


def _right_answer(answer: str) -> str:
    if "####" in answer:
        answer = answer.rpartition("####")[2].strip()
    is_bare = not (_has_words(answer) or re.search(r"\\boxed|\\fbox|\$|\\[(\[]", answer))
    return answer if is_bare else ", ".join(dict.fromkeys(_final_answers(answer))) or answer


def _final_answers(text: str) -> list[str]:
    """The marked values, or else the stated ones, or else the last, with all their alternatives."""
    text = _NUMERAL_OF_AN_ITEM.sub("", text)
    named = _values(text)
    values = _not_denied(text, named)
    places = [place for place, value in enumerate(values) if value.is_boxed]
    marks = [*_HASHES.finditer(text)] or ([] if places else [*_STATED.finditer(text)])
    formulas = []
    for mark in marks:
        line = text[mark.end() :].lstrip(" \n*").partition("\n")[0]
        if _is_formula(line):
            formulas.append(line.rstrip(" .*"))
        else:
            places += _first_value(
                text, values, mark.end(), text.find(line, mark.end()) + len(line)
            )
    if not (places or formulas):
        if named and not values:
            return []
        if _is_formula(text) or not values:
            return [text.rstrip(".")]
        places = [len(values) - 1]
    offered = sorted({each for place in places for each in _with_alternatives(text, values, place)})
    return formulas + [values[place].latex for place in offered]


def _values(text: str) -> list[_Value]:
    """The numbers, the formulas and the boxes of a text, in order."""
    values: list[_Value] = []
    position = 0
    while match := _VALUE.search(text, position):
        latex, position = match[match.lastgroup or 0], match.end()
        if match["box"]:
            position = _closing_brace(text, match.end())
            values.append(_Value(text[match.end() : position], match.start(), position + 1, True))
        elif re.search(r"\\boxed|\\fbox", latex):
            position = match.start(match.lastgroup or 0)
        else:
            values.append(_Value(latex, match.start(), position, False))
    return values


def _not_denied(text: str, values: list[_Value]) -> list[_Value]:
    """Leave out those that the text rules out, as in "not 17 or 18". A box always counts."""
    denied: set[int] = set()
    for place, value in enumerate(values):
        if place not in denied and _DENIAL.search(text, max(0, value.start - 30), value.start):
            denied.update(range(place, _with_alternatives(text, values, place).stop))
    return [value for place, value in enumerate(values) if value.is_boxed or place not in denied]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return brace.start()
    return len(text)


def _has_words(text: str) -> bool:
    outside_commands = re.sub(r"\\[a-zA-Z]+(\{[^{}]*\})?", " ", text)
    return bool(re.search(r"[a-zA-Z]{3}|\b(or|is)\b", outside_commands))


def _is_formula(text: str) -> bool:
    """Whether it is mathematics without delimiters, such as 2x + 1 or (3, 4), and nothing else."""
    has_symbols = re.search(r"[a-zA-Z\\(\[{]", text)
    return bool(has_symbols) and not (_has_words(text) or re.search(r"\n|\$|\\[(\[]|box", text))


def _first_value(text: str, values: list[_Value], start: int, end: int) -> list[int]:
    """The place of the first value between two positions. Of an equation, that is its last side."""
    place = next((n for n, value in enumerate(values) if start <= value.start < end), None)
    if place is None:
        return []
    while place + 1 < len(values) and _BETWEEN_SIDES.fullmatch(_gap(text, values, place)):
        place += 1
    return [place]


def _with_alternatives(text: str, values: list[_Value], place: int) -> range:
    """The places of the list, such as "17, 18 or 19", that this value is a part of."""

    def is_alone(value: _Value) -> bool:
        lead = text[text.rfind("\n", 0, value.start) + 1 : value.start]
        return bool(_BETWEEN_LINES.fullmatch(lead + text[value.end :].partition("\n")[0]))

    def are_parallel(gap: str, one: _Value, other: _Value) -> bool:
        """As in "could be 17 jars, could be 18 jars"."""
        before, after = text[: one.start].lower(), text[other.end :]
        parts = _BETWEEN_CLAUSES.fullmatch(gap)
        return bool(parts and after.startswith(parts[1]) and before.endswith(parts[2].lower()))

    def is_listed(first: int) -> bool:
        gap, both = _gap(text, values, first), values[first : first + 2]
        is_column = _BETWEEN_LINES.fullmatch(gap) and all(map(is_alone, both))
        return bool(_BETWEEN_GUESSES.fullmatch(gap) or is_column or are_parallel(gap, *both))

    first = last = place
    while first and is_listed(first - 1):
        first -= 1
    while last + 1 < len(values) and is_listed(last):
        last += 1
    return range(first, last + 1)


def _gap(text: str, values: list[_Value], place: int) -> str:
    return text[values[place].end : values[place + 1].start]


def _is_not_worked_out(latex: str) -> bool:
    """Otherwise, repeating the question "7 + 11" would earn the reward for 18."""
    return bool(re.search(rf"\d[ )]*{_OPERATOR}[ (]*(?!10\^)\d", latex.rpartition("=")[2]))


@lru_cache(maxsize=4096)
def _parsed(latex: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    if len(latex) > _LONGEST_VALUE:
        return []
    for pattern, replacement in _AS_LATEX.items():
        latex = re.sub(pattern, replacement, latex)
    # Both readings count, since 2e-1 may also hold Euler's number.
    readings = dict.fromkeys([latex, _written_out(latex)])
    options = {"extraction_config": [LatexExtractionConfig()], "parsing_timeout": _time_limit()}
    return [value for each in readings for value in parse(f"$${each}$$", **options)]


def _written_out(latex: str) -> str:
    match = _SCIENTIFIC.fullmatch(latex)
    return f"{Decimal('e'.join(match.groups())):f}" if match else latex


def _time_limit() -> Any:
    """math-verify keeps its limits with a signal."""
    return _SECONDS if can_interrupt() else None
