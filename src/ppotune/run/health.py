"""Says in plain words when a run looks unhealthy, and which setting to try."""

from statistics import fmean

from ppotune.run.history import History
from ppotune.run.settings import RunSettings

_WINDOW = 5
_RUNAWAY_KL_PER_TOKEN = 1.0
_COLLAPSED_ENTROPY_SHARE = 0.2


def diagnose(history: History, settings: RunSettings) -> list[str]:
    """Judged on the means of the last few iterations."""
    if not history.metrics:
        return []

    def recent(name: str) -> float:
        return fmean(history.series(name)[-_WINDOW:])

    kl, findings = recent("objective/kl"), []
    entropy, first_entropy = recent("ppo/policy/entropy"), history.series("ppo/policy/entropy")[0]
    if kl < -0.5:
        findings.append(
            f"KL is negative ({kl:.2f}), so its penalty rewards drift. Replies are not drawn from "
            "the model's own distribution: take top_k, top_p, min_new_tokens and the like out of "
            "generation_kwargs."
        )
    if kl > max(3 * settings.target, _RUNAWAY_KL_PER_TOKEN * recent("reply_tokens")):
        findings.append(
            f"KL is running away ({kl:.1f}, for a target of {settings.target:g}): the model is "
            "leaving its language behind. Raise init_kl_coef or lower learning_rate."
        )
    if entropy < _COLLAPSED_ENTROPY_SHARE * first_entropy:
        findings.append(
            f"Entropy is collapsing (from {first_entropy:.2f} to {entropy:.2f}): the model gives "
            "nearly the same reply every time. Raise init_kl_coef or lower learning_rate."
        )
    if settings.batch_size > 1 and recent("reward_std") < 1e-9:
        findings.append(
            "All rewards in a batch are equal, so there is nothing to learn from. Give partial "
            "credit in the reward, or raise batch_size or temperature to find better replies."
        )
    if recent("unfinished") > 0.5:
        findings.append(
            f"Most replies ({recent('unfinished'):.0%}) are cut off at {settings.max_new_tokens} "
            "tokens. If they should end by themselves, raise max_new_tokens, or set "
            "stop_sequences or unfinished_penalty."
        )
    return findings
