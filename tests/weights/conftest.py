"""Runs that start from an example file."""

import shutil

import pytest

from miniature.scaffold import write_scaffold
from tests.weights.support import copy_configs, example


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
