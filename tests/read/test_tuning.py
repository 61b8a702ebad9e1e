"""What makes reading faster and changes no batch: threads and the length of chunks."""

import platform
import threading

import pytest

import stitcher
from helpers import assert_same_bits, check_counting_batch, counting, draw, filled, run_python
from stitcher_storage import decoding, kernel


@pytest.mark.parametrize("count", [1, 3])
def test_a_large_read_of_zstd_is_decoded_on_so_many_threads(count, monkeypatch):
    buffer = filled(counting(0, 320, lanes=64, width=256), codec="zstd")
    threads, decode, together = set(), decoding.decode, threading.Barrier(count, timeout=60)

    def spy(layout, *arguments):
        if layout.lanes > 1 and layout.row_shape and threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            together.wait()
        return decode(layout, *arguments)

    monkeypatch.setattr(decoding, "decode", spy)
    stitcher.set_threads(count)
    try:
        check_counting_batch(draw(buffer, 4096))
    finally:
        stitcher.set_threads(None)
    assert len(threads) == count


@pytest.mark.parametrize("count", [1, 3])
def test_the_kernel_gets_so_many_threads_for_a_large_read_and_one_for_a_small(count, monkeypatch):
    buffer, threads = filled(counting(0, 320, lanes=64, width=256)), []
    for lib in (kernel._lib, kernel._brief):
        monkeypatch.setattr(lib, "gather", lambda *x, f=lib.gather: threads.append(x[2]) or f(*x))
    stitcher.set_threads(count)
    try:
        check_counting_batch(draw(buffer, 4096))
        check_counting_batch(draw(buffer, 8))
    finally:
        stitcher.set_threads(None)
    assert threads == [count, 1]  # And each batch is one call.


def test_the_chunk_length_changes_no_batch():
    buffers = [filled(counting(0, 600, lanes=16), chunk_steps=n) for n in (None, 1, 256)]
    assert [b.episodes.to_zarr()["steps/action"].chunks[0] for b in buffers] == [64, 64, 256]
    assert_same_bits([draw(b) for b in buffers[1:]], [draw(buffers[0])] * 2)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="at least 1, or None"):
        stitcher.set_threads(0)
    with pytest.raises(ValueError, match="power of two"):
        filled(chunk_steps=12)


FAULTS = """
import resource, stitcher
def faults():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        batch = [bytearray(2**23) for _ in range(3)]
        del batch
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
without = faults()
with stitcher.EpisodeBuffer(100, autoreset="same_step"):
    print(without, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's allocator.")
def test_a_freed_batch_leaves_its_pages_to_the_next():
    without, with_a_buffer = map(int, run_python(FAULTS).split())
    assert with_a_buffer <= without / 10
