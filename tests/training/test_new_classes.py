from dataclasses import replace

import cv2

from hazehawk import Picture
from hazehawk.boxes import Selection
from hazehawk.bundle import load_bundle
from hazehawk_data.dataset import Dataset
from hazehawk_data.matching import hits
from hazehawk_data.render import rendered_dataset
from hazehawk_export.bundles import export_bundle
from hazehawk_train.checkpoint import load_checkpoint
from hazehawk_train.detect_task import detect
from hazehawk_train.start import _first_weights
from support import write_visdrone


def test_a_fine_tune_finds_renamed_objects_before_its_first_step():
    rendered = rendered_dataset(2)
    cars = [s.only(s.class_ids == rendered.classes.index("car")) for s in rendered.samples]
    renamed = [replace(s, class_ids=s.class_ids * 0 + 1, ignored_as=None) for s in cars]
    dataset = Dataset(("boat", "automobile"), tuple(renamed))
    model = _first_weights("flight", dataset, "flight", "MIT", ()).model.eval()
    found = detect(model, renamed[0], Selection.of(dataset.classes, 0.3, 500))
    assert set(found.labels) == {"automobile"}
    assert hits(found, renamed[0]).sum() > 0.8 * len(renamed[0].class_ids)
    assert model.calibration.tolist() == load_checkpoint("flight").model.calibration.tolist()


def test_a_detector_of_greyscale_images_is_exported_without_enhancers(tmp_path):
    colour = rendered_dataset(5, size_wh=(320, 180))
    assert not _first_weights("flight", colour, "flight", "MIT", ()).greyscale
    pictures = (cv2.cvtColor(s.read().bgr(), cv2.COLOR_BGR2GRAY) for s in colour.samples)
    pairs = zip(colour.samples, map(Picture.from_array, pictures), strict=True)
    grey = replace(colour, samples=tuple(replace(s, image=picture) for s, picture in pairs))
    _first_weights("flight", grey, "flight", "MIT", ()).save(tmp_path / "model.safetensors")
    write_visdrone(tmp_path / "set", grey)
    export_bundle([str(tmp_path)], tmp_path / "bundle", tmp_path / "set:train")
    stages = load_bundle(tmp_path / "bundle")
    assert list(stages) == ["detect"] and "int8" in stages["detect"].graphs
