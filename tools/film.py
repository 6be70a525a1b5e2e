"""Make the README's film, docs/agents.gif, from the models in benchmark/results."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from moviepy import VideoFileClip
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
HEIGHT, FRAMES = 170, 100
# For each script: the first frame shown, one frame in how many, and flags for --evaluate.
SCENES = {
    "ddqn_atari": (300, 2, ["--eval-episodes", "1", "--eval-max-steps", "500"]),
    "ppo_lunarlander": (0, 2, ["--eval-episodes", "1"]),
    "mbpo_reacher": (0, 2, ["--eval-episodes", "4"]),
    "ddqn_metaworld": (0, 1, ["--eval-episodes", "4", "--eval-max-steps", "100"]),
}


def scene(name: str, first: int, stride: int, flags: list[str]) -> list[Image.Image]:
    with tempfile.TemporaryDirectory() as folder:
        model = shutil.copy(ROOT / "benchmark" / "results" / name / "model.pt", folder)
        command = [sys.executable, str(ROOT / "algos" / f"{name}.py"), "--evaluate", model, "--capture-video", "4"]
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
        frames = []
        for path in sorted(Path(folder).glob("videos/*.mp4")):
            with VideoFileClip(path) as clip:
                frames += [Image.fromarray(frame) for frame in clip.iter_frames()]
    size = HEIGHT * frames[0].width // frames[0].height, HEIGHT
    shown = (min(first + index * stride, len(frames) - 1) for index in range(FRAMES))
    return [frames[index].resize(size, Image.Resampling.BOX) for index in shown]


def main() -> None:
    frames = []
    for parts in zip(*(scene(name, *options) for name, options in SCENES.items()), strict=True):
        frames.append(Image.new("RGB", (sum(part.width + 4 for part in parts) - 4, HEIGHT), "white"))
        for index, part in enumerate(parts):
            frames[-1].paste(part, (sum(before.width + 4 for before in parts[:index]), 0))
    palette = frames[FRAMES // 2].quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(ROOT / "docs" / "agents.gif", save_all=True, append_images=rest, duration=60, loop=0)


if __name__ == "__main__":
    main()
