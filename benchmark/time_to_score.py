"""Time how long each fast preset and its peers take to reach a score. See --help and docs/speed.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this clone's package, installed or not

from onefile_rl.speed.to_score import main

if __name__ == "__main__":
    main(sys.argv[1:])
