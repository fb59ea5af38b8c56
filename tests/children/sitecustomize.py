"""Python loads this in the processes that tests start. It saves them seconds of walking through imported libraries."""

import atexit
import gc

gc.set_threshold(20_000)  # as in conftest
atexit.register(gc.freeze)
