"""YAML as people type it, and texts that come back unchanged."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from h3core import ConfigError, load_config
from h3core.config.text import read_yaml, to_yaml

BASE = {"pretrained_model_name_or_path": "mini", "output_dir": "out"}
TRAINER = {"trainer_name": "audio_video", "dataset_name": "clips"}
TRICKY = [
    "\\???",
    "???",
    "\ue3a7{",
    "${a",
    "1e3",
    "no",
    "~",
    "=",
    "<<",
    "2024-01-01",
    "\x85",
    "\r\n",
    "\ufeff",
    " #",
    ": ",
]
PROMPTS = st.lists(st.sampled_from(TRICKY) | st.text(st.characters(codec="utf-8", exclude_characters="\0"))).map(
    "".join
)


@given(PROMPTS)
@example("\\???")
@example("a long line " * 20 + " \x1a")
def test_any_prompt_comes_back_from_the_written_config(tmp_path_factory, prompt):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(to_yaml({"prompts": [prompt, {"prompt": prompt}]}), encoding="utf-8")
    assert read_yaml(path) == {"prompts": [prompt, {"prompt": prompt}]}


def test_json_is_read_as_it_was_meant(tmp_path):
    (tmp_path / "run.yaml").write_text(json.dumps({"prompt": "\U0001f98a", "rate": 1e-05}))
    assert read_yaml(tmp_path / "run.yaml") == {"prompt": "\U0001f98a", "rate": 1e-05}


ALIASES = "[&a0 [x, x], " + ", ".join(f"&a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 25)) + "]"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 150 + "]" * 150, "nested more than 32"),
        ("0x_", "is not a valid int"),
        ("!!int abc", "is not a valid int"),
        ("9" * 5000, "is not a valid int"),
        ("9" * 400, "over 38 digits"),
        (ALIASES, "over 200,000 values"),
        ("&a [*a]", "32 levels"),
        ("1, seed: 2", "duplicate key seed"),
        ("!!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_value_gives_a_message(tmp_path, value, message):
    (tmp_path / "run.yaml").write_text(json.dumps(BASE | {"trainers": [TRAINER]})[:-1] + f', "seed": {value}}}')
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output_dir=caf\udce9", "output_dir.*not valid UTF-8 text"),
        ("trainers.0.validation_prompts.0=caf\udce9", "not valid UTF-8 text"),
        ("seed=" + "[" * 5000, "seed: expected a whole number"),
        ("lora.rank=1000000", "at most 8192"),
        ("wandb.group=a", "unless report_to has wandb"),
    ],
    ids=range(5),
)
def test_an_override_that_cannot_work_gives_a_message(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(BASE | {"trainers": [TRAINER | {"validation_prompts": []}]}, [override])


def test_turns_are_checked_without_walking_through_every_step():
    turns = [TRAINER | {"training_step_interval": 2, "training_step_offset": offset} for offset in (0, 1)]
    assert load_config(BASE | {"trainers": turns, "max_train_steps": 10**12})
    with pytest.raises(ConfigError, match="at step 2000001"):
        load_config(BASE | {"trainers": turns, "max_train_steps": 10**12}, ["trainers.1.max_train_steps=1000000"])
