"""These tests run on an NVIDIA card where there is one, and on stand-ins for CUDA elsewhere."""

from contextlib import ExitStack
from importlib.util import find_spec

import cuda_emulation
import pytest
import torch

from ppotune.devices import Hardware

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def stand_in():
    """Call it to make the CPU pass for a card. It gives that card's `cuda_emulation.Cuda`."""
    if torch.accelerator.is_available():
        pytest.skip("It needs the models on the CPU.")
    with ExitStack() as contexts:
        yield lambda *card, **options: contexts.enter_context(
            cuda_emulation.emulated(*card, **options)
        )


@pytest.fixture
def card(request, monkeypatch):
    """Call it with a compute capability. A real card of a later generation takes the same route."""
    if not torch.cuda.is_available():
        return request.getfixturevalue("stand_in")
    real = Hardware.of

    def pass_for(capability, **_):
        if torch.cuda.get_device_capability() < capability:
            pytest.skip(f"It needs compute capability {capability}.")
        if capability < cuda_emulation.A100:
            monkeypatch.setattr(
                Hardware, "of", lambda d: min(real(d), real(d)._replace(capability=capability))
            )

    return pass_for
