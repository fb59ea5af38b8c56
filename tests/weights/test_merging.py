"""How much of a LoRA survives a merge into rounded weights, and what a run says of that."""

import json

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel

from h3core import train
from h3core.weights.lora_file import Pair
from h3core.weights.merging import measure_survival
from h3core.weights.source import open_source
from tests.support import TRANSFORMER
from tests.weights.support import example

LAYER = "transformer_blocks.0.ff.net.2"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose `LAYER` has 4,096 inputs."""
    torch.manual_seed(0)
    model = MiniMaxH3Transformer3DModel(**TRANSFORMER | {"num_layers": 1, "ffn_dim": 4096})
    model.get_submodule(LAYER).weight.data.normal_(std=0.02)
    model.save_pretrained(folder := tmp_path_factory.mktemp("wide"))
    return open_source(folder)


def lora_that_changes(weight, share):
    down, up = torch.randn(4, weight.shape[1]), torch.randn(len(weight), 4)
    return Pair(down, up, float(share * weight.norm() / (up @ down).norm()))


@pytest.mark.parametrize("share", [0.016, 0.005, 0.0016, 0.0005])
def test_the_figure_for_bf16_is_what_a_really_merged_layer_keeps(wide, share):
    layer = torch.nn.Linear(4096, 128, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    base = layer.weight.copy_(wide.weight(f"{LAYER}.weight")).double()
    pair = lora_that_changes(base, share)
    update = pair.scale * pair.up @ pair.down
    layer.weight += update
    inputs = (torch.randn(500, 4) @ pair.down).double()  # those that the LoRA answers
    wanted, got = inputs @ update.double().T, inputs @ (layer.weight.double() - base).T
    found = measure_survival({LAYER: pair}, wide)
    assert found.change == pytest.approx(share, rel=1e-3)
    assert found.bf16 == pytest.approx(1 - float((got - wanted).norm() / wanted.norm()), abs=0.01)


def test_the_figures_fall_with_the_update_as_they_do_in_comfyui(wide):
    """ComfyUI lost 0.5% and 3% of a LoRA of the first size, and about 70% of one of the last."""
    weight = wide.weight(f"{LAYER}.weight")
    large, middle, small = (measure_survival({LAYER: lora_that_changes(weight, s)}, wide) for s in (0.016, 0.002, 5e-4))
    assert 1 > large.bf16 > large.int8 > 0.95
    assert large.int8 > middle.int8 > small.int8
    assert small.bf16 < 0.5
    assert small.int8 < 0.75
    assert measure_survival({LAYER: lora_that_changes(weight, 0)}, wide) is None


@pytest.mark.parametrize("name", ["model_pruned_int8_convrot", "model_pruned_fp8"])
def test_a_quantised_base_is_measured_by_its_dequantised_weights(name):
    source, layer = open_source(example(name)), "transformer_blocks.1.ff.net.0.proj"
    pair = lora_that_changes(source.weight(f"{layer}.weight"), 0.01)
    assert measure_survival({layer: pair}, source).change == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(("learning_rate", "is_little"), [(1e-6, True), (1e-2, False)])
def test_a_run_shows_each_steps_figures_and_warns_of_a_small_update(
    make_config, shared_cache, caplog, learning_rate, is_little
):
    folder = train(make_config(optimizer={"learning_rate": learning_rate}, checkpointing_steps=1)).output_dir
    report = (folder / "report.html").read_text()
    for step in (1, 2):
        (merge,) = json.loads((folder / f"loras/step-{step}/merge.json").read_text())["merges"]
        assert (merge["bf16"] < 0.5) == is_little
        assert f"<td>{step}</td><td>default</td><td>{merge['change']:.2%}</td>" in report
    assert [("At step 2 the LoRA" in text) for text in (report, caplog.text)] == [is_little] * 2
