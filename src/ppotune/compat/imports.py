"""Import hooks that give `trl` and `trlx` ppotune's classes. The rest of TRL stays its own."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ppotune import config
from ppotune.errors import warn


@dataclass(kw_only=True)
class PPOConfig(config.PPOConfig):
    """The settings of a `PPOTrainer`, with TRL 0.11.4's name for the default data set."""

    query_dataset: str | None = "stanfordnlp/imdb"
    """Not used by ppotune: scripts read it to load their data set."""


def _from(module: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), module)


_MODELS = _from(
    "ppotune",
    "AutoModelForCausalLMWithValueHead AutoModelForSeq2SeqLMWithValueHead PreTrainedModelWrapper "
    "SUPPORTED_ARCHITECTURES create_reference_model",
) | _from("ppotune.models.value_head", "ValueHead")
_TRAINER = _from("ppotune", "PPOTrainer set_seed") | _from(__name__, "PPOConfig")
_GRPO = _from("ppotune", "GRPOConfig GRPOTrainer RLOOConfig RLOOTrainer")
_TRAINER_UTILS = _from("ppotune.algorithm.kl", "AdaptiveKLController FixedKLController")
_LENGTH_SAMPLER = _from("ppotune.core", "LengthSampler")
_CORE = _LENGTH_SAMPLER | _from(
    "ppotune.core",
    "PPODecorators clip_by_value convert_to_scalar entropy_from_logits flatten_dict "
    "logprobs_from_logits masked_mean masked_var masked_whiten respond_to_batch set_seed "
    "stack_dicts stats_to_np whiten",
)
_CORE |= _from("ppotune.compat.removed", "top_k_top_p_filtering")
_PACKAGES = "peft wandb bitsandbytes rich diffusers unsloth sklearn pil liger_kernel"
_AVAILABLE = _from(__name__, " ".join(f"is_{n}_available" for n in f"{_PACKAGES} xpu npu".split()))
_ENVIRONMENT = _from("ppotune.compat.text_environment", "TextEnvironment TextHistory")
_TRLX_CONFIGS = _from(
    "ppotune.compat.trlx",
    "TRLConfig TrainConfig ModelConfig TokenizerConfig OptimizerConfig SchedulerConfig",
)
_TRLX_METHOD = _from("ppotune.compat.trlx", "PPOConfig")
_TRLX_TRAIN = _from("ppotune.compat.trlx", "train")

_MODULES: dict[str, dict[str, str]] = {
    "trl": _MODELS | _TRAINER | _GRPO | _AVAILABLE | _ENVIRONMENT,
    "trl.core": _CORE,
    "trl.environment": _ENVIRONMENT,
    "trl.environment.base_environment": _ENVIRONMENT,
    "trl.import_utils": _AVAILABLE,
    "trl.models": _MODELS,
    "trl.models.modeling_base": _MODELS,
    "trl.models.modeling_value_head": _MODELS,
    "trl.trainer": _TRAINER | _GRPO | _TRAINER_UTILS | _LENGTH_SAMPLER,
    "trl.trainer.config": _TRAINER,
    "trl.trainer.grpo_config": _GRPO,
    "trl.trainer.grpo_trainer": _GRPO,
    "trl.trainer.rloo_config": _GRPO,
    "trl.trainer.rloo_trainer": _GRPO,
    "trl.trainer.ppo_trainer": _TRAINER | _TRAINER_UTILS | _CORE | _MODELS,
    "trl.trainer.utils": _TRAINER_UTILS,
    "trlx": _TRLX_TRAIN,
    "trlx.trlx": _TRLX_TRAIN,
    "trlx.data": {},
    "trlx.data.configs": _TRLX_CONFIGS,
    "trlx.data.default_configs": _TRLX_CONFIGS
    | _TRLX_METHOD
    | _from("ppotune.compat.trlx", "default_ppo_config"),
    "trlx.models": {},
    "trlx.models.modeling_ppo": _TRLX_METHOD,
}
_SHARED = {
    *("trl", "trl.import_utils", "trl.models", "trl.trainer", "trl.trainer.utils"),
    *(name for name, offered in _MODULES.items() if offered is _GRPO),
}
"""Modules that today's TRL has too. Ours are laid over what those hold."""
_VERSIONS = {"trl": "0.11.4", "trlx": "0.7.0"}
_ELSEWHERE = {
    "trl": "Install a TRL that has it (pip install trl), which ppotune then passes on.",
    "trlx": "It lives in trlX itself. Today's TRL has offline methods such as SFT.",
}


def __getattr__(name: str) -> Any:
    if name not in _AVAILABLE:
        raise AttributeError(name)
    return partial(_is_available, name.removeprefix("is_").removesuffix("_available"))


def _is_available(thing: str) -> bool:
    if thing in ("xpu", "npu"):
        backend = getattr(import_module("torch"), thing, None)
        return backend is not None and bool(backend.is_available())
    return find_spec("PIL" if thing == "pil" else thing) is not None


def _not_offered(name: str) -> str:
    return f"ppotune does not stand in for {name}. {_ELSEWHERE[name.partition('.')[0]]}"


def _attribute(module: str, name: str) -> Any:
    if name in _MODULES[module]:
        return getattr(import_module(_MODULES[module][name]), name)
    if f"{module}.{name}" in _MODULES:
        return import_module(f"{module}.{name}")
    # If the installed module loads its names lazily, Python asks its class next.
    raise AttributeError(_not_offered(f"{module}.{name}"))


def _lay_over(name: str, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    # TRL 0.11 itself may be installed, and parts of it no longer import.
    with suppress(ImportError):
        execute(module)
    # A lazy module has put another object in its own place.
    names, ours = vars(sys.modules[name]), _MODULES[name]
    for each in ours.keys() - _AVAILABLE.keys():
        names.pop(each, None)
    public = names.get("__all__", [each for each in names if not each.startswith("_")])
    names.update(__getattr__=partial(_attribute, name), __all__=[*dict.fromkeys([*public, *ours])])
    if name in _VERSIONS and not hasattr(sys.modules[name], "__version__"):
        names["__version__"] = _VERSIONS[name]


class _Redirect(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        library = fullname.partition(".")[0]
        if library not in _VERSIONS:
            return None
        may_be_installed = fullname in _SHARED or (library == "trl" and fullname not in _MODULES)
        spec = self._installed(fullname, path) if may_be_installed else None
        if fullname not in _MODULES:
            if spec is None:
                raise ImportError(_not_offered(fullname), name=fullname)
            return spec
        if spec is None or spec.origin is None:
            # Mark it as a package, so that `from trl import Missing` also gets the error above.
            return ModuleSpec(fullname, self, is_package=True)
        loader: Any = spec.loader
        loader.exec_module = partial(_lay_over, fullname, loader.exec_module)
        return spec

    def _installed(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)

    def exec_module(self, module: ModuleType) -> None:
        _lay_over(module.__name__, lambda _: None, module)


@dataclass
class _Watch(MetaPathFinder):
    name: str
    action: Callable[[ModuleType], None]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname == self.name else None
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        self.action(module)


@cache
def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Run `action` once the module is imported. Importing it now would read env vars too early."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watch(name, action))


def redirect() -> None:
    if any(isinstance(finder, _Redirect) for finder in sys.meta_path):
        return
    if loaded := [name for name in sys.modules if name.partition(".")[0] in _VERSIONS]:
        warn(f"{min(loaded)} was imported before ppotune.compat.install(). Import it again.")
    for name in loaded:
        del sys.modules[name]
    sys.meta_path.insert(0, _Redirect())
