"""The whole way, from an upload to a LoRA in ComfyUI's folder, in a real browser and with a real server."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from h3core.evaluation.status import read_results
from h3core.weights.remote import cached_snapshot
from tests.prepare.speaking import write_speaking
from tests.support import read_metrics

WHISPER, HOSTILE = "openai/whisper-tiny", '<img src=x onerror="document.title=1"> {{ 7 * 7 }}'


class Server:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.command = [
                sys.executable,
                "-m",
                "h3core",
                "ui",
                home,
                "--no-browser",
                f"--port={free.getsockname()[1]}",
            ]

    def start(self):
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )
        return next(line.strip() for line in self.process.stdout if "token" in line)

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def server(home):
    yield (server := Server(home))
    server.process.kill()
    for job in home.glob(".h3core-ui/*/jobs/*/job.json"):
        job.with_name("stop").touch()


@pytest.fixture
def page():
    if not (shutil.which("chromium") and shutil.which("espeak-ng") and cached_snapshot(WHISPER, None)):
        pytest.skip("needs chromium, espeak-ng and the small model that .ci/run downloads")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = (
            playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"])
            .new_context()
            .new_page()
        )
        problems = []
        page.set_default_timeout(120_000)
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda request: request.url.startswith(("http://127.0.0.1", "data:")) or problems.append(request)
        )
        yield page
        assert problems == []


def test_from_footage_to_a_lora_in_comfyui(page, server, home, tmp_path):
    def sees(selector, text):
        page.locator(selector, has_text=text).first.wait_for()

    def rows():
        return [json.loads(line) for line in (home / "dataset" / "metadata.jsonl").read_text().splitlines()]

    write_speaking(tmp_path / "a #1.mp4", [0.3, "Good morning, everyone.", 0.5, "CUT", 0.3, "Thank you.", 0.8])
    page.goto(server.start())
    page.set_input_files("#upload [type=file]", tmp_path / "a #1.mp4")
    sees("#list", "1 file")
    page.click("#prepare summary")
    for name, value in {"triggers": "m4ren", "speech_model": WHISPER, "frames": "56"}.items():
        page.fill(f"#prepare [name={name}]", value)
    page.uncheck("[name=describe]")
    page.click("#prepare button")
    page.click("text=Read its captions")
    assert "morning" in page.input_value("[name=words]")

    page.wait_for_load_state()
    for key in ("j", "j", " "):  # the second clip plays from its own start to its own end
        page.keyboard.press(key)
    video, second = page.locator("video").nth(1), rows()[1]
    while not video.evaluate("video => video.paused && video.played.length"):
        page.wait_for_timeout(100)
    played = video.evaluate(
        "video => [video.played.start(0), video.currentTime, video.webkitAudioDecodedByteCount > 0]"
    )
    assert played == [pytest.approx(second["start"], abs=0.05), pytest.approx(second["end"], abs=0.4), True]
    with page.expect_navigation():
        page.keyboard.press("x")
    assert len(rows()) == 1
    with page.expect_navigation():
        page.keyboard.press("u")
    assert rows()[1] == second

    page.goto(page.url.partition("/dataset")[0] + "/new")
    page.fill("[name=run]", "first")
    page.select_option("[name=recipe]", "miniature")
    page.click("text=See the plan")
    sees("#plan", "It fits")
    text = page.input_value("#yaml").partition("    guidance_loss:")[0]
    text += "    health: {samples: 1}\n    validation: {interval: 999, num_inference_steps: 2, prompts: [red]}\n"
    page.fill("#yaml", text.replace("rank: 32", "rank: many"))
    page.click("text=Save and plan")
    sees("#config .problem", "Line 8: lora.rank")
    page.fill("#yaml", text.replace("600", "100000"))
    with page.expect_navigation():
        page.click("text=Save and plan")
    page.click("button:text-is('Start')")
    sees("#standing", "Training")

    # The server dies during an edit. The run goes on, and the typed text stays.
    run_page = page.url
    page.goto(run_page.partition("/run")[0] + "/dataset?name=dataset")
    server.kill()
    page.fill("[name=description]", HOSTILE)
    page.keyboard.press("Escape")
    sees("#offline", "does not answer")
    page.goto(server.start())
    page.click("#list >> text=dataset")
    sees(".saved", re.compile("^Saved"))
    assert (HOSTILE in rows()[0]["caption"], page.input_value("[name=description]")) == (True, HOSTILE)
    assert page.title() == "dataset · h3core"

    page.goto(run_page)
    page.click("text=Sample now")
    while not list(home.glob("runs/first/loras/step-*")):
        page.wait_for_timeout(200)
    page.click("button:text-is('Stop')")
    sees("#standing", "Stopped")
    stopped_at = read_results(home / "runs" / "first")["step"]
    page.click("button:text-is('Resume')")
    sees("#standing", "Training")
    page.click("button:text-is('Stop')")
    sees("#standing", "Stopped")
    steps = [line["step"] for line in read_metrics(home / "runs" / "first")]
    assert (steps, steps[-1] > stopped_at) == (list(range(1, len(steps) + 1)), True)
    page.click("a:text-is('Report')")
    page.frame_locator("iframe").locator("video").first.wait_for()
    page.click("text=Try a prompt")
    page.fill("[name=prompt]", "--help [trigger] <b>")
    page.click("form.panel button")
    sees("#tries figcaption", "--help m4ren <b>")

    (loras := tmp_path / "ComfyUI" / "models" / "loras").mkdir(parents=True)
    page.click("a:text-is('LoRA')")
    page.fill("[name=comfyui]", str(tmp_path / "ComfyUI"))
    page.click("text=Copy into ComfyUI")
    sees("#message", "Copied")
    with page.expect_download() as download:
        page.click("text=Download first-step")
    assert [path.read_bytes() for path in loras.iterdir()] == [download.value.path().read_bytes()]
