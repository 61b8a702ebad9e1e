"""Stores in a real S3 server on loopback, behind a proxy that can cut an upload off."""

import contextlib
import itertools
import pickle
import socket
import socketserver
import threading
from http.client import HTTPConnection

import numpy as np
import pytest
import tensorstore as ts

import manual
import stitcher
from fixtures import format_v1
from helpers import (
    FUTURE,
    assert_same_bits,
    check_counting,
    check_counting_batch,
    contents,
    counting,
    draw,
    filled,
    python,
)

SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable(logging.CRITICAL)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
NUMBERS = itertools.count()


class Proxy(socketserver.ThreadingTCPServer):
    """Passes connections on. It drops the next `cuts` uploads of `victim` halfway through."""

    daemon_threads, block_on_close, request_queue_size = True, False, 128
    victim, cuts = b"", 0

    def finish_request(self, client, address):
        with socket.create_connection(("127.0.0.1", self.target)) as server:
            threading.Thread(target=self.pipe, args=(server, client), daemon=True).start()
            self.pipe(client, server)

    def pipe(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                line = data.partition(b"\r\n")[0]
                if self.cuts and line.startswith(b"PUT") and self.victim in line:
                    self.cuts -= 1
                    head, _, body = data.partition(b"\r\n\r\n")
                    body = body or source.recv(2**16)
                    sink.sendall(head + b"\r\n\r\n" + body[: len(body) // 2])
                    break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def proxy():
    with python(SERVER, stdin=-1) as server, Proxy(("127.0.0.1", 0), None) as proxy:
        try:
            proxy.target = int(server.stdout.readline())
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            yield proxy
            proxy.shutdown()
        finally:
            server.kill()


@pytest.fixture
def bucket(proxy, monkeypatch):
    """Gives the spec of a folder in a new bucket. It names all that TensorStore would look for."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    name, proxy.cuts = f"bucket-{next(NUMBERS)}", 0
    with contextlib.closing(HTTPConnection("127.0.0.1", proxy.target)) as connection:
        connection.request("PUT", f"/{name}")
        assert connection.getresponse().status == 200
    retries = {"max_retries": 2, "initial_delay": "1ms", "max_delay": "2ms"}
    return lambda path: {
        "driver": "s3",
        "bucket": name,
        "path": path,
        "endpoint": f"http://127.0.0.1:{proxy.server_address[1]}",
        "aws_region": "us-east-1",
        "aws_credentials": {"type": "environment"},
        "s3_request_retries": retries,
    }


def files(spec):
    return ts.KvStore.open(spec).result()


def test_save_then_open_sample_and_resume(bucket, tmp_path):
    options = {"relabel": FUTURE, "capacity": 128}
    buffer, run = filled(counting(0, 40), **options), bucket("runs/a b")
    buffer.save(run)
    buffer.save(tmp_path)
    assert check_counting(stitcher.open(run)) == 80
    samplers = [
        stitcher.Sampler(place, relabel=FUTURE, seed=0) for place in (run, tmp_path, bucket("runs"))
    ]
    assert_same_bits([draw(samplers[0]), draw(samplers[2])], [draw(samplers[1])] * 2)
    with pytest.raises(FileExistsError, match=r"s3://bucket-\d+/runs/a b already holds"):
        buffer.save(run)

    results = []
    for place in (run, tmp_path):
        with filled(counting(40, 100), path=place, resume=True, **options) as resumed:
            results.append((draw(resumed), resumed.stats().stored_bytes))
    assert_same_bits(*results)
    check_counting_batch(results[0][0])
    on_disk = {str(p.relative_to(tmp_path)) for p in tmp_path.rglob("*") if p.is_file()}
    on_disk.remove("writer.lock/zarr.json")
    assert {key.decode() for key in files(bucket("runs/a b/")).list().result()} == on_disk
    assert stitcher.verify(run, progress=False).ok
    assert stitcher.verify(bucket("runs"), progress=False).ok
    check_counting_batch(draw(pickle.loads(pickle.dumps(samplers[2]))))


def test_a_checkpoint_keeps_its_files_and_an_old_one_is_refused(bucket):
    options = {"relabel": FUTURE, "capacity": 64, "prioritize": 1.0}
    run, key = bucket("run"), "run/steps/obs/c.1.0.0"
    with filled(counting(0, 20), path=run, **options) as buffer:
        buffer.flush()
        old = files(bucket("")).read(key).result().value
        buffer.add(counting(20, 40))
        buffer.wait()
        buffer.update_priorities(draw(buffer, 8).index, np.arange(1.0, 9.0))
        token, batch = buffer.checkpoint(), draw(buffer, 32)
        buffer.add(counting(40, 90))
    with filled(load=run, resume=token, **options) as buffer:
        assert_same_bits(draw(buffer, 32), batch)
    files(bucket(""))[key] = old
    with pytest.raises(stitcher.DamagedStore, match="older than the commit"):
        draw(filled(path=run, resume=token, **options))


@pytest.mark.slow
def test_format_1_is_upgraded_in_a_bucket(bucket):
    run = bucket("run")
    for key, file in contents(format_v1.STORE).items():
        if file:
            files(bucket("run/"))[str(key)] = file
    for _ in range(2):
        format_v1.check(stitcher.open(run))
        assert stitcher.verify(run, progress=False).ok
        format_v1.open_buffer(run, resume=True).close()
    assert files(bucket("run/"))["steps/action/c.1.0"].count(b"stitcher") == 1


@pytest.mark.parametrize("victim", [b"steps/obs/c.1", b"run/zarr.json"])
def test_an_upload_that_is_cut_off_loses_nothing_that_was_committed(bucket, proxy, victim):
    buffer = filled(counting(0, 20), capacity=256, path=bucket("run"))
    proxy.victim, proxy.cuts = victim, 1
    buffer.flush()  # One cut is made good by trying again.
    assert proxy.cuts == 0
    proxy.cuts = 1000
    buffer.add(counting(20, 30))
    with pytest.raises(OSError, match=r"s3://.*cannot be reached"):
        buffer.flush()
    proxy.cuts = 0
    assert check_counting(stitcher.open(bucket("run"))) == 40
    assert stitcher.verify(bucket("run"), progress=False).ok
    filled(counting(20, 30), capacity=256, path=bucket("run"), resume=True).close()
    assert check_counting(stitcher.open(bucket("run"))) == 60


def test_a_save_that_is_cut_off_can_be_repeated(bucket, proxy):
    buffer = filled(counting(0, 20))
    proxy.victim, proxy.cuts = b"steps/obs/c.0", 1000
    with pytest.raises(OSError, match="cannot be reached"):
        buffer.save(bucket("run"))
    proxy.cuts = 0
    assert len(stitcher.open(bucket("run"))) == 0
    buffer.save(bucket("run"))
    assert check_counting(stitcher.open(bucket("run"))) == 40


def test_a_second_writer_takes_over_and_the_first_stops(bucket):
    first = filled(counting(0, 10), path=bucket("run"))
    first.flush()
    filled(counting(10, 20), path=bucket("run"), resume=True).close()
    first.add(counting(500, 505))
    with pytest.raises(stitcher.StoreLocked, match="taken over"):
        first.flush()
    assert check_counting(stitcher.open(bucket("run"))) == 40


def test_damage_is_named_and_other_people_s_files_are_left_alone(bucket):
    filled(counting(0, 10)).save(bucket("run"))
    del files(bucket("run/"))["steps/obs/c.0.0.0"]
    with pytest.raises(stitcher.DamagedStore, match=r"s3://.*/c\.0\.0\.0 is missing"):
        stitcher.Sampler(bucket("run")).sample(4)
    assert stitcher.verify(bucket("run"), progress=False).damaged_episodes == [0, 1, 2, 3]
    files(bucket("theirs/"))["notes.txt"] = b"keep"
    with pytest.raises(FileExistsError, match="not an episode store"):
        filled(path=bucket("theirs"))
    with pytest.raises(ValueError, match="Expected a URL"):
        filled(path="nowhere://bucket")


@pytest.mark.usefixtures("lenient_jax")
def test_the_manual_s_code_fills_a_bucket(s3):
    spec, (_, code) = s3.spec("walk"), manual.blocks("docs/scaling.md", "py")
    code = code.replace("http://127.0.0.1:9000", spec["endpoint"]).replace("runs", spec["bucket"])
    names = manual.run(manual.OVERVIEW, code)
    assert len(names["episodes"]) == len(names["buffer"].episodes)
    batch, steps = draw(names["sampler"]), np.asarray(names["segment"].obs["position"])
    assert np.array_equal(batch.obs["position"], steps[batch.index[:, 0], batch.index[:, 1]])
    assert s3.count("PUT") > 1
