"""Functions that are named by their file or their module."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from ppotune.errors import InputError
from ppotune.user_code.loading import load_function, names_function

pytestmark = pytest.mark.usefixtures("in_tmp_path")
CODE = """
calls = []
def count(x):
    calls.append(x)
    return len(calls)
def twice(x):
    return 2 * x
"""


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_is_loaded_once_until_it_is_edited():
    Path("tally.py").write_text(CODE)
    assert [load_function(name)(0) for name in ("tally.py:count", "tally:count") * 2] == [
        1,
        2,
        3,
        4,
    ]
    Path("tally.py").write_text(CODE.replace("2 *", "3 *"))
    assert load_function("tally.py:twice")(1) == 3


def test_a_spawned_process_imports_a_file_of_any_name():
    files = ["doubling.py", "other/math.py", "my-reward.v2.py", "other/doubling.py"]
    Path("other").mkdir()
    for factor, file in enumerate(files):
        Path(file).write_text(CODE.replace("2 *", f"{factor} *"))
    functions = [load_function(f"{file}:twice") for file in files]
    assert hasattr(sys.modules["math"], "sqrt")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert [pool.submit(function, 1).result() for function in functions] == [0, 1, 2, 3]


def test_a_module_in_the_working_directory():
    Path("graders").mkdir()
    Path("graders/sums.py").write_text(CODE)
    assert load_function("graders.sums:twice")(2) == 4
    for reference, message in [
        ("graders.sums:thrice", "has no function thrice. It has: count, twice"),
        ("graders.absent:twice", "No module named 'graders.absent'"),
        ("absent.py:twice", "no file absent.py"),
        ("graders.sums", "names no function"),
    ]:
        with pytest.raises(InputError, match=message):
            load_function(reference)


def test_a_classifiers_name_is_no_function():
    Path("judge:v2").mkdir()
    assert not any(map(names_function, ["judge:v2", "owner/judge", "judge", "owner/judge:v2"]))
