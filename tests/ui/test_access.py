"""Nobody else gets in, and the page stays within its folder."""

import json
import os

import pytest

from h3core.ui import uploads
from h3core.ui.app import make_app
from tests.data.support import png


def test_every_route_needs_the_token(app):
    rules = list(app.url_map.iter_rules())
    assert len(rules) > 20
    for rule in rules:
        path = rule.build(dict.fromkeys(rule.arguments, "start"))[1]
        for query in ("", "?token=wrong", "?token=é"):
            method = min(rule.methods - {"HEAD", "OPTIONS"})
            response = app.test_client().open(path + query, method=method, headers={"Accept": "text/html"})
            assert (response.status_code, "Set-Cookie" in response.headers) == (403, False)
            assert "home" not in response.text


@pytest.mark.parametrize(
    ("listens", "headers", "status"),
    [
        ("127.0.0.1", {"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ("127.0.0.1", {"Host": "[::1]:9000"}, 200),
        ("127.0.0.1", {"Host": "other.example"}, 403),
        ("127.0.0.1", {"Host": "192.0.2.1"}, 403),
        ("127.0.0.1", {"Origin": "http://localhost:9001"}, 403),
        ("127.0.0.1", {"Origin": "null"}, 403),
        ("127.0.0.1", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"}, 403),
        ("0.0.0.0", {"Host": "192.0.2.1:8733"}, 200),
        ("0.0.0.0", {"Host": "proxy.example", "Origin": "https://proxy.example"}, 200),
        ("0.0.0.0", {"Host": "other.example"}, 403),
    ],
)
def test_the_host_and_the_origin_are_checked(home, listens, headers, status):
    client = make_app(home, "secret", os.environ, listens, ["proxy.example"]).test_client()
    assert client.get("/runs?token=secret", headers=headers).status_code == status


def test_only_the_folder_and_its_datasets_footage_are_served(client, app, home):
    for name in ("private.txt", "still.png"):
        (home.parent / name).write_bytes(png())
    (home / "link.txt").symlink_to(home.parent / "private.txt")
    (home / ".env").write_text("key")
    (home / "page.html").write_text("<script></script>")
    for name in ("../private.txt", "..%2Fprivate.txt", "link.txt", ".env", "%00"):
        assert client.get(f"/files/{name}").status_code in (403, 404)
    assert client.get("/dataset?name=..").status_code == 403
    assert "default-src 'none'" in client.get("/files/page.html").headers["Content-Security-Policy"]

    (home / "metadata.jsonl").write_text(
        "".join(json.dumps({"video": f"../{n}"}) + "\n" for n in ("still.png", "private.txt"))
    )
    still, private = app.extensions["h3core"].checks(".").dataset.read()
    assert client.get(f"/clip/poster?name=.&id={still.id}").mimetype == "image/jpeg"
    for route in ("poster", "source", "preview"):
        assert client.get(f"/clip/{route}?name=.&id={private.id}").status_code == 404


def test_an_upload_stays_inside_replaces_nothing_and_has_a_limit(client, home, monkeypatch):
    def upload(name, data=b"footage"):
        return client.put("/upload", query_string={"name": name}, data=data).status_code

    assert [upload("raw/a #1.mp4"), upload("raw/a #1.mp4"), upload("raw/a #1.mp4", b"other")] == [200, 200, 409]
    assert {upload(name) for name in ("../a.mp4", "/a.mp4", "raw/a.py", ".h3core-ui/a.txt", "raw/..\\a.mp4")} == {400}
    monkeypatch.setattr(uploads, "MOST_GIB", 1e-9)
    assert upload("raw/b.mp4") == 413
    files = [path for path in home.parent.rglob("*") if path.is_file()]
    assert [(path.name, path.read_bytes()) for path in files] == [("a #1.mp4", b"footage")]


def test_a_run_outside_the_folder_is_neither_saved_nor_started(client, home):
    text = "pretrained_model_name_or_path: mini\noutput_dir: runs/a\n"
    text += "trainers:\n  - {trainer_name: audio_video, dataset_name: x}\n"
    (home / "a.yaml").write_text(text)
    answer = client.post("/run/config", data={"name": "runs/a", "text": text.replace("runs/a", "../a")})
    assert (answer.status_code, answer.json["line"], (home / "a.yaml").read_text()) == (400, 2, text)
    (home / "a.yaml").write_text(text.replace("runs/a", "../a"))
    assert client.post("/run/start", data={"name": "../a"}).status_code == 404
