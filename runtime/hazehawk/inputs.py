"""What `run` reads: files, a live camera or a recording, each with its telemetry if it has any."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from hazehawk.errors import InputError
from hazehawk.frames import Frame, Result
from hazehawk.geo import Replay
from hazehawk.geo.flags import flag, geo_settings
from hazehawk.geo.lens import Lens
from hazehawk.geo.tlog import parse_time, read_tlog
from hazehawk.live.address import is_live, parse_address
from hazehawk.pipeline import Pipeline, Source
from hazehawk.sources import Files, is_still
from hazehawk.tracking import Tracker

log = logging.getLogger("hazehawk")

Results = Generator[Result, None, None]


@dataclass(frozen=True, slots=True)
class Input:
    results: Callable[[dict[str, Any], bool], Results]  # by these options; with pictures?
    paths: list[Path]  # never to be overwritten
    total: int | None
    replays: Mapping[str, Replay] = field(default_factory=dict)  # by source
    detects: bool = True  # or else it holds results already, and no pictures
    cameras: tuple[str, ...] = ()  # of a recording, whose frames alternate

    @classmethod
    def of_files(cls, files: Files) -> Input:
        return cls(partial(_stream, files), files.files, files.frame_count())


def open_input(
    source: str,
    camera: dict[str, Any],
    *,
    telemetry: Path | None,
    start_time: str | None,
    system_id: int,
    as_recorded: bool,
    camera_name: str | None,
) -> Input:
    """`camera` holds the fields of `GeoSettings` that were given."""
    segments = [] if is_live(source) else _segments(Path(source))
    if (telemetry or start_time) and (segments or is_live(source)):
        raise InputError("--telemetry and --start-time go with a video file")
    if segments:
        return _recording(segments, camera_name, camera, as_recorded)
    if as_recorded or camera_name:
        raise InputError("--as-recorded and --camera go with a recording of hazehawk serve")
    if not telemetry and (name := "start_time" if start_time else next(iter(camera), None)):
        raise InputError(f"{flag(name)} is for geolocation, which needs --telemetry")
    if is_live(source):
        parse_address(source)
        return Input(partial(_stream, source), [], None)
    files = Files(source)
    if not telemetry:
        return Input.of_files(files)
    if len(files) > 1 or is_still(files.files[0]):
        raise InputError(f"--telemetry goes with one video, which {source} is not")
    if not start_time:
        raise InputError("--telemetry needs the video's --start-time, as 2026-07-05T08:30:00Z")
    settings, start_ns = geo_settings(camera), parse_time(start_time)
    messages = read_tlog(telemetry, system_id, start_ns)
    replay = Replay(settings, messages, system_id=system_id, start_ns=start_ns)
    paths = [*files.files, telemetry, *filter(None, [settings.calibration])]
    return replace(Input.of_files(files), paths=paths, replays={files.files[0].name: replay})


def _stream(source: Source, options: dict[str, Any], pictures: bool) -> Results:
    with (
        Pipeline(**options) as pipeline,
        closing(pipeline.stream(source, pictures=pictures)) as each,
    ):
        for count, result in enumerate(each):
            if not count:  # not before: an input that is refused costs one line
                log.info("Running %s.", pipeline)
            yield result


def _tracked(results: Iterator[Result]) -> Results:
    """A camera that did not track in flight gets its tracks from the boxes alone."""
    trackers: dict[str, Tracker] = defaultdict(Tracker)
    for result in results:
        found, size_wh = result.detections, (result.width, result.height)
        if found.track_ids is None and not result.is_blind:
            found = trackers[result.source].update(found, result.time_s, size_wh)
        yield replace(result, detections=found)


def _segments(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob("[!.]*.mcap"))
    return [path] if path.suffix.lower() == ".mcap" else []


def _recording(
    segments: list[Path], only: str | None, given: dict[str, Any], as_recorded: bool
) -> Input:
    from hazehawk.daemon.playback import Playback

    playback = Playback(segments, only)
    vehicle, replays = playback.about["vehicle"], {}
    for name, known in playback.about["cameras"].items():
        settings, lens = known.get("geo", {}), known.get("lens")
        if given.keys() & {"calibration", "fov_deg"}:
            settings, lens = settings | {"calibration": None, "fov_deg": None}, None
        if settings or given:
            geo, lens = geo_settings(settings | given), lens and Lens.of_numbers(lens)
            replays[name] = Replay(geo, playback.telemetry, lens=lens, **vehicle)
    paths = [*segments, *filter(None, [given.get("calibration")])]

    def recorded(options: dict[str, Any], _: bool) -> Results:
        log.info("Replaying the recorded results.")
        yield from _tracked(playback.results()) if options["track"] else playback.results()

    def detected(options: dict[str, Any], pictures: bool) -> Results:
        statuses: deque[str] = deque()

        def frames() -> Iterator[Frame]:
            for frame, status in playback.frames():
                statuses.append(status)
                yield frame

        for result in _stream(frames(), options, pictures):
            status = statuses.popleft()
            yield replace(result, status=status) if status in ("black", "frozen") else result

    if as_recorded or not playback.frame_count:
        return Input(recorded, paths, playback.record_count, replays, detects=False)
    return Input(detected, paths, playback.frame_count, replays, cameras=playback.filmed)
