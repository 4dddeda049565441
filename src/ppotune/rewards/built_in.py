"""Calls the ready rewards and the judge in a run, where only the tokens may show the reasoning."""

from collections.abc import Collection, Sequence
from typing import Any

from ppotune.data.chats import Messages, text_of
from ppotune.data.table import column_key
from ppotune.data.tokenization import any_of, special_tokens
from ppotune.errors import InputError
from ppotune.rewards.context import RewardContext
from ppotune.rewards.functions import CallLog
from ppotune.rewards.judge import Judge
from ppotune.rewards.ready import JsonSchema, without_reasoning
from ppotune.rollouts import Rollout, decoded

_TOKENS_OF_AN_OPENING = 8


class BuiltIn:
    """One of our own rewards. It reads the responses without their reasoning, and some columns."""

    def __init__(self, wanted: Sequence[str], columns: Collection[str], error: str) -> None:
        """`error` is for a column that is missing, and takes that and the columns that exist."""
        spellings = {column_key(str(name)): name for name in columns}
        for name in wanted:
            if column_key(name) not in spellings:
                raise InputError(error.format(name, ", ".join(sorted(spellings)) or "no other"))
        self.columns = {n: n if n in columns else spellings[column_key(n)] for n in wanted}

    def reads(self, column: str) -> bool:
        return column in self.columns.values()

    def cells(self, rollouts: Sequence[Rollout]) -> dict[str, list[Any]]:
        return {n: [r.row.columns.get(own) for r in rollouts] for n, own in self.columns.items()}


class ReadyReward(BuiltIn):
    def __init__(self, function: Any, columns: Collection[str], column: str | None) -> None:
        wanted = [column or "answer"]
        if isinstance(function, JsonSchema):
            wanted = [] if function.definition else [column or "schema"]
        error = (
            f"The reward {function.__name__} needs a column {{}}, and the prompts have {{}}. Name "
            "the right one with --answer-column (answer_column=)."
        )
        super().__init__(wanted, columns, error)
        self._function = function
        # A missing extra shows now, before any model loads.
        function([], [])

    def __call__(self, rollouts: Sequence[Rollout], context: RewardContext, log: CallLog) -> Any:
        outputs = [text_of(_messages(each, context)[-1]["content"]) for each in rollouts]
        return self._function(outputs, *self.cells(rollouts).values())


class JudgeReward(BuiltIn):
    def __init__(self, judge: Judge, columns: Collection[str]) -> None:
        error = (
            "The judge's rubric names a column {}, and the prompts have {}. Correct the name, or "
            "if it is no column, double its braces."
        )
        super().__init__(judge.columns, columns, error)
        self._judge = judge

    def __call__(self, rollouts: Sequence[Rollout], context: RewardContext, log: CallLog) -> Any:
        # Decoded here, since a tokenizer must not be used on two threads at once.
        return self._scores(rollouts, [_messages(each, context) for each in rollouts], log)

    async def _scores(
        self, rollouts: Sequence[Rollout], completions: list[Messages], log: CallLog
    ) -> list[float | None]:
        prompts = [each.row.content for each in rollouts]
        verdicts = await self._judge.verdicts(prompts, completions, self.cells(rollouts))
        log.log_extra("reason", [each.reason for each in verdicts])
        for each in verdicts:
            log.log_metric("judge/unreadable", each.reward is None)
        return [each.reward for each in verdicts]


def _messages(rollout: Rollout, context: RewardContext) -> Messages:
    """What the response adds to the chat. The content of its last turn has no reasoning."""
    *earlier, last = rollout.new_messages
    if rollout.parsed_response or last["content"] != rollout.response:
        return [*earlier, last]
    # The tags may be special tokens, and the prompt may end with the opening one.
    tokenizer, before = context.tokenizer, rollout.response_ids[: rollout.last_turn_start]
    ending = decoded(tokenizer, (rollout.prompt_ids + before)[-_TOKENS_OF_AN_OPENING:], False)
    is_open, special = ending.rstrip().endswith("<think>"), special_tokens(tokenizer)
    has_hidden_tags = not special.isdisjoint({"<think>", "</think>"})
    text = context.with_special_tokens(rollout) if has_hidden_tags else rollout.response
    text = without_reasoning("<think>" * is_open + text)
    return [
        *earlier,
        last | {"content": any_of(special).sub("", text) if has_hidden_tags else text},
    ]
