"""Turns the loop's events into those of transformers' callbacks, and does what they ask for."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import rotate_checkpoints

from ppotune.compat.grpo.metrics import generation_metrics, update_metrics
from ppotune.compat.grpo.objectives import Objective
from ppotune.compat.grpo.output import show_completions
from ppotune.errors import InputError
from ppotune.models.generation_config import token_ids
from ppotune.rollouts import Rollout
from ppotune.run.events import Iteration, Listener
from ppotune.run.start import Run
from ppotune.training.step import Step


@dataclass
class Flow(Listener):
    """A global step is an update. The last of an iteration ends only once that is logged.

    A run can resume only between iterations. A checkpoint that falls within one gets its model at
    once, and its state at the iteration's end.
    """

    trainer: Any
    objective: Objective
    updates_in_epoch: int
    run: Run = field(init=False)
    losses: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.args, self.is_training = self.trainer.args, False
        self._unlogged: dict[str, list[float]] = defaultdict(list)
        self._latest: dict[str, float | None] = {}
        self._unsaved: list[int] = []
        self._is_step_open = False

    def truncated(self, rollouts: Sequence[Rollout]) -> list[bool]:
        """An episode that runs out of turns is unfinished, but its last turn may be whole."""
        parts = self.run.parts
        ends = token_ids(parts.policy.pretrained_model.generation_config.eos_token_id)
        ends += token_ids(parts.tokenizer.eos_token_id)
        return [not each.finished and each.response_ids[-1] not in ends for each in rollouts]

    @contextmanager
    def during_run(self, global_step: int) -> Iterator[None]:
        optimizer, state = self.run.engine.backend.bare_optimizer, self.trainer.state
        state.max_steps = self.run.parts.settings.length
        # `beta` is the script's, whatever a checkpoint or an earlier call has left.
        self.run.engine.kl_controller.value = self.run.parts.settings.init_kl_coef
        state.num_train_epochs = math.ceil(state.max_steps / self.updates_in_epoch)
        state.compute_steps(self.args, state.max_steps)
        with ExitStack() as contexts:
            contexts.enter_context(optimizer.register_step_pre_hook(self._before_optimizer_step))
            contexts.enter_context(
                optimizer.register_step_post_hook(lambda *_: self._tell("optimizer_step"))
            )
            contexts.callback(setattr, self, "is_training", False)
            self.is_training = True
            self._tell("train_begin")
            if self.args.eval_on_start and not global_step:
                self.trainer.evaluate()
            if global_step < state.max_steps:
                self._begin_step(begins_epoch=True)
            yield

    def on_rollouts(self, rollouts: Sequence[Rollout]) -> None:
        if all(math.isnan(each.reward) for each in rollouts):
            self.run.engine.notices.warn(
                "unscored", "Every reward gave None for a whole batch, which then teaches nothing."
            )
        is_truncated = self.truncated(rollouts)
        assert self.run.parts.reward
        weights = [part.weight for part in self.run.parts.reward.parts]
        self.objective.take(rollouts, is_truncated, weights)
        self._note(generation_metrics(rollouts, is_truncated, self.args.num_generations))
        tokens = sum(len(each.prompt_ids) + each.trained_tokens for each in rollouts)
        self.trainer.state.num_input_tokens_seen += tokens

    def on_batch(self, step: Step) -> None:
        self._step = step

    def on_step(self, global_step: int) -> bool:
        state, step = self.trainer.state, self._step
        state.global_step, state.epoch = global_step, global_step / self.updates_in_epoch
        metrics = update_metrics(step, self.objective)
        self._note(metrics | {"step_time": time.perf_counter() - self._step_began})
        self.losses.append(metrics["loss"])
        self._latest["grad_norm"] = step.taken[-1].grad_norm
        if len(step.taken) < step.planned_updates and global_step < state.max_steps:
            self._end_step(can_resume=False)
        return bool(self.trainer.control.should_training_stop and not self._is_step_open)

    def on_iteration(self, iteration: Iteration) -> None:
        self._write_states()
        if self._is_step_open and self._begun_at < iteration.global_step:
            self._end_step(can_resume=True)

    def ends_run(self, metrics: dict[str, Any]) -> bool:
        return bool(self.trainer.control.should_training_stop)

    def state_dict(self) -> dict[str, Any]:
        self.note_callback_states()
        memory = {"state": asdict(self.trainer.state), "unlogged": self._unlogged}
        return {"trainer": json.dumps(memory, default=float)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        memory, trainer = json.loads(state["trainer"]), self.trainer
        own = ("is_local_process_zero", "is_world_process_zero")
        trainer.state = TrainerState(
            **memory["state"] | {n: getattr(trainer.state, n) for n in own}
        )
        self._unlogged.update(memory["unlogged"])
        if self.args.restore_callback_states_from_checkpoint:
            for callback in trainer.callback_handler.callbacks:
                saved = trainer.state.stateful_callbacks.get(type(callback).__name__, {})
                vars(callback).update(saved.get("attributes", {}))

    def note_callback_states(self) -> None:
        callbacks = self.trainer.callback_handler.callbacks
        self.trainer.state.stateful_callbacks = {
            type(each).__name__: each.state()
            for each in callbacks
            if isinstance(each, ExportableState)
        }

    def _note(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._unlogged[name] += [] if math.isnan(value) else [value]

    def _tell(self, event: str) -> None:
        trainer = self.trainer
        call = getattr(trainer.callback_handler, f"on_{event}")
        trainer.control = call(self.args, trainer.state, trainer.control)

    def _before_optimizer_step(self, *_: Any) -> None:
        self._latest["learning_rate"] = self.run.engine.learning_rate
        self._tell("pre_optimizer_step")

    def _begin_step(self, *, begins_epoch: bool) -> None:
        if begins_epoch:
            self._tell("epoch_begin")
        self._tell("step_begin")
        self._is_step_open, self._begun_at = True, self.trainer.state.global_step
        self._step_began = time.perf_counter()

    def _end_step(self, *, can_resume: bool) -> None:
        self._is_step_open = False
        self._tell("step_end")
        self._do_as_asked(can_resume)
        ends_epoch = self.trainer.state.global_step % self.updates_in_epoch == 0
        if ends_epoch or self._is_asked("should_training_stop"):
            self._tell("epoch_end")
            self._do_as_asked(can_resume)
        if not self._is_asked("should_training_stop"):
            self._begin_step(begins_epoch=ends_epoch)

    def _is_asked(self, request: str) -> bool:
        """A callback may ask on one rank alone, and all must act alike."""
        control = self.trainer.control
        answer = any(self.run.engine.comm.all_gather(request, bool(getattr(control, request))))
        setattr(control, request, answer)
        return answer

    def _do_as_asked(self, can_resume: bool) -> None:
        trainer = self.trainer
        if self._is_asked("should_epoch_stop"):
            raise InputError(
                "ppotune does not support should_epoch_stop. Set should_training_stop instead."
            )
        if self._is_asked("should_log") and self._unlogged:
            self._log()
        if self._is_asked("should_evaluate"):
            is_best = trainer._determine_best_metric(trainer.evaluate(), None)  # noqa: SLF001
            if self.args.save_strategy == "best":
                trainer.control.should_save = is_best
        if self._is_asked("should_save"):
            self._save_model()
            if can_resume:
                self._write_states()

    def _log(self) -> None:
        state = self.trainer.state
        means = {name: fmean(values) if values else None for name, values in self._unlogged.items()}
        self._unlogged.clear()
        first = {"loss": means["loss"], **self._latest, "num_tokens": state.num_input_tokens_seen}
        self.trainer.log(first | means)
        if self.args.log_completions and state.is_world_process_zero:
            show_completions(self.objective.rollouts, self.args, state.global_step)

    def _save_model(self) -> None:
        state = self.trainer.state
        folder = self.run.output.checkpoint(state.global_step)
        self.trainer.save_model(str(folder), _internal_call=True)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        self.note_callback_states()
        file = str(Path(folder, "trainer_state.json"))
        self.run.engine.comm.on_main("saving", lambda: state.save_to_json(file))
        self._unsaved.append(state.global_step)
        self.trainer.control.should_save = False
        if self.args.push_to_hub and self.args.hub_strategy == "every_save":
            self.trainer._upload(f"Step {state.global_step} of training")  # noqa: SLF001

    def _write_states(self) -> None:
        run, steps, self._unsaved = self.run, self._unsaved, []
        for step in steps:
            run.checkpoints.write(run.progress, step)
        if steps:
            kept = self.args.save_total_limit, self.trainer.state.best_model_checkpoint
            rotate = partial(rotate_checkpoints, self.args.output_dir, *kept, use_mtime=True)
            run.engine.comm.on_main("pruning", rotate)
            self._tell("save")
