"""A run's metrics, under TRL's names and with its definitions."""

from collections.abc import Sequence
from statistics import fmean

import torch

from ppotune.algorithm.kl import k3
from ppotune.compat.grpo.objectives import GRPO, Objective, std
from ppotune.rollouts import Rollout, scores_by_reward
from ppotune.run.records import reward_metrics
from ppotune.training.step import Step


def generation_metrics(
    rollouts: Sequence[Rollout], is_truncated: Sequence[bool], group_size: int
) -> dict[str, float]:
    lengths = [each.trained_tokens for each in rollouts]
    ended = [n for n, is_cut in zip(lengths, is_truncated, strict=True) if not is_cut] or [0]
    metrics = {"completions/clipped_ratio": fmean(is_truncated)}
    for kind, counts in (("length", lengths), ("terminated_length", ended)):
        summaries = {"mean": fmean(counts), "min": min(counts), "max": max(counts)}
        metrics |= {f"completions/{name}_{kind}": float(x) for name, x in summaries.items()}
    for name, listed in scores_by_reward(rollouts).items():
        scores = torch.tensor(listed)
        metrics[f"rewards/{name}/mean"] = scores.nanmean().item()
        metrics[f"rewards/{name}/std"] = std(scores).item()
    rewards, ours = torch.tensor([each.reward for each in rollouts]), reward_metrics(rollouts)
    metrics |= {"reward": ours["reward"], "reward_std": std(rewards).item()}
    spreads = std(rewards.double().view(-1, group_size)) if group_size > 1 else torch.zeros(1)
    metrics["frac_reward_zero_std"] = (spreads < 1e-8).float().mean().item()
    if (calls := ours.get("episode/tool_calls")) is not None:
        metrics["tools/call_frequency"] = calls
        metrics["tools/failure_frequency"] = calls and ours["episode/tool_errors"] / calls
    logged = (name for name in ours if name.startswith("metrics/"))
    return metrics | {name.removeprefix("metrics/"): ours[name] for name in logged}


def update_metrics(step: Step, objective: Objective) -> dict[str, float]:
    """Those of the step's latest update. Every rank must call it."""
    ours, batch, args = step.taken[-1].metrics, step.batch.to("cpu"), objective.args
    metrics = {"loss": ours["ppo/loss/total"], "entropy": ours["ppo/policy/entropy"]}
    if "ppo/loss/router" in ours:
        metrics["aux_loss"] = ours["ppo/loss/router"]
    rows, columns, logprobs = (each.cpu() for each in step.token_record(-1))
    if not (counts := batch.mask[rows, columns] & ~objective.is_masked[rows]).any():
        return metrics
    index, logprobs = (rows[counts], columns[counts]), logprobs[counts]
    old = batch.logprobs[index] if step.plan.has_old_logprobs else logprobs
    if args.beta and isinstance(objective, GRPO):
        weights = (logprobs - old).exp() if args.use_bias_correction_kl else 1
        metrics["kl"] = (weights * k3(logprobs - batch.ref_logprobs[index])).mean().item()
    elif args.beta:
        metrics["kl"] = batch.penalties[index].mean().item()
    numbers = index[0].unique(return_inverse=True)[1]
    return metrics | objective.clip_ratios(logprobs - old, batch.advantages[index], numbers)
