"""What the page shows, and what the person can do there. It runs no model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Condition
from typing import Any, Literal

from ppotune.data.cells import prompt_text
from ppotune.data.chats import Messages, text_of
from ppotune.data.rows import Prompt
from ppotune.errors import InputError
from ppotune.rating.ratings import Choice, Rating, RatingLog, Response
from ppotune.rating.settings import BLIND_RATINGS, RATINGS
from ppotune.run.components import RunComponents
from ppotune.run.estimates import by_prompt, reward_interval

_NOTES = {
    "a": "You chose A.",
    "b": "You chose B.",
    "tie": "A tie changes nothing.",
    "neither": "Both responses become less likely.",
}


@dataclass
class Pair:
    """A prompt that awaits a choice. The worker fills in its responses."""

    number: int
    prompt: Prompt
    is_typed: bool
    responses: tuple[Response, Response] = (Response(), Response())
    temperature: float = 1.0
    is_ready: bool = False
    is_stopped: bool = False
    tuned: Literal["a", "b", ""] = ""


class Desk:
    """The server's thread and the worker's share it, and change it only within `changing`."""

    def __init__(self, parts: RunComponents, folder: Path, *, can_teach: bool) -> None:
        self._settings, self._can_teach, self.is_blind = parts.settings, can_teach, not can_teach
        self._prompts = parts.prompts if parts.settings.prompts else None
        is_chat = parts.prompts.holds_messages
        self._read = replace(parts.prompts.reader, column=None, template=None, chat=is_chat)
        self.taught, self.compared = RatingLog(folder / RATINGS), RatingLog(folder / BLIND_RATINGS)
        latest = self.taught.ratings[-1:] + self.compared.ratings[-1:]
        self._taken = max((each.prompts_taken for each in latest), default=0)
        self._chat: Prompt | None = None
        """The exchanges that a typed message goes on from."""
        self.pair: Pair | None = None
        self._pairs = 0
        self.models = self.activity = self.note = self.error = self.view = ""
        self._tally: tuple[Any, dict[str, Any]] = None, {}
        self.changed, self.is_closed = Condition(), False
        with self.changing():
            if (last := self._log.ratings[-1:]) and last[0].is_typed:
                self._go_on(self._prompt_of(last[0]), last[0])
            elif self._prompts:
                self.next_prompt()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.changed:
            try:
                yield
            finally:
                self.view = json.dumps(self._view())
                self.changed.notify_all()

    def say(self, text: str) -> None:
        """A message replaces a prompt that is still unrated."""
        if (chat := self._chat) is None:
            prompt = self._read({"prompt": [_turn(text)] if self._read.chat else text})
        else:
            prompt = _extended(chat, text if isinstance(chat.content, str) else [_turn(text)])
        self._ask(prompt, is_typed=True)

    def next_prompt(self) -> None:
        """Without a file of prompts, this starts an empty chat."""
        self.new_chat()
        if self._prompts:
            self._ask(self._prompts[self._taken % len(self._prompts)], is_typed=False)
            self._taken += 1

    def new_chat(self) -> None:
        self._chat = self.pair = None

    def try_again(self) -> None:
        if self.pair:
            self._ask(self.pair.prompt, is_typed=self.pair.is_typed)

    def stop(self) -> None:
        if self.pair:
            self.pair.is_stopped = True

    def choose(self, number: int, choice: Choice, stays: bool = False) -> None:
        """`stays` goes on with the chat although its prompt came from the file."""
        if (pair := self.pair) is None or pair.number != number or not pair.is_ready:
            raise InputError("That pair is no longer waiting for a choice.")
        facts = pair.responses, pair.temperature, pair.is_typed, self._taken
        rating = Rating(
            pair.prompt.content, choice, *facts, pair.tuned, self.models * self.is_blind
        )
        self._log.add(rating)
        if not self.is_blind:
            self.note = _NOTES[choice]
        elif choice in ("a", "b"):
            self.note = f"You chose the {'tuned' if choice == pair.tuned else 'original'} model."
        else:
            self.note = f"{pair.tuned.upper()} was the tuned model."
        if pair.is_typed or stays:
            self._go_on(pair.prompt, rating)
        else:
            self.next_prompt()

    def undo(self) -> None:
        if not self._log.ratings:
            raise InputError("There is no rating to take back.")
        rating = self._log.pop()
        prompt, self.note = self._prompt_of(rating), "The last choice is taken back."
        self._taken, self._chat = rating.prompts_taken, None
        if rating.is_typed and not isinstance(prompt.content, str):
            self._chat = replace(prompt, content=prompt.content[:-1])
        pair = self._ask(prompt, is_typed=rating.is_typed)
        # A blind pair is sampled anew, since the person now knows whose its responses were.
        if not self.is_blind:
            pair.responses, pair.temperature = rating.responses, rating.temperature
            pair.is_ready = True

    def set_mode(self, is_blind: bool) -> None:
        if not (is_blind or self._can_teach):
            raise InputError("This page only compares. To teach, start it without --blind.")
        if is_blind != self.is_blind:
            self.is_blind = is_blind
            self.try_again()

    @property
    def _log(self) -> RatingLog:
        return self.compared if self.is_blind else self.taught

    def _ask(self, prompt: Prompt, *, is_typed: bool) -> Pair:
        self._pairs += 1
        self.pair = Pair(self._pairs, prompt, is_typed)
        return self.pair

    def _go_on(self, prompt: Prompt, rating: Rating) -> None:
        if rating.choice == "neither":
            self._ask(prompt, is_typed=rating.is_typed)
        else:
            self._chat, self.pair = _extended(prompt, rating.chosen), None

    def _prompt_of(self, rating: Rating) -> Prompt:
        return Prompt(rating.prompt, {}, template_options=self._read.chat_template_kwargs)

    def _view(self) -> dict[str, Any]:
        """All that the page gets. It does not tell which side of a blind pair is whose."""
        pair, shown = self.pair, self.pair.prompt if self.pair else self._chat
        content = shown.content if shown else []
        turns = [_turn(content)] if isinstance(content, str) else content
        return {
            "model": self._settings.model,
            "canTeach": self._can_teach,
            "isBlind": self.is_blind,
            "prompts": self._prompts and [self._taken, len(self._prompts)],
            "chat": [
                {"role": each["role"], "text": text_of(each.get("content"))} for each in turns
            ],
            "pair": pair
            and {"number": pair.number, "isReady": pair.is_ready, "isTyped": pair.is_typed}
            | {"responses": [{"text": r.text, "finished": r.finished} for r in pair.responses]},
            "ratings": len(self.taught.ratings),
            "canUndo": bool(self._log.ratings),
            "tally": self._current_tally(),
            "activity": self.activity,
            "note": self.note,
            "error": self.error,
        }

    def _current_tally(self) -> dict[str, Any]:
        """The blind choices about the model as it is now. One prompt's are not independent."""
        own = [each for each in self.compared.ratings if each.models == self.models]
        if self._tally[0] != own:
            decided = [each for each in own if each.choice in ("a", "b")]
            wins = [float(each.choice == each.tuned) for each in decided]
            grid = by_prompt(wins, [str(each.prompt) for each in decided])
            interval = reward_interval(grid) if len(grid) > 1 else None
            counts = {"wins": sum(wins), "decided": len(wins), "ties": len(own) - len(wins)}
            self._tally = own, counts | {"interval": interval}
        return self._tally[1]


def _turn(text: str) -> dict[str, Any]:
    return {"role": "user", "content": prompt_text(text)}


def _extended(prompt: Prompt, more: str | Messages) -> Prompt:
    content: Any = prompt.content
    return replace(prompt, content=content + more, parts=())
