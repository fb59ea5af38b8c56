"""A LoRA's alpha and strength, and metadata that other tools write."""

import json

import pytest
import torch
from safetensors.torch import save_file

from h3core import CheckpointError
from h3core.cli import main
from h3core.weights.lora_dialects import read_lora
from h3core.weights.pretrained import MINI_FOLDER
from h3core.weights.source import open_source
from tests.support import assemble
from tests.weights.support import changes

LAYER = "transformer_blocks.0.ff.net.0.proj"
DOWN, UP = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((16, 192), (768, 16)))


@pytest.fixture
def write(tmp_path):
    def write(metadata=None, down=DOWN, up=UP, **more):
        tensors = {f"{LAYER}.lora_A.default.weight": down, f"{LAYER}.lora_B.default.weight": up}
        save_file(
            tensors | {f"{LAYER}.{key}": value for key, value in more.items()}, tmp_path / "in.safetensors", metadata
        )
        return tmp_path / "in.safetensors"

    return write


def test_convert_takes_an_alpha_and_a_strength_for_each_lora(write, tmp_path, capsys):
    file, out = str(write()), tmp_path / "out.safetensors"
    assert main(["convert", file, str(tmp_path / "plain.safetensors"), "--to", "comfyui"]) == 0
    assert "states no alpha" in capsys.readouterr().err
    assert main(["convert", file, str(out), "--to", "comfyui", "--lora-alpha", "2", "--lora-scale", "-0.5"]) == 0
    torch.testing.assert_close(changes(out)[LAYER], UP @ DOWN * -0.5 * 2 / 16)
    assert "states no alpha" not in capsys.readouterr().err

    base, merged = MINI_FOLDER / "transformer", tmp_path / "merged"
    loras = ["--merge", file, "--lora-alpha", "4", "--merge", file, "--lora-scale", "0.5"]
    assert main(["convert", str(base), str(merged), "--to", "diffusers", *loras]) == 0
    before, after = (open_source(folder).weight(f"{LAYER}.weight").float() for folder in (base, merged))
    torch.testing.assert_close(after - before, UP @ DOWN * 0.75, atol=0.05, rtol=0.01)


def test_a_config_takes_them_too(write, make_config):
    config = make_config(
        pretrained_model_name_or_path="mini",
        lora={"path": write(), "rank": 16, "path_alpha": 8, "path_scale": 0.5},
        frozen_adapters=[{"path": write(), "use": "both", "alpha": 1, "scale": 2}],
    )
    layer = assemble(config, encode=False).transformer.get_submodule(LAYER)
    for name, scale in (("default", 0.25), ("frozen:0", 0.125)):
        torch.testing.assert_close(layer.get_delta_weight(name), UP @ DOWN * scale)


def test_rows_that_are_gate_first_are_turned(write):
    config = {"transformer.lora_alpha": 16, "transformer.swiglu_gate_first": True}
    change = changes(write({"lora_adapter_metadata": json.dumps(config)}))[LAYER]
    torch.testing.assert_close(change, torch.cat([UP[384:], UP[:384]]) @ DOWN)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"lora_adapter_metadata": "[1]"}}, "not a JSON object"),
        ({"metadata": {"h3core": "null"}}, "not a JSON object"),
        ({"metadata": {"lora_adapter_metadata": '{"lora_alpha": null}'}}, "must be a finite number"),
        ({"metadata": {"lora_adapter_metadata": '{"lora_alpha": 1, "alpha_pattern": {"(": 1}}'}}, "alpha_pattern"),
        ({"metadata": {"alpha": "nan"}}, "must be a finite number"),
        ({"alpha": torch.tensor(torch.nan)}, "must be a finite number"),
        ({"alpha": torch.ones(2)}, "must be a finite number"),
        ({"down": torch.ones(0, 192), "up": torch.ones(768, 0)}, "rank 0"),
    ],
)
def test_malformed_files(write, options, message):
    with pytest.raises(CheckpointError, match=rf"in\.safetensors.*{message}"):
        read_lora(write(**options))
