import gzip
import json
import shutil

import dcm2niix
import nibabel as nib
import numpy as np
import pydicom
import pytest
from hospital import SECRETS, write_dicom, write_metaimage, write_nrrd
from hypothesis import given
from hypothesis import strategies as st
from phantoms import AFFINE, lesion, read_rows, save, scan, write_rows
from scipy.spatial.transform import Rotation

import uad_lightning
from uad_lightning.cohort.table import read_table, read_unsplit, write_table
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.frames import Timing, frame_weights
from uad_lightning.io.images import image_digest, read_volume
from uad_lightning.io.pseudonyms import source_name
from uad_lightning.scoring.evaluations import Evaluation
from uad_lightning.scoring.scored_scans import changes

PATIENT = scan(0, patient=True)
WRITERS = {
    "dicom": write_dicom,
    "ras.nrrd": write_nrrd,
    "lps.nrrd": lambda *given: write_nrrd(*given, space="left-posterior-superior"),
    "scan.mha": write_metaimage,
    "scan.mhd": write_metaimage,
}
LATE, EARLY = [(1800, 120), (1920, 480), (2400, 1200)], [(0, 60), (60, 1740), (1800, 1800)]
DYNAMIC = np.stack([PATIENT * level for level in (1, 2, 4)], axis=-1)


def turned(*degrees):
    return nib.affines.from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), [3, -7, 11]) @ AFFINE


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("affine", [AFFINE, turned(12, -8, 20), turned(5, 95, 0) @ np.diag([-1, 1, 1, 1])])
def test_each_format_puts_every_voxel_where_nifti_does(tmp_path, name, affine):
    nifti = read_volume(tmp_path / save(tmp_path / "scan.nii", PATIENT, affine))
    other = read_volume(WRITERS[name](tmp_path / name, PATIENT, affine))
    assert other.grid.matches(nifti.grid)
    np.testing.assert_allclose(other.data, nifti.data, atol=0.01)


def test_a_series_is_converted_once_until_it_changes(tmp_path, monkeypatch):
    calls, main = [], dcm2niix.main
    monkeypatch.setattr(dcm2niix, "main", lambda *given, **options: calls.append(1) or main(*given, **options))
    folder = write_dicom(tmp_path / "dicom", PATIENT, AFFINE)
    first, before = read_volume(folder), image_digest(folder)
    np.testing.assert_array_equal(read_volume(folder / "IM3_0002").data, first.data)
    assert len(calls) == 1
    write_dicom(folder, 2 * PATIENT, AFFINE)
    np.testing.assert_allclose(read_volume(folder).data, 2 * first.data, atol=0.02)
    assert image_digest(folder) != before


def test_several_series_are_listed_and_one_can_be_chosen(tmp_path):
    write_dicom(tmp_path / "cd", PATIENT, AFFINE, 3, "t1_mprage Quillfeather")
    write_dicom(tmp_path / "cd" / "deeper", 2 * PATIENT, AFFINE, 7, "t2_flair")
    write_dicom(tmp_path / "cd", PATIENT[..., :1], AFFINE, 1, "localizer")
    with pytest.raises(UserError, match=r"2 series.*#3 \(MR, t1 mprage, 6 images\); #7 \(MR, t2 flair, 6 images\)"):
        read_volume(tmp_path / "cd")
    with pytest.raises(UserError, match="has no series 4"):
        read_volume(tmp_path / "cd#4")
    assert read_volume(tmp_path / "cd#7").data.max() == pytest.approx(2 * PATIENT.max(), rel=1e-4)
    assert source_name(tmp_path / "cd#7") == "cd_series-7"


def test_a_localiser_and_a_second_copy_do_not_count(tmp_path):
    write_dicom(tmp_path, PATIENT[..., :1], AFFINE, 1, "localizer")
    shutil.copytree(write_dicom(tmp_path / "a", PATIENT, AFFINE), tmp_path / "b")
    assert read_volume(tmp_path).data.shape == PATIENT.shape[::-1]


@pytest.mark.parametrize(
    ("frames", "lost", "cause"), [(None, 3, "gap of 6 mm"), (LATE, 9, "17 of its 18"), (LATE[:1], 6, "5 of its 6")]
)
def test_missing_slices_are_named(tmp_path, frames, lost, cause):
    write_dicom(tmp_path, DYNAMIC[..., : len(frames or [0])], AFFINE, frames=frames)
    (tmp_path / f"IM3_{lost:04d}").unlink()
    with pytest.raises(UserError, match=f"has missing slices: .*{cause}"):
        read_volume(tmp_path)


def edited(folder, edit):
    """`edit` gets each file's data set, with its frame and its slice."""
    for index, path in enumerate(sorted(folder.iterdir())):
        one = pydicom.dcmread(path)
        edit(one, *divmod(index, PATIENT.shape[2]))
        one.save_as(path, enforce_file_format=True)
    return folder


def with_overlay(one, *_):
    fields = {0x10: ("US", 32), 0x11: ("US", 26), 0x40: ("CS", "G"), 0x50: ("SS", [1, 1]), 0x100: ("US", 1)}
    for element, (kind, value) in (fields | {0x102: ("US", 0), 0x3000: ("OW", b"\1" * 104)}).items():
        one.add_new((0x6000, element), kind, value)


@pytest.mark.parametrize(
    "edit",
    [
        lambda one, _, k: one.update({"InstanceNumber": [3, 1, 6, 2, 5, 4][k]}),
        lambda one, *_: one.pop("InstanceNumber"),
        lambda one, *_: one.file_meta.update({"TransferSyntaxUID": pydicom.uid.DeflatedExplicitVRLittleEndian}),
        lambda one, *_: one.compress(pydicom.uid.RLELossless),
        with_overlay,
    ],
    ids=["shuffled", "unnumbered", "deflated", "compressed", "overlay"],
)
def test_what_archives_do_to_a_series_changes_no_voxel(tmp_path, edit):
    nifti = read_volume(tmp_path / save(tmp_path / "scan.nii", PATIENT))
    other = read_volume(edited(write_dicom(tmp_path / "dicom", PATIENT, AFFINE), edit))
    assert other.grid.matches(nifti.grid)
    np.testing.assert_allclose(other.data, nifti.data, atol=0.01)


def test_a_picture_of_where_a_series_lies_is_no_slice_of_it(tmp_path):
    folder = write_dicom(tmp_path / "dicom", PATIENT, AFFINE)
    plan = pydicom.dcmread(folder / "IM3_0001")
    plan.update({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "SOPInstanceUID": "1.2.3", "InstanceNumber": 0})
    plan.save_as(folder / "IM3_0000")
    write_dicom(folder, PATIENT, AFFINE, 1, "scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    assert read_volume(folder).data.shape == PATIENT.shape[::-1]


@pytest.mark.parametrize(
    ("injection", "edit"),
    [
        (36000, lambda one, frame, k: one.update(dict.fromkeys(("InstanceNumber", "ImageIndex"), 18 - 6 * frame - k))),
        (36000, lambda one, *_: one.update({"AcquisitionTime": one.SeriesTime})),
        (36000, lambda one, *_: one.pop("AcquisitionTime")),
        (36000, lambda one, frame, _: one.update({"Manufacturer": "Philips", "TriggerTime": 1000 * LATE[frame][0]})),
        (86400 - 2000, lambda *_: None),
    ],
    ids=["reversed", "one time", "no time", "triggered", "midnight"],
)
def test_the_frames_of_each_vendor_get_their_own_times(tmp_path, injection, edit):
    folder = edited(write_dicom(tmp_path, DYNAMIC, AFFINE, frames=LATE, injection=injection), edit)
    level = read_volume(folder, (31, 45)).data.sum() / PATIENT.sum()
    assert level == pytest.approx((1 + 2 * 8 + 4 * 5) / 14, rel=1e-4)


def test_a_late_scan_whose_injection_has_no_true_time_is_taken_whole(tmp_path):
    def anonymise(one, *_):
        one.RadiopharmaceuticalInformationSequence[0].RadiopharmaceuticalStartTime = "000000"

    frames = [(1800, 600), (2400, 600), (3000, 600)]
    folder = edited(write_dicom(tmp_path, DYNAMIC, AFFINE, frames=frames), anonymise)
    assert read_volume(folder, (30, 60)).data.sum() / PATIENT.sum() == pytest.approx(7 / 3, rel=1e-4)


def test_pet_without_attenuation_correction_is_marked_and_refused(tmp_path):
    write_dicom(tmp_path, PATIENT, AFFINE, 3, "brain", LATE[:1])
    write_dicom(tmp_path, PATIENT, AFFINE, 4, "brain", LATE[:1], CorrectedImage=["DECY", "NORM"])
    with pytest.raises(UserError, match=r"#3 \(PT, brain, 6 images\); #4 \(PT, brain, not corrected for attenuation"):
        read_volume(tmp_path)
    with pytest.raises(UserError, match="Give the corrected series"):
        read_volume(tmp_path.with_name(f"{tmp_path.name}#4"))


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_refused(tmp_path, name):
    path = WRITERS[name](tmp_path / name, PATIENT, AFFINE)
    cut = {"dicom": path / "IM3_0006", "scan.mhd": tmp_path / "scan.raw"}.get(name, path)
    before = image_digest(path)
    cut.write_bytes(cut.read_bytes()[:-4] + b"1234")
    assert image_digest(path) != before
    cut.write_bytes(cut.read_bytes()[:-500])
    with pytest.raises(UserError, match=r"truncated|missing slices"):
        read_volume(path)


def test_what_has_no_sides_or_no_images_is_refused(tmp_path):
    with pytest.raises(UserError, match="left and right are unknown"):
        read_volume(write_nrrd(tmp_path / "bare.nrrd", PATIENT, AFFINE, space=""))
    with pytest.raises(UserError, match="folder with no DICOM images"):
        read_volume(tmp_path)


@pytest.mark.parametrize(
    "name", ["QUILLFEATHER_Z", "zébédée", "mrn-7731905", "born 23.08.1947", "470823", "2021-06-14"]
)
def test_a_folder_named_after_the_patient_gets_a_pseudonym(tmp_path, name):
    folder = write_dicom(tmp_path / name, PATIENT, AFFINE)
    assert source_name(folder).startswith("dicom-")
    write_dicom(folder, PATIENT, AFFINE, 4)
    assert source_name(folder).startswith("dicom-")


def test_tables_take_folders_and_keep_them_when_moved(tmp_path):
    folders = [write_dicom(tmp_path / name, PATIENT, AFFINE) for name in ("AD", "p2")]
    rows = [{"participant_id": one.name, "disease": "AD", "T1w": one.name} for one in folders]
    table = write_rows(tmp_path / "subjects.tsv", rows)
    write_table(tmp_path / "moved" / "subjects.tsv", read_unsplit(table))
    for path in (table, tmp_path / "moved" / "subjects.tsv"):
        assert [record.channels for record in read_table(path)] == [{"T1w": folder} for folder in folders]
    rows = [{"participant_id": "p", "T1w": "p.nii", "dicom_folder": "p2/"}]
    assert list(read_table(write_rows(table, rows))[0].channels) == ["T1w"]


def test_index_finds_people_and_kinds_and_names_no_one(tmp_path, caplog):
    root = tmp_path / "export"
    for folder, tags in {"controls/c01": {"PatientID": "A1111"}, "patients/p01": {"PatientID": "B2222"}}.items():
        write_dicom(root / folder, PATIENT, AFFINE, 3, **tags)
        write_dicom(root / folder, PATIENT, AFFINE, 5, "t2_space_flair", **tags)
        write_dicom(root / folder, PATIENT, AFFINE, 6, "head", Modality="CT", **tags)
    for number, description in {2: "T1 3D", 4: "FLAIR"}.items():
        write_dicom(root / "patients" / "Quillfeather" / str(number), PATIENT, AFFINE, number, description)
    write_dicom(root / "patients" / "p02", PATIENT, AFFINE, PatientID="C3333").joinpath("IM3_0003").unlink()
    save(root / "patients" / "p01_lesion.nii", PATIENT)
    rows = read_rows(uad_lightning.index(root, root / "subjects.tsv"))
    assert [(row["participant_id"][:6], row["group"], row["T1w"], row["FLAIR"], row["lesion"]) for row in rows] == [
        ("c01", "control", "controls/c01#3", "controls/c01#5", "n/a"),
        ("dicom-", "patient", "patients/Quillfeather/2", "patients/Quillfeather/4", "n/a"),
        ("p01", "patient", "patients/p01#3", "patients/p01#5", "patients/p01_lesion.nii"),
    ]
    assert "p02, series 3" in caplog.text
    assert not any(secret in caplog.text.lower() for secret in SECRETS)
    assert list(read_table(root / "subjects.tsv")[0].channels) == ["T1w", "FLAIR"]


def test_index_numbers_the_studies_of_a_flat_export(tmp_path):
    for number, tags in enumerate([{"StudyDate": "20230101"}, {}, {"PatientID": "B2222"}]):
        write_dicom(tmp_path / "all", PATIENT, AFFINE, number, "brain", LATE[:1], **tags)
    rows = {row["pet"]: row for row in read_rows(uad_lightning.index(tmp_path / "all", tmp_path / "subjects.tsv"))}
    later, earlier, other = (rows[f"all#{number}"] for number in range(3))
    assert (earlier["session_id"], later["session_id"]) == ("ses-1", "ses-2")
    assert earlier["participant_id"] == later["participant_id"] != other["participant_id"]


def write_bids(root, frames, own=None, data=DYNAMIC):
    """The durations are inherited from the top of the data set."""
    path = root / "sub-01" / "pet" / "sub-01_trc-FDG_pet.nii.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    save(path, data)
    starts, durations = zip(*frames, strict=True)
    (root / "trc-FDG_pet.json").write_text(json.dumps({"FrameDuration": durations, "InjectionStart": 999}))
    own = {"FrameTimesStart": [start - starts[0] for start in starts], "InjectionStart": -starts[0], **(own or {})}
    path.with_name("sub-01_trc-FDG_pet.json").write_text(json.dumps(own))
    return path


@pytest.mark.parametrize("write", [write_bids, lambda root, frames: write_dicom(root, DYNAMIC, AFFINE, frames=frames)])
def test_frames_are_weighted_by_their_durations(tmp_path, write):
    def level(path, window=None):
        return read_volume(path, window).data.sum() / PATIENT.sum()

    assert level(write(tmp_path / "late", LATE)) == pytest.approx((120 + 2 * 480 + 4 * 1200) / 1800, rel=1e-4)
    early = write(tmp_path / "early", EARLY)
    assert level(early, (20, 50)) == pytest.approx((2 * 10 + 4 * 20) / 30, rel=1e-4)
    with pytest.raises(UserError, match=r"starts at the injection.*0 to 60 minutes.*--time-window"):
        level(early)
    with pytest.raises(UserError, match="less than half of the time window"):
        level(early, (55, 90))


def decayed(half_life):
    """`DYNAMIC` as a scanner counts it in the frames of `LATE`, summed second by second."""
    seconds = (start - LATE[0][0] + np.arange(duration) + 0.5 for start, duration in LATE)
    return DYNAMIC * np.float32([np.mean(0.5 ** (each / half_life)) for each in seconds])


@pytest.mark.parametrize(
    ("fields", "half_life"),
    [
        ({"ImageDecayCorrected": False, "TracerRadionuclide": "C11"}, 1222),
        ({"ImageDecayCorrected": "false", "TracerRadionuclide": "^18^Fluorine"}, 6586),
        ({"DecayCorrection": "NONE", "RadionuclideHalfLife": 900}, 900),
        ({"ImageDecayCorrected": True, "TracerRadionuclide": "C11"}, np.inf),
    ],
)
def test_frames_are_corrected_for_decay_if_the_sidecar_says_that_they_are_not(tmp_path, fields, half_life):
    expected = read_volume(write_bids(tmp_path, LATE)).data
    found = read_volume(write_bids(tmp_path, LATE, fields, decayed(half_life))).data
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("tags", [{"DecayCorrection": "NONE"}, {"CorrectedImage": ["ATTN"]}])
def test_dicom_frames_are_corrected_for_decay(tmp_path, tags):
    path = write_dicom(tmp_path, decayed(6586), AFFINE, frames=LATE, **tags)
    assert read_volume(path).data.sum() / PATIENT.sum() == pytest.approx((120 + 2 * 480 + 4 * 1200) / 1800, rel=1e-3)


def test_decay_at_an_unknown_rate_is_refused_in_a_series_alone(tmp_path):
    with pytest.raises(UserError, match=r"not corrected for decay.*RadionuclideHalfLife"):
        read_volume(write_bids(tmp_path, LATE, {"ImageDecayCorrected": False}))
    single = write_bids(tmp_path, LATE[:1], {"ImageDecayCorrected": False}, PATIENT)
    assert read_volume(single).data.sum() == pytest.approx(PATIENT.sum())


@pytest.mark.parametrize(
    "write",
    [
        lambda root, frame: write_bids(root, [frame], data=PATIENT),
        lambda root, frame: write_dicom(root, PATIENT, AFFINE, frames=[frame]),
    ],
)
def test_a_single_frame_must_lie_in_the_window(tmp_path, write):
    early, late = write(tmp_path / "early", (0, 300)), write(tmp_path / "late", (2700, 600))
    for path, window in [(late, None), (late, (30, 60)), (early, (0, 5))]:
        assert read_volume(path, window).data.sum() == pytest.approx(PATIENT.sum(), rel=1e-4)
    with pytest.raises(UserError, match=r"0 to 5 minutes.*blood flow.*--time-window"):
        read_volume(early)
    for path, window in [(early, (30, 60)), (late, (90, 110))]:
        with pytest.raises(UserError, match=rf"time window is {window[0]} to {window[1]} minutes.*InjectionStart"):
            read_volume(path, window)


@pytest.mark.parametrize(("frames", "fields"), [(EARLY[:1], {"InjectionStart": None}), (EARLY, {})])
def test_a_volume_of_unknown_time_is_taken_as_it_is(tmp_path, frames, fields):
    path = write_bids(tmp_path, frames, fields, PATIENT)
    assert read_volume(path, (30, 60)).data.sum() == pytest.approx(PATIENT.sum())


def test_the_timing_is_part_of_a_dynamic_scan(tmp_path):
    before = image_digest(write_bids(tmp_path, LATE))
    assert image_digest(write_bids(tmp_path, EARLY)) != before
    with pytest.raises(UserError, match="3 frames, but the timing of 2 is given"):
        read_volume(write_bids(tmp_path, LATE[:2]))
    with pytest.raises(UserError, match="3 frames, with no usable timing"):
        read_volume(write_bids(tmp_path, LATE, {"FrameDuration": "long"}))


@given(st.lists(st.floats(1, 900), min_size=2, max_size=9), st.floats(0, 0.4), st.floats(0.6, 1))
def test_cutting_a_frame_in_two_changes_no_weight(durations, start, end):
    window = start * sum(durations) / 60, end * sum(durations) / 60
    halved = np.repeat(durations, 2) / 2
    whole, halves = (frame_weights("", len(d), Timing.of({"FrameDuration": d}), window) for d in (durations, halved))
    np.testing.assert_allclose(halves.reshape(-1, 2).sum(axis=1), whole, atol=1e-9)


def test_predict_gives_each_format_the_same_map_and_goes_on_past_bad_scans(trained, tmp_path, caplog):
    good = [tmp_path / save(tmp_path / "nifti.nii", PATIENT), write_dicom(tmp_path / "Quillfeather", PATIENT, AFFINE)]
    good += [WRITERS[name](tmp_path / name, PATIENT, AFFINE) for name in ("lps.nrrd", "scan.mha")]
    gap, letter = write_dicom(tmp_path / "Zebedee", PATIENT, AFFINE), tmp_path / "letter.pdf"
    (gap / "IM3_0004").unlink()
    letter.write_text("Dear colleague")
    with pytest.raises(UserError, match=r"(?s)missing slices.*letter.pdf is not a scan"):
        uad_lightning.predict(trained, [gap, letter, *good], out=tmp_path / "out")
    maps = [nib.as_closest_canonical(nib.load(path)) for path in tmp_path.glob("out/maps/default/*")]
    assert len(maps) == 4
    for one in maps[1:]:
        np.testing.assert_allclose(one.affine, maps[0].affine, atol=1e-3)
        np.testing.assert_allclose(one.get_fdata(), maps[0].get_fdata(), atol=0.01 * np.ptp(maps[0].get_fdata()))
    assert len(read_rows(tmp_path / "out" / "unscored.tsv")) == 2
    assert secrets_in(tmp_path / "out", caplog.text) == []


def secrets_in(folder, log=""):
    files = [path for path in folder.rglob("*") if path.is_file()]
    contents = [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files]
    everything = b"".join([*contents, *map(bytes, files), log.encode()]).lower()
    return [secret for secret in SECRETS if secret.encode() in everything]


def test_a_stored_table_names_no_patient_and_still_leads_to_the_files(tmp_path):
    records = []
    for number, name in enumerate(["Müller^Hans", "Quillfeather^Zebedee"]):
        own = tmp_path / "export [1]" / ["MUELLER", "Quillfeather 7731905"][number]
        for series in (3, 5):
            write_dicom(own / "20210614", PATIENT, AFFINE, series, PatientName=name, SpecificCharacterSet="ISO_IR 192")
        mask = own.parent / save(own.with_name(f"{own.name}_lesion.nii.gz"), PATIENT)
        channels = {"T1w": own / "20210614#3", "FLAIR": own / "20210614#5"}
        records.append(ScanRecord(f"p{number}", channels, lesion=mask))
    for table in (tmp_path / "out/scans.tsv", tmp_path / "scans.tsv"):
        write_table(table, records)
        assert not any(secret in table.read_text().lower() for secret in (*SECRETS, "mueller"))
        assert read_table(table) == records
    shutil.rmtree(own)
    kept, lost = read_table(table)
    assert kept == records[0]
    with pytest.raises(UserError, match="does not exist"):
        read_volume(lost.channels["T1w"])


def test_results_and_contact_sheets_name_no_patient(run, tmp_path):
    home = tmp_path / "export" / "Quillfeather"
    good, gap = (
        write_dicom(home / name, scan(90 + n, patient=True), AFFINE) for n, name in enumerate(["T1", "Zebedee"])
    )
    (gap / "IM3_0003").unlink()
    mask = home / save(home / "Zebedee_lesion.nii.gz", lesion())
    rows = [
        {"participant_id": f"p{n}", "group": "patient", "T1w": path, "lesion": masked}
        for n, (path, masked) in enumerate([(good, mask), (gap, mask), (tmp_path / "other", home / "Zebedee.nii")])
    ]
    write_dicom(tmp_path / "other", scan(92, patient=True), AFFINE)
    table, out = write_rows(tmp_path / "export/subjects.tsv", rows), tmp_path / "out"
    with pytest.raises(UserError, match="1 of 3 scans are scored"):
        uad_lightning.evaluate(run, subjects=table, out=out / "evaluation")
    with pytest.raises(UserError, match="missing slices"):
        uad_lightning.check(table, out / "check.html")
    assert secrets_in(out) == []
    assert Evaluation.open(out / "evaluation").records["p0"].channels == {"T1w": good}
    assert changes(Evaluation.open(out / "evaluation")) == []
