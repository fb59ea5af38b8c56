"""ComfyUI's text encoder and VAE files, against their known outputs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from h3core import CheckpointError, ConfigError, load_config
from h3core.data.cache.keys import Keys
from h3core.data.cache.store import Cache
from h3core.data.encoders.text import TextEncoder
from h3core.data.encoders.vision import Presented
from h3core.engine.base_model import open_base, peek_transformer
from h3core.weights.comfyui.quantized import QuantizedWeights
from h3core.weights.components import load_audio_vae, load_vae
from h3core.weights.pretrained import MINI_FOLDER, Pretrained
from h3core.weights.shards import open_weights, read_tensors
from tests.weights.support import component, example, in_both_sets

CPU = torch.device("cpu")


@pytest.fixture
def inputs(files):
    return load_file(files.component("inputs"))


def assert_matches(files, actual, name):
    wanted = load_file(files.component("expected"))[name]
    assert actual.shape == wanted.shape
    assert (actual - wanted).norm() / wanted.norm() < 1e-5


@in_both_sets(
    ["text_encoder_bf16", "text_encoder_int8_convrot", "text_encoder_nvfp4_awq"], only_written=["text_encoder_fp8"]
)
@torch.no_grad()
def test_the_text_encoder_with_text_and_with_a_picture(files, name, inputs, weightless_base):
    model = Pretrained(str(weightless_base), single_files={"text_encoder": str(files.component(name))})
    encoder = TextEncoder(model, CPU, torch.float32, vision=True)
    text = Presented(encoder.weights.embed(inputs["text.input_ids"]).float(), None)
    encoder.vision.encoder.model(**{key[8:]: value for key, value in inputs.items() if key.startswith("picture.")})
    picture = encoder.vision.presented(None)
    encoder.run_layers([text, picture])
    assert_matches(files, text.states, f"{name}.text")
    assert_matches(files, picture.states, f"{name}.picture")


def test_an_nvfp4_layer_of_several_tiles(files):
    path = files.component("nvfp4_layer")
    assert_matches(
        files, QuantizedWeights(path, open_weights(path)).weight("layer.weight", (200, 176)), "nvfp4_layer.folded"
    )


@in_both_sets(
    ["video_vae_fp16", "video_vae_int8_convrot", "video_vae_resnets"], only_written=["video_vae_int8_convrot_fp16"]
)
@torch.no_grad()
def test_the_video_vae(files, name, inputs, tmp_path):
    config = files.component(name).with_suffix(".json") if "resnets" in name else MINI_FOLDER / "vae" / "config.json"
    (tmp_path / "vae").mkdir()
    shutil.copyfile(config, tmp_path / "vae" / "config.json")
    vae = load_vae(Pretrained(str(tmp_path), single_files={"vae": str(files.component(name))}))
    assert_matches(files, vae.encode(inputs["pixels"]).latent_dist.mean, f"{name}.mean")
    assert_matches(files, vae.decode(inputs["video_latents"]).sample, f"{name}.decoded")
    assert vae.config.latents_std == json.loads(config.read_text())["latents_std"]  # not rounded to float16


def test_in_bf16_the_video_vae_has_the_stock_loaders_dtypes():
    ours, stock = (
        load_vae(Pretrained("mini", single_files=files), torch.bfloat16)
        for files in ({"vae": str(component("video_vae_fp16"))}, {})
    )
    dtypes = [{name: t.dtype for name, t in (*vae.named_parameters(), *vae.named_buffers())} for vae in (ours, stock)]
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize("load", [load_vae, load_audio_vae])
def test_a_vae_goes_straight_to_its_device(load):
    files = {"vae": str(component("video_vae_int8_convrot")), "audio_vae": str(component("audio_vae_fp32"))}
    vae = load(Pretrained("mini", single_files=files), device=torch.device("meta"))
    assert all(tensor.is_meta for tensor in (*vae.parameters(), *vae.buffers()))
    placed, plain = (load(Pretrained("mini"), device=device).state_dict() for device in (CPU, None))
    torch.testing.assert_close(placed, plain, rtol=0, atol=0)


@torch.no_grad()
def test_the_audio_vae(files, inputs, weightless_base):
    model = Pretrained(str(weightless_base), single_files={"audio_vae": str(files.component("audio_vae_fp32"))})
    vae = load_audio_vae(model)
    assert_matches(files, vae.encode(inputs["waveform"]).latent_dist.mode(), "audio_vae_fp32.mean")
    assert_matches(files, vae.decode(inputs["audio_latents"]).sample, "audio_vae_fp32.decoded")


@pytest.mark.parametrize(
    ("part", "name", "load"), [("vae", "video_vae_fp16", load_vae), ("audio_vae", "audio_vae_fp32", load_audio_vae)]
)
def test_a_vaes_own_statistics_replace_the_bases(tmp_path, part, name, load):
    config = json.loads((MINI_FOLDER / part / "config.json").read_text())
    own = {key: config[key] for key in ("latents_mean", "latents_std")}
    (tmp_path / part).mkdir()
    (tmp_path / part / "config.json").write_text(json.dumps(config | {key: [1.0] * len(own[key]) for key in own}))
    vae = load(Pretrained(str(tmp_path), single_files={part: str(component(name))}))
    assert {key: vae.config[key] for key in own} == own


def test_a_file_under_the_wrong_key_is_told_what_it_is(make_config):
    files = {
        "text_encoder_path": (component("text_encoder_nvfp4_awq"), "text encoder"),
        "vae_path": (component("video_vae_fp16"), "video VAE"),
        "audio_vae_path": (component("audio_vae_fp32"), "audio VAE"),
        "transformer_path": (example("model_pruned"), "transformer"),
    }
    for key in files:
        for own_key, (path, what) in files.items():
            if own_key != key:
                config = load_config(make_config(pretrained_model_name_or_path="mini", **{key: path}))
                with pytest.raises(ConfigError, match=rf"^{key}: .*{path.name}.*it is .*{what}. Give it as {own_key}"):
                    peek_transformer(config, open_base(config))


def test_files_that_cannot_serve_are_refused_at_the_start(make_config, checkpoint, tmp_path):
    tensors, _ = read_tensors(component("text_encoder_nvfp4_awq"))
    layer = "model.layers.49.mlp.up_proj"
    odd = torch.tensor(list(b'{"format": "mxfp8"}'), dtype=torch.uint8)
    broken = {
        "lacks model.layers.49": {name: t for name, t in tensors.items() if layer not in name},
        "mxfp8": tensors | {f"{layer}.comfy_quant": odd},
        "without a .comfy_quant": {name: t for name, t in tensors.items() if name != f"{layer}.comfy_quant"},
    }
    for index, (reason, contents) in enumerate(broken.items()):
        save_file(contents, path := tmp_path / f"{index}.safetensors")
        with pytest.raises(CheckpointError, match=reason):
            open_base(load_config(make_config(pretrained_model_name_or_path="mini", text_encoder_path=path)))
    with pytest.raises(CheckpointError, match="for another model"):
        open_base(load_config(make_config(vae_path=component("video_vae_fp16"))))
    with pytest.raises(ConfigError, match=r"^vae_path: .*does not exist"):
        open_base(load_config(make_config(vae_path=tmp_path / "absent.safetensors")))


def test_the_cache_tells_files_apart_by_content_and_serves_once_they_are_gone(make_config, tmp_path):
    def key(path):
        model = open_base(load_config(make_config(pretrained_model_name_or_path="mini", text_encoder_path=path)))
        return Keys(model, Cache(None)).text("red")

    copy = shutil.copyfile(component("text_encoder_bf16"), tmp_path / "renamed.safetensors")
    first = key(copy)
    assert first == key(component("text_encoder_bf16"))
    shutil.copyfile(component("text_encoder_int8_convrot"), copy)
    second = key(copy)
    assert len({first, second, key(None)}) == 3
    copy.unlink()
    assert key(copy) == second
