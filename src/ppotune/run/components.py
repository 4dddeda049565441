"""What a run is made of, and the hooks by which its caller changes the loop."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ppotune.data.prompt_set import PromptSet
from ppotune.envs.environments import Environment
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.rewards.combined import Reward, Scores
from ppotune.run.settings import RunSettings

if TYPE_CHECKING:
    from ppotune.run.loop import Run


class Hooks:
    """The loop calls these on every rank. As they stand, they give the behaviour of `train`."""

    eval_generation_kwargs: dict[str, Any] | None = None
    """Sampling options for evaluation, where they differ from training's."""
    writes_checkpoints = True

    def position(self, run: "Run") -> int:
        """How far the run is, in the unit of its length and its intervals."""
        return run.progress.iterations

    def starting_checkpoint(self) -> Path | None:
        """One to go on from, in place of the folder's newest."""
        return None

    def shape_scores(self, scores: list[Scores]) -> list[Scores]:
        return scores

    def after_update(self, run: "Run") -> None:
        """Called inside an iteration, where no checkpoint can be written."""

    def after_iteration(self, run: "Run") -> None:
        with warnings.catch_warnings():
            # The schedule counts iterations, those without an update too.
            warnings.filterwarnings("ignore", "Detected call of")
            run.plan.scheduler.step()
        run.request_checkpoint_if_due()

    def state_dict(self) -> dict[str, Any]:
        """Goes into each checkpoint, beside the fields of `Progress`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class RunComponents:
    settings: RunSettings
    policy: PreTrainedModelWrapper
    tokenizer: Any
    prompts: PromptSet
    eval_prompts: PromptSet | None
    reward: Reward | None
    """None on a rank that leaves judging to the main one."""
    metric_fn: Callable[..., Any] | None
    optimizer: torch.optim.Optimizer | None = None
    """None where nothing trains."""
    scheduler: Any = None
    """The hooks step it. The engine only keeps its state in checkpoints."""
    value_model: torch.nn.Module | None = None
    ref_model: torch.nn.Module | None = None
    callbacks: tuple[Callable[..., Any], ...] = ()
    environment: Environment | None = None
    add_special_tokens: bool = True
    """Whether the tokenizer may add its own, such as BOS, to a prompt of plain text."""
    hooks: Hooks = field(default_factory=Hooks)
    sources: tuple[Any, ...] = ()
    """What the parts were made from, as it was given. The run leaves the paths among them alone."""
