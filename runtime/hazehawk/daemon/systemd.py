"""Telling systemd that the daemon is ready, and that its loop still turns."""

from __future__ import annotations

import math
import os
import socket
import time
from contextlib import suppress


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        address = "\0" + address[1:] if address.startswith("@") else address
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state.encode(), socket.MSG_DONTWAIT, address)


class Watchdog:
    def __init__(self) -> None:
        limit_us = os.environ.get("WATCHDOG_USEC")
        self._period_s = int(limit_us) / 1e6 / 4 if limit_us else math.inf
        self._fed_s = 0.0

    def feed(self) -> None:
        if (now_s := time.monotonic()) - self._fed_s > self._period_s:
            self._fed_s = now_s
            notify("WATCHDOG=1")
