"""`trlx.train`."""

import copy
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import get_peft_config
from torch import Tensor
from transformers import PreTrainedConfig

from ppotune.compat.trlx import translation
from ppotune.compat.trlx.configs import TRLConfig, default_ppo_config
from ppotune.compat.trlx.listeners import ModelAtEachCheckpoint, ScoreScaling
from ppotune.core import set_seed
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import RowReader
from ppotune.errors import InputError, warn
from ppotune.launch import start_runtime
from ppotune.models.model_utils import evaluating
from ppotune.models.options import translate_legacy_options, with_default_dtype
from ppotune.models.wrappers import PreTrainedModelWrapper, wrapper_for
from ppotune.rewards.combined import Reward, RewardConfig
from ppotune.rewards.context import RewardContext
from ppotune.rewards.functions import UserFunction
from ppotune.rollouts import Rollout, decoded
from ppotune.run.components import RunComponents
from ppotune.run.logs import SAMPLES
from ppotune.run.optimizers import run_optimizer
from ppotune.run.output_dir import OutputDir
from ppotune.run.policy import load_policy, load_tokenizer
from ppotune.run.settings import RunSettings
from ppotune.run.start import Run
from ppotune.tracking.reporter import tracker_names


@dataclass(frozen=True)
class Trained:
    """The result of `train`, which stands in for trlX's trainer."""

    model: PreTrainedModelWrapper
    tokenizer: Any
    accelerator: Any
    config: TRLConfig

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> Any:
        """Return padded prompts plus responses. `options` override `method.gen_kwargs`."""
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


class _TrlxFunction(UserFunction):
    """A reward or metric function that gets its texts decoded the way trlX decoded them."""

    fits_token_scores = True

    def texts(
        self, rollouts: Sequence[Rollout], context: RewardContext
    ) -> tuple[list[str], list[str]]:
        ending = (context.tokenizer.eos_token or "") if context.is_training else ""
        prompts, responses = [], []
        for rollout in rollouts:
            prompts.append(decoded(context.tokenizer, rollout.prompt_ids))
            response = rollout.response.rstrip() if rollout.met_stop_sequence else rollout.response
            responses.append(response + ending * rollout.finished)
        return prompts, responses


def train(
    model_path: Any = None,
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
    if not isinstance(config.model.model_path, PreTrainedConfig):
        config.model.model_path = os.fspath(config.model.model_path)
    settings = translation.run_settings(config, stop_sequences or ())
    resume_from = config.train.resume_from_checkpoint or None
    if resume_from and not Path(resume_from).exists():
        warn(f"train.resume_from_checkpoint is {resume_from}, which does not exist. Starting anew.")
        resume_from = None
    asking = (f'train.trainer_kwargs={{"{name}": True}}' for name in ("resume", "overwrite"))
    folder = OutputDir(Path(config.train.checkpoint_dir), "best_checkpoint/hf_model", *asking)
    if resume_from and Path(resume_from).resolve().parent == folder.path.resolve():
        settings.resume, settings.overwrite = True, False
    runtime = start_runtime(settings, tracker_names(settings))
    comm = runtime.comm
    comm.on_main("the start of a run", lambda: folder.check_early(settings, []))

    tokenizer = _tokenizer(config)
    if prompts is None and tokenizer.bos_token:
        prompts = [tokenizer.bos_token] * config.train.batch_size
    elif prompts is None:
        raise InputError("The tokenizer has no BOS token to start from. Give prompts.")
    # To trlX, all other keys of a row are the reward's own, whatever their names.
    reader = RowReader(is_strict=False, reads_images=False)
    training = PromptSet.load(prompts, "prompts", reader)
    evaluation = training.subset(range(len(training))[: config.train.batch_size])
    if eval_prompts is not None:
        evaluation = PromptSet.load_for_evaluation(eval_prompts, reader)
    metrics = None
    if metric_fn is not None and comm.is_main:
        metrics = _TrlxFunction(metric_fn, "metric_fn", training.columns | evaluation.columns)
    # Only the main rank builds the reward: on the others, scripts pass any truthy placeholder.
    reward = None
    if comm.is_main:
        reward = Reward.build(reward_fn, RewardConfig.of(settings), training.columns, _TrlxFunction)

    set_seed(settings.seed)
    policy = _policy(config, settings)
    optimizer = run_optimizer(settings, policy)
    scaling, samples_dir = ScoreScaling(config.method), config.train.rollout_logging_dir
    parts = RunComponents(
        settings=settings,
        policy=policy,
        tokenizer=tokenizer,
        prompts=training,
        eval_prompts=evaluation,
        reward=reward,
        metric_fn=metrics,
        optimizer=optimizer,
        scheduler=translation.scheduler(config, optimizer),
        listeners=(scaling, ModelAtEachCheckpoint(settings, policy, folder, comm)),
        counts_updates=True,
        transform_scores=scaling,
        eval_generation_kwargs=config.method.gen_kwargs | {"batch_size": config.method.chunk_size},
        writes_checkpoints=config.train.save_optimizer,
        resume_from=Path(resume_from) if resume_from else None,
        add_special_tokens=policy.is_encoder_decoder,
        sources=(prompts, eval_prompts),
    )
    try:
        Run(parts, runtime, folder).train()
    finally:
        if samples_dir and comm.is_main and (folder.path / SAMPLES).is_file():
            Path(samples_dir).mkdir(parents=True, exist_ok=True)
            with suppress(shutil.SameFileError):
                shutil.copy(folder.path / SAMPLES, samples_dir)
    return Trained(policy, tokenizer, runtime.accelerator, config)


def _policy(config: TRLConfig, settings: RunSettings) -> PreTrainedModelWrapper:
    model = config.model
    source, options, adapter = model.model_path, model.model_extra_configs, model.peft_config
    if isinstance(source, PreTrainedConfig):
        kind = wrapper_for(is_encoder_decoder=source.is_encoder_decoder).transformers_parent_class
        options = {"trust_remote_code": False} | with_default_dtype(
            translate_legacy_options(options)
        )
        source, options = kind.from_config(source, **options).eval(), {}
    if isinstance(adapter, dict):
        adapter = get_peft_config({"peft_type": "LORA"} | adapter)
    policy = load_policy(source, settings, adapter, **options)
    if policy.is_encoder_decoder != (model.model_arch_type == "seq2seq"):
        right = "seq2seq" if policy.is_encoder_decoder else "causal"
        raise InputError(f'model.model_arch_type is wrong for this model. Set it to "{right}".')
    return policy


def _tokenizer(config: TRLConfig) -> Any:
    words = config.tokenizer
    sides = {"padding_side": words.padding_side, "truncation_side": words.truncation_side}
    options: dict[str, Any] = {"trust_remote_code": False} | sides | words.tokenizer_extra_configs
    tokenizer = load_tokenizer(words.tokenizer_path, config.model.model_path, **options)
    # Reward functions pad with the tokenizer that they are handed.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer
