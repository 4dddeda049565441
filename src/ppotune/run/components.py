"""The components of a run, as each interface builds them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ppotune.data.image_tokens import ImageTokenizer
from ppotune.data.prompt_set import PromptSet
from ppotune.distributed.runtime import Runtime
from ppotune.envs.environments import Environments
from ppotune.launch import build_engine
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.rewards.combined import Reward
from ppotune.rewards.context import RewardContext
from ppotune.rewards.functions import UserFunction
from ppotune.rollouts import TokenScores
from ppotune.run.events import Listener
from ppotune.run.settings import RunSettings
from ppotune.run.teacher import Teacher
from ppotune.training.engine import Engine


@dataclass(frozen=True, kw_only=True)
class RunComponents:
    settings: RunSettings
    policy: PreTrainedModelWrapper
    tokenizer: Any
    prompts: PromptSet
    eval_prompts: PromptSet | None
    reward: Reward | None
    """None on a rank that leaves scoring to the main one, or if a teacher stands in for it."""
    metric_fn: UserFunction | None
    optimizer: torch.optim.Optimizer | None = None
    """None where nothing trains."""
    scheduler: Any = None
    value_model: torch.nn.Module | None = None
    ref_model: torch.nn.Module | None = None
    image_tokenizer: ImageTokenizer | None = None
    teacher: Teacher | None = None
    environments: Environments | None = None
    is_chat: bool = False
    """Whether the model reads the prompts as chats, also if they came rendered."""
    listeners: tuple[Listener, ...] = ()
    sources: tuple[Any, ...] = ()
    """What the components were loaded from. The run refuses to overwrite any path among them."""

    # `train` leaves the rest at these defaults.
    counts_updates: bool = False
    """Whether a global step is an optimizer update. By default it is a whole iteration. The run's
    length, its intervals and its schedule are all in global steps."""
    transform_scores: Callable[[list[TokenScores]], list[TokenScores]] = list
    """Applied to a batch's scores for training, and not for the log."""
    eval_generation_kwargs: dict[str, Any] | None = None
    """If set, evaluation samples with these options instead of those in the settings."""
    add_special_tokens: bool = True
    """Whether the tokenizer may add its own, such as BOS, to a prompt of plain text."""
    max_response_tokens: int | None = None
    """The most tokens in all turns of an episode, with the observations between them."""
    masks_unscored: bool = True
    """If not, a response without a score stays in the batch, and the estimator must handle it."""
    saves_final_model: bool = True
    writes_checkpoints: bool = True
    resume_from: Path | None = None
    """A checkpoint to go on from, in place of the newest in `output_dir`."""

    def build_engine(self, runtime: Runtime) -> Engine:
        names = "ref_model", "value_model", "optimizer", "scheduler"
        others = {name: getattr(self, name) for name in names}
        return build_engine(self.settings, runtime, self.policy, **others)

    def reward_context(self, global_step: int, *, is_training: bool) -> RewardContext:
        held_out = self.eval_prompts if not is_training else None
        return RewardContext(
            tokenizer=self.tokenizer,
            columns=self.prompts.columns | (held_out.columns if held_out else frozenset()),
            present_columns=(held_out or self.prompts).columns,
            stop_sequences=self.settings.stop_sequences,
            is_training=is_training,
            global_step=global_step,
            max_steps=self.settings.length,
        )
