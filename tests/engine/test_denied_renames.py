"""On Windows, a virus scanner that is reading a new file denies its rename. That must cost no checkpoint."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from h3core import CheckpointError, files, train

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture
def deny(monkeypatch):
    """`deny(rule)` refuses each rename for whose target the rule is true."""
    replace = os.replace
    monkeypatch.setattr(files, "RENAME_WAITS", [0] * len(files.RENAME_WAITS))

    def deny(rule):
        def guarded(source, target):
            if rule(Path(target)):
                raise PermissionError(13, "Access is denied", str(source))
            replace(source, target)

        monkeypatch.setattr(os, "replace", guarded)

    return deny


def is_checkpoint(target):
    return "checkpoints" in target.parts[-3:]  # its folder, or any file in that


def checkpoints_in(result):
    return sorted(path.name for path in (result.output_dir / "checkpoints").iterdir())


@pytest.mark.parametrize("lora", [{"rank": 4}, None])
def test_every_rename_of_a_run_is_tried_again(make_config, deny, tmp_path, caplog, lora):
    tries = []

    def twice_in_three(target):
        return target.is_relative_to(tmp_path) and bool(tries.append(target) or len(tries) % 3)

    deny(twice_in_three)
    result = train(make_config(lora=lora))
    assert (result.status, checkpoints_in(result)) == ("completed", ["step-2"])
    assert tries.count(result.checkpoint) == 3
    assert "cannot be" not in caplog.text


def test_a_checkpoint_that_never_gets_its_name_is_kept_and_resumed_from(make_config, deny, tmp_path, caplog):
    caplog.set_level("INFO")
    config = make_config(max_train_steps=4, checkpointing_steps=1, checkpoints_total_limit=1)
    undisturbed = train(config | {"output_dir": tmp_path / "undisturbed"})

    deny(is_checkpoint)
    for stop in (2, 3):  # the second run starts while it is still denied
        stopped = train(config, callback=lambda progress, stop=stop: progress.step == stop and progress.save_and_stop())
        assert checkpoints_in(stopped) == [stopped.checkpoint.name] != [f"step-{stop}"]
    assert "It is complete, and the run can resume from it" in caplog.text

    deny(lambda _: False)
    result = train(config)
    assert f"Resuming from {result.output_dir / 'checkpoints' / 'step-3'}" in caplog.text
    assert checkpoints_in(result) == ["step-4"]
    torch.testing.assert_close(*(load_file(r.loras["default"]) for r in (result, undisturbed)), rtol=0, atol=0)


def test_a_lora_that_never_gets_its_name_ends_the_run_with_the_cause_and_a_checkpoint(make_config, deny, tmp_path):
    deny(lambda target: target.name == "lora_comfyui.safetensors")
    with pytest.raises(CheckpointError, match="such as a virus scanner"):
        train(make_config())
    assert (tmp_path / "run/checkpoints/step-2/state.json").is_file()
