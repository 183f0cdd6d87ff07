"""What a live source's text means. Only `Address.shown` is free of passwords."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Literal, cast
from urllib.parse import parse_qsl, urlsplit

from hazehawk.errors import InputError

Kind = Literal["rtsp", "udp", "rtp", "v4l2", "gst", "push"]
FORMS = "rtsp://HOST/PATH, udp://HOST:PORT, rtp://HOST:PORT, /dev/videoN, gst:PIPELINE or push"
_LIVE = re.compile(r"[a-z][a-z0-9+]*://|rtsps?:|gst:|/dev/(video\d|v4l/)", re.IGNORECASE)
_SETTINGS = {
    "udp": {},
    "rtp": {"codec": "h264|h265", "payload": r"9[6-9]|1[01]\d|12[0-7]"},
    "v4l2": {"size": r"\d+x\d+", "fps": r"\d+", "format": r"\w+"},
}
_SECRET_PROPERTY = re.compile(r"[\w-]*(pw|pass|secret|token|key)[\w-]*=(.+)|.*?(\w+://.+)")


@dataclass(frozen=True, slots=True)
class Address:
    kind: Kind
    shown: str
    target: str = field(default="", repr=False)  # a URL, a host, a device or a pipeline
    port: int = 0
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def listens(self) -> bool:
        return self.kind in ("udp", "rtp")

    @property
    def places(self) -> list[str]:
        """Where it listens. RTP takes the next port too."""
        count = {"udp": 1, "rtp": 2}.get(self.kind, 0)
        return [f"{self.target}:{self.port + step}" for step in range(count)]

    def redacted(self, message: str) -> str:
        """A GStreamer message without the URLs and passwords of this pipeline."""
        for word in shlex.split(self.target):
            if match := _SECRET_PROPERTY.fullmatch(word):
                message = message.replace(match[2] or match[3], "***")
        return re.sub(r"\w+://\S+", "***", message)


def is_live(source: str | os.PathLike[str]) -> bool:
    return bool(_LIVE.match(os.fspath(source)))


def parse_address(text: str) -> Address:
    """Its errors never quote the text: some cameras take their password in the path."""
    text = text.strip()
    if text == "push":
        return Address("push", text)
    try:
        if text.startswith("gst:"):
            if not shlex.split(text[4:]):
                raise InputError("gst: needs a pipeline, such as gst:videotestsrc is-live=true")
            return Address("gst", "a GStreamer pipeline", text[4:])
        if text.lower().startswith(("rtsp://", "rtsps://")):
            return _rtsp(text)
        url = urlsplit(text)
        kind = "v4l2" if text.startswith("/dev/") else url.scheme
        if kind not in ("udp", "rtp") and not text.startswith("/dev/"):
            raise InputError(f"a live source must be {FORMS}")
        settings = _settings(kind, url.query)
        if kind == "v4l2":
            return Address("v4l2", url.path, url.path, settings=settings)
        if not url.port:
            raise InputError(f"a source of {kind} needs a port, as in {kind}://127.0.0.1:5600")
        host = url.hostname or "127.0.0.1"
        return Address(cast(Kind, kind), f"{kind}://{host}:{url.port}", host, url.port, settings)
    except InputError:
        raise
    except ValueError:
        raise InputError("the source has a bad port, or an unclosed quote or bracket") from None


def _rtsp(text: str) -> Address:
    scheme, _, rest = text.partition("://")
    login, _, place = rest.rpartition("@")
    if re.search("[/?#]", login):
        raise InputError(
            "in an RTSP source, write a password's / ? # as %2F %3F %23, and a path's @ as %40"
        )
    url = urlsplit(f"//{place}")
    if not url.hostname or url.port == 0:
        raise InputError("an RTSP source needs a host, as in rtsp://192.168.144.25:8554/main")
    return Address("rtsp", f"{scheme.lower()}://{url.netloc}", f"{scheme.lower()}://{rest}")


def _settings(kind: str, query: str) -> dict[str, str]:
    settings, known = dict(parse_qsl(query, keep_blank_values=True)), _SETTINGS[kind]
    for key, value in settings.items():
        if key not in known:
            raise InputError(f"a source of {kind} takes {', '.join(known) or 'no settings'}")
        if not re.fullmatch(known[key], value):
            raise InputError(f"the source's {key} must match {known[key]}")
    return settings
