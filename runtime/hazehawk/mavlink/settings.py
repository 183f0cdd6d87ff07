"""How to reach the vehicle, and what to tell its pilot."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from hazehawk.checks import check_range
from hazehawk.errors import InputError

LOOPBACK = "127.0.0.1"
DEFAULT_BAUD = 57_600


class Address(NamedTuple):
    kind: str  # udpin, udpout or serial
    place: str  # a host or a device
    number: int  # a port or a baud rate


@dataclass(frozen=True, slots=True)
class MavlinkSettings:
    url: str = f"udpin://{LOOPBACK}:14540"
    system_id: int = 1  # the vehicle's, which the camera shares
    component_id: int = 100
    autopilot_id: int = 1
    announce: tuple[str, ...] = ("pedestrian", "people", "person")
    announce_every_s: float = 5.0
    status_hz: float = 5.0  # until a ground station asks for another rate
    attitude_hz: float = 20.0  # asked of the autopilot; 0 asks for no telemetry at all

    def __post_init__(self) -> None:
        self.address()
        for name in ("system_id", "component_id", "autopilot_id"):
            check_range(name, getattr(self, name), 1, 255, whole=True)
        if self.component_id == self.autopilot_id:
            raise InputError(f"component_id {self.component_id} is the autopilot's; try 100 to 105")
        if isinstance(self.announce, str):
            raise InputError(f"announce must be a list of classes, not {self.announce!r}")
        check_range("announce_every_s", self.announce_every_s, 0.2, 3600)
        check_range("status_hz", self.status_hz, 0.1, 50)
        check_range("attitude_hz", self.attitude_hz, 0, 200)

    def address(self) -> Address:
        url = str(self.url).strip()
        if udp := re.fullmatch(r"(udpin|udpout):(?://)?(\[[\w:%.]+\]|[\w.-]*):([0-9]{1,5})", url):
            check_range("the port of the MAVLink url", int(udp[3]), 1, 65_535)
            return Address(udp[1], udp[2].strip("[]") or LOOPBACK, int(udp[3]))
        if serial := re.fullmatch(r"(?:serial:(?://)?)?(/[^\0]+?)(?:[:,]([0-9]{1,9}))?", url):
            baud = int(serial[2] or DEFAULT_BAUD)
            check_range("the baud rate of the MAVLink url", baud, 1200, 12_000_000)
            return Address("serial", serial[1], baud)
        raise InputError(
            "the MAVLink url must be udpin://HOST:PORT to listen, udpout://HOST:PORT to send, or"
            f" serial:///dev/DEVICE:BAUD, not {self.url!r}"
        )
