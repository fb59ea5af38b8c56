"""No model that h3core loads may fetch code from the hub, whatever its own config says."""

import json
import shutil

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from h3core import ConfigError
from h3core.data.conditions import Prompt
from h3core.data.encoders.text import TextEncoder
from h3core.weights import side_models
from h3core.weights.pretrained import MINI_FOLDER, Pretrained

KERNEL = "kernels-community/flash-attn2"


@pytest.fixture
def fetched(monkeypatch):
    """What transformers was about to fetch."""
    asked = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: asked.append(name))
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", lambda *_, **__: asked.append("layers"), False)
    return asked


def change_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    for part in (config, config["text_config"]):
        part.update(change)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def describer(tmp_path):
    for name in ("text_encoder", "processor"):
        shutil.copytree(MINI_FOLDER / name, tmp_path / "model", dirs_exist_ok=True)
    return tmp_path / "model"


@pytest.mark.parametrize("change", [{}, {"attn_implementation": KERNEL}, {"_attn_implementation": KERNEL}])
def test_a_side_model_fetches_no_kernel(describer, fetched, change):
    change_config(describer, change)
    model, _ = side_models.load(str(describer), "--model", transformers.AutoModelForImageTextToText, None)
    assert model(input_ids=torch.tensor([[7, 8]])).logits.isfinite().all()
    assert fetched == []


def test_a_quantisation_that_needs_the_hubs_kernels_is_refused(describer):
    change_config(describer, {"quantization_config": {"quant_method": "fp8"}})
    with pytest.raises(ConfigError, match=r"^--model: .* is quantised with fp8, which would run code from the hub"):
        side_models.load(str(describer), "--model", transformers.AutoModelForImageTextToText, None)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
@torch.no_grad()
def test_the_text_encoder_fetches_no_kernel(tmp_path, fetched, key):
    base = shutil.copytree(MINI_FOLDER, tmp_path / "base")
    change_config(base / "text_encoder", {key: KERNEL})
    encoders = (TextEncoder(Pretrained(name), torch.device("cpu"), torch.float32, True) for name in (str(base), "mini"))
    torch.testing.assert_close(*(encoder([Prompt("a red circle")]) for encoder in encoders))
    assert fetched == []
