import pytest
from diffusers import MiniMaxH3Transformer3DModel


@pytest.fixture
def base(checkpoint):
    return MiniMaxH3Transformer3DModel.from_pretrained(checkpoint / "transformer").requires_grad_(False)
