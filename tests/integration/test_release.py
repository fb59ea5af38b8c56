"""Programs written against a release keep working, and what it stored opens whole.

`release/record.py` made the records by running each release.
"""

import itertools
import json
import re
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import h3core
from h3core.cli import main
from h3core.custom_modules.tuning import Tuning
from h3core.data.cache.store import Cache
from h3core.data.scan.listings import read_listing
from h3core.weights import side_models
from tests.integration.release import surface

RECORDS = Path(surface.__file__).parent
FOR_TRAINING = ("loss", "grad_norm")


@pytest.fixture(params=["67af5f2", "d62e5eb"])
def release(request):
    return request.param


def recorded(release, kind):
    lines = read_lines(RECORDS / release / "surface.jsonl")
    return {name: described for own_kind, name, described in lines if own_kind == kind}


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def positional(parameters):
    stars = [place for place, text in enumerate(parameters) if text.startswith("*")]
    return [text.partition("=")[0] for text in parameters[: min(stars, default=None)]]


def accepts_every_call(now, then):
    """Parameters keep their names, places and defaults. A new one has a default."""
    names_now, names_then = ({text.partition("=")[0] for text in parameters} for parameters in (now, then))
    return (
        positional(now)[: len(positional(then))] == positional(then)
        and names_then - {"*"} <= names_now
        and all(text in now for text in then if "=" in text)
        and all("=" in text or text.startswith("*") or text in then for text in now)
    )


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 c=2 * e=4", True),
        ("b=1 a * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=2 * c=2", False),
        ("a b * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_what_counts_as_a_compatible_signature(now, compatible):
    assert accepts_every_call(now.split(), ["a", "b=1", "*", "c=2"]) == compatible


def breaks(path, then):
    try:
        now = surface.describe(surface.find(path))
    except (ImportError, AttributeError) as error:
        yield f"{path}: {error}"
        return
    if not accepts_every_call(now.get("parameters", []), then.get("parameters", [])):
        yield f"{path} took {then.get('parameters')}, and takes {now.get('parameters')}"
    for base in set(then.get("bases", ())) - set(now.get("bases", ())):
        yield f"{path} is no longer a {base}"
    for name in set(now.get("abstract", ())) - set(then.get("abstract", ())):
        yield f"{path} now requires {name}"
    for key, default in then.get("defaults", {}).items():
        if (found := now["defaults"].get(key, "<gone>")) != default:
            yield f"{path}: the key {key} was {default!r}, and is {found!r}"
    for name, parameters in then.get("members", {}).items():
        found = now["members"].get(name)
        if name not in now["members"]:
            yield f"{path}.{name} is gone"
        elif parameters is None:
            continue
        elif found is None or not (
            found == parameters if name in surface.HOOKS else accepts_every_call(found, parameters)
        ):
            yield f"{path}.{name} took {parameters}, and takes {found}"


def test_every_module_imports_under_its_released_path(release):
    missing = []
    for module in recorded(release, "module"):
        try:
            surface.find(module)
        except ImportError as error:
            missing.append(f"{module}: {error}")
    assert len(recorded(release, "module")) > 100
    assert missing == []


def test_public_names_signatures_hooks_and_config_keys_are_kept(release):
    names = recorded(release, "name")
    assert names["h3core:RunConfig"]["defaults"]["seed"] is not None
    assert [problem for path, described in names.items() for problem in breaks(path, described)] == []


def test_command_lines_are_kept(release):
    commands = surface.commands()
    assert len(recorded(release, "command")) > 5
    for command, flags in recorded(release, "command").items():
        assert_same_flags(commands[command], flags)


def assert_same_flags(now, flags):
    for name, then in flags.items():
        assert now[name]["kind"] in (then["kind"], "_AppendAction" if name in ("--config", "--trigger") else None)
        assert (now[name]["nargs"], now[name]["default"]) == (then["nargs"], then["default"])
        assert now[name]["choices"] is None or set(then["choices"]) <= set(now[name]["choices"])
    assert all(name in flags and flags[name]["required"] for name, flag in now.items() if flag["required"])


@pytest.fixture
def project(release, tmp_path, monkeypatch):
    """The release's working folder, moved to another place."""
    shutil.unpack_archive(RECORDS / release / "files.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def encoded():
    return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.parquet")}


def frames(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(float)


@pytest.mark.parametrize(
    ("release", "run"),
    [*itertools.product(["67af5f2", "d62e5eb"], ["lora", "full"]), ("d62e5eb", "preserving")],
    indirect=["release"],
)
def test_a_released_run_samples_and_goes_on_as_it_would_have(project, run, caplog):
    """With its cache, checkpoint and exports; for `full` its health baseline, and for `preserving` the base's clips."""
    cache, validation = encoded(), project / run / "validation"
    (video,) = (path for path in h3core.sample(f"{run}.yaml") if path.suffix == ".mp4")
    to_base, to_result = (
        np.abs(frames(video) - frames(validation / f"audio_video/step-{step}/sample-00.mp4")).mean() for step in (0, 2)
    )
    assert to_result < to_base

    steps = []
    h3core.train(f"{run}.yaml", ["max_train_steps=4"], callback=lambda progress: steps.append(progress.step))
    assert steps == [3, 4]
    for found, expected in zip(read_lines(f"{run}/metrics.jsonl"), read_lines(f"{run}-metrics.jsonl"), strict=True):
        assert [found[key] for key in FOR_TRAINING] == pytest.approx([expected[key] for key in FOR_TRAINING], rel=1e-3)
    health, expected = read_lines(validation / "metrics.jsonl")[-1], read_lines(f"{run}-validation.jsonl")[-1]
    assert {key: health[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert encoded() == cache
    assert re.findall(r"\n  (\S+) was", caplog.text) in ([], ["max_train_steps"])


@pytest.mark.parametrize("release", ["d62e5eb"], indirect=True)
def test_a_released_listing_and_tuning_record_open(project):
    listings = [path.with_suffix("").name for path in Path("cache").rglob("listings/*/*.jsonl")]
    assert {len(read_listing(Cache("cache"), f"listings/{name}").items) for name in listings} == {2}
    stored = json.loads(Path("preserving/tuning.json").read_text())["tuning"]
    assert json.loads(json.dumps(Tuning.from_dict(stored).to_dict())) == stored


@pytest.mark.parametrize("release", ["d62e5eb"], indirect=True)
def test_a_released_folder_of_prepare_needs_no_model_again(project, monkeypatch):
    pytest.importorskip("scenedetect", reason="needs the prepare extra")
    monkeypatch.setattr(side_models, "look_up", lambda name, flag: (2**30, None))
    monkeypatch.setattr(side_models, "load", None)
    clip, still = read_lines("prepared/metadata.jsonl")
    flags = ["prepared", "--no-describe", "--speech-model", "openai/whisper-tiny"]
    shutil.copytree("prepared", "as-released")
    assert main(["prepare", "clips", *flags]) == 0
    corrected = clip["caption"].replace("Background sound, with no speech.", "Sound is heard.")  # it cannot know that
    assert read_lines("prepared/metadata.jsonl") == [clip | {"caption": corrected}, still]

    shutil.rmtree("prepared")
    shutil.move("as-released", "prepared")
    shutil.move("clips", "footage")
    Path("prepared/metadata.jsonl").write_text(json.dumps(clip | {"caption": "mine"}))
    assert main(["prepare", "footage", *flags]) == 0
    assert read_lines("prepared/metadata.jsonl") == [clip | {"caption": "mine", "video": "../footage/00.mp4"}]


def test_the_released_comfyui_lora_holds_the_same_weights(project):
    assert main(["convert", "lora/lora_comfyui.safetensors", "back.safetensors", "--to", "diffusers"]) == 0
    back, stored = load_file("back.safetensors"), load_file("lora/pytorch_lora_weights.safetensors")
    assert back.keys() == stored.keys()
    for down in (name for name in stored if ".lora_A." in name):
        up = down.replace(".lora_A.", ".lora_B.")
        assert stored[up].any()
        torch.testing.assert_close(back[up] @ back[down], stored[up] @ stored[down])
