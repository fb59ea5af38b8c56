"""One block of the real size with random weights, to check and time a setting on."""

from __future__ import annotations

import copy
import statistics
import time
import warnings
from dataclasses import replace
from typing import NamedTuple

import torch

from h3core.custom_modules.attn_config import AttnConfig
from h3core.custom_modules.block import ConfigurableBlock
from h3core.custom_modules.checks.exactness import check_processors
from h3core.custom_modules.loading import empty_transformer
from h3core.custom_modules.memory.quantization import QuantizedLinear, int8_layers, set_int8_products
from h3core.custom_modules.memory.recompute import BlockPlan
from h3core.custom_modules.modulation import MODALITIES, table_runs
from h3core.custom_modules.processors.attention import DenseAttention
from h3core.custom_modules.rows import PackedSequence
from h3core.custom_modules.tuning.job import TuningJob
from h3core.custom_modules.tuning.record import Setting, Timing, set_backend
from h3core.errors import ProcessorError
from h3core.packing import PackedLayout
from h3core.weights.codes import rotation_matrix

LEAST_REPEATS = 2
CHECKED_HEADS, CHECKED_ROWS = 2, 300
KERNEL_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 3e-2}
INT8_TOLERANCE = 0.1  # of one layer, whose rounding to 8 bits makes about 0.01


class Seconds(NamedTuple):
    forward: float
    forward_backward: float


def now(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def random_copy(block: ConfigurableBlock, device: torch.device) -> ConfigurableBlock:
    """A copy of an empty block on the device, whose layers keep the size of their input."""
    block = copy.deepcopy(block).to_empty(device=device)
    for buffer in block.buffers():
        buffer.zero_()
    for weight in block.parameters():
        if not weight.is_floating_point():
            weight.random_(-127 if weight.dtype == torch.int8 else 0, 127)  # as fp8, 127 would be NaN
        elif weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.fill_(1)
    for layer in block.modules():
        if isinstance(layer, QuantizedLinear):
            layer.scales.fill_(layer.in_features**-0.5 / (1 if layer.scheme == "nf4" else 100))
            if layer.rotation is not None:
                layer.rotation.copy_(rotation_matrix(len(layer.rotation)))
    return block


class BlockBench:
    """Runs a copy of the job's block as a run would, but not compiled, and with nothing on the host."""

    def __init__(self, job: TuningJob, seconds: float) -> None:
        self.job, self.seconds, self.device = job, seconds, job.device
        self.dtype = job.block.norm1.weight.dtype
        with job.model.activate(job.attn_config):  # so that the copy has its adapters active
            self.block = random_copy(job.block, job.device)
        self.model = empty_transformer({**job.model.config, "num_layers": 1}, self.dtype)
        self.model.transformer_blocks = torch.nn.ModuleList([self.block])
        self.model.block_plans = [BlockPlan(job.keep)]
        self.model.attn_config = AttnConfig(attention=job.specs.attention, mlp=job.specs.mlp)
        self.model.checked_kernels.add(job.specs.attention)  # a candidate that cannot be kept shows it in its time
        self.model.rope.to(job.device)
        self.lengths_met = 0
        self.right_backends: set[str | None] = {None}

    def measure(self, setting: Setting) -> Timing:
        """Time a setting. Raises if it fails, or if its results are wrong."""
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():  # torch explains each kernel it lacks
            if setting.backend not in self.right_backends:
                self.check_backend(setting.backend)
                self.right_backends.add(setting.backend)
            if self.job.chooses_int8 and setting.int8_products != "none":
                self.check_int8(setting)
            set_backend(self.block, setting.backend)
            set_int8_products(self.block, setting.int8_products)
            return self.time()

    def time(self) -> Timing:
        layout, started = self.job.layout, now(self.device)
        self.run(layout)  # loads kernels, and fills the allocator's pool
        runs = [self.run(layout) for _ in range(LEAST_REPEATS)]
        while now(self.device) - started < self.seconds:
            runs.append(self.run(layout))
        forward = statistics.median(run.forward for run in runs)
        forward_backward = statistics.median(run.forward_backward for run in runs)
        # Only what exceeds the slowest pass counts, since one pass's noise is multiplied by the number of lengths.
        slowest = max(run.forward_backward for run in runs)
        return Timing(forward, forward_backward, max(0.0, self.run(self.new_layout()).forward_backward - slowest))

    def new_layout(self) -> PackedLayout:
        """Return the job's layout with a few more text rows, so that its length is new to every candidate."""
        self.lengths_met += 1
        first, *others = self.job.layout.runs
        return replace(self.job.layout, runs=(first._replace(length=first.length + self.lengths_met), *others))

    def run(self, layout: PackedLayout) -> Seconds:
        sequence = self.sequence(layout)
        shape = (1, layout.num_rows, self.model.config.hidden_size)
        rows, grad = (torch.randn(shape, dtype=self.dtype, device=self.device) for _ in range(2))
        started = now(self.device)
        output = self.model.run_blocks(rows.requires_grad_(), sequence)
        between = now(self.device)
        output.backward(grad)
        ended = now(self.device)
        self.block.zero_grad()
        return Seconds(between - started, ended - started)

    def sequence(self, layout: PackedLayout) -> PackedSequence:
        lengths, rows = zip(*table_runs(layout), strict=True)
        table_rows = torch.tensor(rows).repeat_interleave(torch.tensor(lengths)).to(self.device)
        timestep = torch.rand(max(run.time_index for run in layout.runs) + 1, device=self.device)
        temb = torch.randn(len(timestep), self.block.adaln_proj.linear.in_features, device=self.device)
        unused = table_rows[:0]  # by the blocks
        return PackedSequence(
            layout=layout,
            timestep=timestep,
            timestep_indices=table_rows // MODALITIES,
            table_rows=table_rows,
            text_indices=unused,
            video_indices=unused,
            audio_indices=unused,
            rotary_emb=self.model.rope(100 * torch.rand(layout.num_rows, 3, device=self.device)),
            temb=temb,
            block_temb=temb,
        )

    def check_backend(self, backend: str | None) -> None:
        """Run the exactness check, then compare the kernel with the default at the real length, where it may differ."""
        check_processors(AttnConfig(attention={"backend": backend}), self.device, self.dtype)
        shape = (1, self.job.layout.num_rows, CHECKED_HEADS, self.model.config.attention_head_dim)
        *inputs, grad = (torch.randn(shape, dtype=self.dtype, device=self.device).requires_grad_() for _ in range(4))

        def results(backend: str | None) -> list[torch.Tensor]:
            query, key, value = inputs
            output = DenseAttention(backend).attend(query, key, value, self.job.layout)
            return [output, *torch.autograd.grad(output, inputs, grad)]

        require_close(results(backend), results(None), KERNEL_TOLERANCE[self.dtype], "the default kernel's")

    def check_int8(self, setting: Setting) -> None:
        """Compare each int8 layer with its dequantised product."""
        for layer in int8_layers(self.block).values():
            rows, grad = (
                torch.randn(1, CHECKED_ROWS, width, dtype=self.dtype, device=self.device)
                for width in (layer.in_features, layer.out_features)
            )
            results = []
            for mode in (setting.int8_products, "none"):
                set_int8_products(layer, mode)
                output = layer(rows.requires_grad_())
                results.append([output, *torch.autograd.grad(output, rows, grad)])
            found, expected = results
            require_close(found, expected, INT8_TOLERANCE, "the dequantised products'")


def require_close(found: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float, whose: str) -> None:
    for one, other in zip(found, expected, strict=True):
        difference = ((one.float() - other.float()).norm() / other.float().norm()).item()
        if not difference <= tolerance:
            raise ProcessorError(f"its results differ from {whose} by {difference:.1e} of their size.")
