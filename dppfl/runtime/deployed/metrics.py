"""Prometheus metrics and a health check, served from a thread beside the event loop."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import Metric

from dppfl.schemas.errors import InputError

_LOOPBACK = "127.0.0.1"


class _Collector:
    def __init__(self, measure: Callable[[], Iterable[Metric]]) -> None:
        self._measure = measure

    def collect(self) -> Iterable[Metric]:
        return self._measure()


@contextlib.contextmanager
def serving_metrics(
    address: str | int | None,
    measure: Callable[[], Iterable[Metric]],
    trouble: Callable[[], str | None],
) -> Iterator[None]:
    """Serve /metrics and /health at PORT or HOST:PORT. `trouble` names any problem."""
    if address is None:
        yield
        return
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Collector(measure))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, kind = urlsplit(self.path).path, "text/plain; charset=utf-8"
            if path == "/metrics":
                status, kind, body = HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(registry)
            elif path == "/health":
                problem = trouble()
                status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
                body = f"{problem or 'ok'}\n".encode()
            else:
                status, body = HTTPStatus.NOT_FOUND, b"try /metrics or /health\n"
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            return

    host, _, port = str(address).rpartition(":")

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host.strip("[]") or _LOOPBACK, int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"cannot serve metrics at {address} (PORT or HOST:PORT): {error}"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
