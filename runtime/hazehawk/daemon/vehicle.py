"""The daemon's link to the vehicle: telemetry in, and positions and finds out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from hazehawk.daemon.config import Config
from hazehawk.frames import Result
from hazehawk.geo import Locator
from hazehawk.geo.lens import read_lens
from hazehawk.mavlink import MavlinkCamera


class Vehicle:
    def __init__(self, config: Config, on_message: Callable[[bytes, int], None] | None) -> None:
        assert config.mavlink
        self.link, self._camera = MavlinkCamera(config.mavlink, on_message), config.linked_camera
        self._locators = {
            camera.name: Locator(camera.geo, self.link.telemetry)
            for camera in config.camera
            if camera.geo
        }

    def see(self, result: Result) -> Result:
        """The result with its positions, if its camera has any. It never waits for the link."""
        if locator := self._locators.get(result.source):
            result = locator.locate(result)
        if result.source == self._camera:
            self.link.report(result)
        return result


def flight_facts(config: Config) -> dict[str, Any]:
    """What a recording must hold, beside the telemetry, to be located again on another computer."""
    cameras: dict[str, dict[str, Any]] = {camera.name: {} for camera in config.camera}
    for camera in config.camera:
        if geo := camera.geo:
            file = geo.calibration
            cameras[camera.name]["geo"] = asdict(geo) | {"calibration": file and file.name}
            cameras[camera.name]["lens"] = file and read_lens(file).numbers()
    link = config.mavlink
    vehicle = {"system_id": link.system_id, "autopilot_id": link.autopilot_id} if link else {}
    return {"cameras": cameras, "vehicle": vehicle}
