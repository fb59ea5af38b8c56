"""The manual's snippets work, its links and commands exist, and its references are whole."""

import inspect
import re
import shlex

import pytest
import yaml

from docs import generate_api
from h3core import load_config, train
from h3core.cli.main import parse_arguments
from h3core.custom_modules import AttnConfig
from h3core.data.scan.prompts import read_prompts
from tests.support import ROOT, read_metrics

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language="yaml"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_example_attn_config_and_prompts_read():
    config = AttnConfig.from_dict(yaml.safe_load(snippets("processors.md")[0])["attn_config"])
    assert [config.for_block(index)[0].type for index in (9, 10, 39, 40)] == ["dense", "frames", "frames", "dense"]
    assert read_prompts(yaml.safe_load(snippets("tasks.md")[0])["validation"]["prompts"])[2].edit == "fox.mp4"


def test_the_guides_trainer_trains_and_its_configs_read(make_config, tmp_path, monkeypatch):
    (tmp_path / "my_trainer.py").write_text(snippets("extending.md", "python")[0])
    aliases = "from my_trainer import NearTheBase as Critic, NearTheBase as Student"
    (tmp_path / "my_module.py").write_text(snippets("extending.md", "python")[1] + aliases)
    monkeypatch.syspath_prepend(tmp_path)
    objectives, turns = map(yaml.safe_load, snippets("extending.md"))
    result = train(make_config({"trainer_name": "my_trainer:NearTheBase", "num_frames": 5} | objectives))
    assert [line["NearTheBase/distance"] > 0 for line in read_metrics(result.output_dir)] == [False, True]
    assert len(load_config(make_config(objectives)).trainers[0].objectives) == 3
    assert list(load_config(make_config() | turns).exported_adapters()) == ["default"]


def commands_in(text):
    """In blocks and in `code spans`."""
    commands = re.findall(r"^h3core ([a-z]+ .*)", "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.M)
    return commands + re.findall(r"`h3core (\w+ [^`]*--config [^`]*)`", text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]+))?\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor
    for command in commands_in(text):
        parse_arguments(shlex.split(command, comments=True))


@pytest.mark.parametrize("command", ["train --config a.yaml --bogus=1", "demo steps=3", "trian --config a.yaml"])
def test_a_wrong_command_in_the_docs_would_be_noticed(command):
    (found,) = commands_in(f"```sh\nh3core {command}\n```")
    with pytest.raises(SystemExit):
        parse_arguments(shlex.split(found))


def test_the_api_reference_is_current_and_every_public_name_has_a_docstring():
    objects = {found: name for _, name, found in generate_api.public_objects()}
    bare = [name for found, name in objects.items() if not generate_api.docstring(found)]
    for cls in filter(inspect.isclass, objects):
        for name, member in generate_api.members(cls, set(objects)):
            if not generate_api.docstring(generate_api.unwrapped(member)):
                bare.append(f"{objects[cls]}.{name}")
    assert bare == []
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == generate_api.render(), (
        "python docs/generate_api.py"
    )
