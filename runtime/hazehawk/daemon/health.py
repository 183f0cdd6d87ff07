"""How each camera is doing, for /health and /metrics."""

from __future__ import annotations

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hazehawk.daemon.config import CameraSettings
from hazehawk.frames import Result
from hazehawk.live.feed import Feed

_WINDOW_S, _WINDOW_FRAMES = 2.0, 4096
_STALLED_S = 2.0  # beyond a camera's time-out, with no result of any kind


class CameraHealth:
    """The detection thread notes results, and any other asks."""

    def __init__(self, settings: CameraSettings, feed: Feed) -> None:
        self._source, self._timeout_s = settings.address.shown, settings.timeout_s
        self._feed, self._frames = feed, 0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW_FRAMES)
        self._last: tuple[float, str, int, int, list[str]] = math.inf, "no_video", 0, 0, []

    def note(self, result: Result) -> None:
        now_s = time.monotonic()
        self._last = now_s, result.status, result.width, result.height, result.detections.labels
        if result.status != "no_video":
            self._frames += 1
            self._recent.append((now_s, result.latency_ms))
            while now_s - self._recent[0][0] > _WINDOW_S:
                self._recent.popleft()

    def report(self) -> dict[str, Any]:
        now_s, feed = time.monotonic(), self._feed
        noted_s, status, width, height, labels = self._last
        if now_s - noted_s > self._timeout_s + _STALLED_S:
            status = "stalled"
        recent = [entry for entry in self._recent.copy() if now_s - entry[0] <= _WINDOW_S]
        latencies = np.percentile([ms for _, ms in recent], (50, 99)).round(1) if recent else None
        return {
            "status": status,
            "fault": feed.fault if status == "no_video" else None,
            "source": self._source,
            "width": width,
            "height": height,
            "fps": round((len(recent) - 1) / (now_s - recent[0][0]), 1) if recent else 0.0,
            "latency_p50_ms": None if latencies is None else float(latencies[0]),
            "latency_p99_ms": None if latencies is None else float(latencies[1]),
            "frames": self._frames,
            "dropped": feed.dropped,
            "reconnects": max(0, feed.connections - 1),
            "objects": dict(Counter(labels)),
        }


@dataclass(frozen=True, eq=False)
class _Metrics(Collector):
    health: Callable[[], dict[str, Any]]

    def collect(self) -> Iterator[Metric]:
        health = self.health()
        yield GaugeMetricFamily("hazehawk_ok", "1 if all is well.", health["status"] == "ok")
        status = GaugeMetricFamily("hazehawk_camera_ok", "1 if it sees.", labels=["camera"])
        for name, camera in health["cameras"].items():
            status.add_metric([name], camera["status"] == "ok")
        yield status
        for kind, key, name, scale, text in (
            (CounterMetricFamily, "frames", "frames", 1, "Frames detected."),
            (CounterMetricFamily, "dropped", "dropped_frames", 1, "Frames passed over."),
            (CounterMetricFamily, "reconnects", "reconnects", 1, "Connections after the first."),
            (GaugeMetricFamily, "fps", "fps", 1, "Frames detected a second."),
            (GaugeMetricFamily, "latency_p50_ms", "latency_p50_seconds", 1e-3, "Median frame age."),
            (GaugeMetricFamily, "latency_p99_ms", "latency_p99_seconds", 1e-3, "Worst frame age."),
        ):
            family = kind(f"hazehawk_{name}", text, labels=["camera"])
            for camera_name, camera in health["cameras"].items():
                if camera[key] is not None:
                    family.add_metric([camera_name], camera[key] * scale)
            yield family
        subscribers = health["subscribers"]
        yield GaugeMetricFamily("hazehawk_subscribers", "Connected.", subscribers["connected"])
        yield CounterMetricFamily(
            "hazehawk_skipped_records", "Not sent to slow subscribers.", subscribers["dropped"]
        )
        if link := health.get("mavlink"):
            yield GaugeMetricFamily("hazehawk_mavlink_ok", "1 if heard.", link["status"] == "ok")
        if recording := health.get("recording"):
            ok = recording["status"] == "ok"
            yield GaugeMetricFamily("hazehawk_recording_ok", "1 if all is recorded.", ok)
            yield CounterMetricFamily("hazehawk_recorded_bytes", "This flight.", recording["bytes"])


def metrics_registry(health: Callable[[], dict[str, Any]]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Metrics(health))
    ProcessCollector(registry=registry)
    return registry
