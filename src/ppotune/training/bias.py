"""Notices when responses do not follow the policy's distribution, which PPO assumes they do."""

import torch

from ppotune.algorithm.masked import variance
from ppotune.errors import Notices
from ppotune.sampling.params import UNSAMPLED
from ppotune.training.metrics import row_kl
from ppotune.types import Assessment


def warn_of_biased_sampling(old: Assessment, notices: Notices) -> None:
    biases = sorted({bias for row in old.rollout.rows for bias in row.biases})
    if UNSAMPLED in biases:
        notices.warn(
            "greedy",
            "generate chose the likeliest tokens, as transformers does by default, so PPO has "
            "nothing to explore. Pass do_sample=True.",
        )
    kl = row_kl(old)
    # Even a fair estimate is below zero now and then, so it must be so beyond its noise.
    margin = 3 * (variance(kl) / len(kl)).sqrt() if len(kl) >= 8 else torch.inf
    if (biases and kl.mean() < -1) or kl.mean() + margin < -0.1:
        cause = (
            f"They were drawn with {', '.join(biases)}; sample without."
            if biases
            else "If they were edited or drawn elsewhere, check top_k, top_p and min_length."
        )
        notices.warn(
            "negative KL",
            f"KL is negative ({kl.mean():.2f}), so the penalty now rewards drift. That happens "
            f"when responses do not follow the policy's own distribution. {cause}",
        )
