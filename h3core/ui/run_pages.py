"""The routes of the runs: a new one and its plan, the list, and each run with its results."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from flask import Blueprint, Response, render_template, request, send_file, url_for

from h3core.config.recipe import recipe_summaries
from h3core.engine.compare import compare
from h3core.engine.planning.time.cards import CARDS
from h3core.files import digest
from h3core.ui import configs
from h3core.ui.dataset_pages import listed_datasets
from h3core.ui.folder import Refused, changed_at
from h3core.ui.jobs import Job
from h3core.ui.site import flags, given, site, trigger_flags
from h3core.ui.uploads import checked_name

pages = Blueprint("runs", __name__)


def plan_command(config: Path) -> list[str]:
    remembered = site().folder.remembered()
    return [
        "plan",
        f"--config={config}",
        "--json",
        *flags(gpu=remembered.get("gpu", ""), ram_gb=remembered.get("ram_gb", "")),
    ]


def json_of(job: Job | None, command: str) -> Any:
    output = job.output(command) if job else ""
    return json.loads(output.splitlines()[-1]) if output.endswith("}") else None


@pages.get("/new")
def new() -> str:
    job = site().jobs.find("plan", given("making"))
    is_made = bool(job) and given("making") in site().runs()
    values = {"recipes": recipe_summaries(), "cards": CARDS, "remembered": site().folder.remembered()}
    return render_template("new.html", datasets=listed_datasets(), job=job, is_made=is_made, **values)


@pages.post("/new")
def create() -> dict[str, Any]:
    folder, name = site().folder, checked_name(given("run").strip(), "a run")
    config, output = folder.inside(f"{name}.yaml"), folder.inside(Path("runs", name))
    if config.exists() or output.exists():
        raise Refused(f"There is already a run or a config named {name}. Choose another name.", 409)
    if not given("dataset"):
        raise Refused("Choose a dataset.")
    if given("ram_gb").strip() and not given("gpu"):
        raise Refused("The RAM describes another machine. Choose its card too, or leave the RAM empty.")
    dataset, run = folder.name_of(folder.inside(given("dataset"))), folder.name_of(output)
    folder.remember(**{key: given(key) for key in ("triggers", "comfyui", "gpu", "ram_gb", "recipe", "model")})
    options = {key: given(key) for key in ("recipe", "comfyui", "hours", "model")}
    options |= {key: given(key) for key in ("gpu", "ram_gb") if given("hours").strip()}
    init = ["init", f"./{dataset}", "--json", *trigger_flags(), *flags(output=str(config), output_dir=run, **options)]
    site().jobs.submit("plan", run, [init, plan_command(config)], waits=False)
    return {"refresh": url_for(".new", making=run), "show": "making"}


@pages.get("/runs")
def runs() -> str:
    return render_template("runs.html", runs=site().runs().values(), is_busy=site().jobs.is_card_busy())


@pages.get("/run")
def run() -> str:
    run = site().run(given("name"))
    has_report = (run.path / "report.html").is_file()
    tab = given("tab") or ("report" if has_report or run.is_active else "setup")
    values: dict[str, Any] = {"remembered": site().folder.remembered(), "is_busy": site().jobs.is_card_busy()}
    if tab == "setup" and (config := run.config):
        job, text = site().jobs.find("plan", run.name), configs.text_of(config)
        # A plan from before the config's last change is another config's.
        is_current = job and (job.is_alive or job.time_of("exit.json") >= changed_at(config))
        values |= {"config": config, "text": text, "version": digest(text), "shortcuts": configs.shortcuts_in(text)}
        values |= {"job": job if is_current else None, "plan": json_of(job, "plan"), "made": json_of(job, "init")}
    elif tab == "try":
        values["job"] = site().jobs.find("sample", run.name)
    return render_template("run.html", run=run, tab=tab, has_report=has_report, **values)


@pages.post("/run/config")
def save_config() -> dict[str, Any]:
    run = site().run(given("name"))
    if (config := run.config) is None or run.is_active:
        raise Refused("Not saved. Stop the run, or take it out of the queue, before you change its config.", 409)
    saved = configs.save(site().folder, config, given("text"), given("id"))
    name = site().folder.name_of(Path(saved.output_dir).resolve())
    if (job := site().jobs.find("plan", name)) and job.is_alive:
        job.stop()
        job.wait()
    site().jobs.submit("plan", name, [plan_command(config)], waits=False)
    return {"go": url_for(".run", name=name, tab="setup"), "message": "Saved."}


@pages.post("/run/<any(start, stop, sample_now):action>")
def act(action: str) -> dict[str, Any]:
    getattr(site().run(given("name")), action)()
    messages = {"sample_now": "The run samples after this step. The report will show the clips."}
    return {"refresh": True, "message": messages.get(action)}


@pages.post("/run/try")
def try_prompt() -> dict[str, Any]:
    run = site().run(given("name"))
    if not given("prompt").strip():
        raise Refused("Write a prompt.")
    options = flags(
        prompt=given("prompt"), seed=given("seed"), lora_scale=given("strength"), step=str(run.lora_step or "")
    )
    if not site().jobs.submit("sample", run.name, [["sample", str(run.path), *options]]):
        raise Refused("The last prompt is not finished. Wait for it, or stop it.", 409)
    return {"refresh": True}


@pages.post("/run/copy")
def copy() -> dict[str, Any]:
    copies = site().run(given("name")).copy_to_comfyui(given("comfyui"))
    site().folder.remember(comfyui=given("comfyui"))
    return {"message": f"Copied to {', '.join(map(str, copies))}."}


@pages.get("/compare")
def comparison() -> str:
    known = site().runs()
    if len(chosen := [known[name].path for name in request.args.getlist("name") if name in known]) < 2:
        raise Refused("Tick two or more runs to compare.")
    return render_template(
        "compare.html", page=compare(chosen, site().folder.state / "compare" / f"{digest(chosen)}.html")
    )


@pages.get("/files/<path:name>")
def file(name: str) -> Response:
    """Serve a file of the folder, such as a report and its samples. Hidden ones, such as `.env`, stay hidden."""
    folder = site().folder
    path = folder.inside(name)
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder.root).parts)
    if not path.is_file() or (is_hidden and path.parent != folder.state / "compare"):
        raise Refused(f"There is no file {name!r}.", 404)
    is_text = path.suffix in (".yaml", ".log", ".jsonl", ".md")
    return send_file(path, mimetype="text/plain" if is_text else None, as_attachment=path.suffix == ".safetensors")
