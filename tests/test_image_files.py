"""Transparent, multi-frame and foreign image files are read rightly, or refused by name."""

import gzip

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from cbmlib import CbmlibError
from cbmlib.data import Images, from_table
from cbmlib.data.images import whole

pytestmark = pytest.mark.filterwarnings("ignore::cbmlib.errors.Note")
ROWS = 36


def pixels_of(image, path, **options):
    image.save(path, **options)
    return np.asarray(Images([path]).open(0))


def disc(radius):
    return np.hypot(*np.mgrid[-32:32, -32:32]) < radius


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("radius", [14, 32])
@pytest.mark.parametrize("shade", [12, 60, 200])
def test_a_scan_gets_no_bright_border(mode, radius, shade, tmp_path):
    scan = (shade + np.random.default_rng(0).integers(-10, 10, (64, 64))).astype(np.uint8)
    hidden_white = np.where(disc(radius), scan, 255).astype(np.uint8)
    image = Image.fromarray(np.dstack([hidden_white, np.uint8(255) * disc(radius)]))
    read = pixels_of(image.convert(mode), tmp_path / "scan.png")
    assert np.array_equal(read[..., 0], scan * disc(radius))


@pytest.mark.parametrize("ink", ["black", "#202020", "navy", "red", "yellow", "white"])
@pytest.mark.parametrize("shape", ["cross", "line", "ring", "blot"])
def test_a_drawing_is_never_hidden(ink, shape, tmp_path):
    image = Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    pen = ImageDraw.Draw(image)
    if shape == "cross":
        pen.line([4, 4, 60, 60, 60, 4, 4, 60], ink, 3)
    elif shape == "line":
        pen.line([4, 30, 60, 30], ink, 2)
    else:
        pen.ellipse([12, 12, 52, 52], ink if shape == "blot" else None, ink, 3)
    grey = pixels_of(image, tmp_path / "drawing.png").mean(2)
    is_ink = np.asarray(image)[..., 3] > 0
    assert abs(grey[is_ink].mean() - grey[~is_ink].mean()) > 120


def frames(count):
    return [Image.new("RGB", (8, 8), (40 * index,) * 3) for index in range(1, count + 1)]


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_a_file_of_several_frames_is_refused(suffix, tmp_path):
    first, *others = frames(3)
    with pytest.raises(CbmlibError, match="3 pages or frames"):
        pixels_of(first, tmp_path / f"stack.{suffix}", save_all=True, append_images=others)
    assert abs(pixels_of(first, tmp_path / f"one.{suffix}", save_all=True).mean() - 40) < 2


@pytest.mark.parametrize("suffix", ["mpo", "tif"])
def test_a_preview_is_no_second_frame(suffix, tmp_path):
    first, second = frames(2)
    preview = second.resize((4, 4))
    if suffix == "tif":
        preview.encoderinfo = {"tiffinfo": {254: 1}}  # marks a page of reduced resolution
    path = tmp_path / f"photo.{suffix}"
    assert pixels_of(first, path, save_all=True, append_images=[preview]).max() == 40


def test_an_older_model_gets_the_first_frame_on_white(tmp_path):
    first, second = frames(2)
    first.putalpha(Image.fromarray(np.uint8(255) * (np.arange(64).reshape(8, 8) > 0)))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    read = whole(Images([tmp_path / "a.tif"]), 8, first_frame_on_white=True)[0, ..., 0]
    assert read[0, 0] == 255 and read[1:].max() == 40


def table_of(cells):
    return pd.DataFrame(
        {"image": cells, "ripe": [0, 1] * (ROWS // 2), "use": [*"ab"] * (ROWS // 2)}
    )


@pytest.mark.parametrize(
    ("file", "cell", "content", "kind"),
    [
        ("{}.dcm", "{}.dcm", bytes(128) + b"DICM", "DICOM.*pydicom"),
        ("{}.dcm", "{}", bytes(128) + b"DICM", "DICOM.*pydicom"),
        ("IM{}", "IM{}", bytes(128) + b"DICM", "DICOM.*pydicom"),
        ("{}.nii.gz", "{}.nii.gz", gzip.compress(bytes(344) + b"n+1", mtime=0), "NIfTI.*nibabel"),
        ("{}.nrrd", "{}.nrrd", b"NRRD0004\n", "NRRD.*SimpleITK"),
        ("{}.png", "{}.png", b"half of a file", "corrupt"),
    ],
    ids=range(6),
)
def test_a_foreign_image_is_refused_by_its_name(file, cell, content, kind, tmp_path):
    for row in range(ROWS):
        (tmp_path / file.format(row)).write_bytes(content)
    rows = table_of([cell.format(row) for row in range(ROWS)])
    with pytest.raises(CbmlibError, match=kind):
        from_table(rows, "use", "ripe", image="image", image_root=tmp_path)


@pytest.mark.parametrize(
    "cell",
    [
        "/data/upload/7/{0:08x}-pear {0}.png",
        "/data/local-files/?d=orchard/photos/pear%20{0}.png",
        "https://example.org/photos/pear%20{0}.png?signature=abc",
    ],
)
def test_a_labelling_tools_addresses_lead_to_the_files(cell, tmp_path):
    (tmp_path / "photos").mkdir()
    files = [tmp_path / "photos" / f"pear {row}.png" for row in range(ROWS)]
    for row, file in enumerate(files):
        Image.new("L", (4, 4), 7 * row).save(file)
    rows = table_of([cell.format(row) for row in range(ROWS)])
    data = from_table(rows, "use", "ripe", image="image", image_root=tmp_path)
    assert data.inputs(rows, tmp_path).paths == files


def test_two_uploads_of_one_name_are_not_one_file(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "pear.png")
    rows = table_of([f"/data/upload/7/{row:08x}-pear.png" for row in range(ROWS)])
    with pytest.raises(CbmlibError, match="a file of its own"):
        from_table(rows, "use", "ripe", image="image", image_root=tmp_path)


def test_scattered_parts_of_a_dim_scan_are_no_drawing():
    shades = np.random.default_rng(0).integers(60, size=(96, 96))
    is_kept = np.kron(np.eye(6), np.ones((16, 16)))
    scan = np.dstack([shades, 255 * is_kept]).astype(np.uint8)
    assert np.array_equal(np.asarray(Images(scan[None]).open(0))[..., 0], shades * is_kept)
