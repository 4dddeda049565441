"""Chooses the prompts to train on and to evaluate on, so that the two have none in common."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ppotune.data.files import is_text
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import RowReader
from ppotune.data.sources import locate
from ppotune.errors import InputError, warn

_MOST_HELD_OUT = 64
_FEWEST_TO_SPLIT = 20
_logger = logging.getLogger(__name__)


def load_prompt_sets(
    source: Any,
    eval_source: Any,
    reader: RowReader,
    *,
    eval_size: int | None,
    seed: int,
    encoding: str | None = None,
    by_row: bool = False,
    needs_template: Callable[[str], bool] | None = None,
) -> tuple[PromptSet, PromptSet | None]:
    """The prompts to train on, and any to evaluate on. `by_row` takes equal rows as distinct."""
    if eval_source is not None and eval_size is not None:
        raise InputError("eval_prompts and eval_size exclude each other. Give one of them.")
    if encoding and not any(map(_names_text_files, (source, eval_source))):
        raise InputError("encoding is for text files, and the prompts are in none. Leave it out.")
    prompts = PromptSet.load(
        source, "prompts", reader, encoding, (eval_size or 0) + 1, needs_template
    )
    if eval_source is not None:
        given = PromptSet.load_for_evaluation(eval_source, prompts.reader, encoding)
        _mention_overlap(prompts, given)
        return prompts, given
    if eval_size == 0:
        return prompts, None
    firsts = np.sort(np.unique(prompts.keys, return_index=True)[1]).tolist()
    # If all rows are alike, the environment draws a new task for each.
    by_row |= len(firsts) == 1 and reader.environment_reads is not None
    distinct = list(range(len(prompts))) if by_row else firsts
    if eval_size is None and len(distinct) < _FEWEST_TO_SPLIT:
        (warn if len(prompts) < _FEWEST_TO_SPLIT else _logger.warning)(
            f"With only {len(distinct)} distinct prompts none is held out, so evaluation uses the "
            "training prompts. Give eval_prompts or eval_size to judge on unseen ones."
        )
        return prompts, prompts.subset(distinct)
    count = eval_size or min(len(distinct) // 10, _MOST_HELD_OUT)
    if count >= len(distinct):
        raise InputError(
            f"eval_size is {count}, which leaves none of the {len(distinct)} distinct prompts to "
            "train on. Lower it, or give eval_prompts."
        )
    order = np.random.default_rng(seed).permutation(len(distinct))
    return _split(prompts, sorted(distinct[place] for place in order[:count]), by_row)


def _split(prompts: PromptSet, chosen: Sequence[int], by_row: bool) -> tuple[PromptSet, PromptSet]:
    """Evaluation gets the chosen rows, and training loses them with all their repeats."""
    held_out = prompts.subset(chosen)
    keys = [] if by_row else held_out.keys.tolist()
    # In NumPy 2.0, isin's other method overflows on keys as large as these.
    trains = ~np.isin(prompts.keys, np.array(keys, np.uint64), kind="sort")
    trains[chosen] = False
    members = np.flatnonzero(trains).tolist()
    return replace(prompts, members=members, held_out_keys=frozenset(keys)), held_out


def _mention_overlap(prompts: PromptSet, eval_prompts: PromptSet) -> None:
    if shared := np.isin(eval_prompts.keys, prompts.keys, kind="sort").sum():
        _logger.warning(
            "%d of the %d eval_prompts are among the training prompts too, so evaluation may "
            "overstate the gain. Take them out of one of the two.",
            shared,
            len(eval_prompts),
        )


def _names_text_files(source: Any) -> bool:
    place = locate(source, "prompts") if isinstance(source, str | os.PathLike) else None
    return isinstance(place, list) and any(not p.is_dir() and is_text(p) for p in place)
