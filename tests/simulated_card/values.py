"""Give the simulated card's tensors their values.

Each operator runs twice. torch's real CUDA code checks the arguments and allocates the results, but its kernels do
nothing. Then the CPU computes the values and writes them in, which it can since device memory is host memory.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.simulated_card.kernels import KERNELS

CPU = torch.device("cpu")
# These launch no kernel.
NEED_NO_VALUES = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_", "_unsafe_view"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "is_same_size"),
    "_has_compatible_shallow_copy_type",
}
# The CUDA code of these cannot run, so only their devices are checked. The first read a kernel's result on the host,
# and the others need cuDNN, cuSOLVER, cuFFT or NVRTC.
CPU_ALONE = {
    *("nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount", "equal", "allclose"),
    *("repeat_interleave", "isin"),
    *("convolution", "convolution_backward", "_linalg_svd", "_fft_r2c", "_fft_c2r", "_fft_c2c"),
    *("prod", "cumprod", "sinc"),
}
# A card sums these in float32. Many CPUs are also hundreds of times slower in 16 bits.
SUMMED_IN_FLOAT32 = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def device_of(value):
    device = value.device if isinstance(value, torch.Tensor | torch.Generator) else value
    return device.type if isinstance(device, torch.device) else None


def on_host(value):
    """The same argument for the CPU. A tensor shares its memory with the one on the card."""
    if device_of(value) != "cuda":
        return value
    if not isinstance(value, torch.Tensor):
        return CPU if isinstance(value, torch.device) else None
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype, device=CPU).set_(
        memory, value.storage_offset(), value.shape, value.stride()
    )


def widened(value):
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.half) else value


class Call:
    """One call of an operator."""

    def __init__(self, operator, args, kwargs):
        self.operator, self.name, self.args, self.kwargs = operator, operator._opname, args, kwargs
        self.named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        self.written = tensors_in([self.named.get(a.name) for a in operator._schema.arguments if a.is_write])

    def run(self):
        return self.operator(*self.args, **self.kwargs)

    def needs_cpu_alone(self):
        is_masked = any(index.dtype == torch.bool for index in tensors_in(self.named.get("indices")))
        return self.name in CPU_ALONE or is_masked

    def check_devices(self):
        """As the CUDA code would. Indices and single numbers may stay on the host."""
        others = {name: value for name, value in self.named.items() if name != "indices" or not self.args[0].is_cuda}
        if any(tensor.ndim and not tensor.is_cuda for tensor in tensors_in(others)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {self.operator}")

    def seed(self):
        """For an operator that draws on the card: a number that stands for the state of the card's generator."""
        if torch.Tag.nondeterministic_seeded not in self.operator.tags or self.name in KERNELS:
            return None
        generator = self.named.get("generator") or torch.cuda.default_generators[0]
        return hash((generator.initial_seed(), generator.get_offset())) % 2**63 if device_of(generator) == "cuda" else 0

    def values(self, copies, seed):
        """The CPU's results. It writes to `copies`, by the ids of the tensors that they stand for."""
        args, kwargs = tree_map(lambda a: copies[id(a)] if id(a) in copies else on_host(a), (self.args, self.kwargs))
        if self.name in KERNELS:
            return KERNELS[self.name](**dict(zip(self.named, args, strict=False)), **kwargs)
        if self.name in SUMMED_IN_FLOAT32 and not copies:
            return self.operator(*map(widened, args), **kwargs).to(kwargs.get("out_dtype") or self.args[0].dtype)
        if seed is None:
            return self.operator(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.operator(*args, **kwargs)


class Values(TorchDispatchMode):
    """Within this mode, operators on the simulated card give the right results."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        if operator.is_view or operator._opname in NEED_NO_VALUES or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        devices = set(map(device_of, tree_leaves((args, kwargs))))
        if "cuda" not in devices or "meta" in devices:
            return self.off_the_card(operator, args, kwargs)
        if "cudnn" in operator._opname:
            raise RuntimeError("The simulated card has no cuDNN.")
        return self.on_the_card(Call(operator, args, kwargs))

    def off_the_card(self, operator, args, kwargs):
        return operator(*args, **kwargs)

    def on_the_card(self, call):
        # The CUDA code may copy into its outputs, and moves the generator on, so both are read before it runs.
        copies, seed = {id(tensor): on_host(tensor).clone() for tensor in call.written}, call.seed()
        if call.needs_cpu_alone():
            call.check_devices()
            values = call.values(copies, seed)
            result = call.written[0] if call.written else tree_map(empty_on_card, values)
        else:
            result = call.run()
            values = call.values(copies, seed)
        for tensor in call.written:
            on_host(tensor).copy_(copies[id(tensor)])
        for output, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
            if isinstance(output, torch.Tensor) and isinstance(value, torch.Tensor) and id(output) not in copies:
                on_host(output).copy_(value.reshape(output.shape))
        return result


def empty_on_card(value):
    return torch.empty_like(value, device="cuda") if isinstance(value, torch.Tensor) else value


@contextmanager
def with_values():
    """The scope in which the simulated card can be used."""
    plain_repr = torch.Tensor.__repr__

    def host_repr(tensor, **options):  # printing leaves all modes, and would read sizes from kernels that never ran
        return f"cuda:{plain_repr(on_host(tensor.detach()))}" if tensor.is_cuda else plain_repr(tensor, **options)

    # Triton's kernels would give no values, so compiled graphs run torch's own operators.
    with (
        mock.patch.object(torch.Tensor, "__repr__", host_repr),
        torch.compiler.set_stance(force_backend="aot_eager"),
        Values(),
    ):
        yield
