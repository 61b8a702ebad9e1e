"""moto's S3 server on loopback, which logs requests, and can answer some badly or not at all."""

import contextlib
import itertools
import threading
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import parse_qs

from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

QUICK = {"max_retries": 2, "initial_delay": "1ms", "max_delay": "2ms"}
_NUMBERS = itertools.count()


class Request(NamedTuple):
    """`verb` is the HTTP method, or LIST. The `key` of a listing is its prefix."""

    verb: str
    key: str


class _Quiet(WSGIRequestHandler):
    def log(self, *args):
        pass


class Server:
    """One new bucket. `hook(request)` may block, or give a status and an error code to answer."""

    def __init__(self):
        self.log, self.downloads, self.hook = [], [], lambda request: None
        self.bucket, self.released = f"hooked-{next(_NUMBERS)}", threading.Event()
        self._app = create_backend_app("s3")
        self._http = make_server("127.0.0.1", 0, self._answer, True, request_handler=_Quiet)
        threading.Thread(target=self._http.serve_forever, args=[0.005], daemon=True).start()
        with contextlib.closing(HTTPConnection("127.0.0.1", self._http.port)) as connection:
            connection.request("PUT", f"/{self.bucket}")
            assert connection.getresponse().status == 200

    def spec(self, path, retries=QUICK, **options):
        """It names all that TensorStore would otherwise look for."""
        return {
            "driver": "s3",
            "bucket": self.bucket,
            "path": path,
            "endpoint": f"http://127.0.0.1:{self._http.port}",
            "aws_region": "us-east-1",
            "aws_credentials": {"type": "environment"},
            **({"s3_request_retries": retries} if retries else {}),
            **options,
        }

    def fail(self, verb, part, status, code):
        """Answers so to those requests whose key has this part."""
        self.hook = lambda request: request.verb == verb and part in request.key and (status, code)

    def stall(self, verb, part=""):
        """Holds those requests until `released`, then gives an error that asks for a retry."""

        def hook(request):
            if request.verb == verb and part in request.key:
                self.released.wait(600)
                return 503, "SlowDown"
            return None

        self.hook = hook

    def heal(self):
        self.hook = lambda request: None

    def count(self, verb):
        return sum(request.verb == verb for request in self.log)

    def close(self):
        self.released.set()
        self._http.shutdown()

    def _answer(self, environ, start):
        query = parse_qs(environ["QUERY_STRING"])
        request = Request(environ["REQUEST_METHOD"], environ["PATH_INFO"][1:].partition("/")[2])
        if "list-type" in query:
            request = Request("LIST", query.get("prefix", [""])[0])
        self.log.append(request)
        if answer := self.hook(request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start(f"{answer[0]} Refused", [])
            return [f"<Error><Code>{answer[1]}</Code></Error>".encode()]

        def note(status, *args):
            if request.verb == "GET" and status.startswith("20"):
                self.downloads.append(request.key)
            return start(status, *args)

        return self._app(environ, note)
