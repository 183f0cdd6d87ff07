"""Roboflow's trackers on saved detections. Run by `tracking` in their own environment.

Usage: python tracking_peer.py DETECTIONS.npz IDS.npz
"""

from __future__ import annotations

import sys
import time
from importlib.metadata import version
from typing import Any

import numpy as np
import supervision
import trackers

# Beside its defaults, each runs as patient as ours, with every box trusted and a wide gate.
_PATIENT = {"lost_track_buffer": 90, "minimum_consecutive_frames": 2}
_TRUSTING = _PATIENT | {"high_conf_det_threshold": 0.5, "track_activation_threshold": 0.5}
_WIDE = {"minimum_iou_threshold_first_assoc": 0.1, "minimum_iou_threshold_unconfirmed_assoc": 0.1}
PEERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "SORT": (trackers.SORTTracker, _PATIENT | {"minimum_iou_threshold": 0.1}),
    "ByteTrack": (trackers.ByteTrackTracker, _TRUSTING),
    "OC-SORT": (
        trackers.OCSORTTracker,
        _PATIENT | {"high_conf_det_threshold": 0.5, "minimum_iou_threshold": 0.1},
    ),
    "BoT-SORT": (trackers.BoTSORTTracker, _TRUSTING | _WIDE),
    "C-BIoU": (trackers.CBIoUTracker, _TRUSTING | _WIDE),
}


def main(source: str, target: str) -> None:
    given = dict(np.load(source))
    out: dict[str, Any] = {"version": version("trackers")}
    for name, (kind, adjusted) in PEERS.items():
        for label, settings in ((name, {}), (f"{name}, adjusted", adjusted)):
            tracker, ids, spent_s = kind(**settings), np.zeros(len(given["scores"]), int), []
            for index, time_s in enumerate(given["times_s"]):
                rows = np.flatnonzero(given["frames"] == index)
                found = supervision.Detections(
                    given["boxes"][rows],
                    confidence=given["scores"][rows],
                    class_id=given["class_ids"][rows],
                    data={"row": rows},
                )
                start_s = time.perf_counter()
                tracked = tracker.update(found, timestamp=float(time_s))
                spent_s.append(time.perf_counter() - start_s)
                if len(tracked):
                    ids[tracked.data["row"]] = tracked.tracker_id + 1
            out[f"ids/{label}"], out[f"ms/{label}"] = ids, 1e3 * np.median(spent_s)
    np.savez(target, **out)


if __name__ == "__main__":
    main(*sys.argv[1:])
