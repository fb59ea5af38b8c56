"""The three root folders are published inside `h3core`, so the wheel installs one name."""

from pathlib import Path

from setuptools import setup

NESTED = ("custom_modules", "trainers", "configs")
own = [init.parent.parts for init in Path("h3core").glob("*/**/__init__.py") if init.parts[1] not in NESTED]
nested = [("h3core", *init.parent.parts) for name in NESTED for init in Path(name).rglob("__init__.py")]

setup(
    packages=["h3core", *sorted(map(".".join, own + nested))],
    package_dir={"h3core": "h3core", **{f"h3core.{name}": name for name in NESTED}},
    package_data={
        "h3core": ["py.typed"],
        "h3core.configs": ["*.yaml"],
        "h3core.evaluation": ["templates/*"],
        "h3core.ui": ["templates/*", "static/*"],
        "h3core.mini": ["checkpoint/*.json", "checkpoint/*/*"],
    },
    include_package_data=False,
)
