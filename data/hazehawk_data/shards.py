"""Size-limited copies of a dataset, for machines that data is hard to get to.

A shard is a ZIP file of images and one `labels.json`.
"""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from hazehawk.errors import InputError
from hazehawk.files import atomic, require_unused
from hazehawk_data.dataset import Dataset, Sample

SUFFIX = ".shard"
VERSION = 1
_QUALITIES = (None, 90, 80, 70, 60, 50, 40, 30, 20, 10)  # None keeps the files as they are
_PROBE_IMAGES = 32


def pack(
    dataset: Dataset, out: Path, max_bytes: int, count: int, advance: Callable[[], None]
) -> int | None:
    """Write `count` shards of at most `max_bytes`; return the WebP quality that this took.

    Every image is kept, at its own size. The result is None if none had to be compressed.
    """
    require_unused(out)
    samples = dataset.samples
    probe = samples[:: max(1, len(samples) // _PROBE_IMAGES)]
    for quality in _QUALITIES:
        estimate = len(_shard(dataset.classes, probe, quality, lambda: None)) / len(probe)
        if estimate * len(samples) > 1.05 * max_bytes * count:
            continue
        shards = [
            _shard(dataset.classes, samples[index::count], quality, advance)
            for index in range(min(count, len(samples)))
        ]
        if max(map(len, shards)) <= max_bytes:
            with atomic(out) as draft:
                draft.mkdir()
                for index, shard in enumerate(shards, 1):
                    (draft / f"{index}-of-{len(shards)}{SUFFIX}").write_bytes(shard)
            return quality
    raise InputError(
        f"{len(samples)} images do not fit in {count} x {max_bytes / 2**20:g} MiB at any usable"
        " quality; raise --max-mib or --shards"
    )


def read_shards(paths: Sequence[Path]) -> Dataset:
    class_lists, samples = set(), []
    for path in paths:
        try:
            root = zipfile.Path(path)
            labels = json.loads((root / "labels.json").read_bytes())
            if labels["version"] != VERSION:
                raise ValueError(f"its version is {labels['version']}; upgrade hazehawk")
            class_lists.add(tuple(labels["classes"]))
            for index, entry in enumerate(labels["samples"]):
                boxes = np.array(entry["boxes_xyxy"], np.float32).reshape(-1, 4)
                class_ids = np.array(entry["class_ids"], np.intp)
                held = np.array(entry.get("ignored_as", class_ids), np.intp)
                samples.append(Sample(entry["name"], root / str(index), boxes, class_ids, held))
        except (zipfile.BadZipFile, KeyError, ValueError, FileNotFoundError) as error:
            raise InputError(f"{path} is not a readable shard: {error}") from None
    if len(class_lists) > 1:
        raise InputError(f"the shards in {paths[0].parent} have different classes")
    return Dataset(class_lists.pop(), tuple(sorted(samples, key=lambda sample: sample.name)))


def _shard(
    classes: tuple[str, ...],
    samples: Sequence[Sample],
    quality: int | None,
    advance: Callable[[], None],
) -> bytes:
    entries = [
        {
            "name": sample.name,
            "boxes_xyxy": sample.boxes_xyxy.astype(float).round(2).tolist(),
            "class_ids": sample.class_ids.tolist(),
            "ignored_as": sample.held_ids.tolist(),
        }
        for sample in samples
    ]
    labels = json.dumps({"version": VERSION, "classes": classes, "samples": entries})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, ThreadPoolExecutor() as pool:
        archive.writestr("labels.json", labels, zipfile.ZIP_DEFLATED)
        for index, content in enumerate(pool.map(lambda s: _encode(s, quality), samples)):
            archive.writestr(str(index), content)
            advance()
    return buffer.getvalue()


def _encode(sample: Sample, quality: int | None) -> bytes:
    if quality is None and isinstance(sample.image, Path | zipfile.Path):
        return sample.image.read_bytes()
    buffer = io.BytesIO()
    image = Image.fromarray(sample.read().bgr()[..., ::-1])
    image.save(buffer, "WEBP", quality=quality or 100, lossless=quality is None)
    return buffer.getvalue()
