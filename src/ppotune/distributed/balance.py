"""Balances token counts across ranks, so that no rank waits for another's long rows."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from ppotune.forward.packing import common_prefix_length
from ppotune.types import Tokens, Trajectory


def balanced_ranks(
    rows: Mapping[int, Trajectory],
    start: Mapping[int, int],
    pinned: Container[int],
    world_size: int,
    *,
    packs: bool,
) -> dict[int, int]:
    """Assign each row to a rank.

    Rows move from the busiest rank to the idlest while that lowers the busiest rank's load. So the
    result is never worse than `start`, and most rows stay on their original rank.

    Args:
        start: Each row's rank before any move.
        pinned: Rows that must not move.
        packs: Whether rows on one rank that share a prompt process it only once.
    """
    prompts = [each.prompt for each in rows.values()]
    # Every rank processes the prefix common to all prompts, so it does not count as load.
    common = common_prefix_length(min(prompts), max(prompts)) if packs and rows else 0
    # For each rank, its rows grouped by prompt and keyed by the first row with that prompt.
    held = [defaultdict[int, list[int]](list) for _ in range(world_size)]
    firsts: dict[Tokens, int] = {}
    for row, each in rows.items():
        held[start[row]][firsts.setdefault(each.prompt, row) if packs else row].append(row)

    def tokens(first: int, some: list[int], *, with_prompt: bool = True) -> int:
        responses = sum(len(rows[row].response) for row in some)
        return responses + with_prompt * (len(rows[first].prompt) - common)

    def moves(source: int, target: int) -> Iterator[tuple[int, int, int, int, list[int]]]:
        """Yield (peak, target load, source load, key, rows) per move of a row or a prompt group."""
        for first, sharing in held[source].items():
            free = [row for row in sharing if row not in pinned]
            for some in [[row] for row in free] + [free] * (len(free) > 1):
                left = loads[source] - tokens(first, some, with_prompt=some == sharing)
                grown = loads[target] + tokens(first, some, with_prompt=first not in held[target])
                yield max(left, grown), grown, left, first, some

    loads = [sum(tokens(*item) for item in own.items()) for own in held]
    ranks = {row: start[row] for row in rows}
    while True:
        busiest, idlest = loads.index(max(loads)), loads.index(min(loads))
        best = min(moves(busiest, idlest), default=None)
        if best is None or best[0] >= loads[busiest]:
            return ranks
        _, loads[idlest], loads[busiest], first, some = best
        ranks |= dict.fromkeys(some, idlest)
        held[idlest][first] += some
        if staying := [row for row in held[busiest].pop(first) if row not in some]:
            held[busiest][first] = staying
