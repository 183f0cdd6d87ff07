"""Reading one stream into its feed, through every kind of outage."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

import av
from av.container import InputContainer

from hazehawk.errors import HazehawkError
from hazehawk.live.address import Address
from hazehawk.live.clock import StreamClock
from hazehawk.live.containers import open_live
from hazehawk.live.feed import LATE_S, Feed
from hazehawk.video import to_picture, video_stream

_BACK_OFF_S = (0.1, 1.0)
_QUEUED_S = 0.004  # a packet that is read quicker than this was waiting for us
_CATCH_UP_S = 0.5
_REORDER_S = 2.0
# How long packets may come without a picture. Listening afresh is free, and finds a new codec;
# connecting afresh could miss the key frame that was about to come.
_PATIENCE_S = {True: 1.5, False: 12.0}


class Reader(threading.Thread):
    """A daemon thread, so that a source which blocks for ever cannot hold up an exit."""

    def __init__(
        self, address: Address, feed: Feed, timeout_s: float, stop: threading.Event
    ) -> None:
        super().__init__(name="hazehawk-camera", daemon=True)
        self._address, self._feed, self._stopping = address, feed, stop
        self._silence_s = timeout_s + 0.3
        self._count = 0

    def run(self) -> None:
        pause_s = _BACK_OFF_S[0]
        self._feed.fault = f"{self._address.shown}: nothing that decodes has come yet"
        while not self._stopping.is_set():
            count, started_s = self._count, time.monotonic()
            try:
                with open_live(self._address, self._silence_s) as container:
                    cause = self._read(container)
            except (av.error.ExitError, av.error.TimeoutError):
                cause = "it sends nothing"
            except (av.FFmpegError, OSError) as error:
                cause = error.strerror or "it cannot be read"  # the error's text holds the URL
            except HazehawkError as error:
                cause = str(error)
            except Exception as error:  # nothing may end this thread; the text could hold the URL
                cause = f"it cannot be opened ({type(error).__name__})"
            self._feed.fault = f"{self._address.shown}: {cause}"
            pause_s = _BACK_OFF_S[0] if self._count > count else min(2 * pause_s, _BACK_OFF_S[1])
            self._stopping.wait(started_s + pause_s - time.monotonic())

    def _read(self, container: InputContainer) -> str:
        """Offer frames for as long as they come, and say why they stopped."""
        feed, clock = self._feed, StreamClock()
        stream = video_stream(container, "the stream")
        decoder = stream.codec_context
        decoder.thread_type, decoder.thread_count = "SLICE", 0  # frame threads hold frames back
        opened_s = idle_s = time.monotonic()
        skipping, settled, connected = True, False, False
        period_s, cost_s, previous_s, lead_s, pictureless_s = 1 / 30, 0.0, 0.0, 0.0, 0.0
        for packet in container.demux(stream):
            now_s = time.monotonic()
            if self._stopping.is_set() or not packet.size:
                break
            if now_s - idle_s > self._silence_s:  # what the demuxer held back when it timed out
                return "it sends nothing"
            if pictureless_s > _PATIENCE_S[self._address.listens]:
                return "no key frame comes" if skipping else "no picture decodes; check its codec"
            queued, lag_s = now_s - idle_s < _QUEUED_S, 0.0
            if packet.pts is not None and stream.time_base:
                # With B-frames, only the decoding times are in order.
                order = packet.pts if packet.dts is None else packet.dts
                lead_s = max(
                    lead_s, min(float((packet.pts - order) * stream.time_base), _REORDER_S)
                )
                stamp_s = float(order * stream.time_base) + lead_s
                lag_s = clock.lag_s(stamp_s, now_s, now_s - idle_s)
                period_s += 0.1 * (min(max(stamp_s - previous_s, -0.2), 0.2) - period_s)
                previous_s = stamp_s
            # What was buffered while the stream was probed is old, but the clock cannot know yet.
            settled = settled or not queued or now_s - opened_s > _CATCH_UP_S
            behind = queued and lag_s > LATE_S
            # A decoder with time to spare works through a backlog; a starved one has to jump it.
            skipping = (behind and cost_s > 0.8 * period_s) or (skipping and not packet.is_keyframe)
            frames = []
            if not skipping:
                with suppress(av.FFmpegError):  # a lost packet costs only its frames
                    frames = decoder.decode(packet)
                cost_s += 0.2 * (min(time.monotonic() - now_s, 3 * period_s) - cost_s)
            if connected and (skipping or behind):
                self._count += 1
                feed.dropped += 1
                feed.fault = f"{self._address.shown}: decoding cannot keep up"
            for frame in frames if settled and not behind else ():
                capture_s = now_s - lag_s
                if frame.pts is not None and stream.time_base:
                    capture_s = clock.capture_s(float(frame.pts * stream.time_base))
                if abs(now_s - capture_s - lag_s) > _REORDER_S:  # from before a reset
                    capture_s = now_s - lag_s
                feed.connections += not connected
                connected = True
                feed.offer(to_picture(frame), self._count, int(min(capture_s, now_s) * 1e9))
                self._count += 1
            pictureless_s = 0.0 if frames or behind else pictureless_s + now_s - idle_s
            idle_s = time.monotonic()
        return "the stream ended"
