"""Three steps give the weights and statistics that TRL 0.11.4 gave."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from ppotune import AutoModelForCausalLMWithValueHead

RECORDED = Path(__file__).parents[1] / "recorded"
CASES = json.loads((RECORDED / "trl_steps.json").read_text())


@pytest.mark.filterwarnings("ignore:KL is negative")
@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_three_steps(name, fast_paths):
    case, weights = CASES[name], load_file(RECORDED / "trl_weights.safetensors")
    config = AutoConfig.for_model(case["architecture"], **case["model"])
    model = AutoModelForCausalLMWithValueHead(AutoModelForCausalLM.from_config(config))
    for key, parameter in model.named_parameters():
        parameter.data.copy_(weights[f"{name}/start/{key}"])
    start = tiny.weights(model)
    ppo = tiny.trainer(model, sgd=case["rate"], fast_paths=fast_paths, **case["settings"])

    for step in case["steps"]:
        stats = ppo.step(step["queries"], step["responses"], step["scores"])
        assert len(step["stats"]) >= 27
        ours = {key: stats[key] for key in step["stats"]}
        assert ours == pytest.approx(step["stats"], rel=1e-3, abs=1e-5)

    end = torch.cat([weights[f"{name}/end/{key}"].flatten() for key, _ in model.named_parameters()])
    assert tiny.relative_error(tiny.weights(model) - start, end - start) < 1e-3
