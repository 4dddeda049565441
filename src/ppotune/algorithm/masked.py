"""Moments over the selected entries of a tensor.

Masks select rather than multiply, so a NaN in an unselected entry does no harm.
"""

import torch
from torch import Tensor

EPSILON = 1e-8


def masked_sum(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    return torch.where(mask.bool(), values, 0).sum(axis)


def masked_mean(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    """The mean of the selected entries, over one axis or all."""
    return masked_sum(values, mask, axis) / mask.bool().expand_as(values).sum(axis)


def masked_var(values: Tensor, mask: Tensor, unbiased: bool = True) -> Tensor:
    """The variance of the selected entries, or 0 if there is only one."""
    squares = masked_sum((values - masked_mean(values, mask)).square(), mask)
    return squares / (mask.bool().expand_as(values).sum() - int(unbiased)).clamp(min=1)


def masked_whiten(values: Tensor, mask: Tensor, shift_mean: bool = True) -> Tensor:
    """Give the selected entries unit variance, and mean 0 unless `shift_mean` is off."""
    mean = masked_mean(values, mask)
    whitened = (values - mean) * torch.rsqrt(masked_var(values, mask) + EPSILON)
    return whitened if shift_mean else whitened + mean


def masked_rescale(values: Tensor, mask: Tensor) -> Tensor:
    """Give the selected entries a mean square of 1. Unlike whitening, this keeps every sign."""
    return values * torch.rsqrt(masked_mean(values.square(), mask) + EPSILON)


def variance(values: Tensor) -> Tensor:
    """The unbiased variance of all entries, or 0 if there is only one."""
    return masked_var(values, torch.ones_like(values, dtype=torch.bool))
