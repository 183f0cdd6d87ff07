"""The daemon under outages, overload and hours of frames: python -m hazehawk_bench.trials [NAME...]

Prints JSON. The camera servers run on the same computer, and take their share of it.
"""

from __future__ import annotations

import json
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np

from hazehawk import Pipeline, machine
from hazehawk.client import Client
from hazehawk.picture import Pixels, Size
from hazehawk_bench.rig import (
    PATIENCE_S,
    Served,
    camera_table,
    free_port,
    next_status,
    rtsp_camera,
    udp_camera,
)
from hazehawk_bench.workloads import rendered_frames

SOAK_FRAMES = 100_000
_SOAK_WARM_UP = 10_000
_RECONNECT_EVERY = 500

Figures = dict[str, Any]


def outages(folder: Path) -> Figures:
    """Seconds to `no_video` and back: the worse of two rounds, with the server's own start-up."""
    tcp, udp = free_port(socket.SOCK_STREAM), free_port() & ~1
    cameras = {f"rtsp://127.0.0.1:{tcp}/main": partial(rtsp_camera, tcp)}
    for url in (f"udp://127.0.0.1:{udp}", f"rtp://127.0.0.1:{udp}"):
        cameras[url] = partial(udp_camera, url, gop=30)
    figures: dict[str, Figures] = {}
    for url, start in cameras.items():
        waits: list[tuple[str, float]] = []
        with Served(folder, camera_table("front", url, 640)) as daemon:
            heard = daemon.listen()
            waits.append(("absent_to_no_video_s", next_status(heard, "no_video")[0]))
            for _ in range(2):
                with start() as camera:
                    waits.append(("start_to_results_s", next_status(heard, "ok")[0]))
                    time.sleep(1)
                    camera.send_signal(signal.SIGSTOP)
                    waits.append(("stall_to_no_video_s", next_status(heard, "no_video")[0]))
                    time.sleep(1.5)
                    camera.send_signal(signal.SIGCONT)
                    waits.append(("resume_to_results_s", next_status(heard, "ok")[0]))
                    time.sleep(1)
                waits.append(("kill_to_no_video_s", next_status(heard, "no_video")[0]))
            start_s = time.monotonic()
            daemon.process.terminate()
            daemon.process.wait()
            waits.append(("sigterm_to_exit_s", time.monotonic() - start_s))
        figures[url.partition(":")[0]] = {name: round(s, 2) for name, s in sorted(waits)}
    return figures


def overload(folder: Path) -> Figures:
    """Frames come four times as fast as the detector takes them, at size 1280."""
    with Pipeline(size=1280, mode="latency") as pipeline:
        image = _images((320, 180), 1)[0]
        inference_ms = np.median([_time_ms(partial(pipeline.detect, image)) for _ in range(40)])
    rate, url = round(4000 / inference_ms), f"udp://127.0.0.1:{free_port()}"
    with (
        Served(folder, camera_table("front", url, 1280)) as daemon,
        udp_camera(url, f"testsrc2=320x180:rate={rate}"),
    ):
        heard = daemon.listen()
        next_status(heard, "ok")
        time.sleep(13)
        seen = [(at_ns, record) for at_ns, record in heard if at_ns > heard[-1][0] - 10**10]
    ages_ms = [(at_ns - record["capture_ns"]) / 1e6 for at_ns, record in seen]
    return {
        "inference_ms": round(inference_ms, 1),
        "input_fps": rate,
        "output_fps": len(seen) / 10,
        "dropped": seen[-1][1]["dropped"] - seen[0][1]["dropped"],
        "age_p99_ms": round(np.percentile(ages_ms, 99), 1),
        "bound_ms": round(3 * inference_ms + 1000 / rate, 1),
    }


def pushing(folder: Path) -> Figures:
    """Median milliseconds from a 1080p BGR frame to its parsed record, in interleaved turns.

    With `auto` the daemon gains by reusing a video's maps; `off` shows what the trip itself costs.
    """
    return {enhance: _pushing(folder, enhance) for enhance in ("auto", "off")}


def _pushing(folder: Path, enhance: str) -> Figures:
    images = _images((1920, 1080), 4)
    times: dict[str, list[float]] = {"detect_ms": [], "in_place_ms": [], "with_copy_ms": []}
    with (
        Served(folder, camera_table("front", "push", 640, f'enhance = "{enhance}"')) as daemon,
        Client(daemon.frames_path, "front", PATIENCE_S) as client,
        Pipeline(enhance=enhance) as pipeline,
    ):

        def round_trip(image: Any) -> None:
            client.push(image)
            client.receive()

        for index in range(200):
            image = images[index % len(images)]
            shared = client.acquire(1920, 1080)
            shared.planes[0][:] = image
            works: tuple[Callable[[], object], ...] = (
                partial(pipeline.detect, image),
                *(partial(round_trip, x) for x in (shared, image)),
            )
            for name, work in zip(times, works, strict=True):
                time.sleep(0.005)  # for the other process's threads to go idle
                times[name].append(_time_ms(work))
    return {name: round(float(np.median(values[20:])), 2) for name, values in times.items()}


def soak(folder: Path) -> Figures:
    """A pushed camera and a UDP one, tracked and recorded. They and a subscriber reconnect."""
    url, scenes = f"udp://127.0.0.1:{free_port()}", [_images((w, 72), 50) for w in (128, 96)]
    tables = "[detector]\ntrack = true\nconf = 0.05\n"
    tables += camera_table("pushed", "push", 64) + camera_table("streamed", url, 64)
    tables += '[recording]\nfolder = "flights"\nframes_fps = 2\nsegment_s = 5\n'
    usage = []
    with Served(folder, tables) as daemon:
        for turn in range(SOAK_FRAMES // _RECONNECT_EVERY):
            with (
                udp_camera(url, f"testsrc2={128 + turn % 2 * 32}x72:rate=30", gop=5),
                Client(daemon.frames_path, "pushed", PATIENCE_S) as client,
                socket.socket(socket.AF_UNIX) as deaf,
            ):
                deaf.connect(str(daemon.records_path))
                for index in range(_RECONNECT_EVERY):
                    client.push(scenes[turn % 2][index % 50])
                    client.receive()
            if turn % 20 == 19:
                time.sleep(2.5)  # the stream times out, and the clients' threads end
                if (turn + 1) * _RECONNECT_EVERY in (_SOAK_WARM_UP, SOAK_FRAMES):
                    usage.append(daemon.usage())
        cameras = daemon.health()["cameras"]
    counts = {key: {n: c[key] for n, c in cameras.items()} for key in ("frames", "reconnects")}
    return counts | {"after_warm_up": usage[0], "at_the_end": usage[1]}


def _images(size_wh: Size, count: int) -> list[Pixels]:
    return list(islice(rendered_frames(size_wh), count))


def _time_ms(work: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start_s)


_TRIALS = {trial.__name__: trial for trial in (outages, overload, pushing, soak)}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(_TRIALS)))
def main(names: tuple[str, ...]) -> None:
    cv2.setNumThreads(1)  # as in the daemon
    report: Figures = {"processor": machine.processor()}
    for name in names or _TRIALS:
        with tempfile.TemporaryDirectory() as scratch:
            report[name] = _TRIALS[name](Path(scratch))
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
