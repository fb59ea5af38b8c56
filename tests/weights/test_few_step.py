"""Few-step LoRAs: whole differences, AdaLN keys on pruned and folded bases, and what stays on the plain model."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel
from safetensors.torch import load_file, save_file

from h3core import CheckpointError, ConfigError, train
from h3core.cli.main import main
from h3core.config.text import to_yaml
from h3core.weights.commits import using_commits
from h3core.weights.convert import convert
from h3core.weights.lora_dialects import read_update
from h3core.weights.pretrained import MINI_FOLDER, Pretrained
from h3core.weights.shards import write_shards
from h3core.weights.stored_lora import Strength
from h3core.weights.time_embedder import NAMES, read_time_embedder
from tests.support import assemble, random_inputs, read_metrics, stock_only
from tests.weights.few_step import adaln_layers, native, write_adaln_lora, write_pruned
from tests.weights.mock_hub import MockHub
from tests.weights.support import EXAMPLES, assembled, assert_same, copy_configs, example, expected, outputs
from tests.weights.written.layout import as_stock, grouped
from tests.weights.written.transformer import CONFIG, RENAMES

pytestmark = pytest.mark.usefixtures("shared_cache")

CHANGED = (
    *(f"transformer_blocks.0.attn.to_{part}.weight" for part in "qkv"),
    "transformer_blocks.0.attn.norm_q.weight",
    "transformer_blocks.0.norm1.weight",
    "transformer_blocks.1.ff.net.0.proj.weight",
    "transformer_blocks.1.ff.net.2.weight",
    "transformer_blocks.1.adaln_proj.linear.bias",
    "token_refiner.final_norm.weight",
    *(
        "proj_in.weight",
        "proj_in.bias",
        "norm_out.norm.weight",
        "norm_out.linear.weight",
        "time_embedder.linear_1.bias",
    ),
)


def stock_model(folder, changes=None, scale=1.0):
    model = MiniMaxH3Transformer3DModel.from_pretrained(folder)
    for name, change in (changes or {}).items():
        model.get_parameter(name).data = model.get_parameter(name).data + scale * change
    return model


def write_differences(path, spelling="native", names=CHANGED, beside=None):
    """Write random differences for the example model, and return them under diffusers' names."""
    state, tensors, changes = stock_model(EXAMPLES / "diffusers").state_dict(), {}, {}
    for key, own in grouped(names, [] if spelling == "diffusers" else RENAMES).items():
        stored = 0.05 * torch.randn(len(own) * len(state[own[0]]), *state[own[0]].shape[1:])
        head_dim = CONFIG["attention_head_dim"] if spelling == "interleaved" else None
        changes |= {key: stored} if spelling == "diffusers" else as_stock(stored, own, head_dim)
        layer, _, part = key.rpartition(".")
        start = {"diffusers": f"transformer.{layer}", "flat": f"lora_unet_{layer.replace('.', '_')}"}
        tensors[f"{start.get(spelling, f'diffusion_model.{layer}')}.{'diff' if part == 'weight' else 'diff_b'}"] = (
            stored
        )
    save_file(tensors | (load_file(example(beside)) if beside else {}), path)
    return changes


@pytest.mark.parametrize("spelling", ["native", "interleaved", "flat", "diffusers"])
def test_differences_are_read_in_every_spelling(tmp_path, spelling):
    changes = write_differences(path := tmp_path / "a.safetensors", spelling)
    update, _ = read_update(path, "interleaved" if spelling == "interleaved" else None)
    torch.testing.assert_close(update.differences, changes)


@pytest.mark.parametrize("names", [CHANGED, CHANGED[4:5]], ids=["every kind", "a norm alone"])
def test_differences_play_as_a_frozen_adapter_and_merge(config, tmp_path, names):
    changes = write_differences(path := tmp_path / "a.safetensors", names=names)
    wanted = outputs(stock_model(EXAMPLES / "diffusers", changes, 0.5))
    assembly = assemble(config(frozen_adapters=[{"path": path, "use": "validation", "scale": 0.5}]), encode=False)
    for phase, own in (("validation", wanted), ("training", expected("model_stacked"))):
        with assembly.transformer.activate(assembly.trainers[0].active_in[phase]):
            assert_same(outputs(assembly.transformer), own)
    assert all(".default." in name for name in assembly.trained_weights())
    convert(example("model_stacked"), tmp_path / "merged", "diffusers", merge=[path], merge_strengths=[Strength(0.5)])
    assert_same(outputs(stock_model(tmp_path / "merged")), wanted)


def test_differences_add_to_the_files_lora_without_its_alpha_and_change_quantised_layers(config, tmp_path):
    write_differences(alone := tmp_path / "alone.safetensors", names=CHANGED[:-2])
    save_file(load_file(alone) | load_file(example("lora_comfyui")), both := tmp_path / "both.safetensors")
    base, merged = example("model_pruned_int8"), tmp_path / "merged.safetensors"
    convert(base, merged, "comfyui", merge=[alone])
    lora = {"use": "validation", "alpha": 1}
    played = assembled(config(base, frozen_adapters=[lora | {"path": both}]))
    wanted = assembled(config(merged, frozen_adapters=[lora | {"path": example("lora_comfyui")}]))
    torch.testing.assert_close(outputs(played), outputs(wanted), atol=2e-3, rtol=0)  # a merged AdaLN bias is float16


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("blocks.0.mlp.fc2.diff_b", torch.ones(64), "ff.net.2.bias, which this model does not have"),
        ("blocks.0.norm1.diff", torch.ones(3), r"as \[3\], but here it is \[64\]"),
        ("blocks.0.adaln_proj.linear.diff", torch.ones(1152, 8), "pruned or unpruned"),
        ("blocks.0.norm1.diff", torch.full((64,), torch.nan), "finite"),
        ("blocks.0.attn.qkv_proj.diff", torch.ones(10, 64), "whole heads"),
    ],
)
def test_a_difference_that_does_not_fit_is_refused(config, tmp_path, key, value, message):
    save_file({key: value}, path := tmp_path / "odd.safetensors")
    with pytest.raises(CheckpointError, match=rf"odd\.safetensors.*{message}"):
        assembled(config(frozen_adapters=[{"path": path, "use": "validation"}]))
    with pytest.raises(CheckpointError, match=rf"odd\.safetensors.*{message}"):
        convert(example("model_stacked"), tmp_path / "merged", "diffusers", merge=[path])


def test_differences_are_refused_where_they_would_be_lost(config, tmp_path):
    write_differences(alone := tmp_path / "alone.safetensors")
    write_differences(both := tmp_path / "both.safetensors", beside="lora_comfyui")
    for path in (alone, both):
        with pytest.raises(CheckpointError, match=r"\.diff_b keys.*frozen_adapters"):
            assembled(config(lora={"path": path}))
        with pytest.raises(CheckpointError, match=r"\.diff_b keys.*convert --merge"):
            convert(path, tmp_path / "out.safetensors", "comfyui")
    with pytest.raises(CheckpointError, match="take no alpha"):
        read_update(alone, strength=Strength(alpha=2))
    with pytest.raises(CheckpointError, match="changes the time embedder"):
        assembled(config("model_pruned", frozen_adapters=[{"path": alone, "use": "both"}]))


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    """The miniature pruned in two ways, an AdaLN LoRA, and the unpruned model's outputs with and without that."""
    folder, model = tmp_path_factory.mktemp("few-step"), stock_model(MINI_FOLDER / "transformer")
    pruned = [folder / f"pruned{seed}.safetensors" for seed in (0, 1)]
    fits = [write_pruned(model, MINI_FOLDER / "transformer", path, seed) for seed, path in enumerate(pruned)]
    changes = write_adaln_lora(model, lora := folder / "turbo.safetensors")
    inputs = stock_only(random_inputs(model.config))

    @torch.no_grad()
    def run(transformer):
        return torch.cat([part.flatten() for part in transformer(**inputs, return_dict=False)]).float()

    plain, adapted = run(model), run(stock_model(MINI_FOLDER / "transformer", changes))

    def error(transformer, wanted=adapted):
        """As a share of the LoRA's effect."""
        return ((run(transformer) - wanted).norm() / (adapted - plain).norm()).item()

    return SimpleNamespace(model=model, pruned=pruned, fits=fits, lora=lora, changes=changes, plain=plain, error=error)


@pytest.fixture
def on_mini(make_config, mini):
    def make(*trainers, lora_file=mini.lora, **run):
        frozen = [{"path": str(lora_file), "use": "validation"}]
        return make_config(*trainers, **{"pretrained_model_name_or_path": "mini", "frozen_adapters": frozen} | run)

    return make


@pytest.mark.parametrize("base", [0, 1, "folded"])
def test_an_adaln_lora_plays_on_a_time_table_as_on_the_unpruned_model(on_mini, mini, base):
    keys = {"memory": {"fold_adaln": True}} if base == "folded" else {"transformer_path": mini.pruned[base]}
    assembly = assemble(on_mini(**keys), encode=False)
    transformer, active = assembly.transformer, assembly.trainers[0].active_in
    assert transformer.time_table is not None
    with transformer.activate(active["validation"]):
        assert mini.error(transformer) < 1e-4
    with transformer.activate(active["training"]):
        assert mini.error(transformer, mini.plain) < 1e-4


def test_full_width_differences_are_projected_too(on_mini, mini, tmp_path):
    tensors = {f"{native(name.removesuffix('.weight'))}.diff": change for name, change in mini.changes.items()}
    save_file(tensors, path := tmp_path / "whole.safetensors")
    assert mini.error(assembled(on_mini(lora_file=path, transformer_path=mini.pruned[0]))) < 1e-4


def test_a_difference_for_one_pruned_file_plays_there_and_is_not_moved(on_mini, mini, tmp_path, caplog):
    (mean, basis), layers, tensors = mini.fits[0], adaln_layers(mini.model), {}
    for name, change in mini.changes.items():
        key = native(layer := name.removesuffix(".weight"))
        own = {"diff": change @ basis, "diff_b": change @ mean} if layer in layers else {"diff": change}
        tensors |= {f"{key}.{ending}": value for ending, value in own.items()}
    save_file(tensors, path := tmp_path / "projected.safetensors")
    assert mini.error(assembled(on_mini(lora_file=path, transformer_path=mini.pruned[0]))) < 1e-4
    assert "right only for the pruned file that they were made for" in caplog.text
    convert(mini.pruned[0], merged := tmp_path / "merged.safetensors", "comfyui", merge=[path])
    assert mini.error(assembled(on_mini(frozen_adapters=[], transformer_path=merged))) < 2e-3  # rounded to 16 bits
    with pytest.raises(CheckpointError, match="pruned or unpruned"):
        assembled(on_mini(lora_file=path, memory={"fold_adaln": True}))
    with pytest.raises(CheckpointError, match="which is Ref2VA, and this one is FL2VA"):
        assembled(on_mini(lora_file=path.rename(tmp_path / "ref2va.safetensors"), transformer_path=mini.pruned[0]))


def test_a_table_of_another_model_is_refused(on_mini, mini, tmp_path):
    save_file(load_file(mini.pruned[0]) | {"adaln_t_table": torch.randn(1025, 8)}, path := tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match=r"turbo\.safetensors fit .* too much"):
        assembled(on_mini(transformer_path=path))


def test_without_the_time_embedder_only_loading_fails_and_one_shard_is_enough(on_mini, mini, tmp_path, capsys, caplog):
    base = copy_configs(tmp_path / "base")
    config = on_mini(pretrained_model_name_or_path=str(base), transformer_path=str(mini.pruned[0]))
    (tmp_path / "run.yaml").write_text(to_yaml(config))
    assert main(["plan", "--config", str(tmp_path / "run.yaml")]) == 0
    assert "The run cannot start like this" in caplog.text
    with pytest.raises(ConfigError, match=r"frozen_adapters\.0\.path.*turbo.*time embedder.*Set pretrained_model"):
        assembled(config)
    write_shards(base / "transformer", mini.model.state_dict(), max_bytes=10**6)
    for shard in (base / "transformer").glob("*.safetensors"):
        if not load_file(shard).keys() & NAMES:
            shard.unlink()
    assert mini.error(assembled(config)) < 1e-4


def test_the_plan_folds_adaln_beside_a_frozen_adaln_lora(on_mini, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(to_yaml(on_mini({"validation_prompts": ["red"]}, mixed_precision="auto")))
    assert main(["plan", "--config", str(tmp_path / "run.yaml"), "--gpu", "rtx4090", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["settings"]["fold_adaln"]


def test_from_the_hub_only_the_time_embedder_is_fetched_and_it_then_serves_offline(tmp_path, monkeypatch):
    tensors = {name: torch.randn(300, 300) if "weight" in name else torch.randn(300) for name in NAMES}
    shutil.copytree(MINI_FOLDER / "scheduler", tmp_path / "remote" / "scheduler")
    large = {f"other{index}": torch.zeros(10**6) for index in (0, 1)}
    write_shards(tmp_path / "remote" / "transformer", tensors | large, max_bytes=5 * 10**6)
    hub = MockHub(tmp_path / "hub-cache", monkeypatch)
    hub.commit("org/h3", tmp_path / "remote")
    try:
        with using_commits():
            torch.testing.assert_close(read_time_embedder(Pretrained("org/h3"), 300), tensors)
        assert not hub.downloaded
        assert hub.ranged_bytes < 1.5 * sum(tensor.nbytes for tensor in tensors.values())
        hub.go_offline()
        with using_commits():
            torch.testing.assert_close(read_time_embedder(Pretrained("org/h3"), 300), tensors)
            with pytest.raises(ConfigError, match="run once online"):
                read_time_embedder(Pretrained("org/h3", "transformer_ref"), 300)
            with pytest.raises(ConfigError, match="16 inputs, which fits neither"):
                read_time_embedder(Pretrained("org/h3"), 16)
    finally:
        huggingface_hub.close_session()


def test_health_and_preservation_do_not_see_a_validation_adapter(make_config, checkpoint, tmp_path):
    write_adaln_lora(stock_model(checkpoint / "transformer"), lora := tmp_path / "turbo.safetensors")
    trainer = {"health_samples": 1, "health_prompts": ["blue"], "num_frames": 5, "max_train_samples": 1}
    trainer["validation"] = {"prompts": ["red"], "resolution": 32}
    trainer["preservation"] = {"prompts": ["circle"], "num_inference_steps": 2, "builtin_prompts": False}

    def run(name, frozen):
        keys = {"output_dir": tmp_path / name, "cache_dir": tmp_path / "cache", "optimizer": {"learning_rate": 0.01}}
        folder = train(make_config(trainer, frozen_adapters=frozen, **keys)).output_dir
        (file,) = (tmp_path / "cache").glob("*/generated/*/*")
        clip, losses = file.read_bytes(), [line["loss"] for line in read_metrics(folder)]
        file.unlink()  # so that the next run generates its own
        preview = (folder / "validation/audio_video/step-2/sample-00.mp4").read_bytes()
        return preview, clip, losses, read_metrics(folder / "validation")

    plain_preview, *plain = run("plain", [])
    preview, *adapted = run("adapted", [{"path": lora, "use": "validation"}])
    assert adapted == plain
    assert plain[-1][-1]["audio_video/prompt_leak"] > 0
    assert preview != plain_preview
