"""Loads a trainer's model, and builds the components of its runs."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from ppotune.compat.grpo import translation
from ppotune.compat.grpo.objectives import Objective
from ppotune.compat.grpo.rewards import build_reward
from ppotune.data.chat_checks import check_chats
from ppotune.data.prompt_set import PromptSet
from ppotune.envs.environments import Environments
from ppotune.errors import warn
from ppotune.run.components import RunComponents
from ppotune.run.images import processor_for, with_processor
from ppotune.run.policy import load_policy, load_tokenizer
from ppotune.run.settings import RunSettings
from ppotune.run.setup import check_episodes
from ppotune.run.stop_tokens import stop_at_end_of_turn


class Setup:
    """Its methods read the trainer's attributes anew, since a script may replace them."""

    def __init__(
        self,
        trainer: Any,
        model: Any,
        given: Any,
        environments: Environments | None,
        quantization_config: Any,
        peft_config: Any,
    ) -> None:
        """`given` is the script's tokenizer or processor, if any."""
        self._trainer, self._environments = trainer, environments
        args, by_name = trainer.args, isinstance(model, str | os.PathLike)
        options = translation.loading_options(args, quantization_config)
        if not by_name and (args.model_init_kwargs or quantization_config):
            warn("model_init_kwargs and quantization_config have no effect on a loaded model.")
        options = options if by_name else {}
        hub = {name: options[name] for name in ("revision", "token") if name in options}
        self.tokenizer = own = load_tokenizer(given, model, args.trust_remote_code, **hub)
        if given is None:
            own.padding_side = "left"
        own.pad_token = own.pad_token or own.eos_token
        # As in TRL, a tower that reads images trains unless the script keeps it out.
        self._loading = RunSettings(train_vision=translation.has_images(trainer.train_dataset))
        self.policy = load_policy(model, self._loading, peft_config, **options)
        self.policy.training_notes.tokenizer = own
        self.policy.training_notes.has_value_head = False
        trusting = RunSettings(trust_remote_code=args.trust_remote_code)

        @cache
        def processor() -> Any:
            loaded = processor_for(trusting, self.policy.pretrained_model, given, model, **hub)
            loaded.tokenizer = own
            return loaded

        self._processor, self.processing_class = processor, given
        if given is None:
            self.processing_class = processor() if self._loading.train_vision else own

    def replace_model(self, model: Any) -> None:
        notes, self.policy = self.policy.training_notes, load_policy(model, self._loading, None)
        self.policy.training_notes = notes

    def training_prompts(self) -> tuple[PromptSet, int] | None:
        """The prompts and the updates in an epoch, or None if there is nothing to train on."""
        args, dataset = self._trainer.args, self._trainer.train_dataset
        batches, environments = translation.Batches(args), self._environments
        if dataset is None and environments and environments.has_instances and args.max_steps > 0:
            dataset = [
                {"prompt": [{"role": "user", "content": ""}]}
            ] * batches.prompts_in_generation
        if dataset is None:
            return None
        reader = translation.row_reader(args, environments)
        prompts = self._checked(translation.training_prompts(dataset, args, reader))
        return prompts, batches.updates_in_epoch(dataset, prompts)

    def evaluation_sets(self, given: Any) -> dict[str, PromptSet]:
        """Each data set, by what its metrics' prefix ends with."""
        named = (
            {f"_{k}": x for k, x in given.items()} if isinstance(given, Mapping) else {"": given}
        )
        reader = translation.row_reader(self._trainer.args, self._environments)
        return {
            name: self._checked(PromptSet.load_for_evaluation(dataset, reader))
            for name, dataset in named.items()
            if dataset is not None
        }

    def components(self, objective: Objective, prompts: PromptSet, updates: int) -> RunComponents:
        """All but the optimizer and the listeners."""
        args, environments = objective.args, self._environments
        settings = translation.run_settings(
            objective, self.policy.pretrained_model, updates, has_episodes=bool(environments)
        )
        parts = RunComponents(
            settings=settings,
            policy=self.policy,
            tokenizer=self.tokenizer,
            prompts=prompts,
            eval_prompts=None,
            reward=build_reward(self._trainer, settings, prompts.columns, environments),
            metric_fn=None,
            environments=environments,
            is_chat=prompts.holds_messages,
            counts_updates=True,
            max_response_tokens=args.max_completion_length,
            masks_unscored=False,
            saves_final_model=False,
            writes_checkpoints=not args.save_only_model or args.load_best_model_at_end,
        )
        stop_at_end_of_turn(parts)
        return self.with_images(parts)

    def with_images(self, parts: RunComponents) -> RunComponents:
        """Add the processor if the prompts need it. It is loaded only once."""
        if parts.image_tokenizer or not (parts.eval_prompts or parts.prompts).rows_with_images:
            return parts
        return with_processor(parts, self._processor(), None)

    def _checked(self, prompts: PromptSet) -> PromptSet:
        check_chats(prompts, None, lambda: self.tokenizer)
        if self._environments:
            check_episodes(self._environments, [prompts], lambda: self.tokenizer)
        return prompts
