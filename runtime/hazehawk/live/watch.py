"""Taking the cameras in turn."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator, Sequence

from hazehawk.frames import Result
from hazehawk.live.address import Address
from hazehawk.live.camera import Camera
from hazehawk.live.feed import Feed, Release
from hazehawk.pipeline import Pipeline

_IDLE_S = 0.05


def one_round(
    cameras: Sequence[Camera], ready: threading.Condition
) -> Iterator[tuple[Camera, Result, Release | None]]:
    """At most one result for each camera, so that a fast one cannot starve a slow one."""
    with ready:
        ready.wait_for(lambda: any(camera.feed.has_shot for camera in cameras), _IDLE_S)
    for camera in cameras:
        if shot := camera.feed.take():
            yield camera, camera.see(shot), shot.release
        elif blind := camera.blindness():
            yield camera, blind, None


def watch(address: Address, pipeline: Pipeline) -> Generator[Result, None, None]:
    """One camera's results, for as long as they are asked for."""
    ready, stop = threading.Condition(), threading.Event()
    camera = Camera(address, Feed(address.shown, ready), pipeline, pipeline.options)
    camera.connect(stop)
    try:
        while True:
            yield from (result for _, result, _ in one_round([camera], ready))
    finally:
        stop.set()
