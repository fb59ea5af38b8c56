"""Shortcuts: `init --hours`, what `plan` says they save, and the machine that `--gpu` describes."""

import json
import math

import pytest
import yaml

from benchmarks.hollow_files import write_pruned_int8
from h3core import load_config, preprocess
from h3core.cli import init, main
from h3core.cli.plan import Machine, plan_config
from h3core.config.recipe import Recipe
from h3core.engine.planning import budgets
from h3core.engine.planning.saving import shortcuts
from h3core.engine.planning.saving.savings import Planned
from h3core.engine.planning.saving.shortcuts import SHORTCUTS
from h3core.engine.planning.sizes import sample_sizes
from h3core.engine.planning.time.cards import card_named
from h3core.ui.configs import shortcuts_in

pytestmark = pytest.mark.usefixtures("shared_cache")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_character_takes_an_evening_on_a_gaming_pc(tmp_path, monkeypatch):
    """At the released size, with ComfyUI's pruned int8 file."""
    write_pruned_int8(tmp_path / "int8.safetensors")
    recipe = init.recipes()["character_24gb"].replace(
        "\noutput_dir", "\ntransformer_path: int8.safetensors\noutput_dir"
    )
    monkeypatch.setattr(init, "recipes", lambda: {"character": recipe})
    plans, changed = [], Planned.changed

    def noting(planned, changes, roughly=False):
        plans.append((planned, changes, changed(planned, changes, roughly)))
        return plans[-1][-1]

    monkeypatch.setattr(Planned, "changed", noting)
    assert main(["init", "--recipe", "character", "--hours", "3.5", "--gpu", "rtx4090", "--ram-gb", "32"]) == 0
    (shipped, _, _), *_, (unrouted, _, routed) = steps = list(plans)
    assert (shipped.hours <= 9.5, unrouted.hours <= 5, routed.hours <= 3.5) == (True, True, True)

    written, planned = load_config("run.yaml", ["mixed_precision=bf16"]), routed.problem.blueprint
    assert (written.max_train_steps, written.max_train_hours, written.lora.blocks) == (2000, 3.5, (20, 49))
    assert (written.trainers, written.lora) == (planned.config.trainers, planned.config.lora)
    geometry = planned.shared.geometry
    for trainer, least in zip(planned.trainers, [(73, 384, 672), (1, 512, 512)], strict=True):
        sizes = sample_sizes(trainer, "config", 1)
        assert sum(share * size.media_rows(geometry) for size, share in sizes.items()) > geometry.media_rows(*least)
    text = " ".join((tmp_path / "run.yaml").read_text().replace("#", "").split())
    shown = shortcuts_in((tmp_path / "run.yaml").read_text())  # on the page
    assert all(any(shortcut.risk in one for one in shown) for shortcut in (SHORTCUTS[0], *SHORTCUTS[2:]))
    assert all(shortcut.risk in text and shortcut.evidence in text for shortcut in (SHORTCUTS[0], *SHORTCUTS[2:]))

    for before, changes, after in steps:  # the quick estimate that `plan` lists
        rough = changed(before, changes, roughly=True) if before is shipped or "lora.blocks" in changes else after
        assert before.hours - rough.hours == pytest.approx(before.hours - after.hours, rel=0.1)
    first = [saving.shortcut.name.split()[0] for saving in shipped.best_savings()]
    assert first == ["routing", "smaller", "late"]


MINI = ["init", "--recipe", "miniature", "--gpu", "rtx4090", "--hours"]


def planned_json(capsys, *arguments):
    capsys.readouterr()
    assert main(["plan", "--config", "run.yaml", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_fewer_steps_come_last_and_too_short_a_time_is_refused(tmp_path, monkeypatch, capsys):
    recipe = init.recipes()["miniature"].replace("600", "100000000").replace("200", "50000000")
    monkeypatch.setattr(init, "recipes", lambda: {"miniature": recipe})
    whole = plan_config(load_config(yaml.safe_load(recipe)), Machine(card_named("rtx4090"), 64)).hours
    assert main([*MINI, str(0.2 * whole)]) == 2
    assert "too short for a useful run" in capsys.readouterr().err
    assert not (tmp_path / "run.yaml").exists()
    assert main([*MINI, str(0.7 * whole)]) == 0
    assert 0.69 * whole < planned_json(capsys, "--gpu", "rtx4090")["run_hours"][1] <= 0.7 * whole
    assert "fewer steps" in (tmp_path / "run.yaml").read_text()


def test_time_enough_takes_no_shortcut_and_another_machine_has_its_own_ram(capsys, monkeypatch):
    assert main([*MINI, "1"]) == 0
    assert load_config("run.yaml") == load_config({"extends": "miniature", "max_train_hours": 1})
    monkeypatch.setattr(budgets, "free_host_memory", lambda: 1 / 0)
    monkeypatch.setattr(budgets, "pinning_limit", lambda: 1 / 0)
    assert planned_json(capsys, "--gpu", "NVIDIA GeForce RTX 5060 Ti")["ram_gb"] == 64
    streamed = ["--gpu", "l40s", "memory.stream_blocks=true", "--ram-gb"]
    assert [planned_json(capsys, *streamed, ram)["fits"] for ram in ("8", "5")] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("init --gpu rtx4090", "--gpu: has no effect without --hours"),
        ("init --hours nan --gpu rtx4090", "--hours: must be above 0"),
        ("init --hours 4 --gpu gtx1080", "unknown card"),
        ("init --hours 4 --ram-gb 32", "together with --gpu"),
        ("plan --gpu h100 --ram-gb 0", "--ram-gb: must be above 0"),
    ],
)
def test_flags_that_cannot_work_are_refused(arguments, words, capsys):
    assert main(arguments.split()) == 2
    assert words in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize("name", init.recipes())
def test_a_value_can_be_put_into_every_recipe(name):
    recipe, expected = Recipe(init.recipes()[name]), yaml.safe_load(init.recipes()[name])
    value = [{"share": 1, "resolution": [32, math.inf]}]
    for owner, values, section in [
        (recipe.run, expected, "lora"),
        *((recipe.trainers[0], expected["trainers"][0], key) for key in ("data", "validation", "attn_config", "late")),
    ]:
        if values.get(section, {}) is not None:
            owner.put([section, "new"], value, "a comment")
            values.setdefault(section, {})["new"] = value
    assert yaml.safe_load(str(recipe)) == expected


def test_no_shortcut_resizes_latents_or_the_one_sample_of_overfit(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr(shortcuts, "SMALL_CLIP", (32, 32))
    preprocess(make_config(), fastvideo_dir=tmp_path / "latents")

    def is_offered(keys):
        planned = plan_config(load_config(make_config(keys, max_train_steps=10**8)), Machine(card_named("h100"), 64))
        return planned.offered(SHORTCUTS[3], roughly=True) is not None

    others = {"dataset_name": tmp_path / "latents"}, {"trainer_name": "overfit"}
    assert [is_offered(keys) for keys in ({}, *others)] == [True, False, False]
