import json
import zlib

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from hazehawk import InputError
from hazehawk.tone import Tone
from hazehawk_bench.tone_limits import best_tone
from hazehawk_data.ablation import evenly
from hazehawk_data.classical import clahe, dark_channel_prior
from hazehawk_data.commands import evaluate
from hazehawk_data.degrade import degrade
from hazehawk_data.render import rendered_dataset
from hazehawk_data.scoring import psnr
from support import cli, write_visdrone

METHODS = ["none", "illumination", "dehaze", "both", "dark channel", "CLAHE"]
SCORES = ("precision", "recall", "ap50", "ap")


def run(*words):
    done = CliRunner().invoke(
        evaluate, list(map(str, words)), standalone_mode=False, catch_exceptions=False
    )
    return json.loads(done.stdout) if "--json" in words else done.stdout


def table(report):
    return {(row["condition"], row["method"]): row for row in report["rows"]}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def val(tmp_path_factory):
    root = tmp_path_factory.mktemp("flights")
    for file in (write_visdrone(root / "night", rendered_dataset(1, 6)) / "images").iterdir():
        cv2.imwrite(str(file), cv2.imread(str(file)) // 6)
    return write_visdrone(root / "val", rendered_dataset(2, 5))


@pytest.fixture(scope="module")
def whole(val):
    """The table, and the contact sheet, that the command gives with its defaults."""
    done = cli("eval", val, "--ablation", "--against", "flight", "--json", cwd=val.parent)
    return table(json.loads(done.stdout)), cv2.imread(str(val.parent / "hazehawk-ablation.jpg"))


def test_every_method_meets_every_condition_in_the_table_and_on_the_sheet(whole):
    rows, sheet = whole
    conditions = ["clear", "haze", "dark", "both", "smog", "night"]
    assert list(rows) == [(c, m) for c in conditions for m in [*METHODS, "other detector"]]
    assert all(row["ms"] > 0 and row["ap50"] >= row["ap"] > 0 for row in rows.values())
    assert rows["night", "none"]["images"] == 1 and rows["night", "both"]["psnr"] is None
    cells = [c for strip in np.split(sheet, 6) for c in np.split(strip, 7, axis=1)]
    assert min(cell[30:250].std() for cell in cells) > 2
    assert cells[7].mean() > cells[0].mean() > cells[14].mean()


def test_each_stage_repairs_its_own_weather_and_not_the_others(whole):
    def gain(condition, method):
        return whole[0][condition, method]["psnr"] - whole[0][condition, "none"]["psnr"]

    assert min(gain("haze", "dehaze"), gain("dark", "illumination")) > 5
    assert max(gain("haze", "illumination"), gain("dark", "dehaze")) < 1
    assert gain("haze", "other detector") == 0


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (("clear", "both"), []),
        (("both", "both"), ["--degrade", "both"]),
        (("smog", "none"), ["--degrade", "smog", "--enhance", "off"]),
        (("both", "dehaze"), ["--degrade", "both", "--illumination", "off"]),
    ],
)
def test_a_row_equals_the_plain_evaluation_with_those_options(whole, val, key, words):
    plain = run(val, "--json", *words)
    for name in (*SCORES, "enhanced_images", "psnr", "ssim"):
        assert whole[0][key][name] == pytest.approx(plain.get(name), abs=0.01), name


def test_a_stage_that_is_off_has_no_rows_and_a_subset_is_counted(val):
    words = "--dehaze off --degrade dark --images 1 --protocol visdrone --sheet s.png".split()
    lines = [line.split() for line in run(val, "--ablation", *words).splitlines() if "/1" in line]
    assert [line[1] for line in lines] == ["none", "illumination", "dark", "CLAHE"]
    assert [line[-2] for line in lines] == ["0/1", "1/1", "1/1", "1/1"]
    assert cv2.imread("s.png") is not None


def test_pairs_are_scored_one_by_one(tmp_path, image):
    for folder, pixels in (("low", image // 4), ("high", image)):
        (tmp_path / folder).mkdir()
        cv2.imwrite(str(tmp_path / folder / "a.png"), pixels)
    rows = table(run(tmp_path, "--ablation", "--json"))
    assert [method for _, method in rows] == METHODS
    before = rows["pairs", "none"]["per_pair"]["a.png"]["psnr"]
    assert before == pytest.approx(cv2.PSNR(image // 4, image), abs=1e-3)
    assert rows["pairs", "illumination"]["psnr"] > before + 5
    with pytest.raises(InputError, match="would overwrite the input"):
        run(tmp_path, "--ablation", "--sheet", "high/a.png")
    with pytest.raises(InputError, match="drop --against"):
        run(tmp_path, "--ablation", "--against", "flight")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--images 2", "--images is for --ablation"),
        ("--ablation --enhance off", "both are off"),
        ("--ablation --sheet notes.txt", "takes a .jpg or .png"),
        ("--ablation --night nowhere", "nowhere does not exist"),
        ("--ablation --only haze --night .", "would go unused"),
        ("--ablation --against nowhere", "nowhere"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(val, tmp_path, words, cause):
    with pytest.raises(InputError, match=cause):
        run(val, *words.split())
    assert not list(tmp_path.iterdir())


def test_a_subset_is_even_and_never_repeats():
    assert evenly(range(10), 5) == (1, 3, 5, 7, 9)
    assert evenly("abc", None) == evenly("abc", 9) == ("a", "b", "c")


def test_the_dark_channel_prior_inverts_haze_where_the_prior_holds():
    clear = np.random.default_rng(0).integers(0, 200, (120, 160, 3), np.uint8)
    clear[:30, :30] = 220  # the sky
    hazy = np.rint(0.5 * clear + 0.5 * 220).astype(np.uint8)
    assert psnr(dark_channel_prior(hazy)[70:, 90:], clear[70:, 90:]) > 27 > 2 * psnr(hazy, clear)


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 900, 3), (700, 3, 3)])
@pytest.mark.parametrize("level", [0, 255])
def test_baselines_and_smog_take_any_shape_and_level(shape, level):
    image = np.full(shape, level, np.uint8)
    assert np.array_equal(dark_channel_prior(image), image)
    assert clahe(image).shape == degrade(image, "smog").shape == shape


def test_smog_is_seeded_patchy_and_tinted():
    black = np.zeros((90, 160, 3), np.uint8)
    veils = np.array([degrade(black, "smog", seed) for seed in range(12)])
    assert np.array_equal(veils[0], degrade(black, "smog", 0))
    assert len({zlib.crc32(veil) for veil in veils}) == 12
    assert veils.std(axis=2).mean() > 8
    warmth = (veils[..., 2].astype(int) - veils[..., 0]).mean(axis=(1, 2))
    assert warmth.min() < -8 and warmth.max() > 8


def test_the_ceiling_finds_maps_that_exist(image):
    rng = np.random.default_rng(0)
    gain, offset = rng.uniform(0.4, 0.8, (2, 8, 12, 3)).astype(np.float32)
    wanted = Tone(gain, 50 * offset).apply(image)
    assert psnr(best_tone(image, wanted).apply(image), wanted) > 50
