"""Converts PyTorch tensors to and from NumPy. PyTorch is imported only to return tensors."""

import importlib
import sys
from typing import Any

import jax
import ml_dtypes
import numpy as np

from stitcher._src.base.arrays import HostArray, PyTree


def without_tensors(tree: PyTree) -> PyTree:
    """The tree with NumPy arrays for its tensors. Those on the CPU share their memory."""
    if (torch := sys.modules.get("torch")) is None:
        return tree
    if not any(isinstance(x, torch.Tensor) for x in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda x: _to_array(x) if isinstance(x, torch.Tensor) else x, tree)


def is_torch_device(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "device", ()))


def to_tensors(tree: PyTree, device: Any) -> PyTree:
    """A tree of writable NumPy arrays as tensors. On the CPU they share its memory."""
    torch = importlib.import_module("torch")

    def to_tensor(x: HostArray) -> Any:
        if not hasattr(ml_dtypes, x.dtype.name):
            return torch.from_numpy(x).to(device)
        if not hasattr(torch, x.dtype.name) or "int" in x.dtype.name:
            raise ValueError(f'PyTorch has no {x.dtype}. Pass to="numpy", or leave the leaf out.')
        words = torch.from_numpy(x.view(f"i{x.itemsize}"))
        return words.view(getattr(torch, x.dtype.name)).to(device)

    return jax.tree.map(to_tensor, tree)


def _to_array(x: Any) -> HostArray:
    """NumPy knows bfloat16 and float8 only from `ml_dtypes`, so those pass as integers."""
    if narrow := getattr(ml_dtypes, str(x.dtype).removeprefix("torch."), None):
        words = x.detach().view(getattr(sys.modules["torch"], f"int{8 * x.element_size()}"))
        return np.asarray(words.numpy(force=True).view(narrow))
    return np.asarray(x.numpy(force=True))
