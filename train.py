"""accelerate launch train.py --config run.yaml [key=value ...]"""

import sys

from h3core.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
