"""Stands in for a numpy array while `act` is traced, so that the numpy code around a network is traced with it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

RENAMED = {"power": "pow", "equal": "eq", "rint": "round", "invert": "bitwise_not"}  # numpy's names, and torch's


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    if isinstance(value, Array):
        return value.tensor if dtype is None else value.tensor.to(getattr(torch, np.dtype(dtype).name))
    constant = np.asarray(value, dtype)
    if not constant.size:  # torch cannot save an empty constant.
        return torch.empty(constant.shape, dtype=getattr(torch, constant.dtype.name))
    return torch.tensor(constant)


def specimen(value: Any) -> Any:
    """Something small that numpy's rules for dtypes treat as they treat the value."""
    if isinstance(value, bool | int | float):
        return value
    return np.ones(1, value.dtype if isinstance(value, Array) else np.asarray(value).dtype)


def of_one_dtype(values: Any) -> list[Tensor]:
    dtype = np.result_type(*map(specimen, values))
    return [as_tensor(value, dtype) for value in values]


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor with numpy's interface and dtypes. What it lacks raises an error, and so is never left out."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tuple(tensor.shape), tensor.ndim
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise NotImplementedError("it needs an array's values, as `np.array` does; `np.stack` would not")

    def __bool__(self) -> bool:
        raise NotImplementedError("it branches on an array's values")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Array:
        if method != "__call__" or options:
            raise NotImplementedError(f"it uses np.{ufunc.__name__} in place, or as a reduction")
        with np.errstate(all="ignore"):
            outcome = np.asarray(ufunc(*map(specimen, inputs))).dtype
        tensors = of_one_dtype(inputs) if outcome.kind == "b" else [as_tensor(each, outcome) for each in inputs]
        return Array(getattr(torch, RENAMED.get(ufunc.__name__, ufunc.__name__))(*tensors))

    def __array_function__(self, function: Callable[..., Any], _: Any, inputs: Any, options: Any) -> Any:
        if function is np.shape:
            return self.shape
        if function in (np.concatenate, np.stack):
            return Array(getattr(torch, function.__name__)(of_one_dtype(inputs[0]), *inputs[1:], **options))
        if function is np.where:
            if_so, if_not = of_one_dtype(inputs[1:])
            return Array(torch.where(as_tensor(inputs[0], bool), if_so, if_not))
        if function in (np.clip, np.round, np.argmax, np.reshape):
            return getattr(inputs[0], function.__name__)(*inputs[1:], **options)
        raise NotImplementedError(f"it uses np.{function.__name__}")

    def __getitem__(self, index: Any) -> Array:
        return Array(self.tensor[index])

    def astype(self, dtype: Any) -> Array:
        return Array(as_tensor(self, dtype))

    def reshape(self, *shape: Any) -> Array:
        return Array(self.tensor.reshape(*shape))

    def clip(self, low: Any, high: Any) -> Any:
        return np.minimum(np.maximum(self, low), high)

    def round(self) -> Array:
        return Array(self.tensor.round())

    def argmax(self, axis: int) -> Array:
        return Array(self.tensor.argmax(axis))


class Column:
    """One key of every info. `act` gets a single info that holds this, and `np.stack` makes the batch of it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise NotImplementedError("it must gather a key of `infos` with `np.stack`")

    def __array_function__(self, function: Callable[..., Any], *_: Any) -> Any:
        return Array(self.tensor) if function is np.stack else self.__array__()
