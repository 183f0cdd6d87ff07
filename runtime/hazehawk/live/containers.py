"""Opening each kind of live source, for the least delay."""

from __future__ import annotations

import io
import ipaddress
import shlex
import shutil
import socket
import struct
import subprocess
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import av
from av.container import InputContainer

from hazehawk.errors import SetupError
from hazehawk.live.address import Address
from hazehawk.video import open_container

_CONNECT_S = 5.0
_LISTEN_S = 60.0  # long, since starting afresh could lose a camera's first key frame
_UDP_BUFFER = str(4 << 20)  # a 4K key frame arrives in one burst
_GST_LAUNCH = "gst-launch-1.0"
_DIES_WITH_US = ("setpriv", "--pdeathsig", "KILL")
_QUICK = {"analyzeduration": "50000", "fpsprobesize": "0", "correct_ts_overflow": "0"}
# Matroska carries raw frames with their size, colours and timestamps, but not their padding:
# GStreamer pads the rows of any other width, and FFmpeg would read them as packed.
_GST_TAIL = (
    "! queue leaky=downstream max-size-buffers=1 ! videoconvert ! videoscale add-borders=false"
    " ! video/x-raw,format=I420,width=[8,32000,8],height=[2,32000,2]"
    " ! matroskamux streamable=true ! fdsink sync=false fd={}"
)


def open_live(address: Address, silence_s: float) -> AbstractContextManager[InputContainer]:
    """Reading fails after `silence_s` without data."""
    if address.kind == "gst":
        return _gstreamer(address, silence_s)
    timeout = _LISTEN_S if address.listens else _CONNECT_S, silence_s
    if address.kind == "rtsp":
        # TCP passes firewalls, loses nothing, and needs no listening port.
        options = {"rtsp_transport": "tcp", "allowed_media_types": "video", "max_delay": "0"}
        return open_container(address.target, "rtsp", _QUICK | options, timeout)
    if address.kind == "v4l2":
        names = {"size": "video_size", "fps": "framerate", "format": "input_format"}
        options = {names[key]: value for key, value in address.settings.items()}
        return open_container(address.target, "v4l2", _QUICK | options, timeout)
    family, *_, (host, *_) = socket.getaddrinfo(address.target, None)[0]
    options = _QUICK | {"buffer_size": _UDP_BUFFER}
    if not ipaddress.ip_address(host).is_multicast:
        options["localaddr"] = str(host)  # or FFmpeg listens on every interface
    version = 6 if family == socket.AF_INET6 else 4
    if address.kind == "udp":
        url = f"udp://{f'[{host}]' if version == 6 else host}:{address.port}"
        options |= {"overrun_nonfatal": "1", "scan_all_pmts": "0"}
        return open_container(url, "mpegts", options, timeout)
    payload, codec = address.settings.get("payload", "96"), address.settings.get("codec", "h264")
    description = (
        f"v=0\nc=IN IP{version} {host}\nm=video {address.port} RTP/AVP {payload}\n"
        f"a=rtpmap:{payload} {codec.upper()}/90000\n"
    )
    options |= {"protocol_whitelist": "udp,rtp", "max_delay": "30000"}
    return open_container(io.BytesIO(description.encode()), "sdp", options, timeout)


@contextmanager
def _gstreamer(address: Address, silence_s: float) -> Iterator[InputContainer]:
    """The system's GStreamer in a process of its own, where a plugin's crash costs a reconnect."""
    if not shutil.which(_GST_LAUNCH):
        raise SetupError(f"{_GST_LAUNCH} is missing; install gstreamer1.0-tools")
    ours, theirs = socket.socketpair()
    # FFmpeg looks at its time-out only when a read returns.
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 100_000))
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
    words = shlex.split(f"{address.target} {_GST_TAIL.format(theirs.fileno())}")
    errors: list[str] = []
    with ours:
        with theirs:
            process = subprocess.Popen(
                [*_DIES_WITH_US, _GST_LAUNCH, "-q", "--no-fault", "--no-position", *words],
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()], text=True, errors="replace",
            )  # fmt: skip

        def listen() -> None:
            for line in process.stderr or ():
                if not errors and line.startswith(("ERROR", "WARNING: erroneous")):
                    errors.append(address.redacted(line.partition(": ")[2].strip()))

        listener = threading.Thread(target=listen, name="hazehawk-gstreamer", daemon=True)
        listener.start()
        url, timeout = f"pipe:{ours.fileno()}", (_CONNECT_S, silence_s)
        try:
            with open_container(url, "matroska", _QUICK, timeout) as container:
                yield container
        except av.FFmpegError:
            listener.join(0.2)
            if errors:
                raise SetupError(errors[0]) from None
            raise
        finally:
            ours.close()  # the failed write lets the pipeline give its camera back in good order
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.kill()
            process.wait()
