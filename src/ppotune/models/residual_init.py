"""LoRA initialisations that take the first adapter out of the base, and cannot be repeated.

Such an adapter fits only the very base that it changed. The sum of it and of minus the first
adapter is a plain LoRA of twice the rank on the original base, and that is what is saved.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor

from ppotune.models.manifest import ADAPTER_CONFIG
from ppotune.models.model_utils import LanguageModel

_UNREPEATABLE = ("pissa_niter", "corda", "astra", "lora_ga")


def changes_base(config: Any) -> bool:
    """Whether the initialisation does that at all. Loading an adapter repeats it, if it can."""
    init = str(getattr(config, "init_lora_weights", "")).lower()
    return init.startswith(("pissa", "olora", "loftq", *_UNREPEATABLE))


def unrepeatable_init(config: Any) -> str | None:
    init = str(getattr(config, "init_lora_weights", ""))
    return init if init.startswith(_UNREPEATABLE) else None


def first_factors(model: LanguageModel) -> dict[str, Tensor]:
    """Call it on a new adapter. Empty if its initialisation needs no conversion."""
    if not unrepeatable_init(model.active_peft_config):
        return {}
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    endings = ("lora_A.weight", "lora_B.weight", "lora_embedding_A", "lora_embedding_B")
    return {name: w.to("cpu", copy=True) for name, w in weights.items() if name.endswith(endings)}


def convert_saved_adapter(folder: Path, first: dict[str, Tensor]) -> None:
    file = folder / "adapter_model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for name, start in first.items():
        is_down = name.removesuffix(".weight").endswith("A")
        start = start.to(weights[name].dtype)
        weights[name] = torch.cat([weights[name], start if is_down else -start], int(not is_down))
    save_file(weights, file, metadata={"format": "pt"})
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    # The adapter's scale, alpha over the rank or over its root, must stay the same.
    growth = math.sqrt(2) if config.get("use_rslora") else 2
    config |= {
        "init_lora_weights": True,
        "astra_config": None,
        "corda_config": None,
        "lora_ga_config": None,
        "r": 2 * config["r"],
        "rank_pattern": {name: 2 * r for name, r in (config["rank_pattern"] or {}).items()},
        "lora_alpha": growth * config["lora_alpha"],
        "alpha_pattern": {name: growth * x for name, x in (config["alpha_pattern"] or {}).items()},
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
