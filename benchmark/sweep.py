"""Run scripts x environments x seeds x grids of flags. See --help and docs/sweeps.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this clone's package, installed or not

from onefile_rl.sweep import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
