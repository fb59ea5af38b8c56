"""The example files, and runs that start from one."""

import shutil

import pytest

from miniature.scaffold import write_scaffold
from tests.support import needs_shared
from tests.weights.support import EXAMPLES, RECORDED, WRITTEN, copy_configs, example
from tests.weights.written.folders import write_models_and_loras


@pytest.fixture(autouse=True, scope="session")
def written_examples():
    """For tests that take the whole folder, without asking for a file in it."""
    write_models_and_loras(EXAMPLES)


@pytest.fixture(params=[pytest.param(WRITTEN, id="written"), pytest.param(RECORDED, id="recorded", marks=needs_shared)])
def files(request):
    """Each set of examples in turn."""
    return request.param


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


@pytest.fixture(scope="module")
def weightless_base(tmp_path_factory):
    return copy_configs(tmp_path_factory.mktemp("weightless") / "base")
