"""`python -m onefile_rl`, which is `onefile-rl` in a clone."""

import sys

from onefile_rl.cli import main

sys.exit(main())
