"""The errors that callers may want to catch by type."""


class NotReady(RuntimeError):
    """There is nothing to draw yet. The message counts the steps that wait in running episodes."""

    __module__ = "stitcher"  # For tracebacks.


class SampleTimeout(NotReady, TimeoutError):
    """`next(batches)` timed out waiting for data. It is a `NotReady` and a `TimeoutError`."""

    __module__ = "stitcher"


class PackingError(ValueError):
    """A value does not fit its packing. The buffer rejects segments until `truncate()`.

    Attributes:
        segment: How many segments the buffer had accepted before the one at fault.
        leaf: The leaf, such as `obs['symbolic']`.
        column: The value's position in the flattened row.
        value: The value.
        step: Its row in the segment.
        lane: Its lane.
        slots: If a row had more outliers than slots under `jit`, the number of slots.
        in_episode: Whether `add_episode` raised it. `segment` then counts episodes, and the buffer
            accepts the next episode without a `truncate()`.
    """

    __module__ = "stitcher"

    in_episode = False

    def __init__(
        self,
        segment: int,
        leaf: str,
        column: int,
        value: float,
        step: int,
        lane: int,
        slots: int | None = None,
    ) -> None:
        super().__init__(segment, leaf, column, value, step, lane)
        self.segment, self.leaf, self.column, self.value = segment, leaf, column, value
        self.step, self.lane, self.slots = step, lane, slots

    def __str__(self) -> str:
        cause, fix = self._cause_and_fix()
        if self.in_episode:
            return (
                f"{self.leaf} has the value {self.value!r} in column {self.column} (row "
                f"{self.step} of the episode), which {cause}. Nothing was added. {fix}"
            )
        return (
            f"segment {self.segment}: {self.leaf} has the value {self.value!r} in column "
            f"{self.column} (step {self.step}, lane {self.lane}), which {cause}. Earlier segments "
            f"are kept; this one and those queued behind it were dropped. {fix} Call truncate() to "
            "go on after the gap and, with next-step resets, reset the environments."
        )

    def _cause_and_fix(self) -> tuple[str, str]:
        if self.slots is None:
            return "does not fit its packing", (
                'Correct the data, or keep such values exactly: with pack="auto", or with '
                "stitcher.packing.Patched(packing, slots)."
            )
        return f"does not fit its packing, and found all {self.slots:,} slots taken", (
            "A traced buffer.pack cannot grow its rows. Make room with EpisodeBuffer("
            f"patch_slots={4 * self.slots}) or more, or leave packing to add, which never refuses."
        )


class DeriveError(PackingError):
    """A `PackingError`: a function in `derive` disagrees with the leaf that a segment carried.

    Attributes:
        segment: How many segments the buffer had accepted before the one at fault.
        leaf: The derived leaf, such as `obs['pixels']`.
        column: The position in the flattened row at which the two differ.
        value: What the segment has there.
        step: Its row in the segment.
        lane: Its lane.
        slots: Always `None`.
        in_episode: As for `PackingError`.
    """

    __module__ = "stitcher"

    def _cause_and_fix(self) -> tuple[str, str]:
        return "its function in `derive` does not give", (
            "Store all that the function needs and correct it, or store the leaf itself."
        )
