"""From raw timings to the figures that reports show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hazehawk.frames import Span


def percentiles(latencies_ms: Sequence[float]) -> dict[str, float]:
    values = np.percentile(latencies_ms, (50, 95, 99, 100)).round(3).tolist()
    return dict(zip(("p50", "p95", "p99", "max"), values, strict=True))


def stage_means(frames: Sequence[Sequence[Span]]) -> dict[str, float]:
    """Milliseconds per frame, over all frames: a stage that some skip counts for less."""
    totals: Counter[str] = Counter()
    for spans in frames:
        for stage, _, start_ns, end_ns in spans:
            totals[stage] += end_ns - start_ns
    return {stage: round(total / len(frames) / 1e6, 3) for stage, total in totals.items()}
