"""Telling a dataset's format and its splits from its folders."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PureWindowsPath

from hazehawk.errors import InputError
from hazehawk.images import IMAGE_SUFFIXES
from hazehawk_data import coco, shards, yolo
from hazehawk_data.dataset import Dataset
from hazehawk_data.labels import files_in, parse_lines
from hazehawk_data.soda import read_soda
from hazehawk_data.splits import Splits, role, subfolders
from hazehawk_data.visdrone import read_visdrone
from hazehawk_data.voc import read_voc

Reader = Callable[[Mapping[Path, Path]], Dataset]  # from each image's label file

_LABEL_FOLDERS = ("annotations", "labels", "annotations_xml", "xmls", "xml")
_LABEL_SUFFIXES = (".xml", ".txt", ".json")
_MAX_DEPTH = 2
_YOLO_LINE = re.compile(r"\d+(\s+-?[01](\.\d*)?(e-\d+)?){4,}")  # some keep these in `annotations`


def find_splits(path: Path) -> Splits:
    """Nothing if `path` is no dataset."""
    if not path.is_dir():
        if path.suffix.lower() == ".json":
            return {"": partial(coco.read_coco, path)}
        if path.suffix.lower() in yolo.YAML_SUFFIXES:
            return yolo.Config(path).splits() or _in_folder(path.parent)
        return {"": partial(shards.read_shards, [path])}
    if splits := _in_folder(path):
        return splits
    # A folder of images stands for the dataset or the split that it belongs to.
    here = path.absolute()
    if here.name.lower() in coco.IMAGE_FOLDERS:
        return _in_folder(here.parent, _MAX_DEPTH)
    for root in here.parents[:2] if role(here.name) and files_in(here) else ():
        if read := _in_folder(root, _MAX_DEPTH).get(here.name):
            return {"": read}
    return {}


def _in_folder(folder: Path, depth: int = 0) -> Splits:
    if packed := files_in(folder, [shards.SUFFIX]):
        return {"": partial(shards.read_shards, packed)}
    inner = subfolders(folder)
    images = next((inner[name] for name in coco.IMAGE_FOLDERS if name in inner), None)
    apart = [inner[name] for name in _LABEL_FOLDERS if name in inner]
    pairs = [(images, labels) for labels in apart] if images else []
    pairs += [(place, place) for place in (folder, images) if place]

    config = yolo.Config.find(folder)
    if config and (splits := config.splits()):
        return splits
    if splits := _coco_files([folder, *apart], images):
        return splits
    for place, labels in pairs:
        if splits := _per_image(folder, place, labels):
            return splits
    found = {}
    for child in inner.values() if depth < _MAX_DEPTH else ():
        splits = _in_folder(child, depth + 1)
        for name, read in splits.items():
            found[child.name if len(splits) == 1 else f"{child.name}/{name}"] = read
    return found


def _coco_files(folders: list[Path], images: Path | None) -> Splits:
    """SODA-A's files have the same keys, but are named after images."""
    files = [path for folder in folders for path in files_in(folder, [".json"])]
    pictures = [p for f in (folders[0], images) if f and files for p in files_in(f)]
    stems = {picture.stem for picture in pictures}
    if any(path.stem in stems for path in files):
        return {}
    files = [path for path in files if coco.is_coco(path)]
    names = [coco.split_name(path) for path in files]
    if len(set(names)) < len(names):
        names = [str(path.relative_to(folders[0])) for path in files]
    splits: Splits = {n: partial(coco.read_coco, p) for n, p in zip(names, files, strict=True)}
    return {"": splits[names[0]]} if len(names) == 1 else splits


def _per_image(root: Path, images: Path, labels: Path) -> Splits:
    """A label file per image, at the same place under `labels` as the image under `images`."""
    pictures = files_in(images)
    deep = not pictures and not root == images == labels
    twins = subfolders(labels) if labels != images else {}
    if deep and any(map(role, named := subfolders(images))):
        return {
            folder.name: read
            for key, folder in named.items()
            for twin in [folder if labels == images else twins.get(key, labels)]
            if (read := _paired(None, folder, twin, files_in(folder, deep=True)).get(""))
        }
    if pictures and any(map(role, twins)):  # as in SODA-A, only the labels are split
        return {
            twin.name: read
            for twin in twins.values()
            for stems in [{path.stem for path in files_in(twin, _LABEL_SUFFIXES)}]
            if (
                read := _paired(None, images, twin, [p for p in pictures if p.stem in stems]).get(
                    ""
                )
            )
        }
    return _paired(root, images, labels, files_in(images, deep=True) if deep else pictures)


def _paired(root: Path | None, images: Path, labels: Path, pictures: list[Path]) -> Splits:
    """Split by the lists in `root`, if it has any."""
    deep = any(picture.parent != images for picture in pictures)
    files = files_in(labels, _LABEL_SUFFIXES, deep) if pictures else []
    keys = {picture: picture.relative_to(images).with_suffix("") for picture in pictures}
    known = set(keys.values())
    matched = [path for path in files if path.relative_to(labels).with_suffix("") in known]
    suffixes = {path.suffix.lower() for path in matched}
    if images != labels and not matched:  # the reader then names the first file that is missing
        suffixes = {path.suffix.lower() for path in files}
    suffix = next((suffix for suffix in _LABEL_SUFFIXES if suffix in suffixes), None)
    if suffix is None:
        return {}
    spelt = {p.with_suffix(""): p for p in matched if p.suffix.lower() == suffix}
    table = {p: spelt.get(labels / key, labels / f"{key}{suffix}") for p, key in keys.items()}
    read = partial(_read, _reader(suffix, labels, files), table)
    lists = [path for path in _lists(root) if path not in matched] if root else []
    return {path.stem: partial(read, path) for path in lists} or {"": read}


def _reader(suffix: str, labels: Path, files: list[Path]) -> Reader:
    if suffix != ".txt":
        return read_voc if suffix == ".xml" else read_soda
    if "annotations" not in (labels.name.lower(), labels.parent.name.lower()):
        return yolo.read_yolo
    labelled = (path for path in files[:50] if path.name not in yolo.NAME_FILES)
    first = next((line for path in labelled for line in parse_lines(path, str)), "")
    return yolo.read_yolo if _YOLO_LINE.fullmatch(first) else read_visdrone


def _lists(root: Path) -> list[Path]:
    """Files that list each split's images. VOC's `car_train.txt` and the like are no splits."""
    sets = subfolders(root).get("imagesets")
    for folder in (*([subfolders(sets).get("main", sets)] if sets else []), root):
        files = [path for path in files_in(folder, [".txt"]) if role(path.stem)]
        if lists := [path for path in files if "_" not in path.stem] or files:
            return lists
    return []


def _read(reader: Reader, table: dict[Path, Path], listed: Path | None = None) -> Dataset:
    owners: dict[Path, Path] = {}
    for image, labels in table.items():
        if owners.setdefault(labels, image) != image:
            raise InputError(f"{owners[labels]} and {image.name} have the same stem; rename one")
    if listed:
        by_tail: dict[tuple[str, ...], list[Path]] = {}
        for image in table:
            for tail in ((image.stem,), (image.parent.name, image.stem)):
                by_tail.setdefault(tail, []).append(image)

        def find(line: str) -> Path:
            for written in (line, line.split()[0]):  # VOC's lists may have a second column
                *folders, name = PureWindowsPath(written).parts or [""]
                has_suffix = Path(name).suffix.lower() in IMAGE_SUFFIXES | {".xml"}
                stem = Path(name).stem if has_suffix else name
                for tail in ((*folders[-1:], stem), (stem,)):
                    if len(by_tail.get(tail, [])) == 1:
                        return by_tail[tail][0]
            raise ValueError("expected the name of exactly one of the images")

        table = {image: table[image] for image in parse_lines(listed, find)}
    return reader(table)
