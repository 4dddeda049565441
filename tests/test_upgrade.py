"""Stopped runs whose settings an earlier version stored in another way."""

import shutil
from pathlib import Path

import pytest
import runs
import yaml

from ppotune import InputError

STORED = Path(__file__).parent / "formats" / "69893de"
pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("without_charts"),
]


@pytest.fixture
def resume(tmp_path):
    """Resumes the stored run, as if its settings had also held `stored`."""

    def resumed(stored, **given):
        file = (
            shutil.copytree(STORED / "run", tmp_path / "run", dirs_exist_ok=True) / "settings.yaml"
        )
        saved = yaml.safe_load(file.read_text()) | stored
        file.write_text(yaml.safe_dump(saved))
        given |= {"iterations": 3, "learning_rate": saved["learning_rate"], "resume": True}
        return runs.train(STORED / "base", file.parent, **given)

    return resumed


def test_fast_paths_that_are_gone_are_dropped_without_a_warning(resume):
    assert len(resume({"disabled_fast_paths": ["tiled_attention", "packed_prefill"]}).metrics) == 3


def test_options_that_were_cut_as_secrets_may_be_given_again(resume):
    stored = {"generation_kwargs": {"top_k": 60}}
    with pytest.raises(InputError, match="has generation_kwargs="):
        resume(stored, generation_kwargs={"top_k": 61})
    assert len(resume(stored, generation_kwargs={"top_k": 60, "pad_token_id": 0}).metrics) == 3
