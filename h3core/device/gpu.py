"""Which GPU a run has, whether it can train H3, and why there is none."""

from __future__ import annotations

import os
import platform

import torch

from h3core.device.host import GIB, host_system
from h3core.errors import ConfigError

AMPERE = (8, 0)  # the first compute capability with fused attention in bf16
INSTALL_CUDA_TORCH = (
    "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu130"
)


def describe_device(device: torch.device) -> str:
    """Name a device, for example "NVIDIA GeForce RTX 4090 (24.0 GiB)" or "CPU"."""
    if device.type != "cuda":
        return device.type.upper()
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} ({card.total_memory / GIB:.1f} GiB)"


def why_no_gpu() -> str:
    """Say why a run is on the CPU, and how to fix that."""
    system = host_system()
    if system == "macos":
        reason = "Apple's GPU is not used: it lacks the float64 that H3's positions need."
        if platform.machine() != "arm64":
            reason = "macOS has no CUDA."
        return f"{reason} Train on a machine with an NVIDIA card."
    if torch.version.cuda is None and torch.version.hip is None:
        usual = ", as pip's default torch for Windows is" if system == "windows" else ""
        return f"torch {torch.__version__} is built without CUDA{usual}. Install a CUDA build: {INSTALL_CUDA_TORCH}"
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return "ACCELERATE_USE_CPU is set, as `accelerate launch --cpu` does. Unset it, or launch without --cpu."
    if torch.cuda.is_available():
        return "torch sees a GPU, but accelerate was already set up for the CPU in this process. Start a new process."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU. Unset it."
    return missing_driver(visible)


def missing_driver(visible: str | None) -> str:
    if torch.version.hip:
        message = "torch finds no AMD card with a working ROCm driver. Check that `rocm-smi` lists the card."
    else:
        where = " in Windows, not inside WSL" if host_system() == "wsl" else ""
        message = (
            f"torch finds no NVIDIA card with a driver for CUDA {torch.version.cuda}. If `nvidia-smi` fails or shows "
            f"an older CUDA version, install the current driver{where}. A container needs `--gpus all`."
        )
    if visible is not None:
        message += f" Also check that CUDA_VISIBLE_DEVICES={visible!r} names a card that exists."
    return message


def require_fused_attention(device: torch.device) -> None:
    """Refuse an NVIDIA card that has no fused attention in bf16. ROCm numbers its cards differently, and passes."""
    if device.type != "cuda" or torch.version.hip:
        return
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < AMPERE:
        raise ConfigError(
            "",
            f"{describe_device(device)} has compute capability {major}.{minor}, so it has no fused attention in bf16. "
            "Without that, one clip's attention needs about 48 GiB. Use a GeForce RTX 30 series card, an A100 or "
            "anything newer. If you have several cards, choose one with CUDA_VISIBLE_DEVICES.",
        )
