"""Calls `reward_funcs` as TRL does."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ppotune.envs.environments import Environments
from ppotune.errors import InputError
from ppotune.models.placement import is_placed, own_device
from ppotune.rewards.combined import Reward, RewardConfig
from ppotune.rewards.context import RewardContext
from ppotune.rewards.functions import UserFunction
from ppotune.rewards.reward_model import RewardModel
from ppotune.rollouts import Rollout, Score, TokenScores
from ppotune.run.policy import load_tokenizer
from ppotune.run.settings import RunSettings

_FOR_REWARD_MODELS = ("dtype", "torch_dtype", "token", "cache_dir", "attn_implementation")


class _Classifier(RewardModel):
    """Scores with its first logit, on the text as it is."""

    def __init__(self, model: Any, tokenizer: Any, **options: Any) -> None:
        super().__init__(model, 0, tokenizer=tokenizer, **options)
        if isinstance(model, str) and self._model.config.num_labels > 1:
            raise InputError(
                f"The reward model {model} has several labels, and one that is given by name must "
                "have one output. Give ppotune.RewardModel(name, label) instead."
            )
        pad_id, eos_id = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id
        self._model.config.get_text_config().pad_token_id = eos_id if pad_id is None else pad_id
        # An encoder scores at its CLS token, which TRL leaves out.
        self._ending, self._encoder.add_special_tokens = "", bool(self._tokenizer.cls_token)

    def _scores(self, logits: Tensor) -> Tensor:
        return logits[:, 0]


def loaded_rewards(functions: Any, tokenizers: Any, args: Any) -> list[Any]:
    """`reward_funcs` as a list, in which each model or model's name has become a `RewardModel`."""
    functions = _listed(functions)
    tokenizers = _listed(tokenizers) or [None] * len(functions)
    if len(tokenizers) != len(functions):
        raise InputError(
            f"reward_processing_classes has {len(tokenizers)} entries. Give {len(functions)}, one "
            "for each reward, with None for a function."
        )
    options = {k: v for k, v in (args.model_init_kwargs or {}).items() if k in _FOR_REWARD_MODELS}
    trust = args.trust_remote_code

    def loaded(reward: Any, tokenizer: Any) -> Any:
        if isinstance(reward, str):
            return _Classifier(reward, tokenizer, trust_remote_code=trust, **options)
        if not isinstance(reward, nn.Module):
            return reward
        placed = reward if is_placed(reward) else reward.to(own_device())
        return _Classifier(placed, load_tokenizer(tokenizer, reward, trust))

    return list(map(loaded, functions, tokenizers))


def build_reward(
    trainer: Any, settings: RunSettings, columns: Collection[str], environments: Environments | None
) -> Reward:
    class Function(UserFunction):
        only_trls_arguments = True

        def _arguments(self, *arguments: Any, **options: Any) -> dict[str, Any]:
            return super()._arguments(*arguments, **options) | {"trainer_state": trainer.state}

    class Sum(Reward):
        def __call__(self, rollouts: Sequence[Rollout], context: RewardContext) -> list[Score]:
            if list(trainer.reward_funcs) != functions:
                raise InputError(
                    "reward_funcs cannot change during training. Change reward_weights instead."
                )
            # A callback may have changed them. The environments' rewards come last, and have none.
            for part, weight in zip(self.parts, trainer.reward_weights.tolist(), strict=False):
                part.weight = weight
            return super().__call__(rollouts, context)

        def _by_token(self, part: Any, score: Any, rollout: Rollout) -> TokenScores | None:
            is_number = isinstance(score, float) or getattr(score, "ndim", None) == 0
            is_nan = is_number and math.isnan(score)
            return None if is_nan else super()._by_token(part, score, rollout)

    named: dict[str, Any] = {}
    for reward in (functions := list(trainer.reward_funcs)):
        name = name_of(reward)
        named[f"{name}_{len(named) + 1}" if name in named else name] = reward
    config = replace(RewardConfig.of(settings), reward_weights=trainer.reward_weights.tolist())
    return Sum.build(named, config, columns, Function, environments)


def name_of(reward: Callable[..., Any]) -> str:
    if isinstance(reward, RewardModel):
        return str(reward.definition[0].name_or_path).rpartition("/")[2] or "model"
    while isinstance(reward, partial):
        reward = reward.func
    return getattr(reward, "__name__", type(reward).__name__)


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
