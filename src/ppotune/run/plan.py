"""What a run is made of. `train` and the trlX interface each draw up one of these."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ppotune.data.prompt_set import PromptSet
from ppotune.envs.rewards import Reward, Scores
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.run.settings import RunSettings


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: RunSettings
    policy: PreTrainedModelWrapper
    tokenizer: Any
    prompts: PromptSet
    eval_prompts: PromptSet | None
    reward: Reward | None
    """None on a process that leaves judging to the main one."""
    metric_fn: Callable[..., Any] | None
    optimizer: torch.optim.Optimizer
    scheduler: Any
    value_model: torch.nn.Module | None = None

    counts_updates: bool = False
    """Whether the run's length, intervals and schedule count optimizer updates, not iterations."""
    eval_generation_kwargs: dict[str, Any] | None = None
    """Sampling options for evaluation, where they differ from training's."""
    shape_scores: Callable[[list[Scores], dict[str, Any]], list[Scores]] = field(
        default=lambda scores, memory: scores
    )
    """Changes scores before training sees them. What it puts in the dict is checkpointed."""
    add_special_tokens: bool = True
    """Whether the tokenizer may add its own, such as BOS, to a prompt of plain text."""
    checkpoints_hold_models: bool = False
    checkpoints_hold_state: bool = True
    resume_from: str | None = None
    """A checkpoint to go on from, in place of the folder's newest."""
