"""A stand-in for CUDA's streams, on the CPU, that takes the worst order a GPU may take.

- A copy to or from pinned memory on the side stream runs only when something waits for it.
- New memory holds NaN.
- A copy that was not ordered after the last kernel on its memory moves garbage.
- Device memory that is freed before its copy has run belongs to the next kernel: the copy reads garbage from it, or
  overwrites that kernel's result.
"""

import weakref
from collections import deque
from contextlib import contextmanager
from typing import NamedTuple

import torch

from h3core.custom_modules.memory import host, pinning
from h3core.stock import TorchDispatchMode

aten = torch.ops.aten
GARBAGE = 255  # NaN in every floating-point type


def address(tensor):
    return tensor.untyped_storage().data_ptr()


class Copy(NamedTuple):
    piece: torch.Tensor  # on the host
    storage: weakref.ref  # on the device; a queued copy does not keep it alive
    offset: int
    to_host: bool
    too_early: bool


class ComputeStream:
    def __init__(self, side):
        self.side = side

    def wait_event(self, event):
        self.side.run_until(event)


class SideStream:
    def __init__(self, gpu):
        self.gpu, self.queue = gpu, deque()
        self.finished = 0  # copies
        self.ordered_after = 0  # kernels

    def wait_stream(self, _):
        self.ordered_after = self.gpu.kernels

    def wait_event(self, _):
        """Its own events order nothing new."""

    def record_event(self):
        return self.finished + len(self.queue)

    def synchronize(self):
        self.run_until(self.record_event())

    def run_until(self, event):
        with self.gpu.using(None):
            while self.finished < event:
                self.finished += 1
                self.run(self.queue.popleft())

    def run(self, copy):
        storage = copy.storage()
        if storage is None:
            if copy.to_host:
                copy.piece.fill_(GARBAGE)
            else:
                self.gpu.stray_write = True
            return
        on_device = torch.empty(0, dtype=torch.uint8).set_(storage, copy.offset, copy.piece.shape)
        target, source = (copy.piece, on_device) if copy.to_host else (on_device, copy.piece)
        target.copy_(torch.full_like(source, GARBAGE) if copy.too_early else source)


class LazyGpu(TorchDispatchMode):
    """Within it every tensor counts as on the device, but for host tensors' pieces and those passed to `on_host`."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.side = SideStream(self)
        self.current = self.compute = ComputeStream(self.side)
        self.kernels, self.last_kernel = 0, {}  # by address
        self.pinned, self.host, self.pinnable = {}, {}, float("inf")
        self.stray_write = False
        monkeypatch.setattr(host, "side_stream", lambda device: self.side)
        monkeypatch.setattr(host, "is_on_host", lambda tensor: address(tensor) in self.host)
        monkeypatch.setattr(pinning, "allocate_pinned", self.pin)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self.using)
        new_piece = host.HostTensor._new_piece
        monkeypatch.setattr(host.HostTensor, "_new_piece", lambda *arguments: self.on_host(new_piece(*arguments)))

    @property
    def pinned_bytes(self):
        return sum(map(len, self.pinned.values()))

    def pin(self, size):
        if self.pinned_bytes + size > self.pinnable:
            raise RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later.")
        buffer = torch.empty(size, dtype=torch.uint8)
        self.pinned[address(buffer)] = buffer
        return buffer

    def on_host(self, tensor):
        self.host[address(tensor)] = tensor
        return tensor

    @contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten.copy_.default and self.current is self.side:
            return self.enqueue(*args[:2])
        result = op(*args, **kwargs or {})
        if self.current is not self.compute or op.is_view:
            return result
        self.kernels += 1
        for output in result if isinstance(result, tuple | list) else [result]:
            if torch.is_tensor(output) and not output.is_meta:
                self.last_kernel[address(output)] = self.kernels
        if op in (aten.empty_strided.default, aten.empty.memory_format) and not result.is_meta:
            result.untyped_storage().fill_(GARBAGE)
        if self.stray_write and op in (aten.mm.default, aten.addmm.default):
            self.stray_write = False
            result.fill_(torch.nan)
        return result

    def enqueue(self, target, source):
        to_host = address(target) in self.host
        if to_host and address(source) in self.host:  # no stream takes part
            return target.copy_(source)
        piece, on_device = (target, source) if to_host else (source, target)
        too_early = self.last_kernel.get(address(on_device), 0) > self.side.ordered_after
        storage = weakref.ref(on_device.untyped_storage())
        self.side.queue.append(Copy(piece, storage, on_device.storage_offset(), to_host, too_early))
        if address(piece) not in self.pinned:  # the driver holds the host back for pageable memory
            self.side.run_until(self.side.record_event())
        return target
