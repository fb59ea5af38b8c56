"""The routes of the datasets: the list, uploads and `prepare`, and the grid of clips with its edits."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from flask import Blueprint, Response, render_template, request, send_file, url_for

from h3core.data.sources.cells import read_seconds
from h3core.data.sources.entries import Entry
from h3core.data.sources.folder import MEDIA_SUFFIXES, walk
from h3core.data.sources.listing import is_still
from h3core.files import PREPARED, digest
from h3core.media.container import is_sound
from h3core.ui import previews, uploads
from h3core.ui.checks import Checks
from h3core.ui.configs import newest_first
from h3core.ui.datasets import Clip
from h3core.ui.editing import Editor
from h3core.ui.fields import caption_from, fields_of
from h3core.ui.folder import Listed, Refused
from h3core.ui.site import flags, given, site, trigger_flags

pages = Blueprint("data", __name__)
PAGE_SIZE = 24


def listed_datasets() -> list[Listed]:
    """List the folders with footage, and the manifests that configs name."""
    folder, found = site().folder, site().folder.search()
    trainers = (t for config in newest_first(found.configs) if config.loaded for t in config.loaded.trainers)
    files = (path for trainer in trainers if (path := Path(trainer.dataset_name)).is_file() and folder.has(path))
    names = dict.fromkeys(
        folder.name_of(path.resolve()) for path in files if path.suffix in (".csv", ".tsv", ".json", ".jsonl")
    )
    return found.datasets + [Listed(name, 0, 0, has_manifest=True) for name in names]


@pages.get("/")
def datasets() -> str:
    jobs = [job for job in site().jobs.all() if job.kind == "prepare"][::-1][:3]
    values = {"remembered": site().folder.remembered(), "uploads": uploads}
    return render_template("datasets.html", datasets=listed_datasets(), jobs=jobs, **values)


@pages.put("/upload")
def upload() -> dict[str, Any]:
    uploads.store(site().folder, request.args.get("name", ""), request.stream, request.content_length)
    return {}


@pages.post("/prepare")
def prepare() -> dict[str, Any]:
    folder, name = site().folder, given("dataset").strip()
    source = folder.root / Path(given("source").strip().strip('"')).expanduser()
    if not given("source").strip() or not source.is_dir():
        raise Refused(f"{given('source')!r} is not a folder. Upload footage, or give the folder that has it.")
    destination = folder.inside(Path(*(uploads.checked_name(part, "a dataset") for part in name.split("/"))))
    if not (destination / PREPARED).is_dir() and any(walk(destination, MEDIA_SUFFIXES)):
        raise Refused(f"{name} already has footage of its own. Choose another name for the dataset.", 409)
    options = {key: given(key) for key in ("frames", "language", "style", "speech_model", "audio_track")}
    describing = flags(describe_model=given("describe_model")) if given("describe") else ["--no-describe"]
    command = ["prepare", str(source), str(destination), *trigger_flags(), *flags(**options), *describing]
    folder.remember(
        triggers=given("triggers"), speech_model=given("speech_model"), describe_model=given("describe_model")
    )
    if not site().jobs.submit(
        "prepare", folder.name_of(destination), [command + ["--crop-bars"] * bool(given("crop_bars"))]
    ):
        raise Refused(f"{name} is already being prepared.", 409)
    return {"refresh": True, "show": "jobs"}


@pages.post("/job/stop")
def stop_job() -> dict[str, Any]:
    if (job := site().jobs.find(given("kind"), given("name"))) and job.is_alive:
        job.stop()
    return {"refresh": True}


def card(checks: Checks, clip: Clip, draft: dict[str, Any] | None = None) -> dict[str, Any]:
    """Collect what a clip's card shows. A `draft` has what the user typed and has not saved."""
    entry = clip.entry
    shown = {"captions": list(map(fields_of, clip.captions)), "start": entry.start or "", "end": entry.end or ""}
    kind = "still" if is_still(entry) else "sound" if entry.sound_alone or is_sound(Path(entry.file)) else "video"
    return (
        {"clip": clip, "kind": kind, "notes": checks.of(clip), "dataset": checks.dataset.name} | shown | (draft or {})
    )


@pages.get("/dataset")
def dataset() -> str:
    checks = site().checks(given("name"))
    site().find_trainers(dataset := checks.dataset)
    clips, wanted = dataset.read(), given("find").casefold()
    checks.refresh()
    counts = {"all": len(clips), "notes": sum(bool(checks.of(clip)) for clip in clips)}
    clips = [clip for clip in clips if given("show") != "notes" or checks.of(clip)]
    clips = [clip for clip in clips if not wanted or wanted in " ".join([clip.entry.file, *clip.captions]).casefold()]
    last = max(1, math.ceil(len(clips) / PAGE_SIZE))
    page = min(max(1, request.args.get("page", 1, int)), last)
    checks.start(shown := clips[(page - 1) * PAGE_SIZE : page * PAGE_SIZE])
    left_out = {digest(change.before): change.before for change in Editor(dataset).left_out()}
    values = {"counts": counts, "matching": len(clips), "page": page, "last": last, "left_out": left_out}
    cards = [card(checks, clip) for clip in shown]
    return render_template("dataset.html", dataset=dataset, cards=cards, pending=checks.pending, **values)


@pages.get("/dataset/notes")
def notes() -> dict[str, Any]:
    checks = site().checks(given("name"))
    clips = filter(None, map(checks.dataset.by_id.get, request.args.getlist("id")))
    noted = sum(bool(checks.of(clip)) for clip in checks.dataset.clips)
    return {"pending": checks.pending, "noted": noted, "notes": {clip.id: checks.of(clip) for clip in clips}}


@pages.post("/dataset/card")
def clip_card() -> dict[str, Any]:
    checks = site().checks(given("name"))
    draft = json.loads(given("draft") or "null")
    return {"html": render_template("clip.html", **card(checks, checks.dataset.find(given("id")), draft))}


@pages.post("/dataset/edit")
def edit() -> dict[str, Any]:
    checks, draft = site().checks(given("name")), json.loads(given("draft"))
    with checks.dataset.lock:
        with Editor.of(checks.dataset) as editor:
            clip, captions = editor.clip(given("id"), given("place")), list(map(caption_from, draft["captions"]))
            if (
                captions == [caption_from(fields_of(own)) for own in clip.captions]
                and not draft["captions"][0]["is_raw"]
            ):
                captions = clip.captions  # only the times were changed, so even its spaces stay
            editor.edit(clip, captions, draft["start"], draft["end"])
        clip = checks.dataset.clips[clip.index]
    checks.refresh()
    checks.start([clip])
    checks.check(clip)
    return {"id": clip.id, "place": clip.place, "notes": checks.of(clip)}


@pages.post("/dataset/leave-out")
def leave_out() -> dict[str, Any]:
    with Editor.of(site().checks(given("name")).dataset) as editor:
        editor.leave_out(clip := editor.clip(given("id"), given("place")))
    return {"reload": True, "message": f"{clip.entry.file} is left out. Its file stays."}


@pages.post("/dataset/bring-back")
def bring_back() -> dict[str, Any]:
    with Editor.of(site().checks(given("name")).dataset) as editor:
        editor.bring_back(given("key"))
    return {"reload": True, "message": "The clip is back."}


@pages.post("/dataset/replace")
def replace_text() -> dict[str, Any]:
    with Editor.of(site().checks(given("name")).dataset) as editor:
        if not (count := editor.replace(given("old"), given("new"))):
            raise Refused(f"No caption has “{given('old')}”. Upper and lower case count.")
    return {"reload": True, "message": f"Replaced in {count:,} clip{'s' * (count > 1)}."}


@pages.post("/dataset/undo")
def undo() -> dict[str, Any]:
    with Editor.of(site().checks(given("name")).dataset) as editor:
        title = editor.undo()
    return {"reload": True, "message": f"Undid {title}."}


def asked_entry() -> Entry:
    """Find the clip of a request, between the times that the user has typed, if any."""
    entry = site().checks(given("name")).dataset.find(given("id")).entry
    if "start" not in request.values:
        return entry
    start, end = (read_seconds(given(key).strip() or None, key) for key in ("start", "end"))
    return replace(entry, start=start or 0.0, end=end)


@pages.get("/clip/play")
def play() -> dict[str, Any]:
    """Say where a clip is played from. `offset` is the file's time at which that video starts."""
    keys: dict[str, Any] = {key: given(key) for key in ("name", "id", "start", "end")}
    entry = asked_entry()
    if previews.plays_as_it_is(entry):
        return {"url": url_for(".source", **keys), "offset": 0, "start": entry.start, "end": entry.end}
    previews.preview(site().folder.state / "previews", entry)
    return {"url": url_for(".preview", **keys), "offset": entry.start, "start": entry.start, "end": entry.end}


@pages.get("/clip/source")
def source() -> Response:
    if not previews.plays_as_it_is(entry := asked_entry()):
        raise Refused("A browser cannot play this file.", 404)
    return send_file(previews.footage_of(entry).absolute())


@pages.get("/clip/preview")
def preview() -> Response:
    return send_file(previews.preview(site().folder.state / "previews", asked_entry()))


@pages.get("/clip/poster")
def poster() -> Response:
    return send_file(previews.poster(site().folder.state / "previews", asked_entry()))
