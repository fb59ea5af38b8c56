"""Whatever a release's parser read must read the same today. Where two releases differ, the first one wins."""

import contextlib
import subprocess
import types

import pytest
from hypothesis import HealthCheck, example, given, reject, settings
from hypothesis import strategies as st

from h3core import ConfigError
from h3core.config import text as today
from h3core.config.schema import to_plain
from tests.support import ROOT

pytest.importorskip("omegaconf", minversion="2.4", reason="the first release used OmegaConf 2.4")


@pytest.fixture(scope="module")
def releases():
    modules = []
    for commit in ("67af5f2", "d62e5eb"):
        shown = subprocess.run(["git", "show", f"{commit}:h3core/config/text.py"], cwd=ROOT, capture_output=True)
        if shown.returncode:
            pytest.skip("needs the repository's history")
        modules.append(types.ModuleType(commit))
        exec(shown.stdout, vars(modules[-1]))
    return modules


WORDS = ["a", "Who is there?", "a: b", "a:b", "?", "${a", "${a}", "1e3", "1_e3", "1.e3", ".5e3", "0x1f", "010", "1:30"]
WORDS += ["no", "~", "=", "<<", "2024-01-01", "'a'", '"\\ud83e\\udd8a"', "é", "\t", " #a", "", "*x", "*y", "!!str 1"]
WORDS += ["!!python/object/apply:pathlib.PosixPath [a, b]"]
KEYS = st.sampled_from(["a", "b", "<<", "<<", "1", "="])
VALUES = st.recursive(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=2).map("".join),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.lists(st.tuples(KEYS, inner).map(": ".join), max_size=3).map(lambda pairs: f"{{{', '.join(pairs)}}}")
    ),
    max_leaves=5,
)
MERGES = st.sampled_from(["*x", "*y", "*z", "[*x, *y]", "[*z, *y]", "[*y, *z]", "[*x, *y, *x]"])
ANCHORS = "x: &x {a: 1, b: 1}\ny: &y {<<: *x, a: 2, c: 2}\nz: &z {<<: *x, d: 3}\n"


def same(value):
    return (
        repr(to_plain(value)) if not isinstance(value, dict) else sorted((repr(k), same(v)) for k, v in value.items())
    )


@given(st.lists(st.tuples(KEYS, VALUES) | st.tuples(st.just("<<"), MERGES), min_size=1, max_size=3))
@example([("<<", "*z"), ("<<", "*y")])
@example([("<<", "[*z, *y]")])
@example([("a", '"\\ud83e\\udd8a"')])
@settings(max_examples=100, suppress_health_check=[HealthCheck.filter_too_much])
def test_files(releases, tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "released.yaml"
    path.write_text(ANCHORS + "own:\n" + "".join(f"  {key}: {value}\n" for key, value in lines), encoding="utf-8")
    for release in releases[: 1 if path.read_text(encoding="utf-8").count("<<:") > 3 else 2]:  # the second loses merges
        with contextlib.suppress(ConfigError, ValueError):
            expected = release.read_yaml(path)
            break
    else:
        reject()
    assert same(today.read_yaml(path)) == same(expected)


@given(VALUES)
@example("[Who is there?]")
@settings(max_examples=200)
def test_overrides(releases, text):
    """A release gave back the text itself where it could not read it."""
    first, second = (release.parse_value(text) for release in releases)
    if first != text:
        assert same(today.parse_value(text)) == same(first)
    elif second != text and "1_e3" not in text and text.count("<<:") < 2:  # the first release read 1_e3 as text
        assert same(today.parse_value(text)) == same(second)
