"""A settings file that could only be misread, or would fill the memory, is refused."""

import pytest

from ppotune.errors import InputError
from ppotune.run.settings_file import read_settings


def doubling(first, form, levels):
    lines = [f"  a{n}: &a{n} {form.format(n=n - 1)}" for n in range(1, levels)]
    return "\n".join(["tracker_kwargs:", f"  a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling("[x]", "[*a{n}, *a{n}]", 40), "aliases repeat"),
        (doubling("{x: 1}", "{{<<: [*a{n}, *a{n}]}}", 16), "aliases repeat"),
        (doubling("[x]", "[*a{n}]", 60), "nested more than"),
        ("reward: &a [*a]", "line 1: values are nested"),
        ("reward: " + "[" * 1000 + "]" * 1000, "nested more than"),
        ("seed: 1\nexp_name: 2024-13-45", "line 2: 2024-13-45 is no valid timestamp"),
        ("lora: !!bool maybe", "line 1: maybe is no valid bool"),
        ("gamma: " + "9" * 400, "line 1: 9+ is no plain number"),
        ("steps: 0100", "line 1: 0100 is no plain number"),
        ("steps: 1:30", "line 1: 1:30 is no plain number"),
        ('model: "\\U99999999"', "Mend the YAML"),
        ("batch_size: 2\nbatch-size: 4", "batch_size stands twice"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_refusal_names_the_file_and_the_cause(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=f"run.yaml.*{message}"):
        read_settings(tmp_path / "run.yaml")


def test_ordinary_aliases_and_numbers_are_read(tmp_path):
    text = "seed: 007\ntracker_kwargs: &a {x: 0.010}\nproject_kwargs: {<<: *a, y: '1:30'}"
    (tmp_path / "run.yaml").write_text(text)
    values = read_settings(tmp_path / "run.yaml")
    assert (values["seed"], values["project_kwargs"]) == (7, {"x": 0.01, "y": "1:30"})
