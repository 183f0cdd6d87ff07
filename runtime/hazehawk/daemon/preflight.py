"""The go/no-go before take-off: a few seconds of the real daemon, judged."""

from __future__ import annotations

import http.client
import json
import threading
import time
from collections.abc import Iterator
from typing import Any

from hazehawk import machine
from hazehawk.daemon.config import Config, Http
from hazehawk.daemon.service import Daemon
from hazehawk.doctor import Finding, Level
from hazehawk.errors import HazehawkError
from hazehawk.live.camera import TIMEOUT_S

_CONNECT_S, _WATCH_S = 6.0, 3.0
_MIN_FPS = 2  # less for a camera with a longer time-out
_MIN_MINUTES = 30
_WITHOUT_HTTP = ". A daemon that is running can be checked only through [http]"


def preflight(config: Config, stamp: str) -> Iterator[Finding]:
    mode = machine.power_mode()
    yield Finding("ok" if mode else "note", "power", mode or "this computer reports no power mode")
    try:
        health = (config.http and _running_health(config.http)) or _rehearsed_health(config, stamp)
    except (HazehawkError, OSError) as error:
        yield Finding("problem", "daemon", f"{error}{'' if config.http else _WITHOUT_HTTP}")
        return
    if health["config"] != stamp:
        yield Finding("problem", "daemon", "it was not started from this file as it is; restart it")
        return
    for pipeline in health["pipelines"]:
        yield Finding("ok", "pipeline", f"{pipeline} runs")
    for settings in config.camera:
        camera = health["cameras"][settings.name]
        yield _judge_camera(
            settings.name, camera, _MIN_FPS * TIMEOUT_S / max(settings.timeout_s, TIMEOUT_S)
        )
    if config.recording:
        yield _judge_recording(health["recording"])
    if config.mavlink:
        link = health["mavlink"]
        level: Level = "ok" if link["status"] == "ok" else "problem"
        yield Finding(
            level, "MAVLink", f"{config.mavlink.url}: {link.get('error') or link['status']}"
        )


def _running_health(settings: Http) -> dict[str, Any] | None:
    """A daemon that is running holds the cameras, so it is asked."""
    connection = http.client.HTTPConnection(*settings.address, timeout=2)
    login = {"Authorization": f"Bearer {settings.token}".encode()} if settings.token else {}
    try:
        connection.request("GET", "/health", headers=login)
        health = json.load(connection.getresponse())
        return health if isinstance(health, dict) and "config" in health else None
    except (OSError, ValueError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def _rehearsed_health(config: Config, stamp: str) -> dict[str, Any]:
    stop = threading.Event()
    with Daemon(config, stop, stamp, rehearse=True) as daemon:
        while not (daemon.ready.is_set() or stop.wait(0.05)):
            pass
        deadline_s = time.monotonic() + _CONNECT_S
        while time.monotonic() < deadline_s and not stop.wait(0.1):
            if all(camera["frames"] for camera in daemon.health()["cameras"].values()):
                break
        stop.wait(_WATCH_S)
        return daemon.health()


def _judge_camera(name: str, camera: dict[str, Any], min_fps: float) -> Finding:
    if camera["status"] != "ok":
        cause = f" ({camera['fault']})" if camera.get("fault") else ""
        return Finding("problem", "camera", f"{name}: {camera['status'].replace('_', ' ')}{cause}")
    text = (
        f"{name}: {camera['width']}x{camera['height']}, {camera['fps']} FPS,"
        f" latency {camera['latency_p50_ms']} ms, {camera['dropped']} frames dropped"
    )
    if camera["fps"] < min_fps:
        return Finding("problem", "camera", f"{text}; under {min_fps:.2g} FPS")
    return Finding("ok", "camera", text)


def _judge_recording(recording: dict[str, Any]) -> Finding:
    if recording["status"] != "ok":
        cause = recording.get("fault") or recording["status"].replace("_", " ")
        return Finding("problem", "disk", f"recording: {cause}")
    if (minutes := recording["minutes_left"]) is None:
        return Finding("note", "disk", "too little is recorded yet to know its rate")
    text = f"{minutes:.0f} minutes of recording left at the present rate"
    if minutes < _MIN_MINUTES:
        return Finding("problem", "disk", f"{text}. Move flights out, or raise max_mb")
    return Finding("ok", "disk", text)
