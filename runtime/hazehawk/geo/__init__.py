"""From boxes to places on the ground."""

from hazehawk.geo.locator import Locator
from hazehawk.geo.replay import Replay
from hazehawk.geo.settings import GeoSettings
from hazehawk.geo.telemetry import Telemetry

__all__ = ["GeoSettings", "Locator", "Replay", "Telemetry"]
