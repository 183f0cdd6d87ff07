"""hazehawk as a camera on the vehicle's MAVLink network."""

from hazehawk.mavlink.component import MavlinkCamera
from hazehawk.mavlink.settings import MavlinkSettings

__all__ = ["MavlinkCamera", "MavlinkSettings"]
