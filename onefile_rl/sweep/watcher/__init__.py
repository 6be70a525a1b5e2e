"""Goes on a run's PYTHONPATH, so it holds nothing but sitecustomize.py."""
