"""One small scene, written by hand in every format and layout, must read the same."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from hazehawk import InputError
from hazehawk_data.dataset import IGNORED
from hazehawk_data.readers import needs_reading, open_dataset
from support import DATA, needs_data

EXPECTED = [("car", [20, 10, 60, 30]), ("bus", [100, 50, 200, 100])]  # in 200x100 pixels
YOLO = "0 0.2 0.2 0.2 0.2\n1 0.75 0.75 0.5 0.5\n"
VISDRONE = "20,10,40,20,1,4,0,0\n100,50,100,50,1,9,0,0\n"
NAMES = "car\nbus\n"


def voc_object(name, box, more=""):
    corners = "".join(
        f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object><name>{name}</name>{more}<bndbox>{corners}</bndbox></object>\n"


def voc(extra="", size=(200, 100), objects=EXPECTED):
    head = "<annotation>\n<size><width>{}</width><height>{}</height></size>\n".format(*size)
    return head + "".join(voc_object(*one) for one in objects) + extra + "</annotation>\n"


def coco(name="a.png", extra=(), categories=((7, "car"), (3, "bus")), size=(200, 100)):
    """With one entry a line."""
    ids = {label: number for number, label in categories}
    rows = [
        {"image_id": 5, "category_id": ids["car"], "bbox": [20, 10, 40, 20]},
        {"image_id": 5, "category_id": ids["bus"], "bbox": [100, 50, 100, 50]},
        *({"image_id": 5, "category_id": ids["car"]} | row for row in extra),
    ]
    head = {
        "images": [{"id": 5, "file_name": name, "width": size[0], "height": size[1]}],
        "categories": [{"id": number, "name": label} for number, label in categories],
    }
    return json.dumps(head)[:-1] + ', "annotations": [\n' + ",\n".join(map(json.dumps, rows)) + "]}"


def write(root, files):
    """Text, or an image for None."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (200, 100)).save(root / name)
        else:
            (root / name).write_bytes(content.encode())
    return root


def objects(dataset, index=0):
    sample = dataset.samples[index]
    names = [None if k == IGNORED else dataset.classes[k] for k in sample.class_ids]
    return list(zip(names, sample.boxes_xyxy.astype(float).round(2).tolist(), strict=True))


def flat(kind, text):
    return {
        "visdrone": {"images/a.png": None, "annotations/a.txt": text},
        "yolo": {"images/a.png": None, "labels/a.txt": text, "classes.txt": NAMES},
        "voc": {"images/a.png": None, "annotations/a.xml": text},
        "coco": {"images/a.png": None, "labels.json": text},
        "soda": {"Images/a.png": None, "Annotations/a.json": text},
    }[kind]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("visdrone", VISDRONE.replace("100,50,1,", "130,90,1,") + "300,0,5,5,1,4,0,0"),
        ("yolo", YOLO),
        ("yolo", "\ufeff" + YOLO.replace("\n", " ,\r\n\r\n")),
        ("yolo", YOLO.replace(" ", ",")),
        ("yolo", YOLO.replace(" ", ", ")),
        ("yolo", YOLO.replace(" ", "\t").replace(".", ",")),
        ("yolo", "0.0 0.2 0.2 0.2 0.2 0.93\n1 1 1 1 1\n0 0.5 0.5 0 0.1"),
        ("yolo", "0 0.1 0.2 0.2 0.1 0.3 0.2 0.2 0.3\n1 0.5 0.5 1 0.5 1 1"),
        ("voc", voc()),
        ("voc", "\ufeff" + voc().replace("\n", "\r\n").replace(">20<", "> 20.0 <")),
        (
            "voc",
            voc(size=(0, 0), objects=[("car", [60, 30, 20, 10]), ("bus", [100, 50, 230, 101])]),
        ),
        (
            "voc",
            voc(voc_object("car", [5, 5, 5, 9])).replace("<annotation", '<annotation xmlns="x"'),
        ),
        (
            "voc",
            voc().replace(
                "</name>", "</name>" + voc_object("x", [1] * 4).replace("object", "part")
            ),
        ),
        ("coco", coco()),
        ("coco", "\ufeff" + coco(extra=[{"bbox": [5, 5, 0, 3]}]).replace("\n", "\r\n")),
        ("coco", coco("C:\\work\\images\\a.png").replace('"id": 5', '"id": "5"')),
        ("coco", coco("/gone/a.png").replace("[100, 50, 100, 50]", '["100", 50.0, 120, 70]')),
    ],
)
def test_labels_as_people_have_them_read_like_clean_ones(tmp_path, kind, text):
    assert objects(open_dataset(write(tmp_path, flat(kind, text)))) == EXPECTED


@pytest.mark.parametrize("kind", ["visdrone", "yolo", "voc", "soda"])
def test_an_empty_file_is_an_image_of_nothing(tmp_path, kind):
    write(tmp_path, flat(kind, "\r\n"))
    if kind == "voc":
        write(tmp_path, {"images/b.png": None, "annotations/b.xml": voc()})
    assert objects(open_dataset(tmp_path)) == []


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("visdrone", "Flight 7\n" + VISDRONE, "a.txt, line 1: expected x,y"),
        ("visdrone", VISDRONE + "#N/A,1,2,3,1,4,0,0", "a.txt, line 3: expected x,y"),
        ("coco", "", "labels.json, line 1"),
        ("yolo", YOLO + "2 0.5 0.5 0.1 0.1", "a.txt, line 3: class 2"),
        ("yolo", YOLO + "0 40 20 40 20", "a.txt, line 3: expected fractions"),
        ("yolo", YOLO + "0 0.5 0.5 0.1", "a.txt, line 3: expected class"),
        ("yolo", YOLO + "0 nan 0.5 0.1 0.1", "a.txt, line 3: expected class"),
        ("voc", voc(voc_object("car", [1, 2, "x", 4])), "a.xml, line 5: expected a <bndbox>"),
        ("voc", voc(voc_object("", [1, 2, 3, 4])), "a.xml, line 5: this <object> has no <name>"),
        ("voc", voc("<object>"), "a.xml, line 5: not readable as XML"),
        ("voc", voc(size=(400, 200)), "a.png is 400x200, but it is 200x100"),
        (
            "coco",
            coco(extra=[{"bbox": [1, 2, 3]}]),
            "labels.json, line 4, annotations[2]: expected",
        ),
        ("coco", coco(extra=[{}]), "labels.json, line 4, annotations[2]: 'bbox' is missing"),
        (
            "coco",
            coco(extra=[{"category_id": 9}]),
            "line 4, annotations[2]: no category has the id 9",
        ),
        ("coco", coco(extra=[{"image_id": 9}]), "line 4, annotations[2]: no image has the id 9"),
        ("coco", coco()[:-9], "labels.json, line 3, column"),
        ("coco", coco("b.png"), "labels.json lists 'b.png'"),
        ("soda", '{"annotations": [\n{"poly": [1, 2], "category_id": 0}]}', "a.json, line 2"),
    ],
)
def test_a_bad_label_names_its_file_and_line(tmp_path, kind, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        open_dataset(write(tmp_path, flat(kind, text)))


def test_soda_gives_enclosing_boxes(tmp_path):
    rows = [
        {"poly": [20, 20, 40, 10, 60, 20, 40, 30], "category_id": 2},
        {"poly": [0, 0, 9, 0, 9, 9, 5, 12, 0, 9], "category_id": 9},
        {"poly": [0, 0, 9, 0, 9, 9, 5, 12, 0, 9], "category_id": 4},
        {"poly": [1, 1, 5, 1, 5, 5, 1, 5], "cat_id": 6},
    ]
    text = json.dumps({"images": {"file_name": "a.png"}, "annotations": rows})
    dataset = open_dataset(write(tmp_path, flat("soda", text)))
    assert len(dataset.classes) == 9
    assert objects(dataset) == [
        ("small-vehicle", [20, 10, 60, 30]),
        (None, [0, 0, 9, 12]),
        ("storage-tank", [1, 1, 5, 5]),
    ]


def test_difficult_crowded_and_dont_care_objects_are_not_counted(tmp_path):
    extra = voc_object("Car", [1, 1, 9, 9], "<difficult>1</difficult>")
    extra += voc_object("DontCare", [2, 2, 8, 8]) + voc_object("car", [3, 3, 7, 7])
    dataset = open_dataset(write(tmp_path / "voc", flat("voc", voc(extra))))
    assert dataset.classes == ("bus", "car")
    assert dataset.samples[0].class_ids.tolist() == [1, 0, IGNORED, IGNORED, 1]
    assert dataset.samples[0].held_ids.tolist() == [1, 0, 1, IGNORED, 1]

    text = coco(extra=[{"bbox": [1, 1, 8, 8], "iscrowd": 1}])
    dataset = open_dataset(write(tmp_path / "coco", flat("coco", text)))
    assert objects(dataset) == [*EXPECTED, (None, [1, 1, 9, 9])]


def test_roboflows_project_category_is_no_class(tmp_path):
    content = json.loads(coco(categories=[(0, "project"), (1, "car"), (2, "bus")]))
    for category in content["categories"]:
        category["supercategory"] = "project" if category["id"] else "none"
    files = {"a.png": None, "_annotations.coco.json": json.dumps(content)}
    assert open_dataset(write(tmp_path, files)).classes == ("car", "bus")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled", ["as stored", "as displayed"])
def test_boxes_stay_on_their_objects_in_a_turned_photograph(tmp_path, orientation, labelled):
    stored = np.zeros((100, 200, 3), np.uint8)
    stored[10:30, 20:60] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    write(tmp_path, {"a.xml": voc(objects=EXPECTED[:1])})
    rows, columns = np.nonzero(open_dataset(tmp_path).samples[0].read().bgr()[..., 0] > 128)
    bright = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    if labelled == "as displayed":
        write(tmp_path, {"a.xml": voc(size=(100, 200), objects=[("car", bright)])})
    assert objects(open_dataset(tmp_path)) == [("car", bright)]


def both(files):
    """The files for a training image `t` and an evaluation image `v`."""
    return {
        name.format(split=split, image=image): text(image) if callable(text) else text
        for split, image in (("train", "t"), ("val", "v"))
        for name, text in files.items()
    }


def of_png(image):
    return coco(f"{image}.png")


YOLO_SPLITS = both({"images/{split}/{image}.png": None, "labels/{split}/{image}.txt": YOLO})
YOLO_FLAT = both({"images/{image}.png": None, "labels/{image}.txt": YOLO})
YAML = "names:\n  1: bus\n  0: car\n"
ROBOFLOW_YAML = (
    "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [car, bus]"
)
VOC_FILES = {"VOC/JPEGImages/{image}.png": None, "VOC/Annotations/{image}.xml": voc()}
LAYOUTS = {
    "visdrone": both(
        {"Det-{split}/images/{image}.png": None, "Det-{split}/annotations/{image}.txt": VISDRONE}
    ),
    "hazydet": both(
        {
            "{split}/{split}_coco.json": of_png,
            "{split}/hazy_images/{image}.png": None,
            "{split}/images/{image}.png": "the clear twin",
        }
    ),
    "coco": both(
        {
            "annotations/instances_{split}2017.json": of_png,
            "annotations/captions_{split}2017.json": of_png,
            "{split}2017/{image}.png": None,
        }
    ),
    "coco under images": both(
        {"annotations/{split}.json": of_png, "images/{split}/{image}.png": None}
    ),
    "coco in one folder": both(
        {
            "{split}.json": lambda i: coco(f"city/zed_left/{i}.png"),
            "city/zed_left/{image}.png": None,
        }
    ),
    "roboflow coco": both({"{split}/_annotations.coco.json": of_png, "{split}/{image}.png": None}),
    "roboflow voc": both({"{split}/{image}.xml": voc(), "{split}/{image}.png": None}),
    "voc": both(
        {
            **VOC_FILES,
            "VOC/ImageSets/Main/{split}.txt": str,
            "VOC/ImageSets/Main/car_{split}.txt": "t 1\nv -1",
        }
    ),
    "voc with trainval": both(
        {
            **VOC_FILES,
            "VOC/ImageSets/Main/trainval.txt": "t\nv\n",
            "VOC/ImageSets/Main/val.txt": "v\r\n",
        }
    ),
    "yolo": YOLO_SPLITS | {"classes.txt": NAMES},
    "yolo with yaml": YOLO_SPLITS
    | {"data.yaml": "path: ../elsewhere\ntrain: images/train\nval: [images/val]\ntest:\n" + YAML},
    "yolo from another machine": YOLO_SPLITS
    | {"x.yaml": "train: D:\\set\\images\\train\nval: /content/set/images/val\n" + YAML},
    "roboflow yolo": both(
        {
            "{split}/images/{image}.png": None,
            "{split}/labels/{image}.txt": YOLO,
            "data.yaml": ROBOFLOW_YAML,
        }
    ),
    "yolo with lists": YOLO_FLAT
    | both(
        {
            "{split}.txt": "./images/{}.png".format,
            "data.yaml": "train: train.txt\nval: val.txt\n" + YAML,
        }
    ),
    "darknet": both(
        {
            "data/{image}.png": None,
            "data/{image}.txt": YOLO,
            "{split}.txt": "x/data/{}.png".format,
            "obj.names": NAMES,
        }
    ),
    "yolo with a list of classes per split": YOLO_SPLITS
    | {
        "labels/train/classes.txt": NAMES,
        "labels/val/classes.txt": "bus\ncar",
        "labels/val/v.txt": "1 0.2 0.2 0.2 0.2\n0 0.75 0.75 0.5 0.5",
    },
    "only the labels are split": both(
        {"Images/{image}.png": None, "Annotations/{split}/{image}.xml": voc()}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_root_gives_training_and_evaluation_their_own_images(tmp_path, layout):
    root = write(tmp_path / "set", LAYOUTS[layout])
    assert needs_reading(root)
    for dataset, name in (
        (open_dataset(root), "t"),
        (open_dataset(root, evaluating=True), "v"),
        (open_dataset(tmp_path / "set:val"), "v"),
        (open_dataset(tmp_path / "set:train", evaluating=True), "t"),
    ):
        assert [sample.name for sample in dataset.samples] == [name]
        assert objects(dataset) == EXPECTED


@pytest.mark.parametrize(
    ("layout", "path"),
    [
        ("coco", "annotations/instances_val2017.json"),
        ("hazydet", "val"),
        ("roboflow yolo", "val"),
        ("roboflow yolo", "val/images"),
        ("roboflow yolo", "data.yaml:val"),
        ("yolo with yaml", "images/val"),
    ],
)
def test_a_split_can_be_named_by_its_own_path(tmp_path, layout, path):
    dataset = open_dataset(write(tmp_path, LAYOUTS[layout]) / path)
    assert [sample.name for sample in dataset.samples] == ["v"] and objects(dataset) == EXPECTED


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        (both({"{image}/a.png": None, "{image}/a.xml": voc()}), "", "one of t, v"),
        (LAYOUTS["yolo"], ":night", "has no split 'night'"),
        (YOLO_FLAT, "", "nothing names the classes"),
        (
            LAYOUTS["yolo with yaml"] | {"labels/train/classes.txt": "bus\ncar"},
            "",
            "class 0 is 'bus'",
        ),
        (YOLO_SPLITS | {"data.yaml": "train: a\nnames: [car\nval: b"}, "", "data.yaml, line 3"),
        (YOLO_SPLITS | {"data.yaml": "train: gone\n" + YAML}, "", "names 'gone'"),
        (LAYOUTS["darknet"] | {"train.txt": "t.png\nw.png"}, "", "train.txt, line 2"),
        (LAYOUTS["darknet"] | {"train.txt": "v.png"}, "", "is in val too"),
        ({"a.png": None}, "", "is not a dataset"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, files, path, message):
    write(tmp_path / "set", files)
    with pytest.raises(InputError, match=re.escape(message)):
        open_dataset(tmp_path / f"set{path}")


@pytest.mark.parametrize("pattern", ["IMG_{index}", "{flight}_{index}"])
def test_a_dataset_without_splits_can_be_divided(tmp_path, pattern):
    names = [pattern.format(flight=index // 2, index=index) for index in range(60)]
    write(
        tmp_path / "set", {f"{n}.{s}": t for n in names for s, t in (("png", None), ("xml", voc()))}
    )
    train, val = (
        {s.name for s in open_dataset(tmp_path / f"set:{n}").samples} for n in ("train", "val")
    )
    assert val == set(names[8:12] + names[28:32] + names[48:52])
    assert train == set(names) - val


@needs_data
def test_the_real_thermal_set_has_the_objects_that_its_files_name():
    dataset = open_dataset(DATA / "thermal")
    text = "".join(path.read_text() for path in (DATA / "thermal/annotations").iterdir())
    held = np.concatenate([sample.held_ids for sample in dataset.samples])
    assert dataset.classes == ("Bicycle", "Car", "OtherVehicle", "Person")
    for index, name in [*enumerate(dataset.classes), (IGNORED, "DontCare")]:
        assert (held == index).sum() == text.count(f"<name>{name}</name>")


def test_a_lone_training_split_is_divided_too(tmp_path):
    files = {f"train/{n}.{s}": t for n in range(5) for s, t in (("png", None), ("xml", voc()))}
    write(tmp_path / "set", files)
    sizes = [len(open_dataset(tmp_path / f"set{n}").samples) for n in ("", ":train", ":val")]
    assert sizes == [5, 4, 1]
    assert not needs_reading(tmp_path / "set/train")
