import math
from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import tyro
from transformers import HfArgumentParser

from ppotune import PPOConfig, PPOTrainer, PPOWarning


@pytest.mark.parametrize(
    ("batch_size", "accumulation", "mini_batch_size"),
    [(1, 1, 1), (16, 1, 16), (256, 1, 128), (200, 1, 100), (32, 4, 8), (131, 1, 1)],
)
def test_the_default_minibatch_fits_the_batch(batch_size, accumulation, mini_batch_size):
    config = PPOConfig(batch_size=batch_size, gradient_accumulation_steps=accumulation)
    assert config.mini_batch_size == mini_batch_size
    assert config.backward_batch_size == mini_batch_size * accumulation


@pytest.mark.parametrize(
    "settings",
    [
        {"cliprange": -1},
        {"gamma": 5},
        {"lam": -0.1},
        {"target": 0},
        {"ppo_epochs": 0},
        {"horizon": 10},
        {"learning_rate": float("nan")},
        {"learning_rate": "1e-5"},
        {"batch_size": 2.5},
        {"mini_batch_size": 48},
        {"gradient_accumulation_steps": 3},
        {"kl_penalty": "k"},
        {"use_score_norm": True},
        {"early_stopping": "no"},
        {"policy_loss": "dpo"},
        {"forward_batch_size": 2, "mini_batch_size": 4},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        PPOConfig(**settings)


def test_a_setting_changed_later_is_checked_by_the_trainer():
    config = PPOConfig()
    config.cliprange = -1
    with pytest.raises(ValueError, match="cliprange"):
        PPOTrainer(config, tiny.policy())


def test_a_name_that_is_no_fast_path_gets_a_warning():
    with pytest.warns(PPOWarning, match="names warp, which is no fast path"):
        tiny.trainer(disabled_fast_paths=["warp"])


def test_values_as_scripts_compute_them_are_taken():
    config = PPOConfig(batch_size=np.int64(8), steps=1e4, cliprange=math.inf, early_stopping=1)
    assert config.engine_config().update.target_kl == 1

    @dataclass
    class Extended(PPOConfig):
        own: str = None
        learning_rate: float | None = None

    assert Extended(batch_size=4).own is None


def test_old_names_and_derived_values():
    config = PPOConfig(batch_size=6, forward_batch_size=2, optimize_cuda_cache=True, steps=20)
    assert (config.mini_batch_size, config.optimize_device_cache) == (2, True)
    assert (config.total_ppo_epochs, config.global_batch_size) == (4, 6)
    assert PPOConfig(**config.to_dict()) == config


@pytest.mark.parametrize(
    "parse",
    [
        lambda flags: HfArgumentParser(PPOConfig).parse_args_into_dataclasses(flags)[0],
        lambda flags: tyro.cli(PPOConfig, args=flags),
    ],
)
def test_argument_parsers_read_it(parse):
    flags = [
        "--batch_size",
        "8",
        "--use_score_scaling",
        "--score_clip",
        "0.5",
        "--log_with",
        "wandb",
    ]
    expected = PPOConfig(batch_size=8, use_score_scaling=True, score_clip=0.5, log_with="wandb")
    assert parse(flags) == expected
