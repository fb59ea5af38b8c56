"""A simulated CUDA card, on which h3core's CUDA code runs without a GPU. docs/testing.md says what it can show."""

import os


def is_simulated():
    """Whether this process runs on the simulated card."""
    return "SIMULATED_CARD_MIB" in os.environ
