"""`trlx.train`."""

import copy
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from peft import get_peft_config
from torch import Tensor

from ppotune.compat.trlx import translation
from ppotune.compat.trlx.configs import TRLConfig, default_ppo_config
from ppotune.core import set_seed
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import RowReader
from ppotune.distributed.runtime import Runtime
from ppotune.envs.rewards import Reward
from ppotune.envs.samples import check_signature
from ppotune.errors import InputError
from ppotune.models.anatomy import evaluating
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.run.folder import SAMPLES, RunFolder
from ppotune.run.loop import Run
from ppotune.run.optimizers import named_optimizer
from ppotune.run.plan import Plan
from ppotune.run.policy import load_policy, load_tokenizer
from ppotune.run.settings import RunSettings


@dataclass(frozen=True)
class Trained:
    """What `train` gives back."""

    model: PreTrainedModelWrapper
    tokenizer: Any
    accelerator: Any
    config: TRLConfig

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> Any:
        """Padded prompts and their replies, under `method.gen_kwargs` with `options` on top."""
        defaults = {"do_sample": True, "top_k": 0, "pad_token_id": self.tokenizer.pad_token_id}
        options = defaults | self.config.method.gen_kwargs | options
        device = self.accelerator.device
        if attention_mask is not None:
            options["attention_mask"] = attention_mask.to(device)
        with evaluating(self.model):
            return self.model.generate(input_ids.to(device), **options)

    def save_pretrained(
        self, directory: str | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        folder = directory or Path(self.config.train.checkpoint_dir, "hf_model")
        self.model.save_pretrained(folder, **options)


def train(
    model_path: str | None = None,
    reward_fn: Callable[..., Any] | None = None,
    prompts: Any = None,
    eval_prompts: Any = None,
    metric_fn: Callable[..., Any] | None = None,
    config: TRLConfig | None = None,
    stop_sequences: Sequence[str] | None = (),
    *,
    samples: Any = None,
    rewards: Any = None,
    dataset: Any = None,
) -> Trained:
    """Tune a model with PPO, as trlX's `train` did."""
    if any(offline is not None for offline in (samples, rewards, dataset)) or not reward_fn:
        raise InputError(
            "trlX's offline modes (samples, rewards and dataset: ILQL and SFT) are not PPO, and "
            "do not run on ppotune. Give reward_fn and prompts, or see today's TRL."
        )
    config = copy.deepcopy(config) or default_ppo_config()
    config.model.model_path = model_path or config.model.model_path
    if config.model.model_path is None:
        raise InputError("model.model_path is missing. Set it, or pass model_path.")
    config.model.model_path = os.fspath(config.model.model_path)
    settings = translation.run_settings(config, stop_sequences or ())
    resume_from = config.train.resume_from_checkpoint
    folder = RunFolder(Path(config.train.checkpoint_dir), best="best_checkpoint/hf_model")
    if resume_from and Path(resume_from).resolve().parent == folder.path.resolve():
        settings.resume, settings.overwrite = True, False
    remedy = 'set train.trainer_kwargs={"resume": True} or {"overwrite": True}'
    comm = Runtime(settings, trackers=[]).comm
    comm.on_main("the start of a run", lambda: folder.check(settings, remedy))

    training = PromptSet.load(prompts, "prompts", RowReader())
    evaluation = training.first(config.train.batch_size)
    if eval_prompts is not None:
        evaluation = PromptSet.load_for_evaluation(eval_prompts, RowReader())
    if metric_fn is not None and comm.is_main:
        check_signature(metric_fn, "metric_fn", training.columns | evaluation.columns)
    # On the other processes, scripts pass any true value in the function's place.
    reward = Reward.build(reward_fn, settings, training.columns) if comm.is_main else None

    set_seed(settings.seed)
    policy, tokenizer = _load(config, settings)
    optimizer = named_optimizer(settings, policy)
    method, rollouts = config.method, config.train.rollout_logging_dir
    plan = Plan(
        settings=settings,
        policy=policy,
        tokenizer=tokenizer,
        prompts=training,
        eval_prompts=evaluation,
        reward=reward,
        metric_fn=metric_fn,
        optimizer=optimizer,
        scheduler=translation.scheduler(config, optimizer),
        counts_updates=True,
        eval_generation_kwargs=method.gen_kwargs | {"batch_size": method.chunk_size},
        shape_scores=partial(translation.shaped_scores, method),
        checkpoints_hold_models=True,
        checkpoints_hold_state=config.train.save_optimizer,
        resume_from=resume_from,
    )
    run = Run(plan, folder)
    try:
        run.run()
    finally:
        if rollouts and comm.is_main and (folder.path / SAMPLES).is_file():
            Path(rollouts).mkdir(parents=True, exist_ok=True)
            with suppress(shutil.SameFileError):
                shutil.copy(folder.path / SAMPLES, rollouts)
    return Trained(policy, tokenizer, run.trainer.accelerator, config)


def _load(config: TRLConfig, settings: RunSettings) -> tuple[PreTrainedModelWrapper, Any]:
    model, words = config.model, config.tokenizer
    adapter = model.peft_config
    if isinstance(adapter, dict):
        adapter = get_peft_config({"peft_type": "LORA"} | adapter)
    policy = load_policy(model.model_path, settings, adapter, **model.model_extra_configs)
    if policy.is_encoder_decoder != (model.model_arch_type == "seq2seq"):
        right = "seq2seq" if policy.is_encoder_decoder else "causal"
        raise InputError(
            f'model.model_arch_type is wrong for {model.model_path}. Set it to "{right}".'
        )

    sides = {"padding_side": words.padding_side, "truncation_side": words.truncation_side}
    options: dict[str, Any] = {"trust_remote_code": False} | sides | words.tokenizer_extra_configs
    tokenizer = load_tokenizer(words.tokenizer_path, model.model_path, **options)
    # Reward functions pad with the tokenizer that they are handed.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return policy, tokenizer
