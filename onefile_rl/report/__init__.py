"""Makes tables and figures from run folders."""

from onefile_rl.report.command import main

__all__ = ["main"]
