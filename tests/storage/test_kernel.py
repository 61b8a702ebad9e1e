"""The kernel beside numcodecs and NumPy, and with damaged input. `make test-c` runs it sanitized.

It imports no JAX, and needs nothing from `conftest.py`.
"""

import shutil
import struct
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import LZ4, Blosc
from numcodecs.checksum32 import CRC32C
from stores import writing

from stitcher_storage import (
    Array,
    Cells,
    Commit,
    DamagedStore,
    Directory,
    Layout,
    Store,
    decoding,
    kernel,
    open_arrays,
    parallel,
    read_all,
)
from stitcher_storage.kernel import library
from stitcher_storage.shard import Shard

CRC = CRC32C(location="end")
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32)
# Around the limits of a token, of a length's byte, of the end of a block and of a distance.
widths = st.integers(1, 40) | st.sampled_from([254, 270, 447, 7056, 2**16 - 1, 2**16, 70_000])


def scene(seed, steps, width):
    """Rows of runs, short patterns and noise. Each is the last, moved or changed a little."""
    rng, rows = np.random.default_rng(seed), []
    row = np.zeros(width, np.uint8)
    for _ in range(steps):
        row = np.roll(row, rng.choice([0, 0, 1, 11]))
        for _ in range(rng.integers(4)):
            start, length = rng.integers(width), rng.choice([1, 4, 15, 19, 33, 300, width])
            pattern = rng.integers(
                0, rng.choice([2, 256]), rng.choice([1, 2, 3, 7, 31, 32, length])
            )
            row[start : start + length] = np.resize(pattern, len(row[start : start + length]))
        rows.append(row)
    return np.stack(rows)


def one_chunk(steps, width, planes=False):
    planes = planes and width < 256
    return Layout(("time",), "uint8", (width,), 1, steps, 1, steps, 1, planes, codec="lz4")


def encoded(layout, rows):
    (frame,) = kernel.encode(layout, [rows], slice(0, 1))
    return bytes(frame)


def holding(layout, frame):
    """An array in RAM whose one chunk is this."""
    shard = Shard.of([[frame]], 0, (1, 1))
    return replace(Array.empty(layout), stop=layout.chunk_rows, shards=(shard,))


def framed(layout, block):
    """An LZ4 block as docs/format.md says to frame it."""
    size, flags = layout.chunk_bytes, 0x30 | layout.planes
    head = struct.pack("<4B", 2, 1, flags, layout.row_bytes if layout.planes else 1)
    sizes = struct.pack("<5I", size, size, 24 + len(block), 20, len(block))
    return bytes(CRC.encode(head + sizes + block))


def check_gives(layout, frame, rows):
    """Whole, each row by itself, and all rows in one call, which goes on from row to row."""
    assert np.array_equal(decoding.decode(layout, [frame, frame])[1, :, 0], rows)
    array, order = holding(layout, frame), np.arange(len(rows))
    assert np.array_equal(array.read(order), rows)
    assert np.array_equal(array.read(order[::-1]), rows[::-1])
    assert all(np.array_equal(array.read(order[[i]])[0], rows[i]) for i in order)


@seeded
@given(seeds, st.integers(1, 12), widths, st.booleans())
def test_numcodecs_decodes_what_we_encode(seed, steps, width, planes):
    layout, rows = one_chunk(steps, width, planes), scene(seed, steps, width)
    frame = encoded(layout, rows)
    assert bytes(Blosc().decode(CRC.decode(frame))) == rows.tobytes()
    assert len(frame) <= rows.size + kernel.FRAME_BYTES
    check_gives(layout, frame, rows)


@seeded
@given(seeds, st.integers(1, 12), widths, st.booleans(), st.sampled_from([1, 20, "hc"]))
def test_we_decode_what_numcodecs_encodes(seed, steps, width, planes, effort):
    layout, rows = one_chunk(steps, width, planes), scene(seed, steps, width)
    data = (rows.T if layout.planes else rows).tobytes()
    block = bytes(LZ4(1 if effort == "hc" else effort).encode(data))[4:]
    if effort == "hc":  # Blosc cuts a long input into blocks, and copies one that it cannot shrink.
        theirs = Blosc("lz4hc", 9, Blosc.NOSHUFFLE, len(data)).encode(data)
        if not theirs[2] & 2 and theirs[4:8] == theirs[8:12]:
            block = theirs[24:]
    check_gives(layout, framed(layout, block if len(block) < len(data) else data), rows)


def test_a_row_that_repeats_the_last_costs_next_to_nothing_and_noise_is_copied():
    noise = np.random.default_rng(0).integers(0, 256, (32, 447), np.uint8)
    assert len(encoded(one_chunk(32, 447), noise)) == noise.size + kernel.FRAME_BYTES
    assert len(encoded(one_chunk(32, 447), noise[[0] * 32])) < 447 + 32 * 3


@pytest.fixture(params=[1, 3, 100])
def threads(request, monkeypatch):
    monkeypatch.setattr(kernel, "_THREAD_WORK", 1)
    parallel.set_threads(request.param)
    yield
    parallel.set_threads(None)


@pytest.mark.parametrize("on_disk", [False, True])
def test_one_call_reads_several_arrays_from_files_memory_and_the_tail(tmp_path, threads, on_disk):
    rng, store = (
        np.random.default_rng(0),
        writing(Directory(tmp_path), Commit()) if on_disk else Store(),
    )
    data = {
        "wide": scene(0, 75 * 11, 90).reshape(75, 11, 90),
        "small": rng.integers(0, 9, (75, 11)),
    }
    lanes = ("time", "lane")
    layouts = {
        "wide": Layout(lanes, "uint8", (90,), 11, 4, 1, 16, 6, codec="lz4"),
        "small": Layout(lanes, "int64", (), 11, 2, 3, 8, 6, True, codec="lz4"),
        "zstd": Layout(lanes, "int64", (), 11, 2, 3, 8, 6, True),
    }
    data["zstd"] = data["small"]
    store.create(layouts, {})
    store.append({name: np.array_split(x, 4) for name, x in data.items()})
    store.evict(dict.fromkeys(data, 19))
    for count in (0, 1, 3000, 3000):  # The kernel reads a file once Python has checked it.
        rows, lanes = rng.integers((19, 0), (75, 11), (count, 2)).T
        where = rng.random(count) < 0.9
        outside = np.where(where, rows, -5)
        found = read_all([Cells(store.arrays[name], outside, lanes, where) for name in data])
        for values, x in zip(found, data.values(), strict=True):
            assert np.array_equal(values[where], x[rows, lanes][where])
            assert not values[~where].any()
    for row, lane in ((18, 0), (75, 0), (-1, 0), (2**62, 0), (30, 11), (74, -1)):
        with pytest.raises(IndexError):
            store.arrays["wide"].read(np.array([30, row]), np.array([0, lane]))


def test_an_array_keeps_its_rows_while_later_ones_grow_from_it():
    layout = Layout(("time",), "uint8", (200,), 1, 2, 1, 4096, 1, codec="lz4")
    rows, other = scene(0, 3000, 200), scene(1, 40, 200)
    arrays, wrong = [Array.empty(layout).append([rows[:10]])], []

    def read():
        while (array := arrays[-1]).stop < len(rows):
            if not np.array_equal(array.read(np.arange(array.stop)), rows[: array.stop]):
                wrong.append(array.stop)

    (reader := threading.Thread(target=read)).start()
    for start in range(10, len(rows), 10):
        arrays.append(arrays[-1].append([rows[start : start + 10]]))
    reader.join()
    branch = arrays[200].append([other])
    assert np.array_equal(branch.read(np.arange(arrays[200].stop, branch.stop)), other)
    assert all(np.array_equal(x.read(np.arange(x.stop)), rows[: x.stop]) for x in arrays[::20])
    assert not wrong


MALFORMED = {
    "no token": b"",
    "too few literals": b"\x50abc",
    "too many literals": b"\xf0\x40" + bytes(79),
    "a length without end": b"\xf0\xff\xff",
    "it ends early": b"\x30abc",
    "a distance of zero": b"\x1fa\x00\x00\x27\x50abcde",
    "a distance past the start": b"\x1fa\x02\x00\x27\x50abcde",
    "a match past the end": b"\x1fa\x01\x00\xff\x00\x50abcde",
    "half a distance": b"\x1fa\x01",
    "bytes after the end": b"\x1fa\x01\x00\x27\x50abcdef",
}


@pytest.mark.parametrize("block", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_block_is_refused_though_its_checksum_is_right(block):
    layout = one_chunk(1, 64)
    sound = framed(layout, b"\x1fa\x01\x00\x27\x50abcde")
    assert decoding.decode(layout, [sound]).tobytes() == 60 * b"a" + b"bcde"
    with pytest.raises(DamagedStore):
        decoding.decode(layout, [sound, framed(layout, block), sound])
    with pytest.raises(DamagedStore):
        holding(layout, framed(layout, block)).read(np.array([0]))


@pytest.mark.parametrize("other", [(4, 32), (8, 32, True), (16, 16, True)])
def test_a_chunk_of_another_layout_is_refused(other):
    layout = one_chunk(*other)
    frame = encoded(layout, scene(0, *other[:2]))
    with pytest.raises(DamagedStore):
        decoding.decode(one_chunk(8, 32, other[0] == 16), [frame])


def mutated(rng, frame):
    data = bytearray(frame)
    for _ in range(rng.integers(1, 4)):
        at, kind = int(rng.integers(len(data) + 1)), rng.integers(5)
        new = [rng.bytes(1), b"\xff" * int(rng.integers(1, 9)), bytes(2), b"", data[: at // 2]][
            kind
        ]
        data[at : at + int(rng.choice([0, 1, 2, len(data)], p=[0.2, 0.55, 0.2, 0.05]))] = new
    return bytes(data)


def fuzzed_chunks(count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        steps, width = int(rng.integers(1, 17)), int(rng.choice([4, 16, 100, 447]))
        layout, rows = one_chunk(steps, width, seed % 2 == 0), scene(seed, steps, width)
        yield rng, layout, rows, encoded(layout, rows)


@pytest.mark.parametrize("chunks", [5, pytest.param(500, marks=pytest.mark.slow)])
def test_fuzzed_blocks_decode_as_in_numcodecs_or_not_at_all(chunks):
    """Each gets a right header and checksum, so that the decoder itself meets the damage."""
    accepted = 0
    for rng, layout, _, frame in fuzzed_chunks(chunks):
        for _ in range(200):
            block = mutated(rng, frame[24:-4])
            try:
                holding(layout, framed(layout, block)).read(rng.integers(0, layout.chunk_rows, 2))
                ours = decoding.decode(layout, [framed(layout, block)])
            except DamagedStore:
                continue
            try:  # liblz4 also refuses a last match that is too near the end, which is harmless.
                theirs = Blosc().decode(framed(layout, block)[:-4])
            except RuntimeError:
                continue
            assert ours.tobytes() == bytes(theirs)
            accepted += 1
    assert accepted > chunks


@pytest.mark.parametrize("chunks", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_a_fuzzed_file_gives_its_rows_or_an_error(tmp_path, chunks):
    """The reader already knows the file, so the kernel is the first to meet the damage."""
    refused = 0
    for i, (rng, layout, rows, frame) in enumerate(fuzzed_chunks(chunks)):
        store, folder = Store(), Directory(tmp_path / str(i), {"file_io_sync": False})
        store.create({"a": layout}, {})
        store.append({"a": [rows]})
        store.commit({})
        store.save(folder)
        folder.release()
        array, file = open_arrays(folder, folder.commit())["a"], folder.path / "a/c.0.0"
        intact, order = file.read_bytes(), rng.permutation(len(rows))
        for _ in range(50):
            file.write_bytes(intact)
            assert np.array_equal(array.read(order), rows[order])
            damaged = mutated(rng, frame).ljust(len(frame), b"\0")[: len(frame)]
            file.write_bytes(
                damaged + intact[len(frame) :] if rng.random() < 0.8 else mutated(rng, intact)
            )
            try:
                assert np.array_equal(array.read(order), rows[order])
            except DamagedStore:
                refused += 1
    assert refused > 35 * chunks


def test_a_library_that_is_missing_or_out_of_date_says_how_to_build_it(tmp_path, monkeypatch):
    folder = shutil.copytree(library.FOLDER, tmp_path / "kernel")
    (folder / "lz4.c").write_text("/* A newer one. */")
    monkeypatch.setattr(library, "FOLDER", folder)
    with pytest.raises(ImportError, match=r"another version of the C.*pip install"):
        library.load()
    monkeypatch.setattr(library, "FILE", tmp_path / "libkernel.so")
    with pytest.raises(ImportError, match=r"cannot be loaded.*pip install"):
        library.load()
