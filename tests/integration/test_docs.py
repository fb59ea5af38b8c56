"""The manual's snippets read, and its links and commands exist."""

import re
import shlex

import pytest
import yaml

from h3core.cli.main import build_parser
from h3core.custom_modules import AttnConfig
from h3core.data.scan.prompts import read_prompts
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippet(page):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    return yaml.safe_load(text)


def test_the_example_attn_config_and_prompts_read():
    config = AttnConfig.from_dict(snippet("extending.md")["attn_config"])
    assert [config.for_block(index)[0].type for index in (9, 10, 39, 40)] == ["dense", "frames", "frames", "dense"]
    assert read_prompts(snippet("tasks.md")["validation_prompts"])[2].edit == "fox.mp4"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for command in re.findall(
        r"^h3core ((?:init|check|plan|train|sample|convert|verify|demo)\b.*)", text, re.MULTILINE
    ):
        _, rest = build_parser().parse_known_args(shlex.split(command, comments=True))
        assert all("=" in word for word in rest), command
