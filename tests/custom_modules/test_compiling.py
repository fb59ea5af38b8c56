"""Compiling with the real inductor, and going on without it where it fails."""

import itertools
import shutil

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

from h3core.custom_modules.memory import int8
from h3core.custom_modules.memory.compiling import Compiler
from h3core.custom_modules.memory.recompute import BlockPlan
from tests.custom_modules.test_memory import MIXED, folder, ours  # noqa: F401
from tests.custom_modules.test_transformer import outputs_and_gradients
from tests.support import random_inputs

# ruff: noqa: F811  `folder` is a fixture

CHUNKED = {"type": "chunked", "chunk_size": 24}
CAPTIONS = (5, 1, 6, 12, 38, 192)  # rows
SIZES = ((5, (4, 6)), (2, (8, 10)), (1, (12, 16)))  # latent frames and sides; each makes two chunks


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_needs_few_graphs_for_any_captions_and_sizes(folder, caplog):
    plans = [BlockPlan("attention", offload=True, stream=True)] * 4
    eager, model = (ours(folder, plans, mlp=CHUNKED, quantize="int8_convrot", fold_adaln=True) for _ in range(2))
    model.compile_repeated_blocks(backend=(counter := CompileCounterWithBackend("inductor")), fullgraph=True)
    graphs = []
    for (frames, sides), text_rows in itertools.product(SIZES, CAPTIONS):
        inputs = random_inputs(frames=frames, sides=sides, text_rows=text_rows)
        found, expected = (outputs_and_gradients(side, inputs) for side in (model, eager))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4)
        with torch.no_grad():
            torch.testing.assert_close(model(**inputs).sample, eager(**inputs).sample, rtol=1e-3, atol=1e-4)
        graphs.append(counter.frame_count)
    assert graphs == [2] * 18  # one with gradient, and one without
    assert "uncompiled" not in caplog.text


def test_clips_of_all_sizes_share_a_few_graphs(folder):
    model = ours(folder, mlp={"type": "chunked", "chunk_size": 6}, lora=False)
    model.compile_repeated_blocks(backend=(counter := CompileCounterWithBackend("eager")))
    with torch.no_grad():
        for frames in range(3, 9):  # as many chunks as frames would be six graphs
            model(**random_inputs(frames=frames))
    assert counter.frame_count == 2


def broken(*_):
    raise RuntimeError("no working compiler\nand many more lines")


@pytest.mark.parametrize(
    "backend",
    [broken, aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=broken)],
    ids=["at once", "for the backward pass"],
)
def test_blocks_that_fail_to_compile_run_uncompiled_with_one_warning(folder, caplog, backend):
    eager, model = (ours(folder, MIXED, mlp=CHUNKED) for _ in range(2))
    model.compile_repeated_blocks(backend=backend)
    for inputs in (random_inputs(), random_inputs(frames=5)):
        torch.testing.assert_close(*(outputs_and_gradients(side, inputs) for side in (model, eager)), rtol=0, atol=0)
    (warning,) = (record.getMessage() for record in caplog.records if record.name.startswith("h3core"))
    assert "so the blocks run uncompiled" in warning


@pytest.mark.parametrize("failing", [torch.float32, torch.bfloat16])
def test_int8_steps_that_fail_to_compile_in_any_dtype_run_uncompiled_with_one_warning(monkeypatch, caplog, failing):
    def backend(graph, inputs):
        return broken() if any(getattr(value, "dtype", None) == failing for value in inputs) else graph.forward

    monkeypatch.setattr(int8, "COMPILER", Compiler("the steps", backend=backend))
    codes, scales = torch.randint(-127, 127, (16, 24), dtype=torch.int8), torch.rand(16, 1)
    for dtype in (torch.float32, torch.bfloat16, torch.bfloat16):
        rows = torch.randn(40, 24, dtype=dtype)
        assert torch.equal(*(int8.forward_product(rows, codes, scales, fused) for fused in (True, False)))
    assert caplog.text.count("so the steps run uncompiled") == 1


def test_a_functions_own_error_is_not_blamed_on_the_compiler(caplog):
    def refuse(rows):
        raise ValueError("its own")

    compiler = Compiler("the checks", backend="eager")
    with pytest.raises(ValueError, match="its own"):
        compiler.run(refuse, torch.ones(2))
    assert not compiler.has_failed
    assert "uncompiled" not in caplog.text
