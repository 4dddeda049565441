"""Restores the transformers 4 behaviour that old scripts rely on when they call it directly."""

import sys
from functools import cache, wraps
from typing import Any

import transformers
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from ppotune.compat import removed
from ppotune.models.options import translate_legacy_options
from ppotune.models.placement import mark_if_placed


@cache
def mend() -> None:
    loaders = (
        _BaseAutoModelClass,
        transformers.PreTrainedModel,
        transformers.AutoConfig,
        transformers.AutoTokenizer,
        transformers.PreTrainedTokenizerBase,
    )
    for loader in loaders:
        _accept_old_loading_options(loader)
    _accept_old_pipeline_options()
    _restore_return_all_scores(transformers.TextClassificationPipeline)
    removed.restore()


def _accept_old_loading_options(loader: Any) -> None:
    original = loader.from_pretrained.__func__

    @wraps(original)
    def from_pretrained(cls: Any, /, *args: Any, **options: Any) -> Any:
        loaded = original(cls, *args, **translate_legacy_options(options))
        if isinstance(loaded, transformers.PreTrainedModel):
            mark_if_placed(loaded, options)
        return loaded

    loader.from_pretrained = classmethod(from_pretrained)


def _accept_old_pipeline_options() -> None:
    original = transformers.pipeline

    @wraps(original)
    def pipeline(*args: Any, **options: Any) -> Any:
        if (token := options.pop("use_auth_token", None)) is not None:
            options.setdefault("token", token)
        return original(*args, **options)

    for module in ("transformers", "transformers.pipelines"):
        vars(sys.modules[module])["pipeline"] = pipeline


def _restore_return_all_scores(pipeline: Any) -> None:
    original = pipeline._sanitize_parameters  # noqa: SLF001

    @wraps(original)
    def sanitize(self: Any, return_all_scores: bool | None = None, **options: Any) -> Any:
        before, during, after = original(self, **options)
        if return_all_scores is not None and "top_k" not in options:
            # The legacy form keeps the labels' order, where top_k=None sorts by score.
            after |= {"top_k": None if return_all_scores else 1, "_legacy": True}
        return before, during, after

    pipeline._sanitize_parameters = sanitize  # noqa: SLF001
