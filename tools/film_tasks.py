"""Make docs/mt10.mp4: the shipped multi-task policy on each of its ten tasks."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from moviepy import VideoFileClip, clips_array

ROOT = Path(__file__).resolve().parent.parent

with tempfile.TemporaryDirectory() as folder:
    model = shutil.copy(ROOT / "benchmark" / "results" / "sac_multitask" / "model.pt", folder)
    command = [sys.executable, str(ROOT / "algos" / "sac_multitask.py"), "--evaluate", model, "--eval-episodes", "10"]
    command += ["--capture-video", "10", "--eval-max-steps", "120", "--env-kwargs", '{"width": 160, "height": 160}']
    subprocess.run(command, check=True)
    clips = [VideoFileClip(path) for path in sorted(Path(folder).glob("videos/*.mp4"))]
    clips_array([clips[:5], clips[5:]]).with_speed_scaled(0.5).write_videofile(ROOT / "docs" / "mt10.mp4", logger=None)
