"""Build the simulated card's libraries, and give the environment in which a new process runs on it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from h3core.files import atomic

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
TORCH_LIBRARIES = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so")
# These stay the real runtime's: they need no card, and torch's start depends on them.
LEFT_REAL = re.compile("egisterFat|RegisterFunc|RegisterVar|GetError")
# torch and Triton look these up while they run, so no library lists them.
DRIVER_FUNCTIONS = (
    *("cuInit", "cuDriverGetVersion", "cuDeviceGetCount", "cuDevicePrimaryCtxRetain", "cuMemMap", "cuMemSetAccess"),
    *("cuCtxGetDevice", "cuCtxSetCurrent", "cuCtxGetLimit", "cuCtxSetLimit", "cuPointerGetAttributes"),
    *("cuModuleLoad", "cuModuleLoadData", "cuModuleUnload", "cuModuleGetFunction"),
    *("cuFuncSetAttribute", "cuFuncSetCacheConfig", "cuLaunchKernel", "cuLaunchKernelEx"),
)


@dataclass(frozen=True)
class Card:
    mib: int = 24 * 1024
    pinned_mib: int = 2**20  # the most host memory that can be pinned
    values: bool = True  # without them, large copies are skipped
    process_mib: int = 6 * 1024  # a process that really takes more RAM than this is ended

    def environment(self):
        folder = built()
        return os.environ | {
            "LD_PRELOAD": f"{folder / 'libcuda.so.1'} {folder / 'libnvidia-ml.so.1'}",
            "TRITON_LIBCUDA_PATH": str(folder),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "SIMULATED_CARD_MIB": str(self.mib),
            "SIMULATED_CARD_PINNED_MIB": str(self.pinned_mib),
            "SIMULATED_CARD_VALUES": str(int(self.values)),
            "SIMULATED_CARD_PROCESS_MIB": str(self.process_mib),
        }


def built():
    """The folder of the two libraries. They are built once for each version of torch and of their sources."""
    site = Path(importlib.util.find_spec("torch").origin).parent.parent
    libraries = [site / "torch" / "lib" / name for name in TORCH_LIBRARIES]
    headers = [site / "nvidia/cu13/include", site / "triton/backends/nvidia/include"]
    if sys.platform != "linux" or not shutil.which("gcc") or not all(path.exists() for path in libraries + headers):
        raise SystemExit("The simulated card needs Linux, gcc, and a build of torch for CUDA 13.")
    sources = b"".join((HERE / name).read_bytes() for name in ("runtime.c", "nvml.c", "build.py"))
    key = hashlib.sha256(sources + importlib.metadata.version("torch").encode()).hexdigest()[:16]
    folder = user_cache_path("h3core-simulated-card") / key
    if not folder.exists():
        with atomic(folder) as partial:
            partial.mkdir()
            # Weak, so that runtime.c's own functions go first.
            stubs = (f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in functions_used(libraries))
            (partial / "stubs.c").write_text("".join(stubs))
            compile_library(partial / "libcuda.so.1", [HERE / "runtime.c", partial / "stubs.c"], headers)
            compile_library(partial / "libnvidia-ml.so.1", [HERE / "nvml.c"], [])
    return folder


def functions_used(libraries):
    """The functions of CUDA and cuBLAS that torch calls."""
    symbols = subprocess.run(["nm", "-D", "--undefined-only", *libraries], check=True, capture_output=True, text=True)
    names = re.findall(r" U (_*cuda[A-Z]\w*|cublas\w*)", symbols.stdout)
    return sorted({name for name in names if not LEFT_REAL.search(name)} | set(DRIVER_FUNCTIONS))


def compile_library(target, sources, headers):
    options = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{target.name}", *(f"-I{folder}" for folder in headers)]
    subprocess.run(["gcc", *options, *sources, "-o", target, "-ldl"], check=True)
