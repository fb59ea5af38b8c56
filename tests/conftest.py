import gc
import os
import random
from contextlib import nullcontext

os.environ |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_SILENT": "true", "OMP_NUM_THREADS": "1"}

import numpy as np
import pytest
import torch
from hypothesis import settings

from tests.simulated_card import is_simulated
from tests.simulated_card.values import with_values
from tests.support import CHILDREN, draw_clip, write_random_checkpoint

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
gc.set_threshold(20_000)  # tiny models spend their time in Python, and much of that in the collector
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHILDREN)]))


# `make quick` runs these and any test marked `quick`, but for those marked `slow`.
QUICK = (
    "tests/config/",
    "tests/custom_modules/",
    "tests/integration/test_release.py",
    "tests/test_",
    "tests/weights/",
)
LONGEST = ("test_every_layout", "test_browser.py", "test_inductor_needs_few_graphs")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:  # before `-m` selects
        if item.nodeid.startswith(QUICK) and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.quick)
    yield
    start_with_the_longest(items)


def start_with_the_longest(items):
    """Deal the longest tests to the heads of the two workers' halves, so that none is left for last."""
    longest = [item for name in LONGEST for item in items if name in item.nodeid]
    rest = [item for item in items if item not in longest]
    middle = max(0, len(items) // 2 - len(longest[::2]))
    items[:] = [*longest[::2], *rest[:middle], *longest[1::2], *rest[middle:]]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True, scope="session")
def simulated_card():
    with with_values() if is_simulated() else nullcontext():
        yield


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    import datasets

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("wandb"))
    datasets.config.HF_DATASETS_CACHE = tmp_path_factory.mktemp("datasets")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """No test finds what an earlier one encoded."""
    monkeypatch.setenv("H3CORE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def shared_cache(empty_cache, tmp_path_factory, monkeypatch):
    """For tests that are not about encoding, which takes longer than their steps."""
    monkeypatch.setenv("H3CORE_CACHE", str(tmp_path_factory.getbasetemp() / "shared-cache"))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A run collects garbage whenever it frees a model, and would walk all the imported libraries each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """No test's draws depend on which tests ran before it."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_validation_fails_unseen(request, caplog):
    """Training only reports such a failure, so a test would pass over it."""
    yield
    if "failed_validation" not in request.node.name:
        assert [record.exc_text for record in caplog.get_records("call") if record.exc_info] == []


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    write_random_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Three clips of 22 frames; `mute.mp4` has no sound. Tests that change files draw their own."""
    folder = tmp_path_factory.mktemp("clips")
    draw_clip(folder / "red.mp4", "a red circle bounces", phase=3)
    draw_clip(folder / "blue.mp4", "blue", colour="blue", pitch="high", phase=9)
    draw_clip(folder / "mute.mp4", "green and mute", colour="green", sound=False)
    return folder


@pytest.fixture
def make_config(checkpoint, clips, tmp_path):
    """`make_config({trainer keys}, {a second trainer's}, run_key=...)`"""

    def quick(own):
        return {} if "FromScratch" in own.get("trainer_name", "") else {"health_samples": 0}

    def make(*trainers, **run):
        trainer = {"trainer_name": "audio_video", "dataset_name": str(clips), "resolution": 64, "num_frames": 22}
        trainer["validation_num_inference_steps"] = 3
        return {
            "pretrained_model_name_or_path": str(checkpoint),
            "output_dir": str(tmp_path / "run"),
            "max_train_steps": 2,
            "mixed_precision": "no",
            "memory": {"keep": "inputs"},
            "report_to": [],
            "check_base": False,  # its weights are random
            "lora": {"rank": 4},
            "trainers": [trainer | quick(own) | own for own in trainers or [{}]],
        } | run

    return make
