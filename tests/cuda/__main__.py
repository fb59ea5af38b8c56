"""`make test-cuda`: run the `gpu` tests on a GPU, or else on the simulated card, and check what they reached."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.cuda.reach import report
from tests.simulated_card.build import ROOT, Card


def main(arguments):
    """`arguments` go to pytest. With any, the run may be partial, so its reach is not checked."""
    has_gpu = torch.cuda.is_available()
    print("Testing on", torch.cuda.get_device_name() if has_gpu else "a simulated card, since there is no GPU.")
    with tempfile.TemporaryDirectory() as folder:
        environment = (os.environ if has_gpu else Card().environment()) | {"COVERAGE_FILE": f"{folder}/lines"}
        command = [sys.executable, "-m", "coverage", "run", "-m", "pytest", "-m", "gpu", *(arguments or ["-n", "2"])]
        code = subprocess.run(command, cwd=ROOT, env=environment).returncode
        return code or (0 if arguments else report(Path(folder, "lines")))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
