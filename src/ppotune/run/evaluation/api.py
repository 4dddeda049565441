"""`evaluate`: scores a model outside a training run."""

import os
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from ppotune.core import release_device_memory
from ppotune.data.chat_checks import check_chats
from ppotune.distributed.runtime import Runtime
from ppotune.launch import start_runtime
from ppotune.models.options import four_bit_options
from ppotune.run.components import RunComponents
from ppotune.run.evaluation import held_out, results
from ppotune.run.evaluation.held_out import Evaluation
from ppotune.run.evaluation.output import check_output, write_output
from ppotune.run.evaluation.settings import EvalSettings, eval_settings
from ppotune.run.images import with_processor
from ppotune.run.logs import Record
from ppotune.run.policy import load_policy, tokenizer_for
from ppotune.run.settings import require_essentials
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
    output: str | os.PathLike[str] | None = None,
    return_responses: bool = False,
    **settings: Any,
) -> Record:
    """Score a model's responses to all the prompts. The arguments mean what they do in `train`.

    For a model that a run has saved, the run's settings and held-out prompts are the defaults.

    Args:
        baseline: A second model, by name or loaded, to compare with prompt by prompt.
        output: A .jsonl or .html file to save the responses in.
        return_responses: Whether to give those records too, under `responses`.
        **settings: Any flag of `ppotune eval`, such as `samples_per_prompt` or `greedy`.

    Returns:
        `reward`, with its 95% interval from `reward_low` to `reward_high`; each reward and metric;
        and for rewards of 0 and 1, `pass@1` and up. With a baseline, the same for that under
        `baseline`, and `difference` with `difference_low` and `difference_high`, and its parts.
    """
    names, objects = names_and_objects(locals())
    result = run_evaluation(eval_settings(names, config, objects), baseline, objects, output)
    return {name: x for name, x in result.items() if return_responses or name != "responses"}


def run_evaluation(
    settings: EvalSettings, baseline: Any, objects: dict[str, Any], output: Any = None
) -> Record:
    if output is not None:
        check_output(Path(output))
    require_essentials(vars(settings.run) | objects, ("model", "prompts"))
    evaluations: list[Evaluation] = []
    with held_out.own_random_states():
        runtime = start_runtime(settings.run)
        comm = runtime.comm
        models = [load_sampling_components(settings.run, comm, objects, is_trainable=False)]
        if baseline is not None:
            # Before any sampling, so that a mistake in its name shows at once.
            words = objects.get("tokenizer", settings.run.tokenizer)
            models.append(_with_baseline(models[0], baseline, words))
        reward = models[0].reward
        names = [str(each.policy.pretrained_model.name_or_path) for each in models]
        while models:
            # One model at a time is on the GPU.
            title = "Baseline" if evaluations else "Model"
            evaluations.append(_evaluate_one(models.pop(0), runtime, title, settings.seed))
            if models and torch.accelerator.is_available():
                release_device_memory()
    model, other = evaluations[0], evaluations[1] if len(evaluations) > 1 else None
    size = settings.run.eval_samples_per_prompt
    result = results.summary(model, size)
    if other:
        own = {part.name: part.weight for part in reward.parts} if reward else {}
        weights = comm.on_main("the rewards' weights", lambda: own)
        result |= results.comparison(model, other, weights, settings.run.unfinished_penalty)
        result["baseline"] = results.summary(other, size)
    responses = results.responses(model, other)
    if output is not None:
        given = zip((settings.run.model, baseline), names, strict=False)
        names = [os.fspath(x) if isinstance(x, str | os.PathLike) else own for x, own in given]
        comm.on_main("the output", lambda: write_output(Path(output), result, responses, names))
    return result | {"responses": responses}


def _with_baseline(parts: RunComponents, baseline: Any, given_tokenizer: Any) -> RunComponents:
    settings = copy(parts.settings)
    # Quantise both models alike, or part of their difference would come from rounding.
    alike = four_bit_options(parts.policy) if settings.load_in_4bit else {}
    vars(settings).update(alike, revision=None)
    policy = load_policy(baseline, settings, None, is_trainable=False)
    tokenizer = tokenizer_for(baseline, given_tokenizer, settings)
    check_chats(parts.prompts, None, lambda: tokenizer)
    parts = replace(parts, settings=settings, policy=policy, tokenizer=tokenizer)
    parts = with_processor(parts, given_tokenizer, baseline)
    stop_at_end_of_turn(parts)
    return parts


def _evaluate_one(parts: RunComponents, runtime: Runtime, title: str, seed: int) -> Evaluation:
    size, everything = parts.settings.eval_samples_per_prompt, range(len(parts.prompts))
    encoder = prompt_encoder(parts)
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
    evaluation = held_out.evaluate(parts, worker, parts.prompts, chunks=chunks, seed=seed)
    encoder.warn_of_truncation()
    return evaluation
