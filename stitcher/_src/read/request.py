"""The options of `sample`, checked."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias, TypedDict, get_args

from jax.sharding import Sharding

from stitcher._src.base.checks import (
    check_choice,
    check_int,
    check_shape,
    check_share,
    check_timeout,
)
from stitcher._src.base.tensors import is_torch_device
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.base.window import Start, Window
from stitcher._src.device.placement import Placement
from stitcher._src.index.schema import Schema
from stitcher._src.read.only import Only, check_only

Pad: TypeAlias = Literal["zeros", "first"]
To: TypeAlias = Literal["jax", "numpy", "torch"] | Any  # Or a `torch.device`.
Size: TypeAlias = int | tuple[int, ...]

_MAX_STEPS = 2**12  # In a return or a stack.


class Form(TypedDict, total=False):
    """The options of `sample` that a pool fixes when it is made."""

    n_step: int
    window: int | Literal["episode"] | Window | None
    stack: int
    pad: Pad
    only: Iterable[str] | None
    sharding: Sharding | None


class Options(Form, total=False):
    """See `sample`."""

    gamma: float | None
    unpack: bool
    beta: float
    to: To


class ReadOptions(TypedDict, total=False):
    """See `read`."""

    only: Iterable[str] | None
    gamma: float | None
    stack: int
    pad: Pad
    unpack: bool
    to: To


def check_gamma(gamma: Any, n_step: int) -> float:
    """Checks `gamma`. Only `n_step > 1` requires it: a learner can discount one step itself."""
    if gamma is None and n_step > 1:
        raise ValueError(
            f"n_step={n_step} sums discounted rewards, so it needs your gamma, such as "
            "gamma=0.99. For no discount, pass gamma=1."
        )
    return 1.0 if gamma is None else check_share("gamma", gamma)


@dataclass(frozen=True)
class BatchSpec:
    """The options that decide what a batch looks like. Each spec compiles its own program.

    Attributes:
        by_index: Whether it is for `read`, whose rows keep their own goals, and may not exist.
    """

    n_step: int = 1
    window: Window | None = None
    stack: int = 1
    pad: Pad = "zeros"
    only: Only = None
    by_index: bool = False

    @cached_property
    def is_plain(self) -> bool:
        """Whether a batch needs no more than rows and the states after them."""
        return self.n_step == self.stack == 1 and self.window is None

    @cached_property
    def length(self) -> int | None:
        """The steps that a row of the batch spans, or `None` for those of the longest episode."""
        return self.window.length if self.window else self.n_step

    @cached_property
    def start(self) -> Start:
        return self.window.start if self.window else "any"

    def describe(self) -> str:
        """A name that equal specs share. Checkpoints hold it, so it must not change."""
        window = self.window
        steps = f"n_step={self.n_step}"
        if window:
            steps = f"window={window.length} start={window.start} across={bool(window.across)}"
            steps += " full" * bool(window.full)
        only = "" if self.only is None else f" only={list(self.only)}"
        return f"{steps} stack={self.stack} pad={self.pad}{only}"

    def check_schema(self, schema: Schema) -> None:
        """Raises a `ValueError` if segments like these can never give such a batch."""
        if self.start == "segment" and not schema.state.leaves:
            raise ValueError(
                'Window(start="segment") needs segments with a state. Pass Segment(state=...), or '
                'use start="any".'
            )


@dataclass(frozen=True)
class Request:
    """A batch to draw.

    Attributes:
        shape: The shape of the rows that this process draws.
        placement: Where they go, if `sample` was given a sharding.
        to: The array library of the result, or a `torch.device`.
    """

    shape: tuple[int, ...]
    spec: BatchSpec
    gamma: float
    beta: float
    unpack: bool
    placement: Placement | None
    timeout: float | None
    to: To = "jax"

    @cached_property
    def on_host(self) -> bool:
        """Whether it is finished in NumPy."""
        return bool(self.to != "jax")

    @cached_property
    def is_global(self) -> bool:
        """Whether other hosts draw other rows of the same batch."""
        return self.placement is not None and not self.placement.sharding.is_fully_addressable

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def packed(self, shape: tuple[int, ...]) -> "Request":
        """Returns this request with `unpack=False` and another shape, counted over all hosts."""
        placement = self.placement and Placement.of(self.placement.sharding, shape)
        shape = placement.local_shape if placement else shape
        to = "numpy" if self.on_host else "jax"
        return replace(self, shape=shape, placement=placement, unpack=False, to=to)

    def describe(self) -> str:
        """A name that equal requests share. Checkpoints hold it, so it must not change."""
        options = f"gamma={self.gamma} beta={self.beta} unpack={self.unpack}"
        return f"{self.shape} {self.spec.describe()} {options} sharded={bool(self.placement)}"

    @classmethod
    def of(
        cls,
        batch_size: Size,
        *,
        gamma: float | None = None,
        unpack: bool = True,
        n_step: int = 1,
        window: int | str | Window | None = None,
        stack: int = 1,
        pad: Pad = "zeros",
        only: Iterable[str] | None = None,
        beta: float = 1.0,
        sharding: Sharding | None = None,
        to: To = "jax",
        timeout: float | None = TIMEOUT,
    ) -> Self:
        if isinstance(window, str):
            check_choice("A window that is not a length or a Window", window, ["episode"])
            window = Window(None, start="episode")
        elif not isinstance(window, Window | None):
            window = Window(window)
        check_choice("pad", pad, get_args(Pad))
        n_step = check_int("n_step", n_step, 1, _MAX_STEPS)
        if window and n_step > 1:
            raise ValueError(
                "Give n_step or window, not both. A window has each row's reward and discount, "
                "from which any return follows."
            )
        shape = check_shape("batch_size", batch_size)
        placement = None if sharding is None else Placement.of(sharding, shape)
        _check_to(to, unpack=unpack, sharded=sharding is not None)
        stack = check_int("stack", stack, 1, _MAX_STEPS)
        request = cls(
            placement.local_shape if placement else shape,
            BatchSpec(n_step, window, stack, pad, check_only(only, windows=bool(window))),
            check_gamma(gamma, n_step),
            check_share("beta", beta),
            bool(unpack),
            placement,
            check_timeout(timeout),
            to,
        )
        if request.is_global and window and not window.length:
            raise ValueError('Hosts must agree on a length: use Window(length, start="episode").')
        return request


def _check_to(to: To, *, unpack: bool, sharded: bool) -> None:
    if not is_torch_device(to):
        check_choice("to, unless it is a torch.device,", to, ["jax", "numpy", "torch"])
    if sharded and to != "jax":
        raise ValueError(f"A sharding is for JAX arrays, so leave it out with to={to!r}.")
    if not unpack and to not in ("jax", "numpy"):
        raise ValueError("PyTorch cannot unpack a batch, so leave unpack=False out.")
