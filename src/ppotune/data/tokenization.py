"""Tokenizes prompts: the one place that renders and truncates them and adds special tokens."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

from ppotune.data.chat_template import ChatRenderer
from ppotune.data.chats import Messages, texts_of, with_texts
from ppotune.data.image_tokens import ImageTokenizer
from ppotune.data.images import images_in
from ppotune.data.rows import Prompt
from ppotune.errors import InputError, warn
from ppotune.types import ProcessedImage

_Render = Callable[[Messages], str]


class EncodedPrompt(NamedTuple):
    ids: list[int]
    text: str
    """The text that rewards and logs see: the user's own, after any truncation."""


class _Tokens(NamedTuple):
    """A text's ids, split into leading special tokens, body and trailing special tokens."""

    lead: list[int]
    body: list[int]
    trail: list[int]

    @property
    def ids(self) -> list[int]:
        return self.lead + self.body + self.trail


class PromptEncoder:
    """Tokenizes prompts. `add_special_tokens` is for plain text; chats get only the template's."""

    def __init__(
        self,
        tokenizer: Any,
        max_tokens: int | None,
        truncation_side: str,
        add_special_tokens: bool = True,
        render: ChatRenderer | None = None,
        images: ImageTokenizer | None = None,
    ) -> None:
        self.tokenizer, self._images = tokenizer, images
        self.render = render or ChatRenderer(tokenizer, shows_images=images is not None)
        self.max_tokens, self.truncation_side = max_tokens, truncation_side
        self.add_special_tokens = add_special_tokens
        self._cut: set[int] = set()

    def __call__(self, prompt: Prompt) -> EncodedPrompt:
        if isinstance(prompt.content, str):
            return self._encode_text(prompt.content, list(prompt.parts))
        render = partial(self.render, own=prompt.template_options)
        if self._images is None or not images_in(prompt.content):
            return self._encode_chat(prompt.content, render)[0]
        images = self._images
        known = {id(each): images.processed(each) for each in images_in(prompt.content)}

        def shown(chat: Messages) -> list[ProcessedImage]:
            return [known[id(each)] for each in images_in(chat)]

        (ids, text), kept = self._encode_chat(
            prompt.content, lambda chat: images.expanded(render(chat), shown(chat))
        )
        return EncodedPrompt(images.marked(ids, shown(kept)), text)

    def warn_of_truncation(self) -> None:
        if self._cut:
            warn(
                f"{len(self._cut)} of the prompts that were drawn had over {self.max_tokens} "
                f"tokens and were cut on the {self.truncation_side}. See max_prompt_tokens and "
                "truncation_side."
            )

    def _encode_text(self, text: str, parts: list[str]) -> EncodedPrompt:
        tokens = self._tokens(text)
        if (excess := self._excess(tokens.ids)) <= 0:
            return EncodedPrompt(tokens.ids, text)
        self._cut.add(hash(text))
        parts = parts or self._parts_of_a_rendered_chat(text)

        def joined(contents: list[str]) -> str:
            parts[1::2] = contents
            return "".join(parts)

        if cut := self._shorten(parts[1::2], lambda contents: self._tokens(joined(contents)).ids):
            return EncodedPrompt(cut[0], joined(cut[1]))
        body = self._kept(tokens.body, len(tokens.body) - excess)
        return EncodedPrompt(tokens._replace(body=body).ids, self._decode(body, skip_special=True))

    def _tokens(self, text: str) -> _Tokens:
        """Tokenize, without adding special tokens that the text already has."""
        encoded = self.tokenizer(
            text,
            add_special_tokens=self.add_special_tokens,
            return_special_tokens_mask=True,
            verbose=False,
        )
        ids: list[int] = encoded["input_ids"]
        own = [i for i, added in enumerate(encoded["special_tokens_mask"]) if not added] or [0, -1]
        lead, body, trail = ids[: own[0]], ids[own[0] : own[-1] + 1], ids[own[-1] + 1 :]
        start = lead or [self.tokenizer.bos_token_id]
        if body[: len(start)] == start:
            # A rendered chat is complete as it is, and an EOS after it would end the response.
            lead, body = start, body[len(start) :]
            trail = [] if self.tokenizer.chat_template else trail
        if trail and body[-len(trail) :] == trail:
            body = body[: -len(trail)]
        return _Tokens(lead, body, trail)

    def _parts_of_a_rendered_chat(self, text: str) -> list[str]:
        """A rendered chat as template text and content, like `Prompt.parts`. Empty otherwise."""
        if not self.render.has_rendered(text):
            return []
        return ["", *any_of([*self.render.frame, *self._special_tokens]).split(text), ""]

    def _encode_chat(self, messages: Messages, render: _Render) -> tuple[EncodedPrompt, Messages]:
        """The prompt, and the messages that are left of the chat if it was cut."""
        ids = bare_ids(self.tokenizer, render(messages))
        if self._excess(ids) > 0:
            self._cut.add(hash(tuple(ids)))
            ids, messages = self._cut_chat(messages, render)
        text, said = self._decode(ids, skip_special=True), texts_of(messages)
        if not all(each.strip() in text for each in said):
            # Decoding dropped or changed characters, so use the rendered text instead.
            pieces = any_of([*said, *self._special_tokens]).split(render(messages))
            text = "".join(p for p in pieces if p in said or p not in self._special_tokens)
        return EncodedPrompt(ids, text), messages

    def _cut_chat(self, messages: Messages, render: _Render) -> tuple[list[int], Messages]:
        """Drop exchanges from the truncation side, but shorten one instead if that is enough.

        An exchange runs from one user turn to the next, so roles keep the order that templates
        demand, and a tool's result stays with its call. The system turn is never dropped.
        """
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]
        bounds, is_left = [*starts, len(messages)], self.truncation_side == "left"

        def ids_of(chat: Messages) -> list[int]:
            return bare_ids(self.tokenizer, render(chat))

        def without(count: int) -> Messages:
            if is_left:
                return messages[: bounds[0]] + messages[bounds[count] :]
            # The truncated chat must still end with a turn for the model to respond to.
            return messages[: starts[-1 - count] + 1] if count else messages

        def shortened(chat: Messages, start: int, end: int) -> tuple[list[int], Messages] | None:
            def rebuilt(texts: list[str]) -> Messages:
                return chat[:start] + with_texts(chat[start:end], texts) + chat[end:]

            cut = self._shorten(texts_of(chat[start:end]), lambda t: ids_of(rebuilt(t)))
            return cut and (cut[0], rebuilt(cut[1]))

        def fits(count: int) -> bool:
            return self._excess(ids_of(without(count))) <= 0

        count = bisect_left(range(len(starts)), True, lo=1, key=fits)
        longer = without(count - 1)
        if count < len(starts):
            shorter = without(count)
            start = bounds[0] if is_left else len(shorter)
            cut = shortened(longer, start, start + len(longer) - len(shorter))
            return cut or (ids_of(shorter), shorter)
        if cut := shortened(longer, 0, len(longer)):
            return cut
        frame = ids_of(with_texts(longer, [""] * len(longer)))
        if images_in(longer):
            raise InputError(
                f"A prompt may have {self.max_tokens} tokens, and its images take {len(frame)} "
                "with the chat template. Scale them down, as with processor_kwargs, or allow more."
            )
        raise InputError(
            f"A prompt may have {self.max_tokens} tokens, and the chat template takes {len(frame)} "
            "before any content. Raise max_prompt_tokens, or lower max_new_tokens."
        )

    def _shorten(
        self, texts: list[str], encode: Callable[[list[str]], list[int]]
    ) -> tuple[list[int], list[str]] | None:
        """Truncate the longest texts until `encode`'s ids fit. None if a text would be emptied."""
        rows = [bare_ids(self.tokenizer, text) for text in texts]
        cap = max(map(len, rows), default=0)
        while rows and (excess := self._excess(ids := encode(texts))) > 0:
            # Tokens merge differently inside the template, so one round may not be enough.
            room = sum(min(len(row), cap) for row in rows) - excess
            cap = bisect_left(range(cap), room + 1, key=lambda c: sum(min(len(r), c) for r in rows))
            if (cap := cap - 1) < 1:
                return None
            texts = [
                self._decode(self._kept(row, cap), skip_special=False) if len(row) > cap else text
                for text, row in zip(texts, rows, strict=True)
            ]
        return (ids, texts) if rows else None

    def _excess(self, ids: list[int]) -> int:
        return len(ids) - (self.max_tokens or len(ids))

    def _kept(self, ids: list[int], count: int) -> list[int]:
        count = max(count, 0)
        return ids[len(ids) - count :] if self.truncation_side == "left" else ids[:count]

    def _decode(self, ids: list[int], *, skip_special: bool) -> str:
        options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
        # Truncation can split a multi-byte character.
        return str(self.tokenizer.decode(ids, **options)).strip("\ufffd")

    @cached_property
    def _special_tokens(self) -> set[str]:
        return special_tokens(self.tokenizer)


def bare_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def special_tokens(tokenizer: Any) -> set[str]:
    added = tokenizer.added_tokens_decoder.values()
    return {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of `texts`, longest first. `split` keeps the matches."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
