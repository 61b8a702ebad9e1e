"""`Source`: what a reader draws from. Every way to draw goes through it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from stitcher._src.base.arrays import Array, Floats, HostArray
from stitcher._src.base.errors import NotReady
from stitcher._src.base.random_stream import RandomStream
from stitcher._src.base.tensors import without_tensors
from stitcher._src.device import allocator
from stitcher._src.device.placement import on_all_hosts, on_cpu, own_programs, own_rows
from stitcher._src.read import mixing, on_host
from stitcher._src.read.assemble import AnyBatch
from stitcher._src.read.gather import NUMBERS_A_ROW
from stitcher._src.read.plan import Plan
from stitcher._src.read.population import Population, Stores
from stitcher._src.read.request import BatchSpec, Request, Size
from stitcher._src.read.rows import Rows
from stitcher._src.read.state import ReaderState

_HIGHEST_PRIORITY = 1e30  # A sum tree holds float32.
_checked_once = functools.lru_cache(256, typed=True)(Request.of)


class Drawn(NamedTuple):
    """One batch on the host: each member's plan and rows.

    Attributes:
        shifts: The random shifts for `mixing.mix`. Empty unless the source is a mixture.
        position: The count of the random stream after this batch.
    """

    plans: dict[int, Plan]
    rows: dict[int, Rows]
    shifts: HostArray
    position: int


class Source:
    """One population or, for a mixture, several in fixed shares, with its own random numbers.

    Attributes:
        members: Each population that has a share, by its place in the mixture's list.
        shares: The share of every source in that list. Empty if this is not a mixture.
    """

    def __init__(
        self, members: Mapping[int, Population], state: ReaderState, shares: tuple[float, ...] = ()
    ) -> None:
        self.members, self.state, self.shares = members, state, shares
        self._delivered = 0
        allocator.reuse_large_blocks()

    def check_caller(self, call: str, *, may_trace: bool = False) -> None:
        """Refuses a call that comes from a forked process, or is being traced."""
        for member in self.members.values():
            owner = member.provider.owner
            (owner.refuse_fork if may_trace else owner.check)(call)

    def request(self, batch_size: Size, **options: Any) -> Request:
        """The options of `sample`, checked. It refuses those that this source can never serve."""
        if type(options.get("only")) is list:
            options["only"] = tuple(options["only"])
        try:
            request = _checked_once(batch_size, **options)
        except TypeError:  # Some option is an array or a list, or is unknown.
            request = Request.of(batch_size, **options)
        for member in self.members.values() if request.spec.window else ():
            member.provider.check_spec(request.spec)
        return request

    def split(self, request: Request) -> Mapping[int, Request]:
        """What each member must draw for such a batch."""
        return mixing.split(self.shares, request) if self.shares else {0: request}

    def split_rows(self, rows: int) -> dict[int, int]:
        """Each member's share of some rows of a pool, rounded up."""
        return {i: math.ceil(rows * self.shares[i]) if self.shares else rows for i in self.members}

    def check_alike(self) -> None:
        """Raises if non-empty members' schemas differ. `mix` checks the relabelers' outputs."""
        schemas = {i: x for i, y in self.members.items() if (x := y.provider.known_schema())}
        if len(schemas) > 1:
            mixing.check_schemas(schemas, relabels=any(x.relabel for x in self.members.values()))

    def poll(self) -> None:
        for member in self.members.values():
            member.provider.poll()

    def can_draw(self, spec: BatchSpec) -> bool:
        return all(member.can_draw(spec) for member in self.members.values())

    def check_ready(self, spec: BatchSpec, *, is_global: bool = False) -> None:
        """Raises `NotReady` unless every member has something to draw."""
        for i, member in self.members.items():
            try:
                member.check_ready(spec, is_global=is_global)
            except NotReady as error:
                raise self.named(i, error) from None

    def has_enough(self, request: Request) -> bool:
        """`can_sample`. For a batch that spans hosts, all must call it, and get one answer."""
        enough = all(self.members[i].has_enough(x.size) for i, x in self.split(request).items())
        enough = enough and (not request.spec.window or self.can_draw(request.spec))
        return on_all_hosts(enough)[0] if request.is_global else enough

    def turn(self, request: Request) -> AbstractContextManager[None]:
        """The context in which a batch is drawn and handed out. It waits for the rate limits."""
        if not self.shares:
            return self.members[0].provider.turn(request.size, request.timeout)
        return self.turns({i: x.size for i, x in self.split(request).items()}, request.timeout)

    @contextlib.contextmanager
    def turns(self, rows: Mapping[int, int], timeout: float | None) -> Iterator[None]:
        """`turn`, for a row count per member. If one member fails, all are refunded."""
        with contextlib.ExitStack() as stack:
            for i, count in rows.items():
                stack.enter_context(self.members[i].provider.turn(count, timeout))
            yield

    def named(self, i: int, error: NotReady) -> NotReady:
        """Returns a member's error, prefixed with its source number in a mixture."""
        return type(error)(f"Source {i} of the mixture: {error}") if self.shares else error

    def draw(
        self,
        request: Request,
        random: RandomStream,
        count: int = 1,
        plans: Mapping[int, Plan] | None = None,
    ) -> list[Drawn]:
        """Draws `count` batches in one read. A rejected call consumes no random numbers.

        Args:
            plans: For each member, a plan that fits any row. By default, it fits the rows held.

        Raises:
            NotReady: A member has nothing to draw.
        """
        parts = self.split(request)

        def planner(i: int, stores: Stores) -> Plan:
            return plans[i] if plans else self.members[i].plan(parts[i], stores)

        self.check_ready(request.spec)
        for i in parts:
            planner(i, self.members[i].provider.stores())  # It refuses a batch that cannot fit.
        shifts = 2 if self.shares else 0
        width = sum([part.size for part in parts.values()]) * NUMBERS_A_ROW + shifts
        numbers, start = random.uniform(count, width), 0
        rounding = (numbers[:, width - shifts :] * mixing.SHIFTS).astype(np.int32)
        first = random.count - (count - 1) * width
        batches = [Drawn({}, {}, rounding[k], first + k * width) for k in range(count)]
        for i, part in parts.items():
            own = numbers[:, start : (start := start + part.size * NUMBERS_A_ROW)]
            own, for_member = own.reshape(-1, NUMBERS_A_ROW), functools.partial(planner, i)
            plan, rows = self.members[i].draw(part.spec, own, for_member)
            for batch, each in zip(batches, _as_batches(rows, part, count), strict=True):
                batch.plans[i], batch.rows[i] = plan, each
        return batches

    def deliver(self, drawn: Drawn, request: Request) -> AnyBatch:
        """Sends the rows to the device and returns the batch, without waiting for it."""
        # The compiler and the first batches leave freed heap memory that is not reused: 70 MB, for
        # Craftax batches of 256. So trim the heap at batch 4, 16, 64 and so on.
        self._delivered = count = self._delivered + 1
        if count > 1 and count.bit_count() == 1 and count.bit_length() % 2:
            allocator.trim()
        with own_programs():
            parts = self.split(request).items()
            batches = {i: drawn.plans[i].deliver(drawn.rows[i], part) for i, part in parts}
            return self.join(batches, drawn.plans, drawn.shifts, request)

    def join(
        self,
        batches: Mapping[int, AnyBatch],
        plans: Mapping[int, Plan],
        shifts: Array,
        request: Request,
    ) -> AnyBatch:
        """Joins the members' batches into one. It is pure."""
        if not self.shares:
            return batches[0]
        how = mixing.Split.of(self.shares, request, plans)
        if not request.on_host:
            return mixing.mix(how, batches, shifts)  # type: ignore[no-any-return]
        with on_cpu():
            packed = mixing.mix_here(replace(how, unpack=False), batches, shifts)
            return on_host.hand_over(packed, request)  # type: ignore[no-any-return]

    def update_priorities(self, index: Array, priorities: ArrayLike) -> None:
        weighted = {i: x for i, x in self.members.items() if x.selector.weighted}
        if not weighted:
            lack = "No source has priorities" if self.shares else "There are no priorities"
            raise ValueError(f"{lack}. Pass prioritize=0.6, or another exponent.")
        index, values = own_rows(*without_tensors((index, priorities)))
        if index.shape != (*values.shape, 3) or index.dtype.kind not in "iu":
            raise ValueError(
                f"index is {index.dtype} of shape {index.shape}, and priorities have the shape "
                f"{values.shape}. Pass batch.index, and one priority for each of its rows."
            )
        wrong = values[~((values >= 0) & (values <= np.float32(_HIGHEST_PRIORITY)))]
        if wrong.size:
            raise ValueError(
                f"A priority is {wrong[0]}; expected a number from 0 to {_HIGHEST_PRIORITY}. Pass "
                "absolute errors. Nothing was changed."
            )
        time, lane, _ = index.reshape(-1, 3).astype(np.int64).T
        (place, lane), values = np.divmod(lane, mixing.LANES_A_SOURCE), values.ravel()
        if not self.shares and (place > 0).any():
            raise ValueError("This index is from a Mixture. Call the mixture's update_priorities.")
        for i, member in weighted.items():
            own = place == i
            member.update_priorities(time[own], lane[own], values[own].astype(np.float64))


def _as_batches(rows: Rows, request: Request, count: int) -> list[Rows]:
    """Cuts flat rows into `count` batches, and turns their chances into importance weights."""
    if (chance := rows.weight) is not None:
        rows = rows._replace(weight=_weights(np.asarray(chance).reshape(count, -1), request))
    if count == len(request.shape) == 1:
        return [rows]
    arrays, structure = jax.tree.flatten(rows)
    arrays = [x.reshape(count, *request.shape, *x.shape[1:]) for x in arrays]
    return [jax.tree.unflatten(structure, [x[k] for x in arrays]) for k in range(count)]


def _weights(chance: Floats, request: Request) -> HostArray:
    """`chance ** -beta` for `[count, size]` rows, over the largest in each batch.

    In a batch that spans hosts, each host fills its own share of the places, so a row's chance
    depends on its host. The devices then find the largest weight together.
    """
    weight = (chance * request.size) ** -request.beta
    weight /= 1 if request.is_global else weight.max(axis=1, keepdims=True)
    return weight.ravel().astype(np.float32)
