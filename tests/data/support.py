import io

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


def captions(name, **config):
    return {item.file: " | ".join(item.captions) for item in look(name, **config).train}


def png():
    Image.new("RGB", (64, 64), "red").save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
