from h3core.data.cache.store import Cache
from h3core.data.config import DataConfig
from h3core.data.scan.survey import survey
from h3core.geometry import Geometry


def look(name, columns=(), **config):
    return survey(DataConfig(dataset_name=str(name), resolution=64, **config), Geometry(), Cache(None), columns)


def captions(name, **config):
    return {item.file: " | ".join(item.captions) for item in look(name, **config).train}
