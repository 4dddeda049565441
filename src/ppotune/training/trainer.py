"""`PPOTrainer`: a thin door onto the stages of a PPO step."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.algorithm.kl import AdaptiveKLController, FixedKLController
from ppotune.config import FastPath, PPOConfig
from ppotune.core import release_device_memory, set_seed
from ppotune.distributed.runtime import Runtime
from ppotune.errors import InputError, Notices, warn
from ppotune.models.card import CARD_FILE, TrainingNotes, card_text
from ppotune.models.value_head import ValueHead
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.sampling.memory import SampleMemory
from ppotune.training import assembly, state
from ppotune.training.bias import warn_of_biased_sampling
from ppotune.training.checkpoint import Checkpoint
from ppotune.training.estimator import Estimator
from ppotune.training.generation import Generator
from ppotune.training.inputs import InputChecker, Limits, StepInputs
from ppotune.training.joining import check_outlines, joined
from ppotune.training.loader import Collator, Loader
from ppotune.training.metrics import Statistics, Stopwatch, step_statistics
from ppotune.training.optimizer import add_value_layers, check_optimizer, default_optimizer
from ppotune.training.passes import BudgetedPasses, Passes
from ppotune.training.publishing import BestPublisher
from ppotune.training.tracking import Tracking, public_settings, tracker_names
from ppotune.training.update import Updater
from ppotune.types import Assessment, Experience, Rollout

_LEAST_REMEMBERED_ROWS = 64


@dataclass(frozen=True)
class Stages:
    """The parts of a step that a subclass may swap. All but `assess` see every process's rows."""

    assess: Callable[[Rollout], Assessment]
    rewards: Callable[[Assessment, Tensor, float], tuple[Assessment, Tensor]]
    advantages: Callable[[Assessment, Tensor], tuple[Assessment, Tensor, Tensor]]
    passes: Passes


class PPOTrainer:
    """PPO for a loop that the caller owns: `generate`, judge the responses, `step`.

    Args:
        model: The policy, with a value head. Where that would lie idle, a plain model does too.
        ref_model: What KL is measured against. By default, the policy as it is now.
        tokenizer: Gives the default stop token, and is saved with the model.
        dataset: Rows for `dataloader`, which shuffles them and drops a last partial batch.
        optimizer: By default Adam, at `config.learning_rate`.
        data_collator: Makes a batch from a list of rows. By default each column becomes a list.
        num_shared_layers: Freeze the embeddings and this many blocks. They then run once a step.
        lr_scheduler: Advances once a step.
        value_model: A separate critic, which trains in place: a model with a value head, or a
            causal classifier with one output. It must use the policy's tokenizer.
    """

    def __init__(
        self,
        config: PPOConfig,
        model: nn.Module,
        ref_model: nn.Module | None = None,
        tokenizer: Any = None,
        dataset: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        data_collator: Collator | None = None,
        num_shared_layers: int | None = None,
        lr_scheduler: Any = None,
        *,
        value_model: nn.Module | None = None,
    ) -> None:
        if not isinstance(config, PPOConfig):
            raise InputError(f"config is a {type(config).__name__}. Give a PPOConfig.")
        config.check()
        if unread := config.unread_settings():
            warn(
                f'advantage_estimator="{config.advantage_estimator}" does not use '
                f"{', '.join(unread)}. Leave those at their defaults."
            )
        model = assembly.as_policy(model, config, value_model)
        assembly.check_models(model, ref_model, value_model)
        assembly.check_value_model(value_model, config, model, ref_model)
        check_optimizer(config, optimizer, lr_scheduler, model, value_model)
        self._runtime = runtime = Runtime(config, tracker_names(config))
        self._comm = comm = runtime.comm
        set_seed(comm.own_seed(config.seed))

        self.config, self.model, self.tokenizer = config, model, tokenizer
        self.accelerator, self.current_device = runtime.accelerator, runtime.device
        config.world_size, self.is_distributed = comm.world_size, comm.world_size > 1
        config.gradient_checkpointing |= model.wants_gradient_checkpointing
        self.is_peft_model = config.is_peft_model = model.is_peft_model
        self.is_encoder_decoder = config.is_encoder_decoder = model.is_encoder_decoder
        self.dataset = dataset
        self.dataloader: Loader | None = None
        if dataset is not None:
            self.dataloader = Loader(
                dataset, data_collator, config.batch_size, config.seed, runtime.device, comm
            )

        others = (ref_model, value_model, num_shared_layers)
        learner = assembly.assembled(config, runtime, model, *others)
        self.ref_model, self.value_model = learner.reference, learner.critic
        if optimizer is None:
            optimizer = default_optimizer(config, model, learner.critic)
        elif config.num_value_layers and learner.critic is not None:
            add_value_layers(optimizer, model, learner.critic)
        self._backend = runtime.backend(learner, optimizer)
        self.optimizer, self.lr_scheduler = self._backend.optimizer, lr_scheduler
        self.kl_ctl: AdaptiveKLController | FixedKLController = (
            AdaptiveKLController(config.init_kl_coef, config.target, config.horizon)
            if config.adap_kl_ctrl
            else FixedKLController(config.init_kl_coef)
        )
        self._build_parts()

    def _build_parts(self) -> None:
        config, runtime, backend = self.config, self._runtime, self._backend
        with runtime.autocast():
            self._scorer = scorer = assembly.probed_scorer(config, runtime, backend.learner)
        backend.settle()
        limits = Limits.of(*(reader.model for reader in scorer.readers))
        self._notices = notices = Notices()
        self._checker = checker = InputChecker(limits, self.tokenizer, notices)
        self._memory = SampleMemory(self.model, max(2 * config.batch_size, _LEAST_REMEMBERED_ROWS))
        self._generator = Generator(
            config, scorer, self.tokenizer, checker, self._memory, runtime, backend, notices
        )
        self._estimator = Estimator(config)
        self._updater = Updater(config, scorer, backend, torch.Generator().manual_seed(config.seed))
        self._publisher = BestPublisher(config, self.model, self._comm)
        self._tracking = Tracking(config, self.accelerator, notices)
        self._steps = 0
        self.model.training_notes = TrainingNotes(self.tokenizer, public_settings(config))
        if self.is_distributed or backend.shards_weights:
            for part in (self.model, self.value_model):
                if isinstance(part, PreTrainedModelWrapper):
                    # Not the bound method, which a copy of the model would copy too.
                    part.while_saving = lambda model: backend.saving(model)

    def _stages(self) -> Stages:
        return Stages(
            assess=partial(self._scorer.assess, kl_penalty=self.config.kl_penalty),
            rewards=self._estimator.rewards,
            advantages=self._estimator.advantages,
            passes=BudgetedPasses(self.config, self._scorer),
        )

    @property
    def fast_paths(self) -> list[str]:
        """The names of the optimisations that are on for the policy."""
        paths = set(self._scorer.policy.paths)
        if self._backend.bare_optimizer.defaults.get("fused"):
            paths.add(FastPath.FUSED_OPTIMIZER)
        return [path.value for path in FastPath if path in paths]

    def generate(
        self,
        query_tensor: Any,
        length_sampler: Callable[[], int] | None = None,
        batch_size: int | None = None,
        return_prompt: bool = True,
        generate_ref_response: bool = False,
        **generation_kwargs: Any,
    ) -> Any:
        """Continue queries, with dropout off.

        Args:
            query_tensor: One row of ids, which gives a (1, length) tensor, or a list of rows,
                which gives a list of 1-D tensors, each cut after its first stop token.
            length_sampler: Draws `max_new_tokens` for each query.
            batch_size: Queries to decode at once. By default 64.
            return_prompt: Begin each output with its query. `step` wants responses without it.
            generate_ref_response: Give a pair: the policy's outputs, then the reference's.
            **generation_kwargs: Options of transformers' `generate`. With `do_sample=True`, the
                whole distribution is sampled unless these narrow it.
        """
        options = length_sampler, batch_size, return_prompt, generate_ref_response
        # Only processes that hold shards of the weights sample together.
        with self._comm.sharing_failures() if self._backend.shards_weights else nullcontext():
            return self._generator(query_tensor, *options, generation_kwargs)

    def step(
        self,
        queries: Any,
        responses: Any,
        scores: Any,
        response_masks: Any = None,
        *,
        group_ids: Any = None,
        sampling_logprobs: Any = None,
    ) -> Statistics:
        """Train on one batch, and give its statistics. A call that is refused changes nothing.

        Args:
            queries: Rows of token ids, without padding.
            responses: A row of token ids for each query, from `generate` or from anywhere else.
            scores: A number for each response, or one for each of its tokens.
            response_masks: For each response token, 1 to train on it or 0 to leave it out.
            group_ids: For grpo and rloo, a number or text for each row. By default, rows with
                the same query form a group.
            sampling_logprobs: For responses that another policy drew, its log-prob of each token.
                A row that this policy drew may have None.
        """
        timed = Stopwatch()
        given = StepInputs(queries, responses, scores, response_masks, group_ids, sampling_logprobs)
        with self._comm.sharing_failures(may_block_others=False):
            stages = self._stages()
            rollout = self._checked_rollout(given)
        self._memory.drop_trained_copies()
        with self._comm.sharing_failures(), self._scorer.active():
            with timed("forward_pass"):
                old = self._assessed(rollout, stages)
            warn_of_biased_sampling(old, self._notices)
            mean_score = old.rollout.scores.sum(1).mean().item()
            self._publisher.consider(self._steps, mean_score)
            kl_coef, rate = self.kl_ctl.value, self._backend.bare_optimizer.param_groups[0]["lr"]
            with timed("compute_rewards"):
                scaled = self._estimator.scores(old.rollout)
                old, rewards = stages.rewards(old, scaled, kl_coef)
            with timed("compute_advantages"):
                old, advantages, returns = stages.advantages(old, rewards)
                importance = self._estimator.importance(old)
            experience = Experience(old, scaled.sum(1), importance * advantages, returns, kl_coef)
            self._memory.note_training()
            with timed("optimize_step"):
                warming_up = self._steps < self.config.critic_warmup_steps
                updates = self._updater.run(
                    experience, stages.passes, self._after_update, warming_up=warming_up
                )
        with timed("calc_stats"):
            stats = step_statistics(experience, importance, updates, rate)
        self._finish_step(stats["objective/kl"], mean_score, len(old.rollout.rows))
        return stats | timed.statistics()

    def _checked_rollout(self, given: StepInputs) -> Rollout | None:
        """This process's rows, if it has any to train on."""
        config, comm = self.config, self._comm
        config.check()
        assembly.require_unchanged(config, self._scorer, self.model, self.ref_model)
        if given.group_ids is not None and not config.compares_in_groups:
            self._notices.warn("groups", "group_ids has an effect only under grpo and rloo.")
        recall = partial(self._memory.recall, temperature=config.temperature)
        batch = self._checker.batch(given, recall, comm.rank, self.current_device)
        outlines = comm.exchange("step", batch.outline)
        check_outlines(config, outlines, batch.outline)
        everyones = [score for outline in outlines for score in outline.scores]
        self._tracking.note_scores(batch.outline.scores, everyones)
        return batch.rollout

    def _assessed(self, rollout: Rollout | None, stages: Stages) -> Assessment:
        """Each process assesses its own rows, and all get those of all."""
        scorer, backend, own = self._scorer, self._backend, None
        heads = [part for part in backend.learner.modules() if isinstance(part, ValueHead)]
        models = [reader.model for reader in scorer.readers]
        with (
            self._runtime.autocast(),
            backend.reading(models, whole=[nn.ModuleList([*heads, *scorer.heads])]),
        ):
            if rollout is not None:
                work = partial(stages.assess, rollout)
                own = work() if backend.shards_weights else scorer.within_memory(work)
        return joined(own, self._comm, self.current_device)

    def _after_update(self) -> bool:
        """Called after each optimizer update. False ends the step there."""
        return True

    def _finish_step(self, kl: float, mean_score: float, rows: int) -> None:
        self.kl_ctl.update(kl, rows)
        self._advance_schedule(mean_score)
        self._steps += 1
        if self._steps == self.config.critic_warmup_steps:
            self._backend.end_warm_up()
        results = {"PPO steps": self._steps, "Mean reward": mean_score, "KL from the reference": kl}
        self.model.training_notes.results = {name: round(x, 4) for name, x in results.items()}
        if self.config.optimize_device_cache or self.config.optimize_cuda_cache:
            release_device_memory()

    def _advance_schedule(self, mean_score: float) -> None:
        scheduler = self.lr_scheduler
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(mean_score if scheduler.mode == "max" else -mean_score)
        elif scheduler is not None:
            scheduler.step()

    def log_stats(
        self,
        stats: Statistics,
        batch: Mapping[str, Any],
        rewards: Any,
        columns_to_log: Sequence[str] = ("query", "response"),
    ) -> None:
        """Send the statistics, the rewards' and a table of `batch`'s texts to `config.log_with`."""
        self._tracking.log(stats, batch, rewards, columns_to_log)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Save the policy, its value head, the tokenizer and a card, as the model's method does."""
        self.model.save_pretrained(save_directory, **options)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload what `save_pretrained` writes, as the model's method does."""
        return self.model.push_to_hub(repo_id, **options)

    def create_model_card(
        self, path: str | os.PathLike[str], model_name: str | None = None
    ) -> None:
        """Write README.md into the folder `path`."""
        model, title = self.model, model_name or Path(path).resolve().name
        text = card_text(model.pretrained_model, model.training_notes, title, os.fspath(path))
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, CARD_FILE).write_text(text, encoding="utf-8")

    def save_checkpoint(self, directory: str | os.PathLike[str], extra: Any = None) -> None:
        """Save all that training needs to go on exactly. Call it between steps, on every process.

        Args:
            extra: Your own loop's state, of plain values and tensors. Loading gives it back.
        """
        self._comm.require_all("save_checkpoint", "Each process has a state of its own")
        state.capture(self, extra).write(Path(directory), self._comm)

    def load_checkpoint(self, directory: str | os.PathLike[str]) -> Any:
        """Restore a trainer that is built like the one that saved. Gives back `extra`."""
        with self._comm.sharing_failures(may_block_others=False):
            checkpoint = Checkpoint.read(Path(directory), self._comm)
            state.check_fit(self, checkpoint)
        self._comm.exchange("load_checkpoint", None)
        return state.restore(self, checkpoint)
