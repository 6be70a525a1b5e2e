"""Write a saved model's policy as one file that runs without this project, and check that file against `act`."""

import argparse
import importlib.util
import json
import logging
import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onefile_rl.check import load_script
from onefile_rl.export import files, tracing
from onefile_rl.export.origin import shipped_script
from onefile_rl.files import replacing
from onefile_rl.scripts import find_script
from onefile_rl.user_input import BadInput, exit_code

ONNX = ("onnx", "onnxruntime", "onnxscript")
MOST_DIFFERING = 0.01  # Between two nearly equal choices, rounding decides.


def load_agent(script: Any, model: Path, flags: Sequence[str]) -> tuple[Any, Any]:
    args = replace(script.parse_args(["--evaluate", str(model), *flags]), device="cpu")
    args, agent = script.prepare(replace(args, precision="fp32") if hasattr(args, "precision") else args)
    return args, agent.eval()


def described(columns: dict[str, np.ndarray]) -> dict[str, Any]:
    return {name: {"shape": ["batch", *each.shape[1:]], "dtype": str(each.dtype)} for name, each in columns.items()}


def export(model: Path, out: Path, name: str | None, flags: Sequence[str]) -> dict[str, Any]:
    if out.suffix not in (".onnx", ".pt2"):
        raise BadInput(f"--out must end in .onnx or .pt2, and is {out}")
    if out.suffix == ".onnx" and not all(map(importlib.util.find_spec, ONNX)):
        install = shlex.join([sys.executable, "-m", "pip", "install", *ONNX])
        raise BadInput(f"ONNX needs three more packages. To install them: {install}")
    model = model / "model.pt" if model.is_dir() else model
    script = load_script(find_script(name) if name else shipped_script(model))
    if not hasattr(script, "begin_episode"):
        raise BadInput(f"{name} is from an earlier release: carry your changes over to a new copy, and name that")
    try:
        args, agent = load_agent(script, model, flags)
        with script.torch_settings(args):
            steps = tracing.real_steps(script, args, agent)
    except script.BadInput as error:
        raise BadInput(str(error)) from None

    with replacing(out.parent) as drafts:
        try:
            files.write(tracing.trace(script, agent, steps), steps, drafts / out.name)
            wrong = files.differing(files.load(drafts / out.name), steps)
        except OSError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            raise BadInput(f"this agent's `act` cannot be exported: {type(error).__name__}: {cause}") from error
        if wrong > MOST_DIFFERING * tracing.MOST_STEPS:
            problem = f"the file differs from `act` on {wrong} of {tracing.MOST_STEPS} steps, so it was not written"
            raise BadInput(f"{problem}. `act` may draw no random numbers, and may keep state only in `self.memory`")
    shapes = {"inputs": described(steps.inputs), "outputs": described(steps.outputs)}
    if layout := agent.spaces.get("layout"):  # the parts of a Dict or Tuple, in the order that the file takes them
        shapes["inputs"]["observations"]["parts"] = layout
    return {"file": str(out), **shapes, "steps_compared": tracing.MOST_STEPS, "steps_differing": wrong}


def main(argv: Sequence[str]) -> int:
    epilog = "Other flags, such as --env-id, go to the script, as they do beside --evaluate."
    parser = argparse.ArgumentParser("onefile-rl export", description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a saved model, or a run's folder")
    parser.add_argument("--out", type=Path, default=Path("policy.onnx"), help="FILE.onnx, or FILE.pt2 for torch.export")
    parser.add_argument("--script", help="your copy, if one trained the model")
    options, flags = parser.parse_known_args(argv)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the libraries that it did not find.

    def run() -> int:
        with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore", category=FutureWarning):
            answer = export(options.model.expanduser(), options.out.expanduser().absolute(), options.script, flags)
        print(json.dumps(answer))
        return 0

    return exit_code(run)
