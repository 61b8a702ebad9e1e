"""A buffer's calls for training loops that are one jitted program: those of a reader, and `add`."""

from stitcher._src.api.buffer_engine import BufferEngine
from stitcher._src.api.reader_in_jit import ReaderInJit, narrow_if_exact, shared_schema
from stitcher._src.base.checks import check_timeout
from stitcher._src.base.segment import Segment
from stitcher._src.base.timing import TIMEOUT
from stitcher._src.write.transfer import pack_arrays, with_checks
from stitcher._src.write.validate import SegmentArrays, ValidSegment


class InJit(ReaderInJit[BufferEngine]):
    """A buffer's calls as effects of a jitted function. They run in the order of the program."""

    def add(self, segment: Segment, *, timeout: float | None = TIMEOUT) -> None:
        """Packs a segment on the device, and queues it. Shapes are checked while it is traced.

        The host packs `"auto"` and `Patched` leaves, unless `buffer.pack` has done so.

        Args:
            segment: With leaves `[T, B, ...]`. NumPy arrays in it are constants of the program,
                and keep every bit.
            timeout: The seconds to wait for room, or `None` for no limit.
        """
        timeout = check_timeout(timeout)
        self._refuse_fork("add")
        segment = narrow_if_exact(segment, shared_schema(self._engines))
        # Those with a schema go first, so that a segment that they refuse sets no other's.
        for engine in sorted(self._engines, key=lambda engine: engine.schema is None):
            valid = engine.validate(segment)
        schema, length = valid.schema, valid.length  # The callback must not hold on to tracers.

        def enqueue(engine: BufferEngine, arrays: SegmentArrays) -> None:
            engine.writer.check_packing()
            arrived = ValidSegment(schema, length, arrays)
            engine.enqueue(arrived, copy=False, timeout=timeout, in_callback=True)

        if length and schema.derived:
            valid = with_checks(valid)
        if length:
            self._call("add", enqueue, pack_arrays(valid))

    def truncate(self, *, timeout: float | None = TIMEOUT) -> None:
        """As `EpisodeBuffer.truncate`. Call it wherever your program resets all its environments.

        Otherwise a second call of the program would continue the first call's last episodes.

        Args:
            timeout: The seconds to wait for the writer, or `None` for no limit.
        """
        timeout = check_timeout(timeout)
        self._refuse_fork("truncate")
        self._call("truncate", lambda engine, _: engine.writer.truncate(timeout), None)
