"""h3core.device on stand-ins for other machines and their cards."""

import math
import platform
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from h3core import ConfigError, device, stock
from h3core.device import GIB
from h3core.device.allocator import ALLOCATOR_VARIABLES

CUDA = torch.device("cuda")
SYSTEMS = {
    "linux": ("linux", "6.8.0-45-generic"),
    "wsl": ("linux", "5.15.167.4-microsoft-standard-WSL2"),
    "windows": ("win32", "11"),
    "macos": ("darwin", "24.1.0"),
}


@pytest.fixture
def machine(monkeypatch):
    """`machine(system, **functions of torch.cuda)`: 32 GiB of RAM with 28 free, and a working CUDA build."""
    for name in (*ALLOCATOR_VARIABLES, "CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)

    def become(system="linux", cuda="13.0", hip=None, **functions):
        name, release = SYSTEMS[system]
        monkeypatch.setattr(device.host, "sys", SimpleNamespace(**vars(sys) | {"platform": name}))
        monkeypatch.setattr(platform, "release", lambda: release)
        monkeypatch.setattr(platform, "machine", lambda: "arm64")
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=32 * GIB, available=28 * GIB))
        monkeypatch.setattr(device.host, "cgroup_limits", list)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        for name, function in ({"is_available": lambda: True, "is_initialized": lambda: False} | functions).items():
            monkeypatch.setattr(torch.cuda, name, function)

    return become


@pytest.mark.parametrize(("system", "limit"), [("linux", math.inf), ("windows", 16), ("wsl", 1)])
def test_only_pinning_is_limited(machine, system, limit):
    machine(system)
    assert device.host_system() == system
    assert (device.free_host_memory(), device.pinning_limit()) == (28 * GIB, limit * GIB)
    assert device.pinning_limit(64 * GIB, "windows") == 32 * GIB


@pytest.mark.parametrize(
    ("options", "variable", "wanted"),
    [
        ({}, None, ["expandable_segments:True"]),
        ({"system": "windows"}, None, ["max_split_size_mb:64"]),
        ({"system": "wsl"}, None, ["max_split_size_mb:64"]),
        ({"is_initialized": lambda: True, "memory_reserved": lambda: 0}, None, ["expandable_segments:True"]),
        ({"is_initialized": lambda: True, "memory_reserved": lambda: 2**21}, None, []),
        ({"is_available": lambda: False}, None, []),
        ({}, "PYTORCH_ALLOC_CONF", []),
        ({}, "PYTORCH_CUDA_ALLOC_CONF", []),
    ],
)
def test_the_allocator_is_set_for_its_system_unless_somebody_has_chosen(
    machine, monkeypatch, options, variable, wanted
):
    machine(**options)
    monkeypatch.setattr(stock, "set_allocator_settings", (settings := []).append)
    if variable:
        monkeypatch.setenv(variable, "max_split_size_mb:128")
    device.configure_allocator()
    assert settings == wanted


@pytest.mark.parametrize(
    ("system", "own", "within"),
    [("windows", 1, 22.75 / 24), ("wsl", 1, 22.75 / 24), ("linux", 1, 1), ("wsl", 0.5, 0.5)],
)
def test_memory_is_capped_where_the_driver_would_spill(machine, system, own, within):
    fractions = [own]
    machine(
        system,
        mem_get_info=lambda _: (21 * GIB, 24 * GIB),
        memory_reserved=lambda _: 2 * GIB,
        get_per_process_memory_fraction=lambda _: fractions[-1],
        set_per_process_memory_fraction=lambda fraction, _: fractions.append(fraction),
    )
    with pytest.raises(KeyError) as error, device.capped_memory(CUDA):
        raise KeyError(fractions[-1])
    assert (error.value.args[0], fractions[-1]) == (within, own)


def test_the_cache_is_emptied_only_between_sizes(machine):
    events = []
    machine(empty_cache=lambda: events.append("emptied"))
    watcher = device.SizeWatcher(CUDA)
    for size in (22, 22, 124, 22):
        watcher.before(size)
        events.append(size)
    assert events == [22, 22, "emptied", 124, "emptied", 22]


@pytest.mark.parametrize(
    ("options", "environment", "words"),
    [
        ({"system": "windows", "cuda": None}, {}, "for Windows is. Install a CUDA build: pip install"),
        ({"system": "macos", "cuda": None}, {}, "Apple's GPU"),
        ({}, {"CUDA_VISIBLE_DEVICES": ""}, "hides every GPU"),
        ({}, {"CUDA_VISIBLE_DEVICES": "3"}, "CUDA_VISIBLE_DEVICES='3' names a card"),
        ({"is_available": lambda: True}, {"ACCELERATE_USE_CPU": "true"}, "ACCELERATE_USE_CPU"),
        ({"system": "wsl"}, {}, "driver in Windows"),
        ({"cuda": None, "hip": "7.1"}, {}, "ROCm"),
    ],
)
def test_why_there_is_no_gpu(machine, monkeypatch, options, environment, words):
    machine(**{"is_available": lambda: False} | options)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert words in device.why_no_gpu()


def test_a_card_before_ampere_is_refused(machine):
    card = {"get_device_properties": lambda _: SimpleNamespace(name="TITAN RTX", total_memory=24 * GIB)}
    for capability, hip in (((8, 0), None), ((12, 0), None), ((7, 5), "7.1")):
        machine(hip=hip, get_device_capability=lambda _, capability=capability: capability, **card)
        device.require_fused_attention(CUDA)
    machine(get_device_capability=lambda _: (7, 5), **card)
    device.require_fused_attention(torch.device("cpu"))
    with pytest.raises(ConfigError, match=r"TITAN RTX \(24.0 GiB\) has compute capability 7.5"):
        device.require_fused_attention(CUDA)
