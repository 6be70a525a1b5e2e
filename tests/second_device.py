"""Run a script with a stand-in for a GPU: `python second_device.py SCRIPT [flags]`, with `--device gpu` among them.

Its tensors compute on the CPU, but keep a GPU's rules: they mix with no CPU tensor but scalars and indices, numpy
cannot read them, and, as on a Mac's, they are never float64. It shows nothing of speed, pinning, autocast or
compilation. It registers a backend through a private function of torch's, so it needs a process of its own.
"""

import runpy
import sys

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

aten = torch.ops.aten


class Backend(backend_registration._DummyBackendModule):
    """Its generator is only a token, which shows that a run saves and restores it."""

    token = torch.tensor([7], dtype=torch.uint8)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device):
        return self.token

    def set_rng_state(self, state, device):
        assert torch.equal(state, self.token), "another device's generator was restored"


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        return cls._make_wrapper_subclass(cls, held.shape, device="gpu:0", **layout)

    def __init__(self, held):
        self.held = held

    def __repr__(self):
        return f"Remote({self.held})"

    def __reduce_ex__(self, protocol):
        raise TypeError("a tensor was saved on its device")

    def __deepcopy__(self, memo):
        twin = Remote(self.held.clone())
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Remote(parts["held"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.overloadpacket.__name__
        operands = [args[0], *args[2:]] if name.strip("_").startswith(("index_put", "index")) else [args, kwargs]
        strays = [each for each in pytree.tree_leaves(operands) if torch.is_tensor(each) and not hasattr(each, "held")]
        if name != "copy_" and any(each.ndim for each in strays):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        to_cpu = str(kwargs.get("device")) == "cpu"
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        given = [each for each in pytree.tree_leaves([args, kwargs]) if torch.is_tensor(each)]
        inputs, options = pytree.tree_map_only(Remote, lambda each: each.held, (args, kwargs))

        def place(output):  # An operation in place gives back the tensor that it was given.
            same = [each for each in given if getattr(each, "held", each) is output]
            return output if to_cpu else same[0] if same else Remote(output)

        return pytree.tree_map_only(torch.Tensor, place, function(*inputs, **options))


def copy_from(source, destination, non_blocking=False):
    getattr(destination, "held", destination).copy_(getattr(source, "held", source))
    return destination


def gru_cell(cell, inputs, memory):
    """Off the CPU, torch asks for a fused kernel."""
    new = torch.nn.functional.linear(inputs, cell.weight_ih, cell.bias_ih).chunk(3, dim=1)
    old = torch.nn.functional.linear(memory, cell.weight_hh, cell.bias_hh).chunk(3, dim=1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    return keep * memory + (1 - keep) * (new[2] + reset * old[2]).tanh()


def install():
    torch.nn.GRUCell.forward = gru_cell
    backend_registration._setup_privateuseone_for_python_backend("gpu", Backend())
    library = torch.library.Library("aten", "IMPL")
    ranges = aten.arange.default, aten.arange.start, aten.arange.start_step
    for factory in (aten.empty.memory_format, aten.empty_strided.default, *ranges):

        def create(*args, factory=factory, **kwargs):
            return Remote(factory(*args, **kwargs | {"device": "cpu"}))

        library.impl(factory, create, "PrivateUse1")
    library.impl(aten._copy_from.default, copy_from, "PrivateUse1")
    return library


if __name__ == "__main__":
    kept = install()
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
