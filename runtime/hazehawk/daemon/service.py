"""The daemon: what it opens, its one loop, and how it stops."""

from __future__ import annotations

import json
import logging
import threading
import time
from contextlib import ExitStack
from datetime import datetime, timezone
from typing import Any

from hazehawk.daemon import systemd
from hazehawk.daemon.config import Config
from hazehawk.daemon.health import CameraHealth
from hazehawk.daemon.listener import serving, unix_listener
from hazehawk.daemon.pipelines import open_pipelines
from hazehawk.daemon.preview import Preview
from hazehawk.daemon.push import Pushers
from hazehawk.daemon.recorder import Recorder
from hazehawk.daemon.subscribers import Subscribers
from hazehawk.daemon.vehicle import Vehicle, flight_facts
from hazehawk.daemon.web import Site, tcp_listener
from hazehawk.frames import Result
from hazehawk.live.camera import Camera
from hazehawk.live.feed import Feed, Release
from hazehawk.live.watch import one_round

log = logging.getLogger("hazehawk")

_LOOP_S, _RECORDER_S = 0.4, 0.5  # what each may take of the 2 s for stopping


class Daemon(ExitStack):
    """Entering claims the sockets and starts the loop, which loads the models and then detects.

    The loop has its own thread, so that the daemon can still stop if a GPU hangs.
    """

    def __init__(
        self, config: Config, stop: threading.Event, stamp: str, *, rehearse: bool = False
    ) -> None:
        """`stamp` tells the configuration's file from any other, and from its later edits."""
        super().__init__()
        self._stamp = stamp
        self.ready = threading.Event()
        self._config, self._stop, self._rehearse = config, stop, rehearse
        self._arrived = threading.Condition()
        self._feeds = {camera.name: Feed(camera.name, self._arrived) for camera in config.camera}
        self._previews = {name: Preview() for name in self._feeds}
        self._subscribers, self._started_s = Subscribers(), time.monotonic()
        self._cameras = {c.name: CameraHealth(c, self._feeds[c.name]) for c in config.camera}
        self._pipelines: list[str] = []
        self._recorder: Recorder | None = None
        self._vehicle: Vehicle | None = None
        self._error: BaseException | None = None
        self._loop = threading.Thread(target=self._run, name="hazehawk-detector", daemon=True)

    def __enter__(self) -> Daemon:
        with ExitStack() as stack:
            self._open_outputs(stack)
            self._loop.start()
            stack.callback(self._end_loop)
            self.push(stack.pop_all())
        return self

    def health(self) -> dict[str, Any]:
        cameras = {name: health.report() for name, health in self._cameras.items()}
        parts = {"recording": self._recorder.health()} if self._recorder else {}
        parts |= {"mavlink": self._vehicle.link.health()} if self._vehicle else {}
        well = all(part["status"] == "ok" for part in (*cameras.values(), *parts.values()))
        return {
            "version": 1,
            "status": "starting" if not self.ready.is_set() else "ok" if well else "degraded",
            "uptime_s": round(time.monotonic() - self._started_s, 1),
            "config": self._stamp,
            "pipelines": self._pipelines,
            "cameras": cameras,
            "subscribers": {
                "connected": len(self._subscribers),
                "dropped": self._subscribers.dropped,
            },
            **parts,
        }

    def _open_outputs(self, stack: ExitStack) -> None:
        config = self._config
        pushed = {c.name: self._feeds[c.name] for c in config.camera if c.address.kind == "push"}
        for path, serve in (
            (config.sockets.records, self._subscribers.serve),
            (config.sockets.frames, Pushers(pushed).serve),
        ):
            if path:
                listener = stack.enter_context(unix_listener(path, config.sockets.group))
                stack.enter_context(serving(listener, serve))
        stack.callback(self._subscribers.close)
        if config.http:
            listener = tcp_listener(config.http)
            stack.enter_context(
                serving(listener, Site(config.http, self.health, self._previews).serve)
            )
            host, port = listener.getsockname()[:2]
            log.info(
                "The live page is at http://%s:%d/", f"[{host}]" if ":" in host else host, port
            )
        if config.recording:
            self._recorder = Recorder(
                config.recording, flight_facts(config), rehearse=self._rehearse
            )
            stack.callback(self._recorder.close, _RECORDER_S)
        if config.mavlink:  # before the models load: an armed autopilot stops looking for cameras
            self._vehicle = Vehicle(
                config, self._recorder.record_mavlink if self._recorder else None
            )
            stack.enter_context(self._vehicle.link)

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                cameras = self._open_cameras(stack)
                watchdog = systemd.Watchdog()
                systemd.notify("READY=1")
                self.ready.set()
                while not self._stop.is_set():
                    for camera, result, release in one_round(cameras, self._arrived):
                        self._publish(camera, result, release)
                        watchdog.feed()
                    watchdog.feed()
        except BaseException as error:
            self._error = error
        finally:
            self._stop.set()

    def _open_cameras(self, stack: ExitStack) -> list[Camera]:
        config, cameras = self._config, []
        pipelines = open_pipelines(config, stack)
        for settings in config.camera:
            pipeline, feed = pipelines[config.shared_options(settings)], self._feeds[settings.name]
            options = config.options(settings)
            cameras.append(Camera(settings.address, feed, pipeline, options, settings.timeout_s))
            cameras[-1].connect(self._stop)
        self._pipelines = [str(pipeline) for pipeline in pipelines.values()]
        return cameras

    def _publish(self, camera: Camera, result: Result, release: Release | None) -> None:
        result = self._vehicle.see(result) if self._vehicle else result
        assert result.capture_ns is not None
        utc_s = (time.time_ns() - time.monotonic_ns() + result.capture_ns) / 1e9
        utc = datetime.fromtimestamp(utc_s, timezone.utc).isoformat(timespec="microseconds")
        record = result.record() | {"utc": utc, "dropped": camera.feed.dropped}
        line = json.dumps(record).encode() + b"\n"
        self._cameras[camera.name].note(result)
        self._subscribers.publish(camera.name, line)
        self._previews[camera.name].offer(result)
        if self._recorder:
            self._recorder.record(result, line)
        if release:  # last: the sender may now write over the picture
            release(line)

    def _end_loop(self) -> None:
        systemd.notify("STOPPING=1")
        self._stop.set()
        self._loop.join(_LOOP_S)
        if self._error:
            raise self._error
