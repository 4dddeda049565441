"""The one module that knows accelerate: devices, precision and the optimizer's step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch import Tensor, nn

from ppotune.config import PPOConfig
from ppotune.errors import InputError
from ppotune.models.wrappers import language_model


class Runtime:
    def __init__(self, config: PPOConfig, trackers: list[Any]) -> None:
        try:
            project = ProjectConfiguration(**config.project_kwargs)
            options = {"log_with": trackers or None, "project_config": project}
            self.accelerator = Accelerator(**options | config.accelerator_kwargs)
        except (TypeError, ValueError) as refusal:
            raise InputError(
                f"accelerate refused log_with, project_kwargs or accelerator_kwargs: {refusal}"
            ) from refusal
        if self.accelerator.num_processes > 1:
            raise InputError("ppotune trains on one process. Start the script with plain python.")
        # The updater accumulates by itself, so accelerate must not divide the loss again.
        self.accelerator.gradient_accumulation_steps = 1

    @property
    def device(self) -> torch.device:
        device: torch.device = self.accelerator.device
        return device

    def place(self, model: nn.Module) -> None:
        """Move a model to the device, unless its loading has placed it."""
        inner = language_model(model)
        if not (getattr(inner, "hf_device_map", None) or getattr(inner, "is_quantized", False)):
            model.to(self.device)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with self.accelerator.autocast():
            yield

    def prepare(self, optimizer: Any) -> Any:
        return self.accelerator.prepare(optimizer)

    def backward(self, loss: Tensor) -> None:
        with torch.autocast(loss.device.type, enabled=False):
            self.accelerator.backward(loss)

    def step(self, optimizer: Any, max_norm: float | None) -> bool:
        """Apply the gradients if they are finite, and say whether they were."""
        self.accelerator.unscale_gradients(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        is_finite = bool(norm.isfinite())
        if is_finite and max_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        if is_finite:
            optimizer.step()
        elif self.accelerator.scaler is not None:
            self.accelerator.scaler.update()
        return is_finite
