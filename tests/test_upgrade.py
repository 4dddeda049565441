"""Stopped runs whose settings an earlier version stored in another way."""

import shutil
from pathlib import Path

import pytest
import runs
import yaml

from ppotune import InputError, upgrade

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


def test_only_options_that_were_cut_as_secrets_may_be_added(resume):
    with pytest.raises(InputError, match="has generation_kwargs="):
        resume({}, generation_kwargs={"top_k": 2})
    saved = {"chat_template_kwargs": {"style": "short"}}
    whole = saved["chat_template_kwargs"] | {"think_token": "w5", "hint": "sort(xs, key=len)"}
    for options, changed in [(whole, []), (whole | {"style": "long"}, ["chat_template_kwargs"])]:
        now = {"chat_template_kwargs": options}
        assert upgrade.changed_settings([*now], saved, now, {"format_version": 1}) == changed
