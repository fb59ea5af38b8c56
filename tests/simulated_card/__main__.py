"""Run an h3core command on the simulated card: `python -m tests.simulated_card train --config run.yaml`."""

import os
import sys

from tests.simulated_card import is_simulated

if not is_simulated():
    from tests.simulated_card.build import Card

    os.execve(sys.executable, [sys.executable, "-m", __package__, *sys.argv[1:]], Card().environment())

from h3core.cli import main
from tests.simulated_card.values import with_values

with with_values():
    code = main(sys.argv[1:])
sys.exit(code)
