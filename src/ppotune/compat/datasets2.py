"""Restores support for bare data set names, such as "imdb", which the Hub's client now refuses."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

_REPOSITORIES = (
    "abisee/cnn_dailymail",
    "allenai/c4",
    "cardiffnlp/tweet_eval",
    "cornell-movie-review-data/rotten_tomatoes",
    "dair-ai/emotion",
    "EdinburghNLP/xsum",
    "fancyzhx/ag_news",
    "fancyzhx/amazon_polarity",
    "fancyzhx/yelp_polarity",
    "google-research-datasets/go_emotions",
    "google-research-datasets/mbpp",
    "nyu-mll/glue",
    "openai/gsm8k",
    "openai/openai_humaneval",
    "rajpurkar/squad",
    "rajpurkar/squad_v2",
    "Salesforce/wikitext",
    "stanfordnlp/imdb",
    "stanfordnlp/sst2",
    "truthfulqa/truthful_qa",
    "Yelp/yelp_review_full",
)
_BY_BARE_NAME = {name.partition("/")[2]: name for name in _REPOSITORIES}


def mend(datasets: ModuleType) -> None:
    for name in ("load_dataset", "load_dataset_builder"):
        # A script's own module may be called datasets too.
        if getattr(getattr(datasets, name, None), "__module__", None) == "datasets.load":
            setattr(datasets, name, _taking_bare_names(getattr(datasets, name)))


def _taking_bare_names(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def load(path: Any, *args: Any, **options: Any) -> Any:
        if path in _BY_BARE_NAME and not Path(path).is_dir():
            path = _BY_BARE_NAME[path]
        return original(path, *args, **options)

    return load
