"""`evaluate`: scores a model outside a training run."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from ppotune.core import release_device_memory
from ppotune.data.chat_checks import check_chats
from ppotune.launch import start_runtime
from ppotune.models.options import four_bit_options
from ppotune.rollouts import scores_by_reward
from ppotune.run.components import RunComponents
from ppotune.run.evaluation import held_out
from ppotune.run.evaluation.estimates import (
    Grid,
    by_prompt,
    is_binary,
    paired_difference,
    pass_at_k,
)
from ppotune.run.evaluation.settings import eval_settings
from ppotune.run.logs import Record
from ppotune.run.policy import load_policy, tokenizer_for
from ppotune.run.settings import RunSettings, require_essentials
from ppotune.run.settings_file import names_and_objects
from ppotune.run.setup import load_sampling_components
from ppotune.run.stop_tokens import stop_at_end_of_turn
from ppotune.run.worker import RolloutWorker, prompt_encoder
from ppotune.training.inference import inference_sampler

# Enough to fill the sampler twice, and few enough for a failing reward to show early.
_SAMPLES_AT_A_TIME = {"cpu": 128, "cuda": 1024}


def evaluate(
    model: Any = None,
    prompts: Any = None,
    reward: Any = None,
    *,
    baseline: Any = None,
    metric_fn: Callable[..., Any] | str | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Callable[[], Any] | str | None = None,
    env: Callable[[], Any] | str | None = None,
    tokenizer: Any = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Record:
    """Score a model's responses to all the prompts. The arguments mean what they do in `train`.

    Args:
        baseline: A second model, by name or loaded, to compare with prompt by prompt.
        **settings: Any flag of `ppotune eval`, such as `samples_per_prompt` or `greedy`.

    Returns:
        `reward`, with its 95% interval from `reward_low` to `reward_high`; each reward and metric;
        and for rewards of 0 and 1, `pass@1` and up. With a baseline, the same for that under
        `baseline`, and `difference` with `difference_low` and `difference_high`.
    """
    names, objects = names_and_objects(
        settings,
        model=model,
        prompts=prompts,
        reward=reward,
        metric_fn=metric_fn,
        tools=tools,
        environment_factory=environment_factory,
        env=env,
        tokenizer=tokenizer,
    )
    return run_evaluation(eval_settings(names, config, objects), baseline, objects)


def run_evaluation(settings: RunSettings, baseline: Any, objects: dict[str, Any]) -> Record:
    results: list[tuple[Record, Grid]] = []
    with held_out.own_random_states():
        models = _load(settings, baseline, objects)
        while models:
            # One model at a time is on the GPU.
            results.append(_evaluate_one(models.pop(0), "Baseline" if results else "Model"))
            if models and torch.accelerator.is_available():
                release_device_memory()
    (metrics, scores), *others = results
    for baseline_metrics, baseline_scores in others:
        names = "difference", "difference_low", "difference_high"
        metrics.update(zip(names, paired_difference(scores, baseline_scores), strict=True))
        metrics["baseline"] = baseline_metrics
    return metrics


def _load(settings: RunSettings, baseline: Any, objects: dict[str, Any]) -> list[RunComponents]:
    """The baseline is loaded before any sampling, so that a mistake in its name shows at once."""
    given = vars(settings) | objects
    require_essentials(given, ("model", "prompts"))
    comm = start_runtime(settings).comm
    parts = load_sampling_components(settings, comm, objects, is_trainable=False)
    if baseline is None:
        return [parts]
    # Quantise both models alike, or part of their difference would come from rounding.
    alike = four_bit_options(parts.policy) if settings.load_in_4bit else {}
    own = replace(settings, revision=None, **alike)
    policy = load_policy(baseline, own, None, is_trainable=False)
    tokenizer = tokenizer_for(baseline, given["tokenizer"], own)
    check_chats(parts.prompts, None, lambda: tokenizer)
    other = replace(parts, policy=policy, tokenizer=tokenizer)
    stop_at_end_of_turn(other)
    return [parts, other]


def _evaluate_one(parts: RunComponents, title: str) -> tuple[Record, Grid]:
    size, everything = parts.settings.eval_samples_per_prompt, range(len(parts.prompts))
    encoder = prompt_encoder(parts)
    runtime = start_runtime(parts.settings)
    sampler = inference_sampler(parts.settings.engine_config().performance, runtime, parts.policy)
    samples = _SAMPLES_AT_A_TIME.get(runtime.device.type, _SAMPLES_AT_A_TIME["cpu"])
    step = max(samples * runtime.comm.world_size // size, 1)
    console = Console(stderr=True)
    chunks = track(
        [everything[start : start + step] for start in everything[::step]],
        title,
        console=console,
        transient=True,
        disable=not (parts.settings.progress and runtime.comm.is_main and console.is_terminal),
        # No background redraws, which would overwrite the question if a reward asks a person.
        auto_refresh=False,
    )
    worker = RolloutWorker(parts, encoder, sampler)
    metrics, rollouts = held_out.evaluate(parts, worker, parts.prompts, chunks=chunks)
    encoder.warn_of_truncation()
    scores, by_reward = by_prompt([r.reward for r in rollouts], size), scores_by_reward(rollouts)
    passed = {"": scores}
    if len(by_reward) > 1 or not is_binary(scores):
        passed |= {f"/{name}": by_prompt(own, size) for name, own in by_reward.items()}
    for suffix, own in passed.items():
        if is_binary(own):
            metrics |= {f"pass@{k}{suffix}": pass_at_k(own, k) for k in range(1, size + 1)}
    return metrics | {"prompts": len(everything), "samples_per_prompt": size}, scores
