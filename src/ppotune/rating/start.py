"""Loads the models of `ppotune rate`, and runs the page until it is stopped."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ppotune import interrupts
from ppotune.distributed.runtime import Runtime
from ppotune.errors import InputError
from ppotune.launch import build_engine, start_runtime
from ppotune.models.card import TrainingNotes
from ppotune.models.folders import finish_killed_save
from ppotune.rating.desk import Desk
from ppotune.rating.learner import Learner, default_rate
from ppotune.rating.responder import Responder
from ppotune.rating.server import serving
from ppotune.rating.settings import RATINGS, RatingSettings, is_rating_folder
from ppotune.rating.worker import Worker
from ppotune.run.components import RunComponents
from ppotune.run.inputs import input_paths, model_checksum
from ppotune.run.output_dir import OutputDir
from ppotune.run.settings import RunSettings
from ppotune.run.setup import load_sampling_components
from ppotune.text import say
from ppotune.tracking.reporter import public_settings
from ppotune.training.inference import inference_sampler
from ppotune.training.sampler import PolicySampler, note_stops


def serve(settings: RatingSettings, listener: socket.socket) -> None:
    with opened(settings) as worker, interrupts.caught():
        try:
            with serving(worker.desk, listener):
                say(f"Open http://127.0.0.1:{listener.getsockname()[1]} to rate. Ctrl-C stops.")
                worker.run()
        except BaseException as stop:
            stop.add_note(f"Your choices are saved in {settings.folder}. Start again to go on.")
            # Any other failure may have come in the middle of an update.
            if type(stop) in (KeyboardInterrupt, interrupts.Terminated):
                worker.finish()
            raise


@contextmanager
def opened(settings: RatingSettings) -> Iterator[Worker]:
    """Locks the folder, and loads the models."""
    output, runtime = OutputDir(settings.folder), start_runtime(settings.run)
    if runtime.comm.world_size > 1:
        raise InputError("rate runs in one process. Start it without a launcher.")
    output.check_writable()
    with output.locked():
        if settings.original is None:
            yield _teaching(settings.run, runtime, output)
        else:
            yield _comparing(settings.run, settings.original, runtime, output.path)


def _teaching(settings: RunSettings, runtime: Runtime, output: OutputDir) -> Worker:
    if not is_rating_folder(output.path):
        output.check(settings, input_paths(settings, ()), saves_configs=not settings.lora)
    parts = _components(settings, runtime, is_trainable=True)
    desk, policy = Desk(parts, output.path, can_teach=True), parts.policy
    if settings.learning_rate is None:
        settings.learning_rate = default_rate(policy)
    engine = build_engine(settings, runtime, policy)
    tuned = Responder(parts, engine.sampler)
    notes = policy.training_notes = TrainingNotes(parts.tokenizer, public_settings(settings))
    notes.has_value_head, notes.is_chat = False, parts.is_chat
    notes.needs_parts = tuned.encoder.render.needs_parts
    note_stops(policy, tuned.params)

    # With these, `eval` and `merge` take the folder for a run, and use its settings.
    (output.path / RATINGS).touch()
    output.write_settings(settings, holds_ratings=True)
    finish_killed_save(output.path)
    learner = Learner(engine, output.path, desk.taught.ratings)

    @cache
    def original() -> Responder:
        # The engine's own sampler for the reference keeps no cache between calls.
        reference: Any = engine.models.reference
        models = replace(engine.models, policy=reference, reference=None, version=0)
        return Responder(parts, PolicySampler(engine.config.performance, models, runtime.comm))

    def identify() -> str:
        return f"{model_checksum(policy):08x} against {settings.model}"

    return Worker(desk, tuned, original, learner, identify, settings.seed)


def _comparing(
    settings: RunSettings, original: dict[str, Any], runtime: Runtime, folder: Path
) -> Worker:
    parts = _components(settings, runtime, is_trainable=False)
    other = _components(replace(settings, **original), runtime, is_trainable=False)
    config = settings.engine_config().performance
    tuned, baseline = (
        Responder(each, inference_sampler(config, runtime, each.policy)) for each in (parts, other)
    )
    models = f"{model_checksum(parts.policy):08x} against {original['model']}"
    desk = Desk(parts, folder, can_teach=False)
    return Worker(desk, tuned, lambda: baseline, None, lambda: models, settings.seed)


def _components(settings: RunSettings, runtime: Runtime, *, is_trainable: bool) -> RunComponents:
    """A run's components, with stand-ins for the reward and for any prompts that are not given."""
    objects: dict[str, Any] = {"reward": lambda completions: None}
    objects |= {} if settings.prompts else {"prompts": ["Hello!"]}
    parts = load_sampling_components(settings, runtime.comm, objects, is_trainable=is_trainable)
    if parts.image_tokenizer is not None:
        raise InputError("The prompts have images, and the page shows only text. Give others.")
    settings.chat = parts.prompts.holds_messages
    return parts
