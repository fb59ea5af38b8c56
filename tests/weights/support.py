"""Another implementation's example files, and the outputs that it recorded for them."""

import shutil

import torch
from diffusers import MiniMaxH3ModularPipeline, MiniMaxH3Transformer3DModel
from safetensors.torch import load_file

from h3core.weights.lora_dialects import read_lora
from h3core.weights.pretrained import MINI_FOLDER
from tests.support import SHARED, assemble

EXAMPLES = SHARED / "native-format"
MODELS = ["model_stacked", "model_interleaved", "model_pruned", "model_pruned_int8_convrot", "model_pruned_fp8"]
LORAS = ["lora_comfyui", "lora_kohya", "lora_diffsynth_interleaved"]
FAST = {"optimizer": {"learning_rate": 0.02}}


def example(name):
    return EXAMPLES / f"{name}.safetensors"


def component(name):
    return SHARED / "comfy-components" / f"{name}.safetensors"


def copy_configs(folder):
    """The miniature without its weights."""
    return shutil.copytree(MINI_FOLDER, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def outputs(model):
    with torch.no_grad():
        return model(**load_file(example("inputs")), return_dict=False)


def expected(name):
    return tuple(load_file(example("expected"))[f"{name}.{stream}"] for stream in ("video", "audio"))


def assert_same(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=0)


def assembled(config, export=None, phase="validation"):
    assembly = assemble(config, export, encode=False)
    assembly.transformer.set_attn_config(assembly.trainers[0].active_in[phase])
    return assembly.transformer


def stock_with(lora):
    pipeline = MiniMaxH3ModularPipeline()
    pipeline.update_components(transformer=MiniMaxH3Transformer3DModel.from_pretrained(EXAMPLES / "diffusers"))
    pipeline.load_lora_weights(str(lora.parent), weight_name=lora.name, use_safetensors=True)
    return pipeline.transformer


def changes(path, **options):
    return {name: pair.scale * pair.up @ pair.down for name, pair in read_lora(path, **options)[0].items()}
