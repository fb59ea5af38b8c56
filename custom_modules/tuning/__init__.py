"""Time one block on the run's own card, and choose its attention kernel and int8 products by that."""

from h3core.custom_modules.tuning.bandwidth import measure_bandwidth
from h3core.custom_modules.tuning.choosing import tune
from h3core.custom_modules.tuning.job import TuningJob
from h3core.custom_modules.tuning.record import Tuning

__all__ = ["Tuning", "TuningJob", "measure_bandwidth", "tune"]
