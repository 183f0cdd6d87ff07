"""`serve`."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import click

from hazehawk.commands import PATH

log = logging.getLogger("hazehawk")


@click.command()
@click.argument("config", type=PATH, metavar="CONFIG.toml")
@click.option("--check", is_flag=True, help="Only check the file.")
def serve(config: Path, check: bool) -> None:
    """Detect in live cameras until stopped."""
    signals: list[int] = []  # a handler that set an Event could interrupt its own lock
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        signal.signal(number, lambda number, _: signals.append(number))
    from hazehawk.daemon.config_file import file_stamp, load_config

    stamp, settings = file_stamp(config), load_config(config)
    if check:
        click.echo(f"{config} is valid.")
        return
    from hazehawk.daemon.service import Daemon

    sys.setswitchinterval(0.001)  # the longest that a busy thread keeps the detector waiting
    stop = threading.Event()
    with Daemon(settings, stop, stamp):
        while not (signals or stop.is_set()):
            time.sleep(0.05)
    log.info("Stopped.")
    os._exit(0)  # Python's own shutdown could wait on, or crash under, a thread stuck in a driver
