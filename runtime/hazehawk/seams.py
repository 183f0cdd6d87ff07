"""One list of objects from what overlapping views of a frame each saw.

Two boxes are one object if they agree within the area that both views show. So a piece that a
view's border cut off matches the whole, and a small box inside a large one does not. The views
then vote on the object's edges and score, and one that should have seen it and did not votes 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hazehawk.detections import Detections
from hazehawk.geometry import Reals, areas, clipped, ious
from hazehawk.picture import Floats

Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

_SAME_IOU = 0.5
_BORDER_PX = 4  # an edge this near a view's border may not be the object's own
_PIECE_VOTE = 0.1  # of a view that shows only a part of the object
_CLEAR_PX = (16.0, 48.0)  # the sizes, as the detector sees them, that earn a view its full vote
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)


class Views:
    """Rectangles of a frame, the whole of it first, and the scale at which each was detected."""

    def __init__(self, xyxy: Sequence[Sequence[int]], scales: Sequence[float]) -> None:
        self._xyxy, self._scales = np.array(xyxy, np.float32), np.array(scales, np.float32)
        inset = self._xyxy * _OUTWARD - _BORDER_PX / self._scales[:, None]
        self._reach = np.where(self._xyxy == self._xyxy[0], np.inf, inset)

    def merge(self, found: Sequence[Detections]) -> Detections:
        """From each view's detections, in pixels of the frame from the view's own corner."""
        view = np.repeat(np.arange(len(found)), [len(one) for one in found])
        if not len(view):
            return found[0]
        boxes = np.vstack([one.boxes_xyxy for one in found]) + self._xyxy[view][:, [0, 1, 0, 1]]
        scores = np.concatenate([one.scores for one in found])
        class_ids = np.concatenate([one.class_ids for one in found])
        cut = self._cut(boxes, view)

        one, other, iou = map(np.concatenate, zip(*self._matches(boxes, view), strict=True))
        alike = class_ids[one] == class_ids[other]
        order = np.lexsort((-iou * np.sqrt(scores[one] * scores[other]), ~alike))
        order = order[(alike | (cut[one] | cut[other]).any(axis=1))[order]]
        group = _group(one[order], other[order], alike[order], view, cut)

        say = self._vote(boxes, view) * scores + 1e-20
        fused = _fuse(boxes, group, say, cut)
        ballot = np.bincount(group, self._vote(fused[group], view) * scores)
        mean = (ballot / self._turnout(fused)).astype(np.float32)
        ranked = np.lexsort((-say, group))
        loudest = ranked[np.searchsorted(group[ranked], np.arange(len(fused)))]
        merged = Detections(fused, mean, class_ids[loudest], found[0].classes)
        return merged[np.argsort(-mean, kind="stable")]

    def _cut(self, boxes: Floats, view: Indices | int) -> Flags:
        """Per edge: does it reach a border of the view that is not the frame's?"""
        return np.asarray(boxes * _OUTWARD > self._reach[view])

    def _vote(self, boxes: Floats, view: Indices | int) -> Floats:
        area = areas(boxes).clip(1e-6)
        side_px = np.sqrt(area) * self._scales[view]
        clarity = np.minimum(side_px / _CLEAR_PX[0], _CLEAR_PX[1] / side_px).clip(max=1) ** 2
        as_piece = _PIECE_VOTE * areas(clipped(boxes, self._xyxy[view])) / area
        return np.asarray(clarity * np.where(self._cut(boxes, view).any(axis=1), as_piece, 1))

    def _turnout(self, boxes: Floats) -> Floats:
        """The votes of all the views that show each box."""
        votes = np.zeros(len(boxes), np.float32)
        x1, y1, x2, y2 = np.ascontiguousarray(boxes.T)
        for view, (left, top, right, bottom) in enumerate(self._xyxy):
            rows = np.flatnonzero((x1 <= right) & (x2 >= left) & (y1 <= bottom) & (y2 >= top))
            votes[rows] += self._vote(boxes[rows], view)
        return votes

    def _matches(self, boxes: Floats, view: Indices) -> Iterator[tuple[Indices, Indices, Floats]]:
        """For each two views that overlap, the rows that agree there, and their IoU."""
        starts = np.searchsorted(view, np.arange(len(self._xyxy) + 1))

        def within(view: int, shared: Reals) -> tuple[Indices, Reals]:
            parts = clipped(boxes[starts[view] : starts[view + 1]], shared)
            rows = np.flatnonzero(areas(parts))
            return rows + starts[view], parts[rows]

        for first, rectangle in enumerate(self._xyxy):
            shared = clipped(self._xyxy, rectangle)
            for second in np.flatnonzero(areas(shared[:first])).tolist():
                (rows, these), (columns, those) = (
                    within(v, shared[second]) for v in (first, second)
                )
                iou = ious(these, those)
                row, column = np.nonzero(iou > _SAME_IOU)
                yield rows[row], columns[column], iou[row, column].astype(np.float32)


def _group(one: Indices, other: Indices, alike: Flags, view: Indices, cut: Flags) -> Indices:
    """Each box's object, from matches in order of merit. An object has one box per view.

    A piece may look like another class, so it joins any while its object lacks an edge.
    """
    leader = list(range(len(view)))
    seen_by = [1 << index for index in view.tolist()]
    lacking = (cut @ np.array([1, 2, 4, 8])).tolist()

    def find(row: int) -> int:
        while leader[row] != row:
            row = leader[row]
        return row

    for a, b, same_class in zip(one.tolist(), other.tolist(), alike.tolist(), strict=True):
        a, b = find(a), find(b)
        if not seen_by[a] & seen_by[b] and (same_class or lacking[a] or lacking[b]):
            leader[b] = a
            seen_by[a] |= seen_by[b]
            lacking[a] &= lacking[b]
    return np.unique([find(row) for row in range(len(view))], return_inverse=True)[1]


def _fuse(boxes: Floats, group: Indices, say: Reals, cut: Flags) -> Floats:
    """Each edge is the mean of those that were seen, or else the farthest that a piece reaches."""
    edges = np.full((group.max() + 1, 4), -np.inf, np.float32)
    np.maximum.at(edges, group, boxes * _OUTWARD)
    edges *= _OUTWARD
    for side in range(4):
        weights = say * ~cut[:, side]
        total = np.bincount(group, weights)
        seen = total > 0
        edges[seen, side] = np.bincount(group, weights * boxes[:, side])[seen] / total[seen]
    return edges
