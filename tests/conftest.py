import gc
import os
import shutil
import tempfile

import torch

# Libraries read these when they are imported.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["TRACKIO_DIR"] = tempfile.mkdtemp()
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"

import hub_server
import pytest
import tiny
from accelerate.state import AcceleratorState
from huggingface_hub import constants, hf_api
from transformers.utils import hub as transformers_hub

from ppotune import set_seed

# Tiny models gain nothing from threads, and the tests run in parallel.
torch.set_num_threads(1)


def pytest_collection_finish():
    """Imports leave half a million lasting objects, which full collections would walk through."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    shutil.rmtree(os.environ["TRACKIO_DIR"], ignore_errors=True)


@pytest.fixture(autouse=True)
def fresh_state():
    set_seed(0)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def retries_at_once(monkeypatch):
    monkeypatch.setattr("ppotune.user_code.retries._SECONDS_BEFORE_RETRIES", (0,))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.saved(tiny.language_model("llama"), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    return tiny.saved(tiny.classifier(), tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, which the real client is pointed at."""
    with hub_server.serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_TOKEN", hub_server.TOKEN)
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(hf_api.api, "endpoint", server.address)
        monkeypatch.setattr(transformers_hub.hf_api(), "endpoint", server.address)
        yield server


@pytest.fixture
def without_charts(monkeypatch):
    """Drawing takes longer than a tiny run does."""
    monkeypatch.setattr("ppotune.run.report.page.CHARTS", {})


@pytest.fixture
def at_a_tiny_scale(monkeypatch):
    """Fast paths that wait for large work are made to take small work too."""
    monkeypatch.setattr("ppotune.forward.cpu._SMALLEST_WEIGHT", 1)
    monkeypatch.setattr("ppotune.forward.cpu._ROWS_LEFT_TO_MKL", 1)
    monkeypatch.setattr("ppotune.forward.cpu._LARGEST_TEMPORARY", 1000)
    monkeypatch.setattr("ppotune.forward.cpu.MOST_PACKED_WEIGHTS", 6000)
    monkeypatch.setattr("ppotune.forward.cpu._PASSES_THAT_PAY_FOR_A_COPY", 2)
    monkeypatch.setattr("ppotune.forward.attention._PADDING_PAIRS", 0)
    monkeypatch.setattr("ppotune.forward.head._LOGITS_PER_CPU_BLOCK", 7 * tiny.VOCABULARY)
