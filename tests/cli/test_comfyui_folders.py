"""Where `init --comfyui` looks for models, what it says of that, and which files it passes over."""

import pytest

from h3core import load_config
from h3core.cli.main import main
from h3core.weights.comfyui import folders
from h3core.weights.convert import convert
from h3core.weights.pretrained import MINI_FOLDER

NAME = "minimax_h3_fl2va_bf16.safetensors"


@pytest.fixture(autouse=True)
def own_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folders, "user_config_path", lambda name, **_: tmp_path / "settings" / name)
    monkeypatch.setattr(folders, "WSL_DRIVES", tmp_path / "mnt")
    monkeypatch.setattr(folders, "host_system", lambda: "linux")
    (tmp_path / "ComfyUI" / "models").mkdir(parents=True)


def put_transformer(folder):
    convert(MINI_FOLDER / "transformer", folder / NAME, "comfyui")
    return folder / NAME


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def found_by_init(folder="ComfyUI"):
    code = main(["init", "--comfyui", folder, "--model", "mini"])
    return load_config("run.yaml").transformer_path if code == 0 else None


@pytest.mark.parametrize("place", ["settings/ComfyUI", "ComfyUI"])
@pytest.mark.parametrize("key", ["", "unet: models/diffusion_models"], ids=["its base alone", "a named folder"])
def test_the_desktop_apps_paths_file_is_read(tmp_path, capsys, place, key):
    file = put_transformer(tmp_path / "store/models/diffusion_models")
    write(
        tmp_path / place / "extra_models_config.yaml", f"comfyui_desktop:\n  base_path: {tmp_path / 'store'}\n  {key}"
    )
    assert found_by_init() == str(file)
    said = capsys.readouterr().out
    assert all(f"Looked in {tmp_path / name / 'models'}\n" in said for name in ("ComfyUI", "store"))


def test_under_wsl_the_paths_of_windows_lead_to_its_drives(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "host_system", lambda: "wsl")
    file, user = put_transformer(tmp_path / "mnt/d/AI store/big/unet"), tmp_path / "mnt/c/Users/maren"
    (user / "Documents/ComfyUI/models").mkdir(parents=True)
    paths = "mine:\n  base_path: D:\\AI store\\\n  diffusion_models: big\\unet\n"
    write(user / "AppData/Roaming/ComfyUI/extra_models_config.yaml", paths)
    assert found_by_init(r"C:\Users\maren\Documents\ComfyUI") == str(file)


def test_a_search_that_finds_nothing_says_where_it_looked(tmp_path, capsys):
    write(tmp_path / "ComfyUI/extra_model_paths.yaml", "mine:\n  base_path: D:\\store\n  vae: vae\n")
    assert found_by_init() is None
    said = capsys.readouterr().err
    assert f"Looked in {tmp_path / 'ComfyUI' / 'models'}" in said
    assert "settings name D:\\store" in said


@pytest.mark.parametrize(
    ("sign", "words"), [(".aria2", "is an unfinished download"), (".part", ".part is beside it"), (None, "all zeros")]
)
def test_an_unfinished_download_is_passed_over_for_a_whole_file(tmp_path, capsys, sign, words):
    unfinished = put_transformer(tmp_path / "ComfyUI/models/diffusion_models")
    data = unfinished.read_bytes()
    (whole := unfinished.with_name("other_fl2va.safetensors")).write_bytes(data)
    if sign:
        unfinished.with_name(NAME + sign).touch()
    else:
        unfinished.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert found_by_init() == str(whole)
    assert any(
        line.startswith(f"  Not used: {unfinished}") and words in line for line in capsys.readouterr().out.splitlines()
    )


def test_a_broken_paths_file_stops_the_search_only_if_it_lies_in_the_given_folder(tmp_path, capsys):
    file = put_transformer(tmp_path / "ComfyUI/models/diffusion_models")
    write(tmp_path / "settings/ComfyUI/extra_models_config.yaml", "a: [")
    assert found_by_init() == str(file)
    assert "The paths file of ComfyUI's desktop app is ignored" in capsys.readouterr().err
    (tmp_path / "run.yaml").unlink()
    write(tmp_path / "ComfyUI/extra_model_paths.yaml", "a: [")
    assert found_by_init() is None
