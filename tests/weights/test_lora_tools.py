"""`h3core lora`, against full decompositions of the whole updates, and against stock diffusers."""

import json
import re

import peft
import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from h3core.cli import main
from h3core.weights.lora_dialects import read_update
from h3core.weights.lora_file import Pair
from h3core.weights.lora_tools import low_rank
from h3core.weights.lora_tools.low_rank import Target, decompose, truncate
from h3core.weights.shards import open_weights, read_metadata
from tests.weights.support import (
    EXAMPLES,
    LORAS,
    MORE_LORAS,
    assembled,
    assert_same,
    changes,
    example,
    in_both_sets,
    outputs,
    stock_with,
)


@pytest.fixture
def lora(capsys):
    def run(*arguments, code=0):
        capsys.readouterr()
        assert main(["lora", *map(str, arguments)]) == code
        said = capsys.readouterr()
        return said.err if code else said.out

    return run


def printed_error(said):
    return float(re.search(r"Error: ([\d.]+)%", said)[1]) / 100


def distance(now, wanted):
    lost = sum((now.get(name, 0) - change).square().sum() for name, change in wanted.items())
    return (lost / sum(change.square().sum() for change in wanted.values())).sqrt().item()


def best_error(wanted, rank, fused):
    """By Eckart and Young. The order of a fused layer's rows does not change its singular values."""
    groups = {}
    for name, change in wanted.items():
        groups.setdefault(re.sub(r"to_[qkv]$", "", name) if fused else name, []).append(change)
    energies = [torch.linalg.svdvals(torch.cat(parts).double()).square() for parts in groups.values()]
    return (sum(own[rank:].sum() for own in energies) / sum(own.sum() for own in energies)).sqrt().item()


def with_changes(wanted):
    model = MiniMaxH3Transformer3DModel.from_pretrained(EXAMPLES / "diffusers")
    for name, change in wanted.items():
        model.get_submodule(name).weight.data += change
    return model


@in_both_sets(LORAS, [*MORE_LORAS, "lora_diffusers_ref"])
def test_resizing_keeps_the_dialect_and_prints_the_least_possible_error(lora, tmp_path, files, name):
    source, small = files.example(name), tmp_path / "small.safetensors"
    said, wanted = lora("resize", source, small, "--rank", 2), changes(source)
    assert load_file(small).keys() == load_file(source).keys()
    assert {len(value) for key, value in load_file(small).items() if re.search("lora_(A|down)", key)} == {2}
    best = best_error(wanted, 2, fused=any("qkv" in key for key in load_file(source)))
    assert [printed_error(said), distance(changes(small), wanted)] == pytest.approx([best] * 2, abs=1e-5)
    assert len({json.loads(lora("inspect", file, "--json"))["dialect"] for file in (source, small)}) == 1


@pytest.mark.parametrize("name", [*LORAS, *MORE_LORAS])
def test_ranks_that_differ_by_layer_load_everywhere(lora, config, tmp_path, name):
    tensors = load_file(example(name))
    for key in (key for key in tensors if re.search(r"blocks.0.*lora_(A|down)", key)):
        tensors[key][1:] *= 0.1  # so that these layers need a lower rank
    save_file(tensors, source := tmp_path / "uneven.safetensors", read_metadata(example(name)))
    lora("resize", source, mixed := tmp_path / "mixed.safetensors", "--energy", 0.8)
    assert len(json.loads(lora("inspect", mixed, "--json"))["ranks"]) > 1
    assert 0 < distance(changes(mixed), changes(source)) ** 2 <= 0.2
    wanted = outputs(with_changes(changes(mixed)))
    assert_same(outputs(assembled(config(lora={"path": mixed, "rank": 4}))), wanted)
    assert_same(outputs(assembled(config(frozen_adapters=[{"path": mixed, "use": "both"}]))), wanted)
    if name != "lora_simpletuner":  # whose flag stock diffusers does not know
        assert_same(outputs(stock_with(mixed)), wanted)
    for to in ("comfyui", "diffusers"):
        assert main(["convert", str(mixed), str(tmp_path / f"{to}.safetensors"), "--to", to]) == 0
        assert_same(outputs(stock_with(tmp_path / f"{to}.safetensors")), wanted)


def test_a_peft_folder_stays_one_that_peft_loads(lora, tmp_path):
    options = {"r": 4, "lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"to_v": 1}, "init_lora_weights": False}
    adapted = peft.get_peft_model(with_changes({}), peft.LoraConfig(target_modules=["to_q", "to_v"], **options))
    adapted.save_pretrained(tmp_path / "peft")
    for destination in ("small", "small.safetensors"):
        said = lora("resize", tmp_path / "peft", tmp_path / destination, "--energy", 0.8)
        error = distance(changes(tmp_path / destination), changes(tmp_path / "peft"))
        assert error == pytest.approx(printed_error(said), abs=1e-5)
    peft.PeftModel.from_pretrained(model := with_changes({}), tmp_path / "small")
    assert_same(outputs(model), outputs(with_changes(changes(tmp_path / "small"))))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 12), st.integers(1, 12), st.sampled_from([-3, 0, 1e-4, 1]))
def test_a_truncation_is_the_best_one_whatever_the_shapes(outputs, inputs, rank, kept, scale):
    generator = torch.Generator().manual_seed(rank)
    down, up = (torch.randn(shape, generator=generator).double() for shape in ((rank, inputs), (outputs, rank)))
    down[-1] = down[0]  # so the rank is lower than it seems
    own, whole = truncate(Pair(down, up, scale), Target(kept)), scale * up @ down
    best = torch.linalg.svdvals(whole)[kept:].square().sum().item()
    lost = (up @ own.of_up @ own.of_down @ down - whole).square().sum().item()
    assert [own.lost, lost] == pytest.approx([best] * 2, abs=1e-9 * whole.square().sum().item())
    assert 1 <= len(own.of_down) <= min(kept, rank, inputs, outputs)


@pytest.mark.parametrize("to", ["diffusers", "comfyui"])
def test_a_merge_is_the_sum_exactly_or_at_its_best_rank(lora, tmp_path, to):
    sources = [example(name) for name in ("lora_kohya", "lora_simpletuner", "lora_diffsynth_interleaved")]
    parts = [changes(path) for path in sources]
    wanted = {name: 0.5 * parts[0][name] - parts[1][name] + 2 * parts[2][name] for name in parts[0]}
    flags = ["--strengths", "0.5,-1,2", "--to", to]
    lora("merge", *sources, exact := tmp_path / "exact.safetensors", *flags)
    assert_same(outputs(stock_with(exact)), outputs(with_changes(wanted)))
    said = lora("merge", *sources, small := tmp_path / "small.safetensors", *flags, "--rank", 5)
    best = best_error(wanted, 5, fused=to == "comfyui")
    assert [printed_error(said), distance(changes(small), wanted)] == pytest.approx([best] * 2, abs=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == [exact.name, small.name]


def test_whole_differences_and_a_managers_metadata_are_carried_along(lora, tmp_path):
    extra = {
        "diffusion_model.blocks.0.attn.q_norm.diff": torch.ones(128),
        "diffusion_model.condition_proj.diff_b": torch.ones(64),
    }
    tags = {
        "ss_tag_frequency": json.dumps({"1_x": {"zorb": 9, "room": 2}}),
        "ss_network_dim": "4",
        "sshs_model_hash": "0",
    }
    save_file(load_file(example("lora_comfyui")) | extra, source := tmp_path / "a.safetensors", tags)
    lora("resize", source, small := tmp_path / "small.safetensors", "--rank", 1)
    lora("merge", source, small, merged := tmp_path / "merged.safetensors", "--strengths", "2,1")
    torch.testing.assert_close(
        read_update(merged)[0].differences, {n: 3 * d for n, d in read_update(source)[0].differences.items()}
    )
    assert (read_metadata(small)["ss_network_dim"], "sshs_model_hash" in read_metadata(small)) == ("1", False)
    assert [json.loads(lora("inspect", file, "--json"))["trigger_words"] for file in (small, merged)] == [["zorb"]] * 2
    assert "Use comfyui" in lora("merge", source, small, tmp_path / "no.safetensors", "--to", "diffusers", code=2)


@pytest.mark.parametrize(
    ("name", "dialect", "alphas"),
    [
        ("lora_comfyui", "ComfyUI", [4]),
        ("lora_comfyui_metadata_alpha", "ComfyUI", [3]),
        ("lora_kohya", "musubi-tuner (kohya)", [2]),
        ("lora_diffsynth_interleaved", "DiffSynth-Studio", [4]),
        ("lora_diffusers", "diffusers", [1, 6]),
        ("lora_simpletuner", "SimpleTuner", [1, 6]),
    ],
)
def test_inspecting_each_dialect(lora, name, dialect, alphas):
    found = json.loads(lora("inspect", example(name), "--json", "--dtype", "bfloat16"))
    assert (found["dialect"], found["ranks"], found["alphas"]) == (dialect, [4], alphas)
    block = [change for layer, change in changes(example(name)).items() if layer.startswith("transformer_blocks.1.")]
    assert found["strength_by_block"]["1"] == pytest.approx(
        sum(c.square().sum() for c in block).sqrt().item(), rel=1e-5
    )
    assert 1e-3 < found["in_dtype"]["error"] < 5e-3
    assert dialect in lora("inspect", example(name))


@pytest.mark.parametrize(
    "base", [EXAMPLES / "diffusers", EXAMPLES / "model_stacked.safetensors"], ids=["folder", "file"]
)
def test_extracting_finds_a_merged_lora_again_and_counts_what_it_leaves_out(lora, tmp_path, base):
    wanted = changes(example("lora_diffusers"))
    (model := with_changes(wanted)).save_pretrained(tmp_path / "run" / "transformer")
    found = tmp_path / "a.safetensors"
    assert printed_error(lora("extract", tmp_path / "run", base, found, "--rank", 4)) < 1e-4
    assert changes(found).keys() == wanted.keys()
    assert_same(outputs(stock_with(found)), outputs(model))

    model.proj_out.bias.data += 0.1
    model.save_pretrained(tmp_path / "biased")
    flags = ["--rank", 2, "--layers", "ff", "--to", "comfyui"]
    said = lora("extract", tmp_path / "biased", base, small := tmp_path / "b.safetensors", *flags)
    assert all(".ff." in name for name in changes(small))
    everything = wanted | {"bias": torch.full_like(model.proj_out.bias, 0.1)}
    assert printed_error(said) == pytest.approx(distance(changes(small), everything), abs=1e-4)
    assert "nothing to extract" in lora("extract", base, base, tmp_path / "c.safetensors", "--rank", 2, code=1)


def test_a_large_layers_randomised_decomposition_is_close_to_the_best(monkeypatch):
    monkeypatch.setattr(low_rank, "MOST_EXACT_SIDE", 64)
    change = (torch.randn(300, 200) / torch.arange(1, 201).sqrt()) @ torch.randn(200, 200)
    best = torch.linalg.svdvals(change)[8:].square().sum().item()
    pair, lost, _ = decompose(change.clone(), Target(8))
    assert lost == pytest.approx((change - pair.up @ pair.down).square().sum().item(), rel=1e-4)
    assert lost == pytest.approx(best, rel=1e-3)


def test_every_writer_takes_a_dtype_and_overwrites_nothing(lora, tmp_path, capsys):
    source = example("lora_kohya")
    with_changes(changes(source)).save_pretrained(tmp_path / "tuned")
    commands = [
        ["lora", "resize", source, "--rank", 2],
        ["lora", "merge", source, source],
        ["lora", "extract", tmp_path / "tuned", EXAMPLES / "diffusers", "--rank", 2],
        ["convert", source, "--to", "diffusers"],
        ["convert", source, "--to", "comfyui"],
    ]
    for index, command in enumerate(commands):
        arguments = list(map(str, [*command, "--dtype", "bf16"]))
        arguments.insert(
            next(n for n, word in enumerate(arguments) if word[:2] == "--"),
            str(path := tmp_path / f"{index}.safetensors"),
        )
        assert main(arguments) == 0
        assert {value.dtype for value in load_file(path).values() if value.ndim} == {torch.bfloat16}
        before = path.read_bytes()
        assert (main(arguments), path.read_bytes()) == (2, before)
    assert (
        main(["convert", str(tmp_path / "tuned"), str(tmp_path / "half"), "--to", "diffusers", "--dtype", "bf16"]) == 0
    )
    dtypes = {name: form.dtype for name, form in open_weights(tmp_path / "half").meta_tensors.items()}
    assert (dtypes["proj_in.weight"], dtypes["transformer_blocks.0.attn.to_q.weight"]) == (
        torch.float32,
        torch.bfloat16,
    )


def test_bad_input_is_named_and_leaves_no_file(lora, tmp_path):
    source, out = example("lora_comfyui"), tmp_path / "out.safetensors"
    tensors, key = load_file(source), "diffusion_model.blocks.0.mlp.fc2.lora_B.weight"
    for name, value in (("nan", tensors[key] * torch.nan), ("huge", tensors[key] * 1e14), ("wide", torch.ones(7, 4))):
        save_file(tensors | {key: value}, tmp_path / f"{name}.safetensors")
    assert "Give --rank" in lora("resize", source, out, code=2)
    assert "such as 0.95" in lora("resize", source, out, "--energy", 95, code=2)
    assert "1 value(s) for 2 file(s)" in lora("merge", source, source, out, "--strengths", 1, code=2)
    assert "not finite" in lora("resize", tmp_path / "nan.safetensors", out, "--rank", 1, code=1)
    assert "too large for fp16" in lora(
        "resize", tmp_path / "huge.safetensors", out, "--rank", 1, "--dtype", "fp16", code=1
    )
    assert "but an earlier file" in lora("merge", source, tmp_path / "wide.safetensors", out, code=1)
    assert "not a plain LoRA key" in lora("inspect", example("model_stacked"), code=1)
    assert "is a LoRA" in lora("extract", source, EXAMPLES / "diffusers", out, "--rank", 1, code=2)
    assert not out.exists()
