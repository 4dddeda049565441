"""The load-balancing loss of a mixture of experts (Fedus et al., 2022).

It is a product of two means over tokens, so the losses of a batch's parts do not add up to the
batch's loss. It is computed per row, so that it does not depend on how rows are packed or split.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ppotune.devices import to_device
from ppotune.engine_config import LossConfig
from ppotune.errors import InputError, warn
from ppotune.forward.packing import MicroBatch
from ppotune.forward.runner import ForwardOutput, ModelRunner
from ppotune.models.model_utils import LanguageModel, text_config, without_peft


def router_coef(config: LossConfig, model: LanguageModel) -> float:
    own = text_config(model)
    if config.router_coef is not None:
        return config.router_coef
    is_asked = _has_routers(model) and own.output_router_logits
    return getattr(own, "router_aux_loss_coef", 0.0) if is_asked else 0.0


def check_routers(config: LossConfig, model: LanguageModel) -> None:
    if _has_routers(model):
        return
    fault = f"{type(without_peft(model)).__name__} has no routers of experts that ppotune can read"
    if config.router_coef:
        raise InputError(f"router_aux_loss_coef is set, but {fault}. Leave it out.")
    is_asked = getattr(text_config(model), "output_router_logits", False)
    if is_asked and config.router_coef is None:
        warn(f"{fault}, so it has no balancing loss. Set router_aux_loss_coef=0 to accept that.")


def _has_routers(model: LanguageModel) -> bool:
    own = text_config(model)
    return hasattr(own, "output_router_logits") and bool(getattr(own, "num_experts_per_tok", 0))


def forward_with_imbalance(runner: ModelRunner, batch: MicroBatch) -> tuple[ForwardOutput, Tensor]:
    """A forward pass, and each row's balancing loss over all blocks, without its last token."""
    layout, logits = runner.layout(batch), list[Tensor]()
    decoder = without_peft(runner.model).get_decoder()
    with decoder.register_forward_hook(lambda *call: logits.extend(call[-1].router_logits)):
        output = runner.run(replace(layout, inputs=layout.inputs | {"output_router_logits": True}))

    grid, device = layout.placements[-1], output.states.device
    (sequences, width), top_k = grid.shape, text_config(runner.model).num_experts_per_tok
    # Prompt tuning puts virtual tokens in front.
    by_block = (
        each.to(device).reshape(sequences, -1, each.shape[-1])[:, -width:] for each in logits
    )
    routing = torch.stack([_routing(each.flatten(0, 1), top_k) for each in by_block]).mean(0)

    lengths = np.array([each.length - 1 for each in batch.trajectories])
    slots = np.concatenate([own[:n] for own, n in zip(grid.indices, lengths, strict=True)])
    by_row = routing[to_device(slots, device)].split(lengths.tolist())
    probabilities, shares = torch.stack([tokens.mean(0) for tokens in by_row]).unbind(1)
    return output, shares.shape[1] * (probabilities * shares).sum(1)


def _routing(logits: Tensor, top_k: int) -> Tensor:
    """(tokens, 2, experts): each expert's probability, and whether it is among the chosen."""
    probabilities = logits.float().softmax(1)
    chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(top_k).indices, 1.0)
    return torch.stack([probabilities, chosen], 1)
