from pathlib import Path

import manual
import nibabel as nib
import numpy as np
import pytest
from phantoms import read_rows, write_rows
from scipy.spatial.transform import Rotation

from uad_lightning import UserError, predict
from uad_lightning.simulation import CohortSimulator


def save_raw(path, image, simulator, seed):
    """As it might lie in a scanner: tilted, off centre, and in the working axis order, which no template has."""
    rng, pose = np.random.default_rng(seed), np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(rng.normal(0, 0.1, 3)).as_matrix(), rng.normal(0, 15, 3)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(image, pose @ simulator.grid.affine), path)


def test_the_pages_commands_lead_to_a_map_in_the_patients_own_space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulator, people = CohortSimulator(["t1"], voxel_size=5), []
    for index in range(12):
        name, subject = f"sub-{index:02d}", simulator.subject(index, patient=False)
        save_raw(tmp_path / f"bids/{name}/anat/{name}_T1w.nii.gz", subject.images["T1w"], simulator, index)
        people.append({"participant_id": name, "group": "control", "age": subject.age, "sex": subject.sex})
    write_rows(tmp_path / "bids/participants.tsv", people)
    (tmp_path / "bids/dataset_description.json").write_text('{"Name": "test", "BIDSVersion": "1.9.0"}')
    image, lesion = simulator.subject(99, patient=False).images["T1w"].copy(), np.s_[19:23, 24:28, 22:26]
    image[lesion] *= 1.8
    save_raw(tmp_path / "new_patient_T1w.nii.gz", image, simulator, 99)

    manual.follow("your-cohort.md", {"preprocess": ["--voxel-size", "6"], "train": manual.budget(25)})
    assert list(Path("run/evaluation/maps/smooth").iterdir())

    given, found = nib.load("new_patient_T1w.nii.gz"), nib.load("results/maps/default/new_patient_T1w_anomaly.nii.gz")
    np.testing.assert_allclose(found.affine, given.affine, atol=1e-4)
    scores = found.get_fdata()
    assert np.median(scores[lesion]) > np.quantile(scores[simulator.brain_mask], 0.9)
    assert np.median(scores[lesion]) > np.median(scores[:, :, ::-1][lesion])
    centre = nib.affines.apply_affine(given.affine, [20.5, 25.5, 23.5])
    peaks = [
        [float(row[f"{axis}_mm"]) for axis in "xyz"]
        for row in read_rows(Path("results/clusters.tsv"))
        if row["detector"] == "default"
    ]
    assert np.linalg.norm(peaks - centre, axis=1).min() < 20

    nib.save(given.slicer[:24], "cut.nii.gz")
    predict("run", "cut.nii.gz", out="results", register=True)
    assert "at the top, lies beyond the field of view" in Path("results/reports/cut.html").read_text()

    nib.save(given.slicer[:20], "half.nii.gz")
    with pytest.raises(UserError, match="field of view is cut"):
        predict("run", "half.nii.gz", out="results", register=True)
