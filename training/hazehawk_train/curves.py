"""The plot of a run's losses."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from hazehawk.files import atomic


def plot_curves(history: list[dict[str, float]], path: Path) -> None:
    names = [name for name in history[0] if name != "samples"]
    figure = Figure(figsize=(5 * len(names), 3.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        losses = [point[name] for point in history]
        axes.plot([point["samples"] for point in history], losses)
        axes.set(
            title=f"{name} loss", xlabel="samples", yscale="log" if max(losses) > 0 else "linear"
        )
        axes.grid(which="both", alpha=0.3)
    with atomic(path) as draft:
        figure.savefig(draft, dpi=110)
