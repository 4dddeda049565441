"""What `evaluate` reports of one model's responses, and of their difference from a baseline's."""

import numpy as np

from ppotune.rollouts import scores_by_reward
from ppotune.run.estimates import (
    Grid,
    by_prompt,
    is_binary,
    paired_difference,
    pass_at_k,
    reward_interval,
)
from ppotune.run.evaluation.held_out import Evaluation
from ppotune.run.logs import Record
from ppotune.run.records import sample_records


def summary(evaluation: Evaluation, samples_per_prompt: int) -> Record:
    result = dict(evaluation.metrics)
    for name, values in _series(evaluation).items():
        low, high = reward_interval(by_prompt(values, evaluation.keys))
        result |= {f"{name}_low": low, f"{name}_high": high}
    counts = {"prompts": len({*evaluation.keys}), "samples_per_prompt": samples_per_prompt}
    return result | _pass_rates(evaluation, samples_per_prompt) | counts


def comparison(
    model: Evaluation, baseline: Evaluation, weights: dict[str, float], unfinished_penalty: float
) -> Record:
    """The paired differences, and where the gain comes from. `weights` are the rewards'."""
    ours, theirs = _series(model), _series(baseline)

    def grids(name: str) -> tuple[Grid, Grid]:
        return by_prompt(ours[name], model.keys), by_prompt(theirs[name], model.keys)

    def difference(key: str, scores: Grid, others: Grid) -> Record:
        keys = key, f"{key}_low", f"{key}_high"
        return dict(zip(keys, paired_difference(scores, others), strict=True))

    result = difference("difference", *grids("reward"))
    for name in (name for name in ours if name in theirs and name != "reward"):
        result |= difference(f"difference/{name}", *grids(name))

    finished = [
        np.where(c == 0, x, np.nan)
        for x, c in zip(grids("reward"), grids("unfinished"), strict=True)
    ]
    result |= difference("difference_finished", *finished)
    result["prompts_finished"] = int(np.all([np.isfinite(x).any(1) for x in finished], 0).sum())
    result["gain/cut_off"] = result["difference"] - result["difference_finished"]

    terms = {f"reward/{name}": weight for name, weight in weights.items()}
    terms |= {"unfinished": -unfinished_penalty} if unfinished_penalty else {}
    for name, weight in terms.items():
        # A reward that does not apply to a response adds nothing to its total.
        pairs = zip(grids(name), grids("reward"), strict=True)
        shares = [np.where(np.isnan(total), np.nan, np.nan_to_num(own)) for own, total in pairs]
        result[f"gain/{name}"] = weight * paired_difference(*shares)[0]
    return result


def responses(model: Evaluation, baseline: Evaluation | None) -> list[Record]:
    """A record for each response, with the baseline's response to the same row inside it."""

    def records(evaluation: Evaluation) -> list[Record]:
        found = sample_records(evaluation.rollouts)
        for name, values in evaluation.by_sample.items():
            for record, value in zip(found, values, strict=True):
                record.setdefault("metrics", {})[name.removeprefix("metrics/")] = value
        return found

    if baseline is None:
        return records(model)
    return [
        own | {"difference": own["reward"] - other["reward"], "baseline": other}
        for own, other in zip(records(model), records(baseline), strict=True)
    ]


def _series(evaluation: Evaluation) -> dict[str, list[float]]:
    """Every figure that has a value for each response, by the name of its mean."""
    rollouts = evaluation.rollouts
    return {
        "reward": [each.reward for each in rollouts],
        **{f"reward/{name}": scores for name, scores in scores_by_reward(rollouts).items()},
        **evaluation.by_sample,
        "reply_tokens": [each.trained_tokens for each in rollouts],
        "unfinished": [float(not each.finished) for each in rollouts],
    }


def _pass_rates(evaluation: Evaluation, size: int) -> Record:
    rows = [number // size for number in range(len(evaluation.rollouts))]
    by_reward = scores_by_reward(evaluation.rollouts)
    grids = {"": by_prompt([each.reward for each in evaluation.rollouts], rows)}
    if len(by_reward) > 1 or not is_binary(grids[""]):
        grids |= {f"/{name}": by_prompt(scores, rows) for name, scores in by_reward.items()}
    return {
        f"pass@{k}{suffix}": pass_at_k(grid, k)
        for suffix, grid in grids.items()
        for k in range(1, size + 1)
        if is_binary(grid)
    }
