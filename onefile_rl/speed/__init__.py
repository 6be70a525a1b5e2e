"""The measurements in docs/speed.md."""
