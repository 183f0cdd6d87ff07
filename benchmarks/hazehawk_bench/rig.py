"""A real daemon and real camera servers on loopback, for its trials and its tests."""

from __future__ import annotations

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from hazehawk.client import Record, subscribe

T = TypeVar("T")

PATIENCE_S = 30.0
COMMAND = (sys.executable, "-m", "hazehawk")
_SYSTEM_PYTHON = "/usr/bin/python3"  # the one that has GStreamer's bindings
_RTSP_SERVER = """
import sys, gi
gi.require_versions({"Gst": "1.0", "GstRtspServer": "1.0"})
from gi.repository import GLib, Gst, GstRtspServer as Rtsp
Gst.init(None)
port, launch, password = sys.argv[1:]
server, factory = Rtsp.RTSPServer(address="127.0.0.1", service=port), Rtsp.RTSPMediaFactory()
factory.set_launch(launch)
if password:
    token, auth = Rtsp.RTSPToken(), Rtsp.RTSPAuth()
    token.set_string("media.factory.role", "pilot")
    auth.add_basic(Rtsp.RTSPAuth.make_basic("pilot", password), token)
    server.set_auth(auth)
    rights = "pilot, media.factory.access=true, media.factory.construct=true"
    factory.add_role_from_structure(Gst.Structure.new_from_string(rights))
server.get_mount_points().add_factory("/main", factory)
server.attach(None)
GLib.MainLoop().run()
"""


def until(condition: Callable[[], T | None], timeout_s: float = PATIENCE_S) -> T:
    deadline_s = time.monotonic() + timeout_s
    while not (outcome := condition()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"it did not happen within {timeout_s} s")
        time.sleep(0.01)
    return outcome


def free_port(kind: int = socket.SOCK_DGRAM) -> int:
    with socket.socket(socket.AF_INET, kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Process(subprocess.Popen[str]):
    """Killed when its `with` block ends."""

    def __exit__(self, *details: Any) -> None:
        self.kill()
        super().__exit__(*details)


def udp_camera(
    url: str, scene: str = "testsrc2=320x180:rate=30", codec: str = "libx264", gop: int = 15
) -> Process:
    """FFmpeg sends a `lavfi` scene in real time, to a `udp://` or `rtp://` address."""
    muxer = ["rtp"] if url.startswith("rtp") else ["mpegts", "-flush_packets", "1"]
    return Process(
        [
            "ffmpeg", "-nostdin", "-v", "error", "-f", "lavfi", "-i", f"{scene},realtime",
            "-pix_fmt", "yuv420p", "-c:v", codec, "-preset", "ultrafast", "-tune", "zerolatency",
            "-x265-params", "log-level=none:repeat-headers=1", "-g", str(gop), "-threads", "1",
            "-f", *muxer, f"{url}?pkt_size=1316&localaddr=127.0.0.1",
        ],
        stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True,
    )  # fmt: skip


def rtsp_camera(port: int, width: int = 320, height: int = 180, password: str = "") -> Process:
    """GStreamer serves rtsp://127.0.0.1:PORT/main; with a password, to the user `pilot`."""
    launch = (
        f"videotestsrc is-live=true ! video/x-raw,format=I420,width={width},height={height}"
        " ! x264enc tune=zerolatency speed-preset=ultrafast key-int-max=30 threads=1"
        " ! rtph264pay name=pay0 config-interval=-1"
    )
    words = [_SYSTEM_PYTHON, "-c", _RTSP_SERVER, str(port), launch, password]
    return Process(words, stderr=subprocess.DEVNULL, text=True)


class Served(ExitStack):
    """`hazehawk serve` on `tables`, with sockets and HTTP added. Everything goes in `folder`."""

    def __init__(
        self,
        folder: Path,
        tables: str,
        command: Sequence[str] = COMMAND,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.config = folder / "flight.toml"
        self.records_path, self.frames_path = folder / "records", folder / "frames"
        self._log = folder / "log.txt"
        outputs = '\n[sockets]\nrecords = "records"\nframes = "frames"\n'
        http = "" if "[http]" in tables else '[http]\nlisten = "127.0.0.1:0"\n'
        self.config.write_text(tables + outputs + http)
        with self._log.open("w") as log:
            words = [*command, "serve", str(self.config)]
            variables = {**os.environ, **(environment or {})}
            self.process = self.enter_context(Process(words, stderr=log, env=variables, text=True))
        try:
            until(lambda: self.process.poll() is not None or "Running " in self.log)
            if not (found := re.search(r"http://\S+", self.log)) or self.process.returncode:
                raise RuntimeError(self.log)
        except BaseException:
            self.close()
            raise
        self.url = found[0]

    @property
    def log(self) -> str:
        return self._log.read_text()

    def health(self) -> dict[str, Any]:
        with urllib.request.urlopen(f"{self.url}health", timeout=PATIENCE_S) as reply:
            return dict(json.load(reply))

    def listen(self) -> list[tuple[int, Record]]:
        """A list that grows by every record, with when it came."""
        heard: list[tuple[int, Record]] = []

        def collect() -> None:
            with suppress(OSError):
                for record in subscribe(self.records_path, 3600):
                    heard.append((time.monotonic_ns(), record))

        before = self.health()["subscribers"]["connected"]
        threading.Thread(target=collect, daemon=True).start()
        until(lambda: self.health()["subscribers"]["connected"] > before)
        return heard

    def usage(self) -> dict[str, float]:
        own = Path(f"/proc/{self.process.pid}")
        pages = int((own / "statm").read_text().split()[1])
        return {
            "memory_mb": round(pages * os.sysconf("SC_PAGESIZE") / 1e6, 1),
            "descriptors": len(os.listdir(own / "fd")),
            "threads": len(os.listdir(own / "task")),
        }


def next_status(
    heard: list[tuple[int, Record]], status: str, **fields: Any
) -> tuple[float, Record]:
    """The next record with this status and these fields, and the seconds that it took to come."""
    start, start_ns, wanted = len(heard), time.monotonic_ns(), {"status": status, **fields}.items()
    at_ns, record = until(lambda: next((h for h in heard[start:] if wanted <= h[1].items()), None))
    return (at_ns - start_ns) / 1e9, record


def camera_table(name: str, source: str, size: int = 128, more: str = "") -> str:
    return (
        f"[[camera]]\nname = {json.dumps(name)}\nsource = {json.dumps(source)}\nsize = {size}\n"
        f'frame = "320x180"\n{more}\n'
    )
