from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from uad_lightning.core.findings import Finding, Place, ScanResult, Verdict
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.postprocess import describe_clusters
from uad_lightning.reports.patient import write_patient_page
from uad_lightning.reports.pictures import preview
from uad_lightning.scoring.forms import PictureForm

PIXEL = """([x, y]) => {
  const canvas = document.querySelector("#axial canvas");
  return [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data.slice(0, 3)];
}"""


def result(scale):
    """Red at the top left and blue elsewhere, with a peak in row 30 and column 45 of a picture of 40 by 60."""
    image, scores = np.zeros((3, 1, 40 * scale, 60 * scale), np.float32), np.zeros((1, 40 * scale, 60 * scale))
    image[2] = 1
    image[:, 0, : 20 * scale, : 30 * scale] = [[[1]], [[0]], [[0]]]
    scores[0, 30 * scale : 32 * scale, 45 * scale : 48 * scale] = 1
    scores[0, 30 * scale, 45 * scale] = 2
    image, scores, grid = image[..., ::-1, ::-1], scores[:, ::-1, ::-1], Grid.of_picture(40 * scale, 60 * scale, 3)
    labels = (scores > 0).astype(np.int32)
    finding = Finding(
        scores, labels, describe_clusters(labels, scores, grid), Verdict(0.05, 20, 0.5, 0.04, True), (0, 2)
    )
    scan = Scan("a", image, np.ones(grid.shape, bool), grid, grid)
    return ScanResult(ScanRecord("a", {"image": Path("a.png")}), scan, {"default": finding}, labels > 0)


@pytest.mark.parametrize("scale", [1, 20])
def test_a_picture_is_shown_upright_in_colour_with_its_clusters_in_pixels(scale, page, tmp_path):
    write_patient_page(tmp_path / "a.html", result(scale), "Model", "report.html")
    page.goto((tmp_path / "a.html").as_uri())
    page.wait_for_selector("#viewer[aria-busy=false]")
    assert page.locator(".plane").count() == 1
    assert not "".join(page.locator(".mark").all_inner_texts())
    assert page.evaluate(PIXEL, [0.2, 0.3]) == pytest.approx([255, 0, 0], abs=2)
    assert page.evaluate(PIXEL, [0.6, 0.3]) == pytest.approx([0, 0, 255], abs=2)
    assert page.locator("tbody td").all_inner_texts() == ["1", str(6 * scale**2), "2", f"{45 * scale}, {30 * scale}"]
    column, row = (int(word.strip(",")) for word in page.inner_text("#position").split()[1::2])
    assert (column, row) == pytest.approx((45 * scale, 30 * scale), abs=scale > 1)


def test_the_strongest_place_keeps_its_spot_at_the_size_of_the_file(tmp_path):
    Image.new("RGB", (180, 200)).save(tmp_path / "a.png")
    small = result(1)
    finding = replace(small.findings["default"], strongest=Place((-45, -30, 0)))
    scan = replace(small.scan, file_grid=Grid.of_picture_file(200, 180, 3))
    large = PictureForm().at_file_size(
        ScanResult(ScanRecord("a", {"image": tmp_path / "a.png"}), scan, {"default": finding})
    )
    assert large.findings["default"].strongest.xyz_mm == (-(45 * 3 + 1), -(30 * 5 + 2), 0)


def test_its_preview_is_upright():
    picture = preview(result(1))
    assert [picture.getpixel(place) for place in ((50, 80), (200, 80), (50, 180))] == [(255, 0, 0), *[(0, 0, 255)] * 2]
