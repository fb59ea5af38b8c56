"""The folders in which a ComfyUI keeps its models: its own, and those that its paths files add."""

from __future__ import annotations

import logging
import os
import re
from pathlib import Path, PureWindowsPath

import yaml
from platformdirs import user_config_path

from h3core.device import host_system
from h3core.errors import ConfigError, DataError
from h3core.files import read_text

logger = logging.getLogger(__name__)

PATHS_FILE = "extra_model_paths.yaml"
DESKTOP_FILE = "extra_models_config.yaml"  # the desktop app's, in the user's settings
FOLDER_KEYS = ("diffusion_models", "unet", "checkpoints", "text_encoders", "clip", "vae", "loras")
WSL_DRIVES = Path("/mnt")


def local_path(name: str, start: Path) -> Path:
    """Translate a path for this system, from `start` if it is relative. Under WSL, `D:\\models` is `/mnt/d/models`.

    On Linux and macOS, a Windows path stays as it was written, and so does not exist.
    """
    name = os.path.expandvars(os.path.expanduser(name))
    if host_system() == "windows":
        return start / name
    if not re.match(r"[A-Za-z]:[\\/]", name):
        return start / name if (start / name).exists() else start / name.replace("\\", "/")
    drive = WSL_DRIVES / name[0].lower()
    return drive.joinpath(*PureWindowsPath(name).parts[1:]) if host_system() == "wsl" else Path(name)


def model_folders(root: Path) -> list[Path]:
    """List the model folders of the ComfyUI under `root`, even missing ones. Any other folder is searched whole."""
    # The second is the portable build's.
    home = next((home for home in (root, root / "ComfyUI") if (home / "models").is_dir()), None)
    added = [folder for name in (PATHS_FILE, DESKTOP_FILE) for folder in folders_named_in((home or root) / name)]
    for file in desktop_files(home) if home else ():
        try:
            added += folders_named_in(file)
        except (ConfigError, OSError) as error:  # it may belong to another ComfyUI than the one that was given
            logger.warning("The paths file of ComfyUI's desktop app is ignored: %s", error)
    return list(dict.fromkeys([home / "models" if home else root, *added]))


def desktop_files(home: Path) -> list[Path]:
    """Where the desktop app may keep its paths file. Under WSL, that is in the settings of a user of Windows."""
    files = [user_config_path("ComfyUI", appauthor=False, roaming=True) / DESKTOP_FILE]
    if host_system() == "wsl":
        in_profile = Path("AppData", "Roaming", "ComfyUI", DESKTOP_FILE)
        own = [folder / in_profile for folder in home.parents if os.path.isfile(folder / in_profile)]
        users = WSL_DRIVES / "c" / "Users"
        files += own or [user / in_profile for user in sorted(users.glob("*"))]
    return files


def folders_named_in(file: Path) -> list[Path]:
    """The folders that one of ComfyUI's paths files adds, if it exists."""
    if not os.path.isfile(file):
        return []
    folders = []
    try:
        sections = yaml.safe_load(read_text(file, max_bytes=2**20)) or {}
        for section in filter(None, sections.values()):
            base = local_path(section.get("base_path") or "", file.parent)
            lines = [line.strip() for key in FOLDER_KEYS for line in (section.get(key) or "").splitlines()]
            named = [local_path(line, base) for line in lines if line]
            # The desktop app's main section names only its base, under which ComfyUI has its usual folders.
            is_desktop_base = file.name == DESKTOP_FILE and section.get("base_path") and (base / "models").is_dir()
            folders += [base / "models", *named] if is_desktop_base else named
    except (yaml.YAMLError, DataError, AttributeError, TypeError) as error:
        raise ConfigError("", f"{file} cannot be read ({error}). Fix it, or give the folder of the models.") from None
    return folders
