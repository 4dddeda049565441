"""What a run has logged so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ppotune.run.folder import EVALUATIONS, METRICS, SAMPLES, Record, RunFolder


@dataclass
class History:
    metrics: list[Record] = field(default_factory=list)
    evaluations: list[Record] = field(default_factory=list)
    _first_texts: list[Record] = field(default_factory=list)
    _last_texts: list[Record] = field(default_factory=list)

    @classmethod
    def read(cls, folder: RunFolder) -> "History":
        history = cls(list(folder.read(METRICS)), list(folder.read(EVALUATIONS)))
        history.add_texts(folder.read(SAMPLES))
        return history

    def add_texts(self, texts: Iterable[Record]) -> None:
        """Only the first evaluation's and the latest's are kept."""
        for text in texts:
            if text["stage"] != "eval":
                continue
            if text["updates"] == 0:
                self._first_texts.append(text)
            elif self._last_texts and self._last_texts[0]["updates"] == text["updates"]:
                self._last_texts.append(text)
            else:
                self._last_texts = [text]

    def before_and_after(self, most: int) -> list[tuple[Record, Record]]:
        """Replies to the same prompts, spread evenly over the evaluation set."""
        both = zip(self._first_texts, self._last_texts, strict=False)
        pairs = [pair for pair in both if pair[0]["prompt"] == pair[1]["prompt"]]
        count = min(most, len(pairs))
        return [pairs[i * len(pairs) // count] for i in range(count)]

    def series(self, name: str) -> list[float]:
        return [record[name] for record in self.metrics]
