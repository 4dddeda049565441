"""The methods that TRL let subclasses of `PPOTrainer` call and override.

Their tensors are in TRL's layout: each row is its query and response joined and padded, entry t
belongs to the prediction of token t + 1, and a mask marks the tokens that train.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.algorithm.advantages import on_last_token, token_rewards
from ppotune.algorithm.estimators import AdvantageInputs, estimate
from ppotune.algorithm.losses import LossInputs, compute_losses, token_weights
from ppotune.compat.trl_stages import OverriddenStages, penalties
from ppotune.config import PPOConfig
from ppotune.core import entropy_from_logits, logprobs_from_logits
from ppotune.errors import InputError
from ppotune.forward.packing import pad_rows
from ppotune.models.model_utils import decoder_start, evaluating, forward_arguments, input_device
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model
from ppotune.training.engine import Engine
from ppotune.training.loader import Collator
from ppotune.training.metrics import HIDDEN, loss_sums, variances
from ppotune.training.stages import Stages
from ppotune.types import Metrics, Tokens, Trajectory

_OVERRIDABLE = (
    "prepare_model_inputs",
    "batched_forward_pass",
    "compute_rewards",
    "compute_advantages",
    "loss",
)
_RETIRED = {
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


class WrappedScheduler:
    """Mimics TRL's scheduler wrapper, since scripts use `trainer.lr_scheduler.scheduler`."""

    def __init__(self, scheduler: Any) -> None:
        vars(self)["scheduler"] = scheduler

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("scheduler"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.scheduler, name, value)


class TRLMethods:
    """The base of `PPOTrainer`, which sets these attributes."""

    config: PPOConfig
    model: PreTrainedModelWrapper
    value_model: nn.Module | None
    tokenizer: Any
    data_collator: Collator | None
    kl_ctl: Any
    is_peft_model: bool
    is_encoder_decoder: bool

    def _recall(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[Trajectory]:
        raise NotImplementedError

    def _refuse_retired_methods(self) -> None:
        for name, remedy in _RETIRED.items():
            if hasattr(self, name):
                raise InputError(
                    f"{type(self).__name__} overrides {name}, which ppotune never calls. Instead, "
                    f"{remedy}. These can be overridden: {', '.join(_OVERRIDABLE)}."
                )

    def _overridden_stages(self, engine: Engine) -> Stages | None:
        """Stages for any overridden methods. Checked every step: scripts patch built trainers."""
        self._refuse_retired_methods()
        bound = {name: getattr(getattr(self, name), "__func__", None) for name in _OVERRIDABLE}
        overridden = {name for name in bound if bound[name] is not vars(TRLMethods)[name]}
        if not overridden and self.data_collator is None:
            return None
        if self.value_model is not None:
            raise InputError(
                "TRL's overridable methods read values from the policy's own head, so they cannot "
                "work with value_model or num_value_layers. Drop one of the two."
            )
        if self.config.compares_in_groups and "compute_advantages" in overridden:
            raise InputError(
                f'compute_advantages sees no groups, so it cannot stand in for "'
                f'{self.config.estimator_name}". Use advantage_estimator="reinforce++" or '
                '"gae" with it.'
            )
        if engine.models.router_coef:
            engine.notices.warn(
                "balancing",
                "TRL's overridable methods do not read the routers, so the balancing loss is left "
                "out. Set router_aux_loss_coef=0, or do without the override or the collator.",
            )
        return OverriddenStages(engine.config, engine.models, engine.comm, self, overridden)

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
        """Return log-probs, logits if asked for, values and the mask, from a plain forward pass."""
        prefix = "decoder_" if self.is_encoder_decoder else ""
        ids, attended = model_inputs[f"{prefix}input_ids"], model_inputs[f"{prefix}attention_mask"]
        skipped = int(self.is_encoder_decoder)
        pairs = [
            (tuple(q.tolist()), tuple(r.tolist()[skipped:]))
            for q, r in zip(queries, responses, strict=True)
        ]
        temperatures = torch.tensor([each.temperature for each in self._recall(pairs)])

        parts = []
        with evaluating(model):
            for rows in torch.arange(len(ids)).split(self.config.mini_batch_size or len(ids)):
                inputs = {key: value[rows] for key, value in model_inputs.items()}
                logits, values = _plain_forward(model, inputs)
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
        """Return rewards, their KL term and the KL. `"full"` needs full-vocabulary log-probs."""
        mask, beta = (
            masks.bool(),
            0.0 if self.config.engine_config().kl.in_loss else self.kl_ctl.value,
        )
        kl = penalties(self.config.kl_penalty, logprobs, ref_logprobs)
        paid = on_last_token(torch.tensor([float(score) for score in scores]).to(kl), mask)
        return token_rewards(paid, kl, mask, beta), -beta * kl, kl

    def compute_advantages(
        self, values: Tensor, rewards: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Masked values, normalised advantages, and returns."""
        config, groups = self.config.engine_config(), torch.zeros_like(mask[:, 0]).long()
        inputs = AdvantageInputs(rewards, mask.bool(), values, groups)
        advantages, returns = estimate(inputs, config.advantages, has_critic=bool(config.critic))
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
    ) -> tuple[Tensor, Tensor, Metrics]:
        """The policy loss, the value loss times `vf_coef`, and statistics named without "ppo/"."""
        config, trained = self.config.engine_config(), mask.bool()
        entropy = entropy_from_logits(
            (logits if config.loss.entropy_coef else logits.detach())[trained]
        )
        weights = token_weights(trained, config.loss)
        fixed = (old_logprobs, old_logprobs, values, advantages, returns, mask.float(), weights)
        now = logprobs[trained], entropy, vpreds[trained]
        inputs = LossInputs(*now, *(grid[trained] for grid in fixed), trained.nonzero()[:, 0])  # type: ignore[call-arg]
        losses = compute_losses(inputs, config, kl_coef=0.0)
        sums = loss_sums(inputs, losses, config, len(entropy))
        sums |= variances(config, returns.detach(), values.detach(), trained)
        stats = {
            k.removeprefix("ppo/"): v for k, v in sums.items() if k not in (*HIDDEN, "ppo/loss/kl")
        }
        policy = (inputs.weights * (losses.policy.loss - config.loss.entropy_coef * entropy)).sum()
        if config.critic is None or losses.value is None:
            return policy, torch.zeros_like(policy), stats
        return policy, config.critic.loss_coef * (inputs.weights * losses.value.loss).sum(), stats


def _plain_forward(model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Logits and values, whichever side the padding is on. A plain model's values are zero."""
    inner = language_model(model)
    if decoder_start(inner) is None and "position_ids" in forward_arguments(inner):
        inputs = {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)} | inputs
    output = model(**inputs, use_cache=False)
    if isinstance(model, PreTrainedModelWrapper):
        return output[0], output[2]
    return output.logits.float(), torch.zeros_like(output.logits[..., 0], dtype=torch.float32)
