"""The public `PPOTrainer`: the engine's, plus the methods that TRL let subclasses override.

Their tensors are in TRL's layout: each row is its query and response joined and padded, entry t
belongs to the prediction of token t + 1, and a mask marks the tokens that train.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.algorithm.advantages import paid_at_end, token_rewards
from ppotune.algorithm.losses import token_weights
from ppotune.compat import hooked_stages
from ppotune.config import PPOConfig
from ppotune.core import PPODecorators, entropy_from_logits, logprobs_from_logits
from ppotune.errors import InputError
from ppotune.forward.packing import pad_rows
from ppotune.forward.scorer import TokenScores
from ppotune.models.anatomy import evaluating, input_device
from ppotune.training import trainer
from ppotune.training.loader import Collator
from ppotune.training.metrics import Statistics
from ppotune.training.terms import Targets, Terms

_HOOKS = (
    "prepare_model_inputs",
    "batched_forward_pass",
    "compute_rewards",
    "compute_advantages",
    "loss",
)
_RETIRED_HOOKS = {
    "train_minibatch": "override loss",
    "record_step_stats": "override step, and add to what it returns",
    "gather_stats": "override step, and change what it returns",
    "prepare_dataloader": "set trainer.dataloader",
    "_kl_penalty": "override compute_rewards",
    "_early_stop": "set early_stopping and target_kl",
    "_generate_batched": "override generate",
    "_step_safety_checker": "override step",
    "_save_pretrained": "override save_pretrained",
    "_remove_unused_columns": "drop it, since every column is kept",
    "_set_signature_columns_if_needed": "drop it, since every column is kept",
    "_filter_kwargs": "drop it",
    "_show_tokens": "drop it",
}


class PPOTrainer(trainer.PPOTrainer):
    __doc__ = trainer.PPOTrainer.__doc__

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
        self._refuse_retired_hooks()
        self.data_collator = training_data_collator
        others = (tokenizer, dataset, optimizer, data_collator, num_shared_layers, lr_scheduler)
        super().__init__(config, model, ref_model, *others, value_model=value_model)
        PPODecorators.optimize_device_cache = config.optimize_device_cache

    def _refuse_retired_hooks(self) -> None:
        for name, remedy in _RETIRED_HOOKS.items():
            if hasattr(self, name):
                raise InputError(
                    f"{type(self).__name__} overrides {name}, which ppotune never calls. Instead, "
                    f"{remedy}. These can be overridden: {', '.join(_HOOKS)}."
                )

    def _stages(self) -> trainer.Stages:
        # Asked at every step, since scripts also assign methods to a trainer that is built.
        self._refuse_retired_hooks()
        bound = {name: getattr(getattr(self, name), "__func__", None) for name in _HOOKS}
        overridden = {name for name in _HOOKS if bound[name] is not vars(PPOTrainer)[name]}
        if not overridden and self.data_collator is None:
            return super()._stages()
        if self.value_model is not None:
            raise InputError(
                "TRL's overridable methods read values from the policy's own head, so they cannot "
                "work with value_model or num_value_layers. Drop one of the two."
            )
        if self.config.compares_in_groups and "compute_advantages" in overridden:
            raise InputError(
                f'compute_advantages sees no groups, so it cannot stand in for "'
                f'{self.config.advantage_estimator}". Use advantage_estimator="reinforce++" or '
                '"gae" with it.'
            )
        return hooked_stages.through_methods_of(self, overridden)

    def optional_peft_ctx(self) -> AbstractContextManager[Any]:
        """A context in which a PEFT policy's adapter is off."""
        return (
            self.model.pretrained_model.disable_adapter() if self.is_peft_model else nullcontext()
        )

    def prepare_model_inputs(
        self, queries: Sequence[Tensor], responses: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """The padded batch that `batched_forward_pass` reads."""
        if not self.is_encoder_decoder:
            pairs = zip(queries, responses, strict=True)
            return self._collated([torch.cat([query, response]) for query, response in pairs])
        decoder = self._collated(responses)
        return self._collated(queries) | {f"decoder_{key}": ids for key, ids in decoder.items()}

    def _collated(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        device = input_device(self.model.pretrained_model)
        if self.data_collator is not None:
            features = [
                {"input_ids": r.cpu(), "attention_mask": torch.ones_like(r).cpu()} for r in rows
            ]
            batch = self.data_collator(features)
            return {key: ids.to(device) for key, ids in batch.items() if key != "labels"}
        ids, mask, _ = pad_rows([tuple(row.tolist()) for row in rows], device)
        pad = getattr(self.tokenizer, "pad_token_id", None) or 0
        return {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask}

    def batched_forward_pass(
        self,
        model: nn.Module,
        queries: Sequence[Tensor],
        responses: Sequence[Tensor],
        model_inputs: dict[str, Tensor],
        return_logits: bool = False,
        response_masks: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Log-probs, logits if asked for, values and the mask, by the model's plain forward."""
        prefix = "decoder_" if self.is_encoder_decoder else ""
        ids, attended = model_inputs[f"{prefix}input_ids"], model_inputs[f"{prefix}attention_mask"]
        skipped = int(self.is_encoder_decoder)
        pairs = [
            (tuple(q.tolist()), tuple(r.tolist()[skipped:]))
            for q, r in zip(queries, responses, strict=True)
        ]
        temperatures = torch.tensor(self._memory.temperatures(pairs, self.config.temperature))

        parts = []
        with evaluating(model):
            for rows in torch.arange(len(ids)).split(self.config.mini_batch_size or len(ids)):
                inputs = {key: value[rows] for key, value in model_inputs.items()}
                logits, values = hooked_stages.plain_forward(model, inputs)
                logits = logits[:, :-1] / temperatures[rows, None, None].to(logits.device)
                logprobs = logprobs_from_logits(logits, ids[rows, 1:].to(logits.device))
                parts.append(
                    (logprobs, logits if return_logits else logits[..., :0], values[:, :-1])
                )
        logprobs, logits, values = map(torch.cat, zip(*parts, strict=True))

        mask = torch.zeros_like(ids)
        for row, (_, response) in enumerate(pairs):
            slots = attended[row].nonzero().squeeze(1)
            flags = 1 if response_masks is None else response_masks[row][skipped:].to(mask)
            mask[row, slots[len(slots) - len(response) :]] = flags
        return logprobs, logits if return_logits else None, values, mask[:, 1:]

    def compute_rewards(
        self, scores: Any, logprobs: Tensor, ref_logprobs: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Rewards, their KL part, and the penalties. `"full"` takes whole distributions."""
        mask, beta = masks.bool(), 0.0 if self.config.penalises_in_loss else self.kl_ctl.value
        penalties = hooked_stages.penalties(self.config.kl_penalty, logprobs, ref_logprobs)
        paid = paid_at_end(torch.tensor([float(score) for score in scores]).to(penalties), mask)
        return token_rewards(paid, penalties, mask, beta), -beta * penalties, penalties

    def compute_advantages(
        self, values: Tensor, rewards: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Masked values, normalised advantages, and returns."""
        advantages, returns = self._estimator.across_the_batch(values, rewards, mask.bool())
        return values * mask, advantages.detach(), returns

    def loss(
        self,
        old_logprobs: Tensor,
        values: Tensor,
        logits: Tensor,
        vpreds: Tensor,
        logprobs: Tensor,
        mask: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> tuple[Tensor, Tensor, Statistics]:
        """The policy loss, the value loss times `vf_coef`, and statistics named without "ppo/"."""
        config, trained = self.config, mask.bool()
        entropy = entropy_from_logits((logits if config.entropy_coef else logits.detach())[trained])
        weights = token_weights(trained, by_sequence=config.loss_averaging == "sequence")
        grids = (weights, old_logprobs, old_logprobs, values, advantages, returns)
        now = TokenScores(logprobs[trained], entropy, vpreds[trained])
        terms = Terms.of(config, 0.0, now, Targets(*(grid[trained] for grid in grids)))
        figures = {k.removeprefix("ppo/"): v.detach() for k, v in terms.figures(config).items()}
        figures.pop("loss/kl", None)
        policy = terms.weighted(terms.policy_loss - config.entropy_coef * entropy)
        if not config.has_critic:
            return policy, torch.zeros_like(policy), figures
        return policy, config.vf_coef * terms.weighted(terms.value_loss), figures
