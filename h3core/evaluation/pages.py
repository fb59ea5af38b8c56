"""Fill the templates of the static pages. Every value is escaped, so users' text stays text."""

from __future__ import annotations

import json
import math
import os
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from h3core.files import write_text
from h3core.reporting.charts import BOX


def write_page(path: Path, template: str, **values: Any) -> None:
    page = environment().get_template(template).render(link=partial(link_from, path.parent), **values)
    write_text(path, page.encode(errors="replace").decode())


@cache
def environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "setting": as_typed}
    environment.globals["box"] = BOX
    return environment


def link_from(folder: Path, target: Path) -> str:
    """Link a file by a relative path, which stays right when both move. Another drive cannot be reached so."""
    if folder.drive != target.drive:
        return target.as_uri()
    return quote(Path(os.path.relpath(target, folder)).as_posix(), errors="replace")


def duration(seconds: float) -> str:
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def as_typed(value: Any) -> str:
    """Show a setting as it would be typed in an override."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
