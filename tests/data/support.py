import io
import tarfile

from PIL import Image

from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.scan.survey import survey
from h3core.geometry import Geometry


def look(name, columns=(), review=False, **keys):
    """The survey. With `review` it also gives the warnings that precede training."""
    config = DataConfig(dataset_name=str(name), resolution=64, **keys)
    found = survey(config, Geometry(), Cache(None), columns)
    if review:
        found.require_usable(config)
    return found


def write_shard(folder, files, name="0.tar"):
    folder.mkdir(exist_ok=True)
    with tarfile.open(folder / name, "w") as shard:
        for file, data in files.items():
            (member := tarfile.TarInfo(file)).size = len(data)
            shard.addfile(member, io.BytesIO(data))


def captions(name, **config):
    return {item.file: " | ".join(item.captions) for item in look(name, **config).train}


def png():
    Image.new("RGB", (64, 64), "red").save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
