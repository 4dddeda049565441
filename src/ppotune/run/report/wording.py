"""How the terminal and the page lay out the result of `evaluate`. Imports no torch."""

from ppotune.run.logs import Record

_OF_THE_COMPARISON = ("baseline", "difference", "gain/", "prompts_finished")


def figure_names(result: Record) -> list[str]:
    """The rows of the table: each figure of a model, without the ends of its interval."""
    names = dict.fromkeys([*result, *result.get("baseline", ())])
    ends = {f"{name}_{end}" for name in names for end in ("low", "high")}
    return [name for name in names if name not in ends and not name.startswith(_OF_THE_COMPARISON)]


def difference_key(name: str) -> str:
    return "difference" if name == "reward" else f"difference/{name}"


def gain_sentences(result: Record) -> list[str]:
    """Where the gain over a baseline comes from, if there is more than one source."""
    sentences = []
    parts = {
        "unfinished_penalty" if name == "gain/unfinished" else name.removeprefix("gain/reward/"): x
        for name, x in result.items()
        if name.startswith(("gain/reward/", "gain/unfinished"))
    }
    if len(parts) > 1:
        listed = ", ".join(f"{value:+.4g} from {name}" for name, value in parts.items())
        sentences.append(f"The difference of {result['difference']:+.4g} is {listed}.")
    if "baseline" in result and (result["unfinished"] or result["baseline"]["unfinished"]):
        if not (count := result["prompts_finished"]):
            return [*sentences, "No prompt was finished by both. Raise max_new_tokens."]
        gain, low, high = (result[f"difference_finished{end}"] for end in ("", "_low", "_high"))
        some = f"{count} prompts" if count > 1 else "one prompt"
        interval = f" [{low:.4g}, {high:.4g}]" if count > 1 else ""
        sentences.append(
            f"On the {some} that both finished, the difference is {gain:+.4g}{interval}. The other "
            f"{result['gain/cut_off']:+.4g} comes with responses that were cut off."
        )
    return sentences
