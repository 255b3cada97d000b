"""Scans in the formats that hospitals have, written from a NIfTI's array and affine without the package's readers."""

import numpy as np
import pydicom
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, PositronEmissionTomographyImageStorage, generate_uid

PATIENT = {
    "PatientName": "Quillfeather^Zebedee",
    "PatientID": "MRN7731905",
    "PatientBirthDate": "19470823",
    "AccessionNumber": "ACC5512907",
    "InstitutionName": "Saint Ethelburga",
    "StudyDate": "20210614",
}
SECRETS = ("quillfeather", "zebedee", "7731905", "19470823", "5512907", "ethelburga", "20210614")
TO_LPS = np.diag([-1.0, -1, 1, 1])


def clock(seconds):
    return f"{int(seconds // 3600 % 24):02d}{int(seconds // 60 % 60):02d}{int(seconds % 60):02d}"


def write_dicom(folder, data, affine, number=3, description="t1_mprage", frames=None, injection=36000, **tags):
    """One file for each slice of `data` `[i, j, k]`, or of PET `[i, j, k, frame]`, each with its own scaling.

    `frames` holds each frame's start and duration, in seconds after the `injection`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lps, data = TO_LPS @ affine, data.reshape(*data.shape[:3], -1)
    sizes = np.linalg.norm(lps[:3, :3], axis=0)
    tags = PATIENT | tags
    study = generate_uid(entropy_srcs=[tags["PatientID"], tags["StudyDate"]])
    series = generate_uid(entropy_srcs=[study, str(number), str(folder)])
    for frame, k in np.ndindex(data.shape[3], data.shape[2]):
        one, index = pydicom.Dataset(), frame * data.shape[2] + k + 1
        one.SOPClassUID = PositronEmissionTomographyImageStorage if frames else MRImageStorage
        one.SOPInstanceUID = generate_uid(entropy_srcs=[series, str(index)])
        one.StudyInstanceUID, one.SeriesInstanceUID, one.SeriesNumber, one.InstanceNumber = study, series, number, index
        one.Modality, one.SeriesDescription, one.ImageType = (
            "PT" if frames else "MR",
            description,
            ["ORIGINAL", "PRIMARY"],
        )
        one.Manufacturer, one.PatientPosition, one.StudyTime = "SIEMENS", "HFS", "090000"
        one.ImageOrientationPatient = [f"{x:.8f}" for x in (lps[:3, :2] / sizes[:2]).T.ravel()]
        one.ImagePositionPatient = [f"{x:.6f}" for x in (lps @ [0, 0, k, 1])[:3]]
        one.PixelSpacing, one.SliceThickness = [f"{sizes[1]:.6f}", f"{sizes[0]:.6f}"], f"{sizes[2]:.6f}"
        plane = data[:, :, k, frame].T
        one.RescaleSlope, one.RescaleIntercept = f"{(plane if frames else data).max() / 30000 or 1:.8g}", 0
        one.file_meta = pydicom.dataset.FileMetaDataset()
        one.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        stored = np.rint(plane / float(one.RescaleSlope)).astype(np.int16)
        one.set_pixel_data(np.ascontiguousarray(stored), "MONOCHROME2", 16, generate_instance_uid=False)
        if frames:
            start, duration = frames[frame]
            dose = pydicom.Dataset()
            dose.Radiopharmaceutical, dose.RadiopharmaceuticalStartTime = "Fluorodeoxyglucose", clock(injection)
            dose.RadionuclideHalfLife = 6586
            one.RadiopharmaceuticalInformationSequence, one.CorrectedImage = [dose], ["DECY", "ATTN"]
            one.SeriesTime, one.AcquisitionTime = clock(injection + frames[0][0]), clock(injection + start)
            one.SeriesDate = one.AcquisitionDate = tags["StudyDate"]
            one.ActualFrameDuration, one.FrameReferenceTime = (
                1000 * duration,
                1000 * (start - frames[0][0] + duration // 2),
            )
            one.NumberOfSlices, one.NumberOfTimeSlices, one.ImageIndex = data.shape[2], data.shape[3], index
        one.update(tags)
        one.save_as(folder / f"IM{number}_{index:04d}", enforce_file_format=True)
    return folder


def write_nrrd(path, data, affine, space="right-anterior-superior"):
    affine = TO_LPS @ affine if space.startswith("left") else affine
    *axes, origin = (f"({','.join(map(str, column))})" for column in affine[:3].T)
    lines = ["NRRD0004", "type: float", "dimension: 3", f"sizes: {' '.join(map(str, data.shape))}"]
    lines += [f"space: {space}", f"space directions: {' '.join(axes)}", f"space origin: {origin}"] if space else []
    header = "\n".join([*lines, "endian: little", "encoding: raw", "", ""])
    path.write_bytes(header.encode() + data.astype("<f4").tobytes("F"))
    return path


def write_metaimage(path, data, affine):
    lps, voxels = TO_LPS @ affine, data.astype("<f4").tobytes("F")
    sizes, detached = np.linalg.norm(lps[:3, :3], axis=0), path.suffix == ".mhd"
    numbers = {"TransformMatrix": (lps[:3, :3] / sizes).T.ravel(), "Offset": lps[:3, 3], "ElementSpacing": sizes}
    lines = ["ObjectType = Image", "NDims = 3", "BinaryData = True", "BinaryDataByteOrderMSB = False"]
    lines += [f"{name} = {' '.join(map(str, values))}" for name, values in (numbers | {"DimSize": data.shape}).items()]
    lines += ["ElementType = MET_FLOAT", f"ElementDataFile = {f'{path.stem}.raw' if detached else 'LOCAL'}", ""]
    path.write_bytes("\n".join(lines).encode() + (b"" if detached else voxels))
    if detached:
        path.with_suffix(".raw").write_bytes(voxels)
    return path
