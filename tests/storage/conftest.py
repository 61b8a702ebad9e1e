import contextlib

import pytest


@pytest.fixture
def s3(monkeypatch):
    """An S3 server with an empty bucket."""
    from s3_server import Server  # moto is slow to import.

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    with contextlib.closing(Server()) as server:
        yield server
