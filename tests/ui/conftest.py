import os

import pytest

from h3core.ui.app import make_app


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


@pytest.fixture
def app(home):
    return make_app(home, "secret", os.environ)


@pytest.fixture
def client(app):
    client = app.test_client()
    assert client.get("/?token=secret").status_code == 200
    return client
