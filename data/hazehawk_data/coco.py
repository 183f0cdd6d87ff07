"""COCO's JSON, with the images wherever its usual layouts keep them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from hazehawk.errors import InputError
from hazehawk_data.dataset import Dataset, class_key
from hazehawk_data.labels import (
    Box,
    JsonFile,
    Labelled,
    assemble,
    from_corner,
    is_set,
    numbers,
    read_bytes,
)
from hazehawk_data.splits import role, subfolders

# HazyDet keeps clear twins in `images`, so the hazy ones come first.
IMAGE_FOLDERS = ("hazy_images", "images", "jpegimages", "imgs", "img", "data")
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_PROBES = 32


def is_coco(path: Path) -> bool:
    if path.name.startswith(_OTHER_TASKS):
        return False
    content = read_bytes(path).replace(b"\0", b"")  # UTF-16 is then refused by name
    is_cut_short = not content.rstrip().endswith((b"}", b"]"))  # and so refused by name too
    return is_cut_short or all(key in content for key in (b'"images"', b'"annotations"'))


def split_name(path: Path) -> str:
    """`val2017` of `instances_val2017.json`, and `train` of `train_coco.json`."""
    words = re.sub(r"(?i)(?<![a-z])(instances|annotations?|coco)(?![a-z])", "", path.stem)
    return words.strip("._- ") or path.stem


def read_coco(path: Path) -> Dataset:
    file = JsonFile(path)
    categories: dict[str, dict[str, Any]] = {}
    images: dict[str, tuple[str, tuple[float, float], list[Box]]] = {}
    used: set[str] = set()

    def category(entry: dict[str, Any]) -> None:
        name = " ".join(str(entry["name"]).split())
        if entry["name"] is None or not name:
            raise ValueError("this category has no name")
        if categories.setdefault(_key(entry["id"]), entry | {"name": name})["name"] != name:
            raise ValueError(f"an earlier category has the id {entry['id']!r:.40} too")

    def image(entry: dict[str, Any]) -> None:
        if _key(entry["id"]) in images:
            raise ValueError(f"an earlier image has the id {entry['id']!r:.40} too")
        sides = [entry.get("width") or 0, entry.get("height") or 0]
        width, height = numbers(sides, "a width and height in pixels")
        images[_key(entry["id"])] = str(entry["file_name"]).strip(), (width, height), []

    def annotation(entry: dict[str, Any]) -> tuple[str, str, tuple[float, ...], bool]:
        image_id, category_id = _key(entry["image_id"]), _key(entry["category_id"])
        if image_id not in images:
            raise ValueError(f"no image has the id {entry['image_id']!r:.40}")
        if category_id not in categories:
            raise ValueError(f"no category has the id {entry['category_id']!r:.40}")
        used.add(category_id)
        xyxy = from_corner(*numbers(entry["bbox"], "a bbox of [x, y, width, height]", [4]))
        crowd = any(is_set(entry.get(flag), flag) for flag in ("iscrowd", "ignore"))
        return image_id, category_id, xyxy, not crowd

    file.parse("categories", category)
    file.parse("images", image)
    rows = file.parse("annotations", annotation)
    # Roboflow lists the project as a category, above all the others.
    fillers = {str(one.get("supercategory")) for one in categories.values()}
    ids = [
        key
        for key in sorted(categories, key=lambda key: (len(key), key))
        if key in used or not _is_filler(categories[key], fillers)
    ]
    labels = {key: at for at, key in enumerate(ids)}
    for image_id, category_id, xyxy, counted in rows:
        images[image_id][2].append(Box(xyxy, labels[category_id], counted))
    files = _locate([name for name, _, _ in images.values()], path)
    return assemble(
        [categories[key]["name"] for key in ids],
        (
            Labelled(found, boxes, stated_wh, path)
            for found, (_, stated_wh, boxes) in zip(files, images.values(), strict=True)
        ),
    )


def _key(identity: Any) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(identity).strip().removesuffix(".0")


def _is_filler(category: dict[str, Any], supercategories: set[str]) -> bool:
    is_root = category.get("supercategory") == "none" and category["name"] in supercategories
    return is_root or class_key(category["name"]) == "background"


def _locate(names: Sequence[str], path: Path) -> list[Path]:
    """All in one folder: the likeliest of those that hold most of them."""
    parts = [PureWindowsPath(name).parts[bool(PureWindowsPath(name).anchor) :] for name in names]
    probes = parts[:: len(parts) // _PROBES + 1]
    # A name may start with folders of the machine that labelled it.
    choices = [
        (folder, kept)
        for kept in range(max(map(len, probes), default=1), 0, -1)
        for folder in _folders(path)
    ]

    def is_there(folder: Path, tail: Sequence[str]) -> bool:
        try:
            return folder.joinpath(*tail).is_file()
        except OSError:
            return False

    folder, kept = max(choices, key=lambda c: sum(is_there(c[0], p[-c[1] :]) for p in probes))
    files = []
    for name, tail in zip(names, parts, strict=True):
        if is_there(folder, tail[-kept:]):
            files.append(folder.joinpath(*tail[-kept:]))
        elif Path(name).is_absolute() and is_there(Path(name), ()):
            files.append(Path(name))
        else:
            raise InputError(f"{path} lists {name!r:.200}, which is not in {folder}")
    return files


def _folders(path: Path) -> list[Path]:
    """Where a JSON file's images may be. Those named for its split come first."""
    home, name = path.absolute().parent, split_name(path)
    apart = home.name.lower().startswith(("ann", "label", "json", "coco"))
    roots = [home, home.parent] if apart else [home]

    def with_image_folders(folders: list[Path]) -> list[Path]:
        inner = [subfolders(folder) for folder in folders]
        return [sub[key] for sub in inner for key in IMAGE_FOLDERS if key in sub] + folders

    general = with_image_folders(roots)
    near = [sub for folder in general for sub in subfolders(folder).values()]
    named = [sub for sub in near if sub.name.lower() == name.lower()]
    alike = [sub for sub in near if role(name) and role(sub.name) == role(name)]
    return list(dict.fromkeys(with_image_folders(named) + with_image_folders(alike) + general))
