"""Example files with known outputs: those that the tests write, and those that another implementation recorded."""

import atexit
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from diffusers import MiniMaxH3ModularPipeline, MiniMaxH3Transformer3DModel
from safetensors.torch import load_file

from h3core.weights.lora_dialects import read_lora
from h3core.weights.pretrained import MINI_FOLDER
from tests.support import SHARED, assemble, needs_shared
from tests.weights.written.folders import write_components, write_models_and_loras

# Both sets have these. Only the written one has the `MORE_` files.
MODELS = ["model_stacked", "model_interleaved", "model_pruned", "model_pruned_int8_convrot", "model_pruned_fp8"]
LORAS = ["lora_comfyui", "lora_kohya", "lora_diffsynth_interleaved"]
MORE_MODELS = ["model_pruned_int8", "model_int8_convrot_nested", "model_interleaved_fp8_rows"]
MORE_LORAS = ["lora_comfyui_alphas", "lora_comfyui_metadata_alpha", "lora_diffusers", "lora_simpletuner"]
FAST = {"optimizer": {"learning_rate": 0.02}}


class Examples:
    """A folder of transformers and LoRAs, and one of ComfyUI's other components. LoRAs are for `model_stacked`."""

    def __init__(self, root):
        self.models, self.components = root / "native-format", root / "comfy-components"

    def example(self, name):
        return self.models / f"{name}.safetensors"

    def component(self, name):
        return self.components / f"{name}.safetensors"

    def diffusers_folder(self):
        """`model_stacked` in diffusers' layout."""
        return self.example("model_stacked").with_name("diffusers")

    def outputs(self, model):
        with torch.no_grad():
            return model(**load_file(self.example("inputs")), return_dict=False)

    def expected(self, name):
        return tuple(load_file(self.example("expected"))[f"{name}.{stream}"] for stream in ("video", "audio"))

    def stock_with(self, lora):
        pipeline = MiniMaxH3ModularPipeline()
        pipeline.update_components(transformer=MiniMaxH3Transformer3DModel.from_pretrained(self.diffusers_folder()))
        pipeline.load_lora_weights(str(lora.parent), weight_name=lora.name, use_safetensors=True)
        return pipeline.transformer


class WrittenExamples(Examples):
    """Each folder is written when one of its files is first asked for, and removed when the process ends."""

    def __init__(self):
        root = Path(tempfile.mkdtemp(prefix="h3core-examples-")).resolve()
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        super().__init__(root)

    def example(self, name):
        write_models_and_loras(self.models)
        return super().example(name)

    def component(self, name):
        write_components(self.components, MINI_FOLDER)
        return super().component(name)


WRITTEN, RECORDED = WrittenExamples(), Examples(SHARED)
EXAMPLES = WRITTEN.models  # conftest.py has it filled before the first test in this folder
example, component, stock_with = WRITTEN.example, WRITTEN.component, WRITTEN.stock_with
outputs, expected = WRITTEN.outputs, WRITTEN.expected


def in_both_sets(names, only_written=()):
    """Run a test with each `name`, and with the written and then the recorded examples as `files`."""
    cases = [pytest.param(WRITTEN, name, id=f"written-{name}") for name in (*names, *only_written)]
    cases += [pytest.param(RECORDED, name, id=f"recorded-{name}", marks=needs_shared) for name in names]
    return pytest.mark.parametrize(("files", "name"), cases)


def copy_configs(folder):
    """The miniature without its weights."""
    return shutil.copytree(MINI_FOLDER, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def assert_same(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=0)


def assembled(config, export=None, phase="validation"):
    assembly = assemble(config, export, encode=False)
    assembly.transformer.set_attn_config(assembly.trainers[0].active_in[phase])
    return assembly.transformer


def changes(path, **options):
    return {name: pair.scale * pair.up @ pair.down for name, pair in read_lora(path, **options)[0].items()}
