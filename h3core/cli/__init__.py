"""The command line. Only this package handles signals or chooses an exit code."""

from h3core.cli.main import main

__all__ = ["main"]
