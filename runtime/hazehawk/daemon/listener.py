"""Listening sockets that serve each client on a thread of its own."""

from __future__ import annotations

import fcntl
import logging
import os
import select
import shutil
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hazehawk.errors import SetupError

log = logging.getLogger("hazehawk")

MAX_CLIENTS = 256  # per socket
_DRAIN_S = 0.2

Serve = Callable[[socket.socket], None]


@contextmanager
def serving(listener: socket.socket, serve: Serve) -> Iterator[None]:
    """At the end, clients have a moment to be sent what is owed to them."""
    clients: dict[socket.socket, threading.Thread] = {}

    def attend(client: socket.socket) -> None:
        with client, suppress(OSError):
            try:
                serve(client)
            finally:
                del clients[client]

    def accept() -> None:
        refusing = False
        while True:
            try:
                client, _ = listener.accept()
            except OSError:  # shut down, or out of descriptors for now
                if closing.wait(0.1):
                    return
                continue
            if len(clients) < MAX_CLIENTS:
                thread = threading.Thread(None, attend, "hazehawk-client", [client], daemon=True)
                clients[client], refusing = thread, False
                with suppress(RuntimeError):  # the system has no thread to spare
                    thread.start()
                    continue
                del clients[client]
            if not refusing:
                log.warning("%s has %d clients: no more.", listener.getsockname(), len(clients))
            refusing = True
            client.close()

    closing = threading.Event()
    acceptor = threading.Thread(target=accept, name="hazehawk-listener", daemon=True)
    with listener:
        acceptor.start()
        try:
            yield
        finally:
            closing.set()
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()
            deadline_s = time.monotonic() + _DRAIN_S
            for client in list(clients):
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RD)
            for thread in list(clients.values()):
                thread.join(deadline_s - time.monotonic())


@contextmanager
def unix_listener(path: Path, group: str | None) -> Iterator[socket.socket]:
    """Private to this user, or to `group`. It takes the place of a killed daemon's socket."""
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW
    with open(os.open(f"{path}.lock", flags, 0o600)) as lock, socket.socket(socket.AF_UNIX) as made:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another hazehawk is serving {path}") from None
        if os.path.lexists(path) and not _is_abandoned(path):
            raise SetupError(f"{path} is a file, or another program's socket; choose another path")
        path.unlink(missing_ok=True)
        made.bind(str(path))
        try:
            path.chmod(0o660 if group else 0o600)  # no one can connect before it listens
            if group:
                shutil.chown(path, group=group)
            made.listen(MAX_CLIENTS)
            yield made
        finally:
            path.unlink(missing_ok=True)


def peer_name(client: socket.socket) -> str:
    pid, _, _ = struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return f"process {pid}"


def has_hung_up(client: socket.socket) -> bool:
    poller = select.poll()
    poller.register(client, select.POLLHUP)
    return bool(poller.poll(0))


def _is_abandoned(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except OSError as error:
            return path.is_socket() and isinstance(error, ConnectionRefusedError)
    return False
