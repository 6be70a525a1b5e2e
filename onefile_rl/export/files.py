"""Writes a traced policy in either format, and compares the written file with `act`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from onefile_rl.export.tracing import Steps

Runner = Callable[[dict[str, np.ndarray]], list[np.ndarray]]
TOLERANCE = 1e-3  # of the largest value that an output had


def write(program: torch.export.ExportedProgram, steps: Steps, path: Path) -> None:
    if path.suffix == ".pt2":
        with path.open("wb") as file:
            torch.export.save(program, file)
        return
    names = {"input_names": list(steps.inputs), "output_names": list(steps.outputs)}
    converted = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    assert converted
    for value in (*converted.model.graph.inputs, *converted.model.graph.outputs):
        value.shape[0] = "batch"  # type: ignore[index]
    converted.save(path, external_data=False)


def load(path: Path) -> Runner:
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
        return lambda inputs: list(session.run(None, inputs))
    with path.open("rb") as file:
        module = torch.export.load(file).module()

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        outputs = module(*map(torch.tensor, inputs.values()))
        return [each.detach().numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


def differing(run: Runner, steps: Steps) -> int:
    """The number of steps at which the file does not give what `act` gave, be it in one batch or a row at a time."""
    count = len(steps.outputs["actions"])
    singly = [run({name: column[[row]] for name, column in steps.inputs.items()}) for row in range(count)]
    wrong = np.zeros(count, bool)
    for outputs in (run(steps.inputs), list(map(np.concatenate, zip(*singly, strict=True)))):
        for got, wanted in zip(outputs, steps.outputs.values(), strict=True):
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return count
            slack = TOLERANCE * np.abs(wanted).max(axis=0) if wanted.dtype.kind == "f" else 0
            wrong |= ~(np.abs(got.astype(float) - wanted) <= slack).reshape(count, -1).all(axis=1)
    return int(wrong.sum())
