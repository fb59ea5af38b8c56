"""How runs stand, whoever started them, and their turns on the card."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urljoin

import pytest
from filelock import FileLock

from h3core import train
from h3core.ui.configs import line_of
from tests.support import read_metrics

CONFIG = "pretrained_model_name_or_path: mini\noutput_dir: runs/a\n"
CONFIG += "trainers:\n  - {trainer_name: audio_video, dataset_name: x}\n"


def test_two_starts_give_one_run_which_waits_for_a_run_from_a_terminal(app, client, home):
    (other := home / "runs" / "other").mkdir(parents=True)
    (other / ".h3core").write_text("{}")
    results = {"format_version": 1, "status": "training", "best_step": None, "step": 5, "last_step": 9}
    (other / "results.json").write_text(json.dumps(results | {"seconds_left": 3700}))
    (home / "a.yaml").write_text(CONFIG)
    site = app.extensions["h3core"]
    with FileLock(other / ".lock"):
        starts = [site.run("runs/a") for _ in range(4)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda run: run.start(), starts))
        (job,) = site.jobs.all()
        assert {name: run.state for name, run in site.runs().items()} == {"runs/a": "queued", "runs/other": "training"}
        assert "about 1 h 2 min left" in client.get("/runs").text
        for name in ("runs/a", "runs/other"):
            client.post("/run/stop", data={"name": name})
        assert (other / "stop-now").exists()
        while site.jobs.all()[0].is_alive:
            time.sleep(0.1)
    assert not (job.path / "train.txt").exists()
    assert {name: run.state for name, run in site.runs().items()} == {
        "runs/a": "not started",
        "runs/other": "interrupted",
    }


@pytest.mark.usefixtures("shared_cache")
def test_a_run_takes_requests_to_sample_and_to_stop(make_config, tmp_path):
    (folder := tmp_path / "run").mkdir()
    (folder / "stop-now").touch()  # an earlier process left it
    trainer = {"validation_prompts": ["red"], "validation_interval": 100, "num_frames": 5}

    def ask(progress):
        if progress.step > 1:
            (folder / ("sample-now" if progress.step == 2 else "stop-now")).touch()

    result = train(make_config(trainer, max_train_steps=9), callback=ask)
    assert (result.status, result.step, len(read_metrics(folder))) == ("stopped", 3, 3)
    assert sorted(path.name for path in folder.glob("validation/audio_video/step-*")) == ["step-0", "step-2"]


def test_an_error_is_found_at_its_key_and_a_changed_config_is_kept(client, home):
    assert [line_of(key, CONFIG) for key in ("output_dir", "trainers.0.missing", "")] == [2, 4, None]
    (home / "a.yaml").write_text(CONFIG)
    answer = client.post("/run/config", data={"name": "runs/a", "text": CONFIG + "seed: 1\n", "id": "an older one"})
    assert (answer.status_code, answer.json["theirs"], (home / "a.yaml").read_text()) == (409, CONFIG, CONFIG)


def test_a_config_with_a_mistake_can_still_be_opened_and_errors_are_pages(client, home):
    (home / "a.yaml").write_text(CONFIG + "x: [")
    assert "x: [" in client.get("/run?name=runs/a").text
    accept = {"Accept": "text/html,*/*;q=0.8,application/signed-exchange;v=b3;q=0.7"}
    assert client.get("/run?name=other", headers=accept).mimetype == "text/html"


@pytest.mark.usefixtures("shared_cache")
def test_ticked_runs_are_compared_with_samples_that_the_page_serves(client, home, make_config):
    trainer = {"validation_prompts": ["red"], "num_frames": 5, "resolution": 32}
    for seed in (1, 2):
        train(make_config(trainer, output_dir=str(home / "runs" / f"{seed}"), seed=seed, max_train_steps=1))
    assert "Tick two" in client.get("/compare?name=runs/1").json["error"]
    (address,) = re.findall(r'<iframe [^>]*src="([^"]*)', client.get("/compare?name=runs/1&name=runs/2").text)
    page = client.get(address).text
    assert "seed" in re.findall(r'<tr class="setting">\s*<th>([^<]*)', page)
    videos = [urljoin(address, video) for video in re.findall(r'<video src="([^"#]*)', page)]
    assert {video.split("/")[3] for video in videos} == {"1", "2"}
    assert {client.get(video).mimetype for video in videos} == {"video/mp4"}


def test_a_failed_run_shows_its_message_what_to_do_and_its_log(app, client, home):
    (home / "a.yaml").write_text(CONFIG.replace("dataset_name: x", "dataset_name: ./missing"))
    client.post("/run/start", data={"name": "runs/a"})
    while app.extensions["h3core"].jobs.all()[0].is_alive:
        time.sleep(0.1)
    standing, _, log = client.get("/run?name=runs/a&tab=log").text.partition('id="log"')
    assert re.search(r'class="problem"><p class="text">[^<]*missing[^<]*</p>\s*<p>Do what the message says', standing)
    assert re.search(r"<pre>[^<]*error: [^<]*missing", log)
    assert "Failed" in client.get("/runs").text
