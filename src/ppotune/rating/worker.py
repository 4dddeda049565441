"""Does the models' work for the page: it samples first, and learns while the person reads."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest

from ppotune import interrupts
from ppotune.core import set_seed
from ppotune.errors import InputError
from ppotune.rating.desk import Desk, Pair
from ppotune.rating.learner import Learner
from ppotune.rating.ratings import Response
from ppotune.rating.responder import Responder

_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2


@dataclass
class Worker:
    desk: Desk
    tuned: Responder
    original: Callable[[], Responder]
    learner: Learner | None
    identify: Callable[[], str]
    """Names the two models as they are now."""
    seed: int

    def __post_init__(self) -> None:
        with self.desk.changing():
            self.desk.models = self.identify()

    def run(self) -> None:
        """Work until the desk is closed, or a signal comes."""
        while not self.desk.is_closed:
            interrupts.raise_pending()
            view = self.desk.view
            if not self.work():
                with self.desk.changed:
                    if self.desk.view == view:
                        self.desk.changed.wait(_SECONDS_BETWEEN_SIGNAL_CHECKS)

    def work(self) -> bool:
        """Do the most urgent thing, and say whether there was any."""
        desk, learner = self.desk, self.learner
        with desk.changed:
            pair, is_blind, ratings = desk.pair, desk.is_blind, list(desk.taught.ratings)
        lag = learner.lag(ratings) if learner else 0
        if pair and not pair.is_ready and lag <= (0 if is_blind else 1):
            self._respond(pair, is_blind)
        elif learner and lag:
            with self._showing("Learning" if lag <= 2 else "Catching up"):
                learner.advance(ratings)
                desk.models = self.identify()
        elif learner and not learner.is_saved:
            with self._showing("Saving"):
                try:
                    learner.save()
                except OSError as failure:
                    desk.error = str(failure)
        else:
            return False
        return True

    def finish(self) -> None:
        """Learn what is left, and save."""
        if learner := self.learner:
            while learner.lag(self.desk.taught.ratings):
                learner.advance(self.desk.taught.ratings)
            learner.save(is_last=True)

    def _respond(self, pair: Pair, is_blind: bool) -> None:
        desk = self.desk
        # The counts keep a restart from repeating the samples of the first start.
        counts = len(desk.taught.ratings), len(desk.compared.ratings)
        draws = random.Random(repr((self.seed, pair.number, counts)))
        set_seed(draws.getrandbits(32))
        pair.temperature = self.tuned.params.temperature
        if is_blind:
            pair.tuned = "a" if draws.random() < 0.5 else "b"
        stream = self._blind(pair) if is_blind else self.tuned.stream(pair.prompt, 2)
        with self._showing("Writing"):
            try:
                for first, second in stream:
                    interrupts.raise_pending()
                    with desk.changing():
                        pair.responses = first, second
                    if pair.is_stopped or desk.pair is not pair or desk.is_closed:
                        break
                pair.is_ready = True
            except InputError as failure:
                with desk.changing():
                    desk.error, desk.pair = str(failure), None if desk.pair is pair else desk.pair

    def _blind(self, pair: Pair) -> Iterator[list[Response]]:
        """Both grow in step, so that their pace does not give the models away."""
        sides = [self.tuned, self.original()][:: 1 if pair.tuned == "a" else -1]
        latest = [Response(), Response()]
        for grown in zip_longest(*(side.stream(pair.prompt, 1) for side in sides)):
            latest = [new[0] if new else old for new, old in zip(grown, latest, strict=True)]
            yield latest

    @contextmanager
    def _showing(self, activity: str) -> Iterator[None]:
        with self.desk.changing():
            self.desk.activity = activity
        yield
        with self.desk.changing():
            self.desk.activity = ""
