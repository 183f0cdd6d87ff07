"""HTTP: health, metrics and the live page. Nothing here changes the daemon's state."""

from __future__ import annotations

import base64
import hmac
import json
import socket
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from hazehawk.daemon.config import Http, is_loopback
from hazehawk.daemon.health import metrics_registry
from hazehawk.daemon.preview import Preview
from hazehawk.errors import SetupError

_PAGE = Path(__file__).parent / "page"
_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/page.js": ("page.js", "text/javascript; charset=utf-8"),
    "/page.css": ("page.css", "text/css"),
}
_POLICY = "default-src 'self'; img-src blob: data:; frame-ancestors 'none'"

Reply = tuple[HTTPStatus, str, bytes]


def tcp_listener(settings: Http) -> socket.socket:
    host, _ = settings.address
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server(settings.address, family=family)
    except OSError as error:
        raise SetupError(f"cannot listen on {settings.listen}: {error.strerror}") from None


class Site:
    def __init__(
        self, settings: Http, health: Callable[[], dict[str, Any]], previews: Mapping[str, Preview]
    ) -> None:
        self._token, self._health, self._previews = settings.token, health, previews
        self._metrics = metrics_registry(health)

    def serve(self, client: socket.socket) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _Handler(client, client.getpeername(), self)  # type: ignore[arg-type]

    def answer(self, target: str, host: str, authorization: str) -> Reply:
        if self._token and not hmac.compare_digest(_offered(authorization), self._token.encode()):
            return _plain(HTTPStatus.UNAUTHORIZED)
        # A web page can point a name of its own at this computer, and would then read the video.
        if not self._token and not is_loopback(urlsplit(f"//{host}").hostname or ""):
            return _plain(HTTPStatus.FORBIDDEN)
        url = urlsplit(target)
        if url.path == "/health":
            return HTTPStatus.OK, "application/json", json.dumps(self._health()).encode() + b"\n"
        if url.path == "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(self._metrics)
        if url.path in _FILES:
            name, kind = _FILES[url.path]
            return HTTPStatus.OK, kind, (_PAGE / name).read_bytes()
        camera = parse_qs(url.query).get("camera", [""])[0]
        if url.path == "/view.jpg" and camera in self._previews:
            jpeg = self._previews[camera].next_jpeg()
            return HTTPStatus.OK if jpeg else HTTPStatus.NO_CONTENT, "image/jpeg", jpeg or b""
        return _plain(HTTPStatus.NOT_FOUND)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, timeout = "HTTP/1.1", 5.0

    def do_GET(self) -> None:
        site: Any = self.server
        try:
            status, kind, body = site.answer(
                self.path,
                self.headers.get("Host", "localhost"),
                self.headers["Authorization"] or "",
            )
        except ValueError:  # a URL or a login that does not parse
            status, kind, body = _plain(HTTPStatus.BAD_REQUEST)
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="hazehawk", charset="UTF-8"')
        for name, value in {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "Content-Security-Policy": _POLICY,
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _offered(authorization: str) -> bytes:
    """A bearer token, or the password of a browser's login."""
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "basic":
        return base64.b64decode(credentials).partition(b":")[2]
    return credentials.encode("latin-1")


def _plain(status: HTTPStatus) -> Reply:
    return status, "text/plain", f"{status.phrase}\n".encode()
