import base64
import io
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hospital import write_dicom
from PIL import Image
from scipy import ndimage

from uad_lightning.cohort.scans import ScanReader
from uad_lightning.core.findings import Basis, Cluster, Finding, Place, ScanResult, Verdict
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.reports.patient import write_patient_page

SHAPE = (51, 61, 33)
LPI = np.array([[-2, 0, 0, 50], [0, -2, 0, 60], [0, 0, -3, 48], [0, 0, 0, 1]])
BRAIN_RADII = (44, 56, 42)
RIGHT_FRONT_TOP = (18, 22, 15)
LEFT_BACK_BOTTOM = (-12, -30, -9)
FLAGGED = Verdict(0.05, 39, 3.0, 0.025, True, scan_score=3.5)
BASIS = Basis(84, 3.5, outline_level=1.8)
PLANES = ("axial", "coronal", "sagittal")


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """A ball of 9 mm radius, bright and anomalous, in a file whose three axes all run against the world's."""
    world = nib.affines.apply_affine(LPI, np.moveaxis(np.indices(SHAPE), 0, -1))
    brain = np.linalg.norm(world / BRAIN_RADII, axis=-1) <= 1
    ball = np.linalg.norm(world - RIGHT_FRONT_TOP, axis=-1) <= 9
    path = tmp_path_factory.mktemp("phantom") / "t1.nii"
    nib.save(nib.Nifti1Image((brain * (100 + world[..., 1] / 4 + 150 * ball)).astype(np.float32), LPI), path)
    record = ScanRecord("sub-01", {"T1w": path})
    scan = ScanReader().scan(record)

    labels = (scan.image[0] > 0.9).astype(np.int32)
    clusters = []
    for rank, place in enumerate((RIGHT_FRONT_TOP, LEFT_BACK_BOTTOM), 1):
        peak = tuple(nib.affines.apply_affine(np.linalg.inv(scan.grid.affine), place).round().astype(int))
        labels[peak] = rank
        clusters.append(Cluster(rank, 0.012 * np.sum(labels == rank), 3.5, 3.5, peak, place, f"Region {rank}"))
    finding = Finding(np.where(labels, 3.5, 0.5).astype(np.float32), labels, clusters, FLAGGED, (1.0, 4.0), basis=BASIS)
    return ScanResult(record, scan, {"default": finding})


@pytest.fixture
def show(page, tmp_path):
    def show(result, model="JeanZAD", link="index.html", **finding):
        if finding:
            result = replace(result, findings={"default": replace(result.findings["default"], **finding)})
        path = tmp_path / "report.html"
        write_patient_page(path, result, model, link)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("#viewer[aria-busy=false]")
        assert requests == [path.as_uri()]

    return show


def choose(page, **controls):
    """Set controls by name, with the event that a user's choice sends."""
    page.evaluate(
        """(values) => Object.entries(values).forEach(([name, value]) => {
            const control = document.getElementsByName(name)[0];
            control[control.type === "checkbox" ? "checked" : "value"] = value;
            control.dispatchEvent(new Event("input", { bubbles: true }));
        })""",
        controls,
    )


def pixels(page, plane):
    uri = page.evaluate("(id) => document.querySelector(`#${id} canvas`).toDataURL()", plane)
    return np.array(Image.open(io.BytesIO(base64.b64decode(uri.split(",")[1]))).convert("RGB"), dtype=int)


def heat(rgb):
    return (rgb[..., 0] > rgb[..., 2] + 10) & (rgb[..., 0] > rgb[..., 1])


def marks_towards(page, plane, chosen):
    """The letters that lie nearer to the chosen pixels than to the centre of the canvas, as laid out on the screen."""
    marks = page.evaluate(
        """(id) => [...document.querySelectorAll(`#${id} .mark`)].map((mark) => {
            const [own, all] = [mark, document.querySelector(`#${id} canvas`)].map((e) => e.getBoundingClientRect());
            const place = [own.y + own.height / 2 - all.y, own.x + own.width / 2 - all.x];
            return [mark.textContent, ...place.map((pixels) => pixels / all.width)];
        })""",
        plane,
    )
    centre = np.array(chosen.shape) / 2
    direction = np.argwhere(chosen).mean(axis=0) - centre
    return {letter for letter, *place in marks if np.subtract(place, 0.5) @ direction > 0.05 * centre[0]}


def position(page):
    return tuple(float(part.split()[1]) for part in page.inner_text("#position").split(","))


def test_the_lesion_and_its_overlay_lie_towards_their_marks_in_both_conventions(page, show, result):
    show(result)
    choose(page, crosshair=False, outlines=False)
    for convention, right_is_left in ((None, True), ("neurological", False)):
        if convention:
            page.select_option("[name=convention]", convention)
        for plane, letters in zip(PLANES, ("RA", "RS", "AS"), strict=True):
            choose(page, overlay="off")
            bright = pixels(page, plane).min(axis=-1) > 170
            choose(page, overlay="map")
            coloured = heat(pixels(page, plane))
            assert marks_towards(page, plane, bright) == marks_towards(page, plane, coloured) == set(letters)
            assert (bright & coloured).sum() > 0.85 * (bright | coloured).sum()
            row, column = np.argwhere(bright).mean(axis=0) / len(bright)
            assert row < 0.5
            assert (column < 0.5) == (right_is_left or plane == "sagittal")

        choose(page, overlay="clusters")
        y, x = np.argwhere(heat(pixels(page, "axial"))).mean(axis=0)
        page.click("#axial canvas", position={"x": 150, "y": 150})
        assert position(page) != RIGHT_FRONT_TOP
        page.click("#axial canvas", position={"x": x, "y": y})
        assert position(page) == RIGHT_FRONT_TOP


def test_planes_have_true_proportions_and_one_scale(page, show, result):
    show(result)
    choose(page, crosshair=False, outlines=False)
    page.get_by_label("Enlarge the axial plane").click()
    sides = [np.ptp(np.argwhere(heat(pixels(page, plane))), axis=0) for plane in PLANES]
    voxels = [np.ptp(axis) + 1 for axis in np.nonzero(result.findings["default"].labels == 1)]
    z, y, x = voxels * result.scan.grid.voxel_size
    per_mm = np.divide(sides, [(y, x), (z, x), (z, y)])
    assert per_mm.max() < 1.1 * per_mm.min()


def test_rows_jump_and_planes_scroll(page, show, result):
    show(result)
    assert position(page) == RIGHT_FRONT_TOP
    assert page.inner_text("#score") == "This voxel scores 3.5, in cluster 1"
    page.get_by_role("cell", name="Region 2").click()
    assert position(page) == LEFT_BACK_BOTTOM
    cells = page.locator("tr[aria-current] td").all_text_contents()
    assert cells == ["2", "0.012", "Region 2", "3.5", "-12.0, -30.0, -9.0"]
    assert marks_towards(page, "axial", heat(pixels(page, "axial"))) == {"L", "P"}
    page.keyboard.press("ArrowUp")
    assert position(page) == RIGHT_FRONT_TOP

    before = pixels(page, "axial")
    page.hover("#axial canvas")
    page.mouse.wheel(0, -100)
    page.wait_for_selector("#position:has-text('z 18.0')")
    assert (pixels(page, "axial") != before).any()
    page.press("#coronal canvas", "ArrowDown")
    page.press("#sagittal input", "ArrowRight")
    assert position(page) == (20, 20, 18)
    page.press("#axial input", "Home")
    page.press("#axial canvas", "PageDown")
    assert position(page) == (20, 20, -42)
    assert page.inner_text("#score") == "No score here"
    page.get_by_label("Show cluster 2").press("Enter")
    assert position(page) == LEFT_BACK_BOTTOM


def test_a_healthy_map_has_no_colour_and_is_not_called_healthy(page, show, result):
    scores = np.random.default_rng(0).uniform(0, 1.2, result.scan.mask.shape).clip(max=1).astype(np.float32)
    show(
        result,
        scores=scores,
        labels=np.zeros(scores.shape, int),
        clusters=[],
        verdict=Verdict(0.05, 39, 3.0, 0.6, False),
    )
    choose(page, opacity=1)
    assert not any(np.ptp(pixels(page, plane), axis=-1).any() for plane in PLANES)
    verdict = page.inner_text("#verdict")
    for words in ("Not flagged at a false-alarm rate of 5% per scan", "p = 0.6", "39 calibration", "not mean healthy"):
        assert words in verdict
    assert "not a medical device" in page.inner_text("header")


def test_colours_follow_the_scale_and_the_controls_but_not_the_scans_range(page, show, result):
    finding = result.findings["default"]
    show(replace(result, lesion=finding.labels == 1))
    outlined = pixels(page, "axial")
    assert (outlined[..., 2] > outlined[..., 0] + 100).any()
    choose(page, lesion=False)
    plain = pixels(page, "axial")
    assert (plain[..., 1] > plain[..., 0] + 50).any()
    assert heat(plain).any()
    assert page.inner_text("#threshold") == "Threshold 3"
    for name, value in (("opacity", 0), ("lowest", 150), ("overlay", "off")):
        choose(page, **{name: value})
        assert not heat(pixels(page, "axial")).any()
        page.click("#restore")
    assert (pixels(page, "axial") == outlined).all()
    page.keyboard.press("h")
    assert not np.ptp(pixels(page, "axial"), axis=-1).any()
    page.keyboard.press("h")
    choose(page, brightness=0.2, lesion=False)
    assert pixels(page, "axial").mean() > plain.mean() + 5

    extreme = np.where(finding.labels == 2, 1e6, finding.scores)
    extreme[0], extreme[:, 25] = -1e6, np.nan
    show(replace(result, scan=replace(result.scan, image=result.scan.image * 4096 - 8192)), scores=extreme)
    assert np.abs(pixels(page, "axial") - plain).max() <= 2


def test_without_a_threshold_there_is_no_verdict_and_a_tilt_is_stated(page, show, result):
    turn = nib.affines.from_matvec(nib.eulerangles.euler2mat(z=np.radians(10)))
    grid = Grid(result.scan.grid.shape, turn @ result.scan.grid.affine)
    tilted = replace(result, scan=replace(result.scan, grid=grid), notes=("Registered first.",))
    show(tilted, verdict=Verdict(0.05, 0, None, None, None, "Add 19 controls."))
    verdict = page.inner_text("#verdict")
    for words in ("No verdict", "no p-value", "Add 19 controls.", "a healthy scan has them too", "Registered first."):
        assert words in verdict
    assert page.is_hidden("#threshold")
    assert "10°" in page.inner_text("footer")
    assert position(page) == pytest.approx(nib.affines.apply_affine(turn, RIGHT_FRONT_TOP), abs=0.05)


def test_detectors_and_channels_can_be_chosen(page, show, result):
    finding, scan = result.findings["default"], result.scan
    finding_of_blind = replace(finding, basis=replace(BASIS, outline_level=0.7))
    many = [replace(finding.clusters[1], rank=rank) for rank in range(1, 301)]
    blind = replace(finding_of_blind, scores=0 * finding.scores, labels=300 * (finding.labels == 2), clusters=many)
    show(
        ScanResult(
            replace(result.record, channels={"T1w": Path("a"), "FLAIR": Path("b")}),
            replace(scan, image=np.concatenate([scan.image, -scan.image])),
            {"default": finding, "blind": blind},
        )
    )
    before = pixels(page, "axial")
    page.select_option("[name=channel]", label="FLAIR")
    assert pixels(page, "axial").mean() > before.mean() + 20
    page.select_option("[name=detector]", index=1)
    assert not heat(pixels(page, "axial")).any()
    assert "never looks at the scan" in page.inner_text(".finding:visible")
    assert "score above 0.7" in page.inner_text(".about-outline:visible")
    page.click(".finding:visible tbody tr:last-child")
    assert "in cluster 300" in page.inner_text("#score")

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.emulate_media(media="print")
    assert page.is_hidden("#controls")
    assert page.eval_on_selector(".finding:visible .scroll", "(table) => table.scrollHeight === table.clientHeight")


def heat_box(page, plane):
    """The coloured pixels' centre as (x, y), and their width."""
    chosen = np.argwhere(heat(pixels(page, plane)))[:, ::-1]
    return chosen.mean(axis=0), np.ptp(chosen[:, 0]) + 1


def test_zoom_keeps_its_anchor_and_panning_follows_the_pointer(page, show, result):
    show(result)
    choose(page, crosshair=False, outlines=False)
    whole, (centre, width) = pixels(page, "axial"), heat_box(page, "axial")
    choose(page, zoom=1)
    assert heat_box(page, "axial")[0] == pytest.approx(centre, abs=2)
    assert heat_box(page, "axial")[1] == pytest.approx(2 * width, abs=3)

    box = page.locator("#axial canvas").bounding_box()
    pointer = np.array([box["x"], box["y"]]) + 300
    for button, modifier in (("left", "Shift"), ("right", "Alt")):
        before = heat_box(page, "axial")[0]
        page.keyboard.down(modifier)
        page.mouse.move(*pointer)
        page.mouse.down(button=button)
        page.mouse.move(*(pointer + np.array([30, 20])), steps=3)
        page.mouse.up(button=button)
        page.keyboard.up(modifier)
        assert heat_box(page, "axial")[0] - before == pytest.approx((30, 20), abs=1.5)
    assert position(page) == RIGHT_FRONT_TOP

    before = heat_box(page, "axial")[0]
    page.mouse.move(*pointer)
    page.keyboard.down("Control")
    page.mouse.wheel(0, 100)
    page.keyboard.up("Control")
    page.wait_for_selector("#zoom-factor:has-text('1.7×')")
    x, y = heat_box(page, "axial")[0]
    assert (x, y) == pytest.approx(300 + (before - 300) / 2**0.25, abs=2)
    page.click("#axial canvas", position={"x": x + 100, "y": y + 100})
    page.click("#axial canvas", position={"x": x, "y": y})
    assert position(page) == RIGHT_FRONT_TOP

    for _ in range(12):
        page.press("#axial canvas", "+")
    assert page.inner_text("#zoom-factor") == "8×"
    page.get_by_role("cell", name="Region 2").click()
    assert heat_box(page, "axial")[0] == pytest.approx([len(whole) / 2] * 2, abs=2)
    page.get_by_role("cell", name="Region 1").click()
    page.click("#restore")
    choose(page, crosshair=False, outlines=False)
    assert (pixels(page, "axial") == whole).all()


def test_any_plane_can_be_the_large_one_and_all_fit_a_small_laptop(page, show, result):
    page.set_viewport_size({"width": 1366, "height": 768})
    show(result)
    for large in ("axial", "sagittal", "coronal"):
        if large != "axial":
            page.get_by_label(f"Enlarge the {large} plane").click()
        widths = {plane: len(pixels(page, plane)) for plane in PLANES}
        assert widths.pop(large) > 560 > 2 * max(widths.values()) - 10
    for part in ("#viewer", "#verdict", ".finding table"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] < 768


def test_slices_are_numbered_as_in_the_file(page, show, result):
    show(result)
    x, y, z = nib.affines.apply_affine(np.linalg.inv(LPI), RIGHT_FRONT_TOP).round().astype(int) + 1
    assert page.locator("#viewer output").all_inner_texts() == [f"{z}/33", f"{y}/61", f"{x}/51"]
    show(replace(result, scan=replace(result.scan, file_grid=result.scan.grid)))
    assert page.locator("#viewer output").all_inner_texts() == [f"{34 - z}/33", f"{62 - y}/61", f"{52 - x}/51"]


def words_in(page, selector):
    return " ".join(page.inner_text(selector).split())


def test_the_score_the_threshold_the_volume_and_the_outline_are_explained(page, show, result):
    show(result)
    volume = 0.012 * np.count_nonzero(result.findings["default"].labels)
    assert words_in(page, ".figures") == f"Scan score 3.5 Threshold 3 Total volume {volume:.2f} mL"
    assert "score above 1.8. That is below the threshold" in words_in(page, ".about-outline")
    assert words_in(page, "#cluster-key") == "Cluster, above 1.8"
    assert "throughout 0.084 mL" in words_in(page, ".about-score")
    assert "extent" not in words_in(page, ".about-score")

    show(result, verdict=replace(FLAGGED, scan_score=3.0004), basis=Basis(84, 2.5, True, 3.0, merge_mm=2, missing=1))
    assert words_in(page, ".figures").startswith("Scan score 3.0004 Threshold 3 ")
    assert "extent set it: the strongest focus alone scores 2.5." in words_in(page, ".about-score")
    for words in ("cluster 1 follows the missing tissue. That of the others encloses", "above 3, widened by 2 mm. It"):
        assert words in words_in(page, ".about-outline")


def test_a_scan_that_is_not_flagged_opens_on_its_map_and_its_strongest_place(page, show, result):
    finding = result.findings["default"]
    show(
        result,
        scores=finding.scores - 1,
        labels=0 * finding.labels,
        clusters=[],
        verdict=Verdict(0.05, 39, 3.0, 0.2, False, scan_score=2.5),
        basis=Basis(84, 2.5, True),
        strongest=Place(RIGHT_FRONT_TOP, "Region 1"),
    )
    assert position(page) == RIGHT_FRONT_TOP
    assert marks_towards(page, "axial", heat(pixels(page, "axial"))) == {"R", "A"}
    assert words_in(page, ".figures") == "Scan score 2.5 Threshold 3"
    assert words_in(page, "#score") == "This voxel scores ≈ 2.5"
    for words in ("Strongest place below the threshold", "Region 1", "not a finding", "the strongest focus set it"):
        assert words in words_in(page, ".side")
    assert not re.search("small|faint", page.inner_text("body"))


def test_a_page_sent_alone_says_where_it_came_from_and_has_no_link(page, show, result, tmp_path, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "86400")
    show(result)
    for words in ("on 1970-01-02", "T1w from t1.nii", "JeanZAD", f"uad_lightning {version('uad_lightning')}"):
        assert words in words_in(page, "#provenance")
    assert result.record.channels["T1w"].parent.name not in page.content()
    assert page.get_by_role("link").count() == 0

    write_dicom(series := tmp_path / "DOE^JANE", np.ones((4, 4, 3)), np.eye(4))
    show(replace(result, record=replace(result.record, channels={"T1w": series})))
    assert "DOE" not in page.content()


def test_a_print_has_a_picture_of_each_main_cluster(page, show, result, printed):
    def printed_planes():
        """Each shows one yellow spot. The key and the colour bar are spots too, and are hidden."""
        page.add_style_tag(content=".legend { visibility: hidden; }")
        rgb = printed()
        return ndimage.label(rgb[..., 1] > rgb[..., 2] + 60)[1]

    clusters = result.findings["default"].clusters
    show(result)
    choose(page, crosshair=False, outlines=False)
    screen = pixels(page, "axial")
    assert printed_planes() == 6
    assert (pixels(page, "axial") == screen).all()
    page.press("#axial canvas", "+")
    assert printed_planes() == 9

    page.emulate_media(media="print")
    assert page.locator(".plate h3").all_inner_texts()[1] == "Cluster 2: 0.012 mL, Region 2"
    for index, letters in enumerate(("RA", "LP")):
        page.locator(".plate [data-plane=axial]").nth(index).evaluate("(figure, id) => figure.id = id", letters)
        assert marks_towards(page, letters, heat(pixels(page, letters))) == set(letters)
    page.emulate_media(media="screen")
    show(result, clusters=[replace(clusters[1], rank=rank) for rank in range(1, 30)])
    assert page.locator(".plate").count() == 6


def test_a_dark_rim_does_not_wash_out_the_tissue(page, show, result):
    scan = result.scan
    image = scan.image.clip(max=scan.image[scan.image < 0.9].max())
    greys = []
    for rim in (1, 0.1):
        show(replace(result, scan=replace(scan, image=np.where(ndimage.binary_erosion(scan.mask), image, rim * image))))
        choose(page, bare=True)
        column = pixels(page, "axial")[..., 0].T[len(pixels(page, "axial")) // 2]
        greys.append(column[len(column) // 3] - column[2 * len(column) // 3])
    assert greys[1] == pytest.approx(greys[0], abs=5)
    assert greys[0] > 80


def test_names_stay_text(page, show, result):
    text = """</script></title><!--<img src=x onerror="alert(1)">'&amp;{{ 1 + 1 }} é"""
    finding = result.findings["default"]
    clusters = [replace(cluster, region=text) for cluster in finding.clusters]
    finding = replace(finding, clusters=clusters, verdict=replace(FLAGGED, note=text))
    record = ScanRecord(text, {text: Path(text.replace("/", ""))}, site=text, sex=text)
    show(ScanResult(record, result.scan, {text: finding}, notes=(text,)), model=text, link=text)
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2
    assert page.inner_text("h1") == page.inner_text("#notes") == page.get_attribute("a", "href") == text
    assert page.inner_text(".facts").count(text) == page.inner_text("#provenance").count(text) == 3
    assert page.inner_text(".finding").count(text) == 2
    assert text in page.title()
