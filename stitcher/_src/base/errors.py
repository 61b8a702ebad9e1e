"""The errors that callers may want to catch by type."""


class NotReady(RuntimeError):
    """The buffer has no transition to draw yet."""

    __module__ = "stitcher.errors"  # For tracebacks.


class SampleTimeout(NotReady, TimeoutError):
    """An iterator of batches waited for transitions to draw, and none came in time."""

    __module__ = "stitcher.errors"


class PackingError(ValueError):
    """A value does not fit its packing. The buffer takes no segment until `truncate()`.

    Attributes:
        segment: How many segments the buffer had accepted before the one at fault.
        leaf: The leaf, such as `obs['symbolic']`.
        column: The value's position in the flattened row.
        value: The value.
        step: Its row in the segment.
        lane: Its lane.
    """

    __module__ = "stitcher.errors"

    def __init__(
        self, segment: int, leaf: str, column: int, value: float, step: int, lane: int
    ) -> None:
        super().__init__(segment, leaf, column, value, step, lane)
        self.segment, self.leaf, self.column, self.value = segment, leaf, column, value
        self.step, self.lane = step, lane

    def __str__(self) -> str:
        return (
            f"segment {self.segment}: {self.leaf} has the value {self.value!r} in column "
            f"{self.column} (step {self.step}, lane {self.lane}), which does not fit its packing. "
            "Earlier segments are kept; this one and those queued behind it were dropped. Correct "
            "the data, or use a packing that fits it. Call truncate() to go on after the gap "
            "and, with next-step resets, reset the environments."
        )
