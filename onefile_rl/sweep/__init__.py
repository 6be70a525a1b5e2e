"""Runs many jobs, on this machine or on Slurm."""

from onefile_rl.sweep.command import main

__all__ = ["main"]
