import pytest

from tests.footage import numbered_frames, write_video


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", numbered_frames(48))


@pytest.fixture
def put(clip, tmp_path):
    """`put("a.mp4", "sub/b.mp4")` copies the clip; `put(**{"a.txt": "text"})` writes text."""

    def write(*names, **texts):
        for name in (*names, *texts):
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            padding = (8 + len(name.encode())).to_bytes(4, "big") + b"free" + name.encode()  # no two are copies
            content = texts.get(name, clip.read_bytes() + padding)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "data"

    return write
