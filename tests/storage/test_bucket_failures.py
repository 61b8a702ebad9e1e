"""A bucket that refuses requests, or does not answer them."""

import errno
import socket
import time

import pytest
import tensorstore as ts

import stitcher
from helpers import check_counting, counting, filled, run_python
from stitcher._src.api.reader import source_of
from stitcher_storage import locate, patience
from stitcher_storage.failures import ShortFile, as_os_errors
from stitcher_storage.folder import COPY

ANSWERS = [
    (301, "PermanentRedirect", OSError),
    (400, "ExpiredToken", PermissionError),
    (400, "InvalidRequest", OSError),
    (401, "Unauthorized", PermissionError),
    (403, "AccessDenied", PermissionError),
    (405, "MethodNotAllowed", OSError),
    (408, "RequestTimeout", TimeoutError),
    (409, "OperationAborted", OSError),
    (410, "Gone", OSError),
    (413, "EntityTooLarge", OSError),
    (416, "InvalidRange", OSError),
    (429, "SlowDown", OSError),
    (500, "InternalError", OSError),
    (501, "NotImplemented", OSError),
    (503, "SlowDown", OSError),
    (504, "GatewayTimeout", TimeoutError),
    (507, "InsufficientStorage", OSError),
]
CALLS = {
    "GET": lambda folder: folder.commit(),
    "PUT": lambda folder: folder.write({"a": b"", "b": b""}),
    "DELETE": lambda folder: folder.delete(["a", "b"]),
    "LIST": lambda folder: folder.names(""),
}
READERS = {
    "open": lambda spec: stitcher.open(spec)[0].obs[:],
    "sample": lambda spec: stitcher.Sampler(spec).sample(4),
    "verify": lambda spec: stitcher.verify(spec, progress=False),
    "resume": lambda spec: filled(path=spec, resume=True).close(),
}


def claimed(spec):
    folder = locate(spec)
    folder.claim()
    folder.take_over()
    return folder


def fails(kind, call, *args, match=None):
    with pytest.raises(OSError, match=match) as raised:
        call(*args)
    assert raised.type is kind


def be_impatient(monkeypatch):
    monkeypatch.setattr(patience, "SECONDS", 0.2)


@pytest.mark.parametrize("verb", CALLS)
def test_each_status_gives_its_error(s3, verb):
    folder = claimed(s3.spec("run"))
    for status, code, kind in ANSWERS:
        s3.fail(verb, "", status, code)
        fails(kind, CALLS[verb], folder, match=rf"s3://.*/run.*HTTP {status}.*{code}.*\. Check")


def test_a_failed_condition_is_no_missing_store_and_no_other_writer(s3):
    folder = claimed(s3.spec("run"))
    s3.fail("PUT", "", 412, "PreconditionFailed")
    fails(OSError, folder.write, {"zarr.json": b"{}"}, match="conditional writes")
    s3.fail("GET", "", 412, "PreconditionFailed")
    fails(OSError, folder.commit, match="withheld")


@pytest.mark.parametrize("part", ["run/zarr.json", "steps/obs/c."])
def test_a_refused_read_is_not_damage(s3, part):
    filled(counting(0, 10)).save(s3.spec("run"))
    for answer in [(400, "ExpiredToken", PermissionError), (501, "NotImplemented", OSError)]:
        s3.fail("GET", part, *answer[:2])
        for read in READERS.values():
            fails(answer[2], read, s3.spec("run"), match=answer[1])


@pytest.mark.parametrize("verb", ["PUT", "DELETE"])
def test_a_buffer_whose_token_expires_says_so(s3, verb):
    buffer = filled(counting(0, 10), capacity=32, path=s3.spec("run"))
    buffer.flush()
    s3.fail(verb, "", 400, "ExpiredToken")
    buffer.add(counting(10, 100))
    fails(PermissionError, buffer.flush, match="credentials")
    s3.heal()
    assert check_counting(stitcher.open(s3.spec("run")))


def test_no_bucket_no_credentials_and_no_server(s3, monkeypatch):
    def expect(kind, match, **options):
        for call in [*READERS.values(), lambda spec: filled(path=spec)]:
            fails(kind, call, s3.spec("run", **options), match=match)

    expect(FileNotFoundError, "create the bucket", bucket="absent")
    expect(OSError, "invalid scheme", endpoint="ftp://127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        expect(OSError, "cannot be reached", endpoint=f"http://127.0.0.1:{deaf.getsockname()[1]}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    expect(PermissionError, "credentials are set")


def test_a_range_past_the_end_is_a_short_file(s3, tmp_path):
    for folder in map(claimed, [s3.spec("run"), tmp_path]):
        folder.write({"five": b"12345", "empty": b""})
        for key in ["five", "empty"]:
            for part in [slice(-9, None), slice(2, 9), slice(7, 9)]:
                fails(ShortFile, folder.finish, folder.kvstore.read(key, byte_range=part), key)
        folder.release()


def test_a_local_failure_keeps_its_number(tmp_path):
    (tmp_path / "file").touch()
    write = ts.KvStore.open(f"file://{tmp_path}/").result().write("file/a", b"")
    fails(NotADirectoryError, locate(tmp_path).finish, write, "")
    with pytest.raises(OSError, match="not implemented") as raised, as_os_errors(tmp_path):
        raise NotImplementedError(f"Failed to lock [os_error_code='{errno.ENOSYS}']")
    assert raised.value.errno == errno.ENOSYS


def test_a_writer_that_was_taken_over_never_writes_or_deletes_again(s3):
    filled(counting(0, 10)).save(s3.spec("run"))
    first = claimed(s3.spec("run"))
    filled(path=s3.spec("run"), resume=True).close()
    s3.log.clear()
    for _ in range(2):
        fails(stitcher.StoreLocked, first.write, {COPY: b"{}", "zarr.json": b"{}"})
        fails(stitcher.StoreLocked, first.write, {"steps/obs/c.0.0.0": b""})
        fails(stitcher.StoreLocked, first.delete, ["steps/obs/c.0.0.0"])
    assert {request.key for request in s3.log} == {"run/zarr.json"}
    assert check_counting(stitcher.open(s3.spec("run"))) == 20


@pytest.mark.parametrize("verb", CALLS)
def test_a_silent_request_is_given_up_and_not_tried_again(s3, verb):
    folder = claimed(s3.spec("run"))
    folder._patience = 0.2
    s3.stall(verb)
    with pytest.raises(TimeoutError, match="no answer in time") as raised:
        CALLS[verb](folder)
    sent = len(s3.log)
    s3.released.set()
    time.sleep(0.1)
    assert len(s3.log) == sent, raised  # Its traceback still holds the requests.
    s3.heal()
    folder._patience = 60
    CALLS[verb](folder)


def test_a_silent_shard_is_not_damage(s3, monkeypatch):
    filled(counting(0, 10)).save(s3.spec("run"))
    be_impatient(monkeypatch)
    s3.stall("GET", "steps/obs/c.")
    for read in READERS.values():
        fails(TimeoutError, read, s3.spec("run"), match="no answer in time")


def test_silence_is_not_taken_for_a_lack_of_data(s3):
    sampler = stitcher.Sampler(s3.spec("root"), refresh_seconds=None)
    source_of(sampler).members[0].provider.root._patience = 0.2
    s3.stall("GET")
    with sampler.batches(4) as batches:
        fails(TimeoutError, next, batches, match="no answer in time")


def test_a_long_listing_goes_on_while_the_endpoint_answers(s3):
    folder = claimed(s3.spec("run", s3_request_concurrency={"limit": 1}))
    folder.write({"a": b""})
    folder._patience = 3.0
    s3.log.clear()

    def hook(request):
        """Holds the listing for all of that patience."""
        if s3.count("LIST") == 3:
            s3.released.set()
        if request.key == "run/":
            s3.released.wait(60)

    s3.hook = hook
    assert folder.names("") == ["a"]


def test_patience_grows_with_the_retries_and_the_bytes(s3):
    def seconds(retries=None, **options):
        return patience.patience_for(locate(s3.spec("run", retries, **options)).kvstore)

    assert seconds() == seconds({"max_retries": 1}) == 60
    assert seconds({"max_retries": 32}) > 900
    assert seconds(context={"s3_request_retries": {"max_retries": 32}}) > 900
    assert seconds({"max_retries": 2, "initial_delay": "1m30s", "max_delay": "1h"}) > 270
    assert patience.Deadline(60, 2**20).seconds == 64


SILENT = """
import ast, sys
from stitcher_storage import locate, patience
patience.SECONDS = float(sys.argv[2])
try:
    locate(ast.literal_eval(sys.argv[1])).claim()
except TimeoutError:
    print("gave up")
"""


@pytest.mark.parametrize("seconds", [0.1, pytest.param(patience.SECONDS, marks=pytest.mark.slow)])
def test_python_exits_while_the_endpoint_is_still_silent(s3, seconds):
    s3.stall("GET")
    assert "gave up" in run_python(SILENT, s3.spec("run", None), seconds, timeout=seconds + 45)
