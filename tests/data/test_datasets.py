from dataclasses import replace

import numpy as np
import pytest

from hazehawk import InputError
from hazehawk_data.readers import open_dataset
from hazehawk_data.render import rendered_dataset
from support import cli, refused, write_visdrone

CLEAN = "10,20,30,40,1,4,0,0\n0,0,5,5,0,0,0,0\n1,1,2,2,1,11,0,0\n"


@pytest.fixture(scope="module")
def rendered():
    return rendered_dataset(8, size_wh=(320, 180))


def read_labels(tmp_path, rendered, text):
    folder = write_visdrone(tmp_path, rendered)
    (folder / "annotations" / f"{rendered.samples[0].name}.txt").write_bytes(text.encode())
    return open_dataset(folder).samples[0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", ",\r\n\r\n"),
        CLEAN.replace(",", ".0, "),
        CLEAN + "5,5,0,9,1,4,0,0",
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
    ],
    ids=[
        "clean",
        "byte-order mark",
        "trailing commas",
        "decimals",
        "no area",
        "semicolons",
        "tabs",
    ],
)
def test_labels_as_people_save_them_read_alike(tmp_path, rendered, text):
    sample = read_labels(tmp_path, rendered, text)
    assert sample.boxes_xyxy.tolist() == [[10, 20, 40, 60], [0, 0, 5, 5], [1, 1, 3, 3]]
    assert sample.class_ids.tolist() == [3, -1, -1]


@pytest.mark.parametrize(
    "line",
    [
        "0 0.5 0.5 0.1 0.1",
        "1,2,3,4,1,12,0,0",
        "1,2,nan,4,1,4,0,0",
        "1,5,2,5,3,4,1,4,0,0",
        "1,5;2,5;3;4;1;4",
    ],
)
def test_a_bad_label_names_its_file_and_line(tmp_path, rendered, line):
    with pytest.raises(InputError, match=r"town0_0\.txt, line 4"):
        read_labels(tmp_path, rendered, CLEAN + line)


def test_whole_flights_are_set_aside(rendered):
    rest, aside = rendered_dataset(16, size_wh=(32, 32)).split(1.0)
    assert not rest.samples and len(aside.samples) == 16
    assert not rendered.split(0.4)[1].samples  # no flight of four is small enough


@pytest.mark.parametrize(("mib", "count"), [(1, 1), (0.03, 2)])
def test_shards_keep_every_image_and_label_within_their_limit(tmp_path, rendered, mib, count):
    source = write_visdrone(tmp_path / "set", rendered)
    cli("pack", source, "--out", tmp_path / "shards", "--max-mib", mib, "--shards", count)
    sizes = [path.stat().st_size for path in (tmp_path / "shards").iterdir()]
    assert len(sizes) == count and max(sizes) <= mib * 2**20
    for packed, sample in zip(
        open_dataset(tmp_path / "shards").samples, open_dataset(source).samples, strict=True
    ):
        assert packed.boxes_xyxy == pytest.approx(sample.boxes_xyxy, abs=0.01)
        assert np.abs(packed.read().bgr() - sample.read().bgr().astype(int)).mean() < (
            6 if mib < 1 else 1e-9
        )


def test_a_limit_that_cannot_be_met_is_refused(tmp_path, rendered):
    source = write_visdrone(tmp_path / "set", rendered)
    assert "do not fit" in refused("pack", source, "--out", tmp_path / "shards", "--max-mib", 0.01)


def test_about_a_fifth_is_held_out_however_few_the_images(rendered):
    for count in range(2, 40):
        samples = tuple(replace(rendered.samples[0], name=str(n)) for n in range(count))
        train, val = replace(rendered, samples=samples).hold_out()
        assert len(train.samples) + len(val.samples) == count
        assert val.samples and abs(len(val.samples) - count / 5) < (1 if count < 15 else 3)
