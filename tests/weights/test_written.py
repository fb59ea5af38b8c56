"""The files that the tests write: they are laid out as another implementation's, and owe nothing to the readers."""

import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import needs_shared
from tests.weights import written
from tests.weights.support import LORAS, MODELS, RECORDED, WRITTEN

OF_THE_MINIATURE = [
    *("text_encoder_bf16", "text_encoder_int8_convrot", "text_encoder_nvfp4_awq"),
    *("video_vae_fp16", "video_vae_int8_convrot", "audio_vae_fp32"),
]


def test_the_writers_import_nothing_from_h3core():
    sources = {path.name: path.read_text() for path in Path(written.__file__).parent.glob("*.py")}
    assert "storage.py" in sources
    assert [name for name, text in sources.items() if re.search(r"(?m)^\s*(from|import) h3core", text)] == []


@needs_shared
@pytest.mark.parametrize("name", MODELS + LORAS)
def test_models_and_loras_have_the_recorded_names_and_dtypes(name):
    ours, theirs = (
        {key: (tensor.dtype, tensor.ndim) for key, tensor in load_file(files.example(name)).items()}
        for files in (WRITTEN, RECORDED)
    )
    assert ours == theirs


@needs_shared
@pytest.mark.parametrize("name", [*OF_THE_MINIATURE, "nvfp4_layer"])
def test_components_have_the_recorded_names_dtypes_and_shapes(name):
    ours, theirs = (
        {key: (tensor.dtype, tensor.shape) for key, tensor in load_file(files.component(name)).items()}
        for files in (WRITTEN, RECORDED)
    )
    assert ours == theirs
