import json
import shutil
import sys
from collections import Counter
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from phantoms import AFFINE, LESION, QUICK, brain, lesion, read_rows, save, write_cohort, write_rows
from scipy import ndimage
from sklearn.metrics import silhouette_score

from uad_lightning import UserError, analyse, evaluate, train
from uad_lightning.cli import main
from uad_lightning.core.geometry import Grid, Region
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.experiments.analyse.latents import project
from uad_lightning.experiments.analyse.lesions import Annotated, Histograms, correlations, lesion_rows, read_labels
from uad_lightning.runs.folder import Run
from uad_lightning.runs.weights import Weights

SITE = "<b>$x^$</b>"
SECOND = np.s_[15:17, 10:13, 1:2]


@pytest.fixture(scope="module")
def scored(trained, tmp_path_factory):
    """An evaluation of four controls, a patient with no mask, and two with masks, of whom the last has two labels."""
    folder = tmp_path_factory.mktemp("analysed")
    rows = read_rows(write_cohort(folder, splits=["test"] * 5, first_seed=100))
    both = lesion()
    both[SECOND] = 2
    rows[4]["group"] = "patient"
    rows[6] |= {"lesion": save(folder / "both.nii.gz", both), "site": SITE}
    table = write_rows(folder / "subjects.tsv", rows)
    return evaluate(trained, table, folder / "scored", overrides={"data.ignore_labels": [2]}).folder


@pytest.fixture(scope="module")
def analysed(trained, scored):
    """The first two latents stand in for UMAP, which takes half a minute to compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uad_lightning.experiments.analyse.latents.project", lambda latents, seed: latents[:, :2] * seed)
        return analyse(trained, scored.parent / "out", scored).parent


def normalised(path):
    image = nib.load(path).get_fdata()
    return 0.5 * image / np.median(image[brain()])


def test_each_lesion_has_its_size_place_intensity_and_standardised_score(analysed, scored):
    rows = [row for row in read_rows(analysed / "lesions.tsv") if row["participant_id"] == "secret106"]
    assert [(row["label"], row["detector"]) for row in rows] == [(n, d) for n in "12" for d in ("default", "blind")]
    image = normalised(scored.parent / "secret106_T1w.nii.gz")
    for row in rows:
        where, voxels, centre = {"1": (LESION, 50, [7, 21, 2.5]), "2": (SECOND, 6, [15.5, 11, 1])}[row["label"]]
        scores = nib.load(scored / "maps" / row["detector"] / "secret106_anomaly.nii.gz").get_fdata()
        score = (scores[where].mean() - scores[brain()].mean()) / scores[brain()].std()
        expected = [voxels * 15, *nib.affines.apply_affine(AFFINE, centre), image[where].mean(), score]
        columns = ("volume_mm3", "x_mm", "y_mm", "z_mm", "intensity_T1w", "score")
        assert [float(row[name]) for name in columns] == pytest.approx(expected, rel=1e-5)


def test_lesions_are_listed_as_found_or_missed_by_the_reported_clusters(scored, tmp_path):
    rate = {"data.ignore_labels": [2], "evaluation.false_alarm_rate": 0.5}
    table = write_cohort(tmp_path, splits=["train"] * 9 + ["val"] + ["calibration"] * 2)
    run = train("zscore", tmp_path / "run", table, {"tracker.mode": "disabled"})
    judged = evaluate(run, scored.parent / "subjects.tsv", overrides=rate).folder
    page = analyse(run, tmp_path / "out")
    rows = [row for row in read_rows(page.with_name("lesions.tsv")) if row["participant_id"] == "secret106"]
    assert [row["found"] for row in rows] == ["true", "false", "false", "false"]
    mask = nib.load(judged / "masks/default/secret106_clusters.nii.gz").get_fdata()
    assert float(rows[0]["covered"]) == pytest.approx((mask[LESION] > 0).mean())
    assert "found 2 of 3 lesions" in page.read_text()
    assert page.read_text().count(">missed<") == 1


def test_histograms_count_each_known_voxel_once(analysed, scored):
    rows, totals = read_rows(analysed / "histograms.tsv"), Counter()
    for row in rows:
        totals[row["tissue"]] += int(row["voxels"])
    size = brain().sum()
    assert totals == {"control": 4 * size, "patient, outside lesions": 2 * size - 106, "label 1": 100, "label 2": 6}
    values = normalised(scored.parent / "secret106_T1w.nii.gz")[LESION]
    for row in (row for row in rows if (row["site"], row["tissue"]) == (SITE, "label 1")):
        assert int(row["voxels"]) == np.count_nonzero((values >= float(row["low"])) & (values < float(row["high"])))


def test_the_three_samples_hold_the_latents_of_the_voxels_that_they_name(analysed, trained, scored):
    rows = read_rows(analysed / "latents.tsv")
    subject, label, location = ([row for row in rows if row["plot"] == p] for p in ("subject", "label", "location"))
    assert list(Counter(row["participant_id"] for row in subject).values()) == [250] * 6
    assert {row["tissue"] for row in subject} == {"control", "patient, outside lesions"}
    assert {row["participant_id"] for row in label} == {"secret106"}
    assert Counter(row["tissue"] for row in label) == {"patient, outside lesions": 400, "label 1": 50, "label 2": 6}
    assert [row["tissue"] for row in location] == ["control"] * 4 + ["label 1"] * 2
    assert len({(row["x_mm"], row["y_mm"], row["z_mm"]) for row in location}) == 1

    run = Run.open(trained)
    model = Weights.load(run, run.best_checkpoint).model
    for row in (subject[0], subject[-1], label[0], label[-1], location[0], location[-1]):
        scan = run.reader.scan(ScanRecord("", {"T1w": scored.parent / f"{row['participant_id']}_T1w.nii.gz"}))
        index = nib.affines.apply_affine(np.linalg.inv(scan.grid.affine), [float(row[f"{a}_mm"]) for a in "xyz"])
        alone = model.encode(
            run.leveller.level(scan.image), Region(tuple(np.rint(index).astype(int)), np.ones((1, 1, 1), bool))
        )
        assert [float(row["umap1_x"]), float(row["umap2_y"]) / 2] == pytest.approx(alone[0, :2].tolist(), abs=1e-4)


def test_the_page_holds_every_figure_and_keeps_text_as_text(analysed):
    page, figures = (analysed / "report.html").read_text(), {path.stem for path in analysed.glob("figures/*")}
    assert figures == {"size", "intensity-T1w", "histogram-T1w", "umap-subject", "umap-label", "umap-location"}
    assert page.count('src="data:image/png') == page.count("src=") == 6
    assert SITE not in page
    assert "&lt;b&gt;$x^$" in page
    assert "left out: 1 of the scans" in page
    assert "not marked as found or missed" in page


def test_a_model_with_no_latents_gets_the_rest_and_a_note(table, tmp_path, capsys):
    run = train("zscore", tmp_path / "run", table, {"tracker.mode": QUICK["tracker.mode"]})
    assert main(["analyse", str(run), "--out", str(tmp_path / "out")]) == 2
    assert "uad evaluate" in capsys.readouterr().err
    evaluate(run)
    assert main(["analyse", str(run), "--out", str(tmp_path / "out")]) == 0
    assert "no latent for each voxel" in (tmp_path / "out/report.html").read_text()
    assert {path.stem for path in tmp_path.glob("out/*.tsv")} == {"lesions", "correlations", "histograms"}


def test_what_would_mislead_or_overwrite_is_refused(trained, scored, tmp_path, monkeypatch):
    def refused(message, out=tmp_path / "out", **options):
        with pytest.raises(UserError, match=message):
            analyse(trained, out, copy, **options)

    copy = shutil.copytree(scored, scored.with_name("copy"))
    refused("already holds report.html", out=copy)
    refused("Did you mean secret106", patient="secret16")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "umap", None)
        refused("--no-umap")
    save(copy / "maps/blind/secret105_anomaly.nii.gz", np.zeros((5, 5, 5), np.float32))
    refused("not the map that was written for secret105", out=tmp_path / "begun", umap=False)
    (copy / "maps/blind/secret105_anomaly.nii.gz").unlink()
    refused("maps are missing: .*secret105_anomaly.nii.gz")
    first, second, *rest = read_rows(copy / "scans.tsv")
    write_rows(copy / "scans.tsv", [first | {"T1w": second["T1w"]}, second | {"T1w": first["T1w"]}, *rest])
    refused("secret100 has changed")
    (copy / "results.json").write_text(json.dumps(json.loads((copy / "results.json").read_text()) | {"weights": "0"}))
    refused("other weights")
    assert not (tmp_path / "out").exists()


def test_a_mask_of_255_is_label_1(tmp_path):
    record, grid = ScanRecord("", {}), Grid((6, 32, 26), AFFINE[:, [2, 1, 0, 3]] @ np.diag([1, 1, -1, 1]))
    grid.affine[0, 3] = -26
    for value in (1, 255):
        path = tmp_path / save(tmp_path / f"{value}.nii.gz", lesion() * np.uint8(value))
        labels = read_labels(replace(record, lesion=path), np.ones(grid.shape, bool), grid)
        np.testing.assert_array_equal(labels, lesion()[::-1].T)


@given(arrays(np.int32, (3, 4, 5), elements=st.integers(0, 2)), st.floats(0.01, 100), st.floats(-100, 100))
def test_lesions_and_bins_share_out_the_voxels_and_the_maps_units_do_not_matter(labels, unit, offset):
    rng, grid = np.random.default_rng(0), Grid(labels.shape, np.eye(4))
    image, scores = rng.normal(size=(1, *labels.shape)), rng.normal(size=labels.shape)
    one = Annotated(ScanRecord("a", {}), Scan("a", image, np.ones(labels.shape, bool), grid, grid), labels)
    rows = list(lesion_rows(one, ["c"], {"plain": scores, "scaled": scores * unit + offset, "flat": scores * 0 + unit}))
    plain, scaled, flat = ([row["score"] for row in rows[start::3]] for start in range(3))
    assert scaled == pytest.approx(plain, abs=1e-8)
    assert np.isnan(flat).all()
    assert len(plain) == sum(ndimage.label(labels == label, np.ones((3, 3, 3)))[1] for label in (1, 2))
    assert sum(row["voxels"] for row in rows[::3]) == np.count_nonzero(labels)
    histograms = Histograms({"c": 0.3})
    histograms.add(one)
    assert sum(row["voxels"] for row in histograms.rows()) == labels.size


def test_correlations_are_of_ranks():
    about = {"detector": "d", "label": 1, "site": None, "intensity_c": 1.0}
    (row,) = correlations(
        [about | {"volume_mm3": v, "score": s} for v, s in [(1, 0), (2, 9), (30, 1), (40, 99)]], ["c"]
    )
    assert (row["lesions"], row["median_score"]) == (4, 5)
    assert row["rho_volume_mm3"] == pytest.approx(1 - 6 * 2 / (4 * 15))
    assert np.isnan(row["rho_intensity_c"])


@pytest.mark.slow
def test_umap_keeps_two_groups_apart_and_repeats_itself():
    for count in (5, 14, 60):
        groups = np.arange(count) % 2
        latents = (np.random.default_rng(0).normal(size=(count, 16)) + 8 * groups[:, None]).astype(np.float32)
        places = project(latents, 1)
        assert places.shape == (count, 2)
        assert np.isfinite(places).all()
        assert count == 5 or silhouette_score(places, groups) > 0.5
    np.testing.assert_array_equal(places, project(latents, 1))
