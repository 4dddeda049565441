"""`PPOTrainer`: the engine, for a loop that the caller owns and writes in tensors."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.compat.trl_methods import TRLMethods, WrappedScheduler
from ppotune.config import PPOConfig
from ppotune.core import PPODecorators
from ppotune.errors import InputError, warn
from ppotune.launch import build_engine, start_runtime
from ppotune.models.card import card_text
from ppotune.models.manifest import CARD_FILE
from ppotune.models.model_utils import decoder_start, fingerprint
from ppotune.sampling.params import SamplingParams
from ppotune.tracking.reporter import Reporter, tracker_names
from ppotune.training import inputs
from ppotune.training.generation_cache import GenerationCache
from ppotune.training.loader import Collator, Loader
from ppotune.training.sampler import note_stops
from ppotune.types import Metrics, Tokens, Trajectory
from ppotune.validation import Count, check_value

_FEWEST_ROWS_WITH_STATES = 64


class PPOTrainer(TRLMethods):
    """PPO for a loop that the caller owns: `generate`, score the responses, `step`.

    Args:
        model: The policy, with a value head. If that would be unused, a plain model works too.
        ref_model: What KL is measured against. By default, the policy as it is now, and
            nothing under `use_reference=False`.
        tokenizer: Gives the default stop token, and is saved with the model.
        dataset: Rows for `dataloader`, which shuffles them and drops a last partial batch.
        optimizer: By default Adam, at `config.learning_rate`.
        data_collator: Makes a batch from a list of rows. By default each column becomes a list.
        num_shared_layers: Freeze the embeddings and this many blocks. They then run once a step.
        lr_scheduler: Advances once a step.
        training_data_collator: Pads the rows of a step, which then runs without the fast paths.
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
        training_data_collator: Collator | None = None,
        *,
        value_model: nn.Module | None = None,
    ) -> None:
        self._refuse_retired_methods()
        if not isinstance(config, PPOConfig):
            raise InputError(f"config is a {type(config).__name__}. Give a PPOConfig.")
        self._engine = engine = build_engine(
            config,
            start_runtime(config, tracker_names(config)),
            model,
            ref_model=ref_model,
            value_model=value_model,
            optimizer=optimizer,
            scheduler=lr_scheduler,
            num_shared_layers=num_shared_layers,
        )
        self._reporter = Reporter(config, engine, tokenizer)
        self.config, self.model, self.tokenizer = config, engine.model, tokenizer
        self.ref_model = engine.backend.learner.reference
        self.value_model = engine.backend.learner.critic
        self.optimizer = engine.backend.optimizer
        self.lr_scheduler: Any = None if lr_scheduler is None else WrappedScheduler(lr_scheduler)
        self.kl_ctl, self.accelerator = engine.kl_controller, engine.accelerator
        self.current_device, self.is_distributed = engine.device, engine.comm.world_size > 1
        self.is_peft_model = engine.model.is_peft_model
        self.is_encoder_decoder = engine.model.is_encoder_decoder
        self.dataset, self.data_collator = dataset, training_data_collator
        self.dataloader: Any = None
        if dataset is not None:
            self.dataloader = Loader(
                dataset, data_collator, config.batch_size, config.seed, engine.device, engine.comm
            )
        self._checker = inputs.InputChecker(engine.models, tokenizer)
        self._generated = GenerationCache(max(2 * config.batch_size, _FEWEST_ROWS_WITH_STATES))
        self._fingerprint: list[Any] | None = None
        PPODecorators.optimize_device_cache = config.optimize_device_cache

    @property
    def fast_paths(self) -> list[str]:
        """The names of the optimisations that are on for the policy."""
        return [path.value for path in self._engine.fast_paths]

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
            batch_size: The most queries to decode at once. By default 512 on a GPU, else 64.
            return_prompt: Begin each output with its query. `step` wants responses without it.
            generate_ref_response: Give a pair: the policy's outputs, then the reference's.
            **generation_kwargs: Options of transformers' `generate`. With `do_sample=True`, the
                whole distribution is sampled unless these narrow it.
        """
        sampler, given = self._engine.sampler, generation_kwargs | {"batch_size": batch_size}
        with sampler.sharing_failures():
            self._follow_attributes()
            is_padded = not given.pop("remove_padding", True)
            multiple = given.pop("pad_to_multiple_of", None)
            check_value("pad_to_multiple_of", multiple, Count | None)
            queries, masks = query_tensor, given.pop("attention_mask", None)
            if is_single := inputs.is_single_row(queries):
                queries, masks = [queries], None if masks is None else [masks]
            prompts = self._checker.queries(queries, "query_tensor", masks)
            params = self._checker.sampling_params(given, self.config.temperature)
            requests = self._checker.requests(prompts, params, length_sampler)
        self._notice_edited_weights()
        drawn = [sampler.sample(requests, params)]
        if generate_ref_response:
            requests = [request.copy(params.n) for request in requests]
            drawn.append(sampler.sample(requests, params, from_reference=True))
        self._generated.remember(drawn[0])
        if params.do_sample or not self.model.training_notes.stop_ids:
            # Greedy responses are seldom the ones that train.
            note_stops(self.model, params)

        outputs: list[Any] = [self._tensors(each, return_prompt) for each in drawn]
        if is_single or is_padded:
            pad = self._pad_id(given, params)
            grids = [_padded(rows, pad, multiple if is_padded else None) for rows in outputs]
            outputs = [grid if is_single else list(grid) for grid in grids]
        return tuple(outputs) if generate_ref_response else outputs[0]

    def step(
        self,
        queries: Any,
        responses: Any,
        scores: Any,
        response_masks: Any = None,
        *,
        group_ids: Any = None,
        sampling_logprobs: Any = None,
    ) -> Metrics:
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
        engine = self._engine
        with engine.comm.sharing_failures(may_block_others=False):
            self._follow_attributes()
            if group_ids is not None and not self.config.compares_in_groups:
                engine.notices.warn("groups", "group_ids has an effect only under grpo and rloo.")
            stages = self._overridden_stages(engine)
            self._notice_edited_weights()
            rows = self._checker.trajectories(queries, responses, response_masks)
            numbers = inputs.checked_scores(scores, "scores", len(rows))
            groups = inputs.checked_groups(group_ids, rows, engine.comm.rank)
            rows = self._as_sampled(rows, inputs.checked_logprobs(sampling_logprobs, rows))
        with engine.step(rows, numbers, groups, stages) as step:
            self._reporter.on_batch(step)
            step.run()
        if isinstance(scheduler := engine.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            scheduler.step(step.mean_score * (1 if scheduler.mode == "max" else -1))
        elif scheduler is not None:
            scheduler.step()
        self._generated.note_training()
        if left_out := [row for row, each in enumerate(rows) if not any(each.trained)]:
            warn(f"Rows {left_out} are left out, since their responses are empty or wholly masked.")
        return step.metrics

    def log_stats(
        self,
        stats: Metrics,
        batch: Mapping[str, Any],
        rewards: Any,
        columns_to_log: Sequence[str] = ("query", "response"),
    ) -> None:
        """Send the statistics, the rewards' and a table of `batch`'s texts to `config.log_with`."""
        self._reporter.log(stats, batch, rewards, columns_to_log)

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
        self._follow_attributes()
        shared = self._reporter.state_dict()
        if hasattr(self.dataloader, "state_dict"):
            shared["loader"] = self.dataloader.state_dict()
        self._engine.save_checkpoint(directory, shared, extra)

    def load_checkpoint(self, directory: str | os.PathLike[str]) -> Any:
        """Restore a trainer that is built like the one that saved. Gives back `extra`."""
        self._follow_attributes()
        shared, extra = self._engine.load_checkpoint(directory)
        self._reporter.load_state_dict(shared)
        if "loader" in shared and hasattr(self.dataloader, "load_state_dict"):
            self.dataloader.load_state_dict(shared["loader"])
        return extra

    def _follow_attributes(self) -> None:
        """Pass on to the engine any change to `config`, `kl_ctl` or `lr_scheduler`."""
        self.config.check()
        self._engine.reconfigure(self.config.engine_config())
        self._engine.kl_controller = self.kl_ctl
        is_wrapped = isinstance(self.lr_scheduler, WrappedScheduler)
        self._engine.scheduler = self.lr_scheduler.scheduler if is_wrapped else self.lr_scheduler

    def _notice_edited_weights(self) -> None:
        """Invalidate cached results if the caller has changed the model since the last call."""
        if not self._engine.backend.shards_weights:
            before, self._fingerprint = self._fingerprint, fingerprint(self.model, Tensor.detach)
            if before != self._fingerprint:
                self._engine.models.version += 1

    def _recall(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[Trajectory]:
        return self._generated.recall(pairs, self.config.temperature, self._engine.models.version)

    def _as_sampled(self, rows: list[Trajectory], given: list[Tensor | None]) -> list[Trajectory]:
        """Add what is known of each row's sampling. One with `given` log-probs is another's."""
        temperature = self.config.temperature
        known = self._recall([(each.prompt, each.response) for each in rows])
        return [
            replace(own, loss_mask=row.loss_mask)
            if logprobs is None
            else replace(row, logprobs=logprobs, temperature=temperature or own.temperature)
            for row, own, logprobs in zip(rows, known, given, strict=True)
        ]

    def _tensors(self, trajectories: list[Trajectory], return_prompt: bool) -> list[Tensor]:
        start = decoder_start(self.model.pretrained_model)
        rows = [
            ((start,) if start is not None else each.prompt if return_prompt else ())
            + each.response
            for each in trajectories
        ]
        # One copy to the device. The clones keep each row from holding the storage of all.
        joined = torch.tensor([token for row in rows for token in row], device=self.current_device)
        return [row.clone() for row in joined.split([len(row) for row in rows])]

    def _pad_id(self, given: dict[str, Any], params: SamplingParams) -> int:
        choices = (given.get("pad_token_id"), getattr(self.tokenizer, "pad_token_id", None))
        return next(int(token) for token in (*choices, *params.stop_ids, 0) if token is not None)


def _padded(rows: list[Tensor], pad_id: int, multiple: int | None) -> Tensor:
    grid = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad_id)
    return nn.functional.pad(grid, (0, -grid.shape[1] % (multiple or 1)), value=pad_id)
