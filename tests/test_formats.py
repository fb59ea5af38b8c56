"""ComfyUI's and MiniMax's files and every LoRA dialect, against another implementation's outputs."""

import json
import logging
import shutil
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import yaml
from diffusers import MiniMaxH3ModularPipeline, MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from h3core import CheckpointError, ConfigError, load_config, sample, train
from h3core.cli import main
from h3core.custom_modules.memory.quantization import QuantizedLinear
from h3core.trainers.assembly import Assembly
from h3core.trainers.export import load_export
from h3core.trainers.parallel import start_accelerator
from h3core.trainers.planning.jobs import plan_run
from h3core.weights.lora_dialects import read_lora
from h3core.weights.shards import read_tensors, write_shards
from miniature.scaffold import write_scaffold
from tests.support import SHARED, needs_shared, read_metrics

pytestmark = needs_shared
EXAMPLES = SHARED / "native-format"
MODELS = ["model_stacked", "model_interleaved", "model_pruned", "model_pruned_int8_convrot", "model_pruned_fp8"]
LORAS = ["lora_comfyui", "lora_kohya", "lora_diffsynth_interleaved"]
FAST = {"optimizer": {"learning_rate": 0.02}}


def example(name):
    return EXAMPLES / f"{name}.safetensors"


def outputs(model):
    with torch.no_grad():
        return model(**load_file(example("inputs")), return_dict=False)


def expected(name):
    return tuple(load_file(example("expected"))[f"{name}.{stream}"] for stream in ("video", "audio"))


def assert_same(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def base(tmp_path_factory, checkpoint):
    """Encoders that fit the examples, and no transformer."""
    write_scaffold(folder := tmp_path_factory.mktemp("base"), ["red"], text_dim=32)
    for name in ("vae", "audio_vae"):
        shutil.copytree(checkpoint / name, folder / name)
    return folder


@pytest.fixture
def config(make_config, base):
    def make(model="model_stacked", *trainers, **options):
        path = example(model) if isinstance(model, str) else model
        qkv = "interleaved" if model == "model_interleaved" else None
        return make_config(
            *trainers,
            **{"pretrained_model_name_or_path": base, "transformer_path": path, "transformer_qkv": qkv} | options,
        )

    return make


def assembled(config, export=None, phase="validation"):
    assembly = Assembly(load_config(config), start_accelerator())
    assembly.load()
    if export:
        load_export(assembly, export)
    assembly.transformer.set_attn_config(assembly.trainers[0].active_in[phase])
    return assembly.transformer


def stock_with(lora):
    pipeline = MiniMaxH3ModularPipeline()
    pipeline.update_components(transformer=MiniMaxH3Transformer3DModel.from_pretrained(EXAMPLES / "diffusers"))
    pipeline.load_lora_weights(str(lora.parent), weight_name=lora.name, use_safetensors=True)
    return pipeline.transformer


@pytest.mark.parametrize("name", MODELS)
def test_each_model_reproduces_its_outputs_and_trains(config, name, tmp_path):
    model = assembled(config(name))
    assert_same(outputs(model), expected(name))
    quantised = [layer.weight.element_size() for layer in model.modules() if isinstance(layer, QuantizedLinear)]
    assert quantised == [1] * (12 if "int8" in name or "fp8" in name else 0)

    trainer = {
        "max_train_samples": 1,
        "health_samples": None,
        "holdout_fraction": 0.3,
        "attn_config": {"mlp": "chunked"},
    }
    away = {"stream_blocks": True, "offload_activations": True, "budget_gib": 1}
    plain, streamed = (
        train(config(name, trainer, memory=m, output_dir=tmp_path / n, **FAST))
        for n, m in (("a", {"keep": "all"}), ("b", away))
    )
    before, after = (line["audio_video/held_out_video_loss"] for line in read_metrics(plain.output_dir / "validation"))
    assert after < before
    torch.testing.assert_close(load_file(plain.loras["default"]), load_file(streamed.loras["default"]))


def test_a_pruned_files_float16_never_reaches_the_blocks_and_the_plan_counts_its_bytes(config):
    assembly = Assembly(load_config(config("model_pruned_int8_convrot", mixed_precision="bf16")), start_accelerator())
    plan_run(assembly)
    assembly.load()
    planned, real = (
        {n: (w.shape, w.dtype) for n, w in m.named_parameters()} for m in (assembly.stand_in, assembly.transformer)
    )
    assert planned == real
    assert {dtype for _, dtype in real.values()} == {torch.float32, torch.bfloat16, torch.int8}
    assert real["transformer_blocks.0.adaln_proj.linear.weight"][1] == torch.float32
    torch.testing.assert_close(outputs(assembly.transformer), expected("model_pruned_int8_convrot"), atol=0.1, rtol=0)


def test_minimaxs_own_shards_are_interleaved(config, tmp_path):
    write_shards(tmp_path / "shards", load_file(example("model_interleaved")), stem="model", max_bytes=400_000)
    assert_same(outputs(assembled(config(tmp_path / "shards"))), expected("model_interleaved"))


@pytest.mark.parametrize("fold", [False, True])
def test_an_unpruned_file_with_quantised_adaln(config, tmp_path, fold):
    tensors = load_file(example("model_stacked"))
    dense = dict(tensors)
    for layer in ("blocks.0.adaln_proj.linear", "blocks.1.attn.qkv_proj"):
        scale = tensors[f"{layer}.weight"].abs().amax(1, keepdim=True) / 127
        codes = (tensors[f"{layer}.weight"] / scale).round()
        description = torch.tensor(
            list(b'{"format": "int8_tensorwise", "params": {"convrot": false}}'), dtype=torch.uint8
        )
        tensors |= {
            f"{layer}.weight": codes.char(),
            f"{layer}.weight_scale": scale,
            f"{layer}.comfy_quant": description,
        }
        dense[f"{layer}.weight"] = codes * scale
    save_file(tensors, tmp_path / "int8.safetensors")
    save_file(dense, tmp_path / "dense.safetensors")
    actual = outputs(assembled(config(tmp_path / "int8.safetensors", memory={"fold_adaln": fold})))
    assert_same(actual, outputs(assembled(config(tmp_path / "dense.safetensors"))))


def test_bad_model_files_are_named(config, tmp_path):
    tensors = load_file(example("model_pruned_fp8"))
    unknown = {"blocks.1.mlp.fc2.comfy_quant": torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)}
    save_file(tensors | unknown, tmp_path / "unknown.safetensors")
    save_file({k: v for k, v in tensors.items() if "comfy_quant" not in k}, tmp_path / "bare.safetensors")
    save_file({k: v for k, v in tensors.items() if k != "blocks.1.norm2.weight"}, tmp_path / "partial.safetensors")
    save_file({"double_blocks.0.weight": torch.ones(2)}, tmp_path / "foreign.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(example("model_stacked").read_bytes()[:-100])
    shutil.copy(example("lora_kohya"), tmp_path / "lora.safetensors")
    reasons = {
        "unknown": "nvfp4",
        "bare": "without a .comfy_quant",
        "partial": "lacks.*norm2",
        "foreign": "no whole",
        "cut": "cut short",
        "lora": "is a LoRA",
    }
    for name, reason in reasons.items():
        with pytest.raises(CheckpointError, match=rf"{name}\.safetensors.*{reason}"):
            Assembly(load_config(config(tmp_path / f"{name}.safetensors")), start_accelerator())


def test_a_file_must_fit_the_encoders_and_a_pruned_one_takes_only_a_lora(config, checkpoint):
    with pytest.raises(ConfigError, match=r"transformer_path.*text_dim is 32.*give 40"):
        train(config(pretrained_model_name_or_path=checkpoint))
    with pytest.raises(ConfigError, match="cannot become a stock model"):
        train(config("model_pruned", lora=None))


@pytest.mark.parametrize("name", LORAS)
def test_each_lora_reproduces_its_outputs_wherever_one_is_taken(config, name):
    assert_same(outputs(assembled(config(lora={"path": example(name), "rank": 6, "alpha": 2}))), expected(name))
    for use, other in (("training", "validation"), ("validation", "training")):
        frozen = config(frozen_adapters=[{"path": example(name), "use": use}])
        assert_same(outputs(assembled(frozen, phase=use)), expected(name))
        assert_same(outputs(assembled(frozen, phase=other)), expected("model_stacked"))


def changes(path, **options):
    return {name: pair.scale * pair.up @ pair.down for name, pair in read_lora(path, **options)[0].items()}


def test_alphas_and_orders_as_files_state_them(tmp_path):
    comfy, wanted = load_file(example("lora_comfyui")), changes(example("lora_comfyui"))
    save_file(comfy, tmp_path / "metadata.safetensors", {"alpha": "1"})
    torch.testing.assert_close(
        changes(tmp_path / "metadata.safetensors"), {name: change / 4 for name, change in wanted.items()}
    )
    save_file(load_file(example("lora_kohya")), tmp_path / "both.safetensors", {"alpha": "1"})
    torch.testing.assert_close(changes(tmp_path / "both.safetensors"), changes(example("lora_kohya")))
    stacked = {
        key.removeprefix("diffusion_model.").replace(".weight", ".default.weight"): t for key, t in comfy.items()
    }
    save_file(stacked, tmp_path / "diffsynth.safetensors")
    torch.testing.assert_close(changes(tmp_path / "diffsynth.safetensors", qkv="stacked"), wanted)


def test_a_peft_folder(config, tmp_path):
    options = {"r": 4, "lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"to_v": 1}, "init_lora_weights": False}
    model = MiniMaxH3Transformer3DModel.from_pretrained(EXAMPLES / "diffusers")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q", "to_v", "proj_in"], **options))
    adapted.save_pretrained(tmp_path / "peft")
    assert_same(outputs(assembled(config(lora={"path": tmp_path / "peft", "rank": 4}))), outputs(model))


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        (
            "diffusion_model.blocks.7.mlp.fc2",
            (64, 128),
            "transformer_blocks.7.ff.net.2, which this model does not have",
        ),
        ("diffusion_model.blocks.0.cross_attn.q", (64, 64), "cross_attn"),
        ("lora_unet_single_blocks_0_linear1", (64, 64), "single_blocks"),
        ("diffusion_model.blocks.0.adaln_proj.linear", (1152, 8), "pruned or unpruned"),
    ],
)
def test_a_key_that_matches_no_module_is_an_error(config, tmp_path, key, shape, message):
    extra = {f"{key}.lora_A.weight": torch.ones(4, shape[1]), f"{key}.lora_B.weight": torch.ones(shape[0], 4)}
    save_file(
        load_file(example("lora_kohya" if "unet" in key else "lora_comfyui")) | extra, tmp_path / "odd.safetensors"
    )
    with pytest.raises(CheckpointError, match=rf"odd\.safetensors.*{message}"):
        train(config(frozen_adapters=[{"path": tmp_path / "odd.safetensors", "use": "training"}]))


@pytest.mark.parametrize(
    "targets",
    [None, ["to_k", "ff.net.0.proj"], ["to_q", "to_v", "proj_out", "token_refiner.*.to_k", "adaln_proj"]],
    ids=str,
)
def test_our_comfyui_file_adds_to_the_native_tensors_and_stock_loads_both(config, tmp_path, targets, caplog):
    run = config(lora={"rank": 3, "alpha": 7} | ({"target_modules": targets} if targets else {}), **FAST)
    folder = train(run).output_dir
    trained = outputs(assembled(run, folder))
    assert (trained[0] - expected("model_stacked")[0]).abs().max() > 0.01
    assert ("do not share such layers" in caplog.text) == ("adaln_proj" in (targets or ()))

    weights, (lora, metadata) = load_file(example("model_stacked")), read_tensors(folder / "lora_comfyui.safetensors")
    for key in (key for key in lora if "lora_A" in key):
        name = key.removeprefix("diffusion_model.").replace("lora_A.", "")
        weights[name] = weights[name] + lora[key.replace("lora_A", "lora_B")] @ lora[key]
    save_file(weights, tmp_path / "added.safetensors")
    assert_same(outputs(assembled(config(tmp_path / "added.safetensors"))), trained)
    assert "alpha" not in metadata
    for file in ("lora_comfyui.safetensors", "pytorch_lora_weights.safetensors"):
        assert_same(outputs(stock_with(folder / file)), trained)
        assert_same(outputs(assembled(config(lora={"path": folder / "loras/step-2" / file, "rank": 3}))), trained)


def test_metadata_the_model_card_and_the_upload(config, monkeypatch):
    uploads = []
    monkeypatch.setattr(huggingface_hub, "create_repo", lambda name, **options: SimpleNamespace(repo_id=f"me/{name}"))
    monkeypatch.setattr(huggingface_hub, "upload_folder", lambda **options: uploads.append(options))
    run = config("model_pruned", {"trigger_word": "<b>sks\n# x"})
    folder = train(run).output_dir
    for file in ("lora_comfyui.safetensors", "pytorch_lora_weights.safetensors"):
        about = json.loads(read_tensors(folder / file)[1]["h3core"])
        assert (about["step"], about["partition"], about["trigger_words"]) == (2, "transformer", ["<b>sks\n# x"])
        assert (about["transformer"], about["attn_configs"]["audio_video"]["mlp"]) == (
            "model_pruned.safetensors",
            {"type": "plain"},
        )
    _, header, card = (folder / "README.md").read_text().split("---\n")
    assert yaml.safe_load(header)["license"] == "other"
    assert all(
        part in card for part in ("Community License", "load_lora_weights", '    trigger_words: ["<b>sks\\n# x"]')
    )
    assert uploads == []
    (folder / "README.md").write_text("mine")
    train(run, ["push_to_hub=true"])
    assert ((folder / "README.md").read_text(), uploads[0]["repo_id"]) == ("mine", "me/run")


def test_a_training_adapter_acts_in_training_only_and_sample_takes_any_lora(config, tmp_path):
    trainer, frozen = {"validation_prompts": ["red"]}, {"path": example("lora_kohya"), "use": "training"}
    plain, helped = (
        train(config("model_stacked", trainer, output_dir=tmp_path / n, frozen_adapters=f))
        for n, f in (("a", []), ("b", [frozen]))
    )
    assert read_metrics(plain.output_dir)[0]["loss"] != read_metrics(helped.output_dir)[0]["loss"]
    assert load_file(plain.loras["default"]).keys() == load_file(helped.loras["default"]).keys()
    first, second = (
        (r.output_dir / "validation/audio_video/step-0/sample-00.mp4").read_bytes() for r in (plain, helped)
    )
    assert first == second != sample(plain.output_dir, step=0, loras=[str(example("lora_kohya"))])[0].read_bytes()


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


@pytest.mark.parametrize("name", LORAS)
def test_loras_convert_there_and_back(tmp_path, name):
    there, back = tmp_path / "there.safetensors", tmp_path / "back.safetensors"
    assert convert(example(name), there, "--to", "diffusers") == convert(there, back, "--to", "comfyui") == 0
    for path in (there, back):
        torch.testing.assert_close(changes(path), changes(example(name)))
        assert_same(outputs(stock_with(path)), expected(name))


def test_transformers_convert_there_and_back(tmp_path):
    assert convert(example("model_interleaved"), tmp_path / "folder", "--to", "diffusers", "--qkv", "interleaved") == 0
    assert_same(
        outputs(MiniMaxH3Transformer3DModel.from_pretrained(tmp_path / "folder")), expected("model_interleaved")
    )
    assert convert(EXAMPLES / "diffusers", tmp_path / "single.safetensors", "--to", "comfyui") == 0
    torch.testing.assert_close(
        load_file(tmp_path / "single.safetensors"), load_file(example("model_stacked")), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["model_pruned_int8_convrot", "model_pruned_fp8"])
def test_merging(config, tmp_path, name):
    lora = example("lora_kohya")
    assert convert(example("model_stacked"), tmp_path / "folder", "--to", "diffusers", "--merge", lora) == 0
    assert_same(outputs(MiniMaxH3Transformer3DModel.from_pretrained(tmp_path / "folder")), expected("lora_kohya"))
    save_file(
        {key: t for key, t in load_file(lora).items() if "unet_blocks_1" not in key},
        part := tmp_path / "part.safetensors",
    )
    merged = tmp_path / "merged.safetensors"
    assert convert(example(name), merged, "--to", "comfyui", "--merge", part) == 0
    assert_same(outputs(assembled(config(merged))), outputs(assembled(config(name, lora={"path": part}))))
    assert [load_file(merged)[f"blocks.{index}.mlp.fc1.weight"].element_size() for index in (0, 1)] == [4, 1]


def test_a_merged_or_sampled_loras_order_can_be_given(config, tmp_path):
    tensors = {key.removeprefix("diffusion_model."): t for key, t in load_file(example("lora_comfyui")).items()}
    for name, ending in (("plain", ".weight"), ("named", ".default.weight")):  # named as DiffSynth does, yet stacked
        save_file({key.replace(".weight", ending): t for key, t in tensors.items()}, tmp_path / f"{name}.safetensors")
    merged, sampled = [], []
    for index, (name, qkv) in enumerate([("plain", None), ("named", "stacked"), ("named", None)]):
        lora, path = tmp_path / f"{name}.safetensors", tmp_path / f"{index}.safetensors"
        options = ["--merge", lora, *["--lora-qkv", qkv] * bool(qkv)]
        assert convert(example("model_stacked"), path, "--to", "comfyui", *options) == 0
        merged.append(path.read_bytes())
        files = sample(config("model_stacked"), prompts=["red"], step=0, loras=[str(lora)], lora_qkv=qkv)
        sampled.append(files[0].read_bytes())
    assert merged[0] == merged[1] != merged[2]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize(
    ("layer", "value", "message"),
    [
        ("unet.down_blocks.0.attentions.0.to_q", 1, "H3 does not have"),
        ("transformer.transformer_blocks.7.attn.to_out", 1, "to_out.0"),
        ("transformer.transformer_blocks.7.attn.to_q", torch.nan, "not finite"),
    ],
)
def test_a_foreign_or_diverged_lora_is_not_converted(tmp_path, capsys, layer, value, message):
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({f"{layer}.lora_{side}.weight": value * torch.ones(2, 2) for side in "AB"}, source)
    assert convert(source, target, "--to", "comfyui") == 1
    assert (message in capsys.readouterr().err, target.exists()) == (True, False)


def test_convert_refuses(tmp_path, capsys):
    source = shutil.copy(example("lora_kohya"), tmp_path / "a.safetensors")
    assert convert(source, source, "--to", "comfyui") == 2
    assert source.read_bytes() == example("lora_kohya").read_bytes()
    assert convert(example("model_pruned"), tmp_path / "out", "--to", "diffusers") == 1
    assert "cannot become a stock model" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_run_from_the_hub_fetches_only_what_it_needs(config, base, tmp_path, monkeypatch, caplog):
    remote = {"org/h3": tmp_path / "remote", "comfy/files": EXAMPLES}
    shutil.copytree(base, remote["org/h3"])
    shutil.copytree(EXAMPLES / "diffusers", remote["org/h3"] / "transformer")
    encoder = remote["org/h3"] / "text_encoder"
    tensors, _ = read_tensors(encoder / "model.safetensors")
    (encoder / "model.safetensors").unlink()
    late = sorted(tensors, key=lambda name: "layers.50." in name or "visual" in name)
    write_shards(encoder, {name: tensors[name] for name in late}, stem="model", max_bytes=50_000)
    fetched = set()

    def snapshot_download(repo, allow_patterns, revision=None, dry_run=False):
        names = [file.relative_to(remote[repo]).as_posix() for file in remote[repo].rglob("*.*")]
        names = list(huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns))
        if dry_run:
            return [SimpleNamespace(file_size=10**9, will_download=name not in fetched) for name in names]
        for name in set(names) - fetched:
            (tmp_path / "local" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote[repo] / name, tmp_path / "local" / name)
        fetched.update(names)
        return tmp_path / "local"

    def list_repo_tree(self, repo, folder):
        return [huggingface_hub.RepoFile(path=f.name, size=1, oid=f.name) for f in (remote[repo] / folder).iterdir()]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, file: remote[repo] / file)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", list_repo_tree)
    with caplog.at_level(logging.INFO, "h3core"):
        train(config(pretrained_model_name_or_path="org/h3", transformer_path="comfy/files/model_pruned.safetensors"))
    assert {name.split("/")[0] for name in fetched} == {
        "model_pruned.safetensors",
        "vae",
        "audio_vae",
        "text_encoder",
        "tokenizer",
    }
    assert 1 < sum(name.startswith("text_encoder/model-") for name in fetched) < len(list(encoder.glob("model-*")))
    assert "Downloading model_pruned.safetensors from comfy/files: 1.00 GB" in caplog.text
