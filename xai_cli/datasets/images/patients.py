"""Identify the patient of each image, and group the images that must stay on one side of a split."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from xai_cli.config.schema import Config
from xai_cli.datasets.images.records import PATIENT_DIRECTORY, PATIENT_PREFIX, ImageRecord
from xai_cli.datasets.images.scanning import ImageScan
from xai_cli.errors import InputError
from xai_cli.grouping import find_component_roots

# `patient7_view1.png`; ChestX-ray14's `00000013_005.png`; `13_left.jpeg` of fundus collections.
_PATIENT_FILE_NAME = re.compile(
    rf"({PATIENT_PREFIX}\d+)[-_ ]|(?=\d{{8}}_\d{{3}}(?:\.|$))0*(\d+)_|(\d+)_(?:left|right)(?:\.|$)", re.IGNORECASE
)
_PLACEHOLDER_ID = re.compile(r"anon[a-z]*|unknown|none|null|n/?a|removed|patient|id|0+|x+|[\W_]+", re.IGNORECASE)
_MIN_DISTINCT_IDS = 3  # one or two values in a whole image set are an anonymiser's constants
_MIN_VOLUME_SLICES = 3

type OptionalIds = list[str | None]


@dataclass(frozen=True)
class PatientAssignment:
    """For each image, the stated patient ID or None, and the name of its group, which reveals no DICOM tag."""

    patient_ids: np.ndarray
    groups: np.ndarray
    has_dicom_patient_ids: bool
    notes: list[str]


def assign_patients(records: list[ImageRecord], scans: list[ImageScan], config: Config) -> PatientAssignment:
    """Take each patient from the manifest, otherwise from DICOM tags, otherwise from the image's path.

    A group is a connected component of the images that share a patient, a DICOM study or series, or one of their
    `group_keys`. `group_samples` adds the copies. With `data.group=none`, each image is a group.
    """
    keys: list[list[Hashable]] = [[] for _ in scans]
    series_ids, notes = _find_volumes(scans, config)
    if config.data.group == "none":
        empty_ids: OptionalIds = [None] * len(records)
        return PatientAssignment(np.array(empty_ids), _create_group_names(records, empty_ids, keys), False, notes)
    stated_ids = [record.patient_id for record in records]
    case_ids = [record.case_id for record in records]
    path_ids: OptionalIds = [None] * len(records) if all(stated_ids) else list(map(find_patient_in_path, records))
    tags = [scan.identifiers for scan in scans]
    tagged_ids = _remove_placeholders([tag.patient_id if tag else None for tag in tags], stated_ids)
    tagged_studies = _remove_placeholders([tag.study_uid if tag else None for tag in tags], stated_ids)
    dicom_ids = _remove_constant_ids(tagged_ids)
    study_ids = _remove_constant_ids(tagged_studies)
    sources = {
        "patient": stated_ids,
        "case ID": case_ids,
        "patient in their path": _remove_constant_ids(path_ids),
        "DICOM patient ID": dicom_ids,
        "DICOM study": study_ids,
        "DICOM series": series_ids,
    }
    for source_name, ids in sources.items():
        for image_keys, value in zip(keys, ids, strict=True):
            if value:
                image_keys.append((source_name, value))
        if source_name != "DICOM series" and len(set(ids) - {None}) < len(ids) - ids.count(None):
            notes.append(f"Images with the same {source_name} stay on one side of every split.")
    for image_keys, record in zip(keys, records, strict=True):
        image_keys += record.group_keys
    if config.source:  # new data for an existing model may well hold only one patient
        dicom_ids = tagged_ids
    else:
        path_ids = sources["patient in their path"]
    printable_ids = [next(filter(None, values), None) for values in zip(stated_ids, path_ids, case_ids, strict=True)]
    candidates = zip(stated_ids, dicom_ids, printable_ids, study_ids, strict=True)
    patient_ids = [next(filter(None, values), None) for values in candidates]
    uses_tags = patient_ids != printable_ids
    groups = _create_group_names(records, printable_ids, keys)
    return PatientAssignment(np.array(patient_ids, dtype=object), groups, uses_tags, notes)


def find_patient_in_path(record: ImageRecord) -> str | None:
    """Return the patient that a directory such as `patient7`, or the file name, of `record` states."""
    *directories, file_name = record.name.split("/")
    for directory in reversed(directories):
        if PATIENT_DIRECTORY.fullmatch(directory) and directory not in (record.labels or ()):
            return directory.lower()
    match = _PATIENT_FILE_NAME.match(file_name)
    return next(filter(None, match.groups())).lower() if match else None


def _remove_placeholders(ids: Sequence[str | None], stated_ids: OptionalIds) -> OptionalIds:
    """Replace with None each ID that reads like `ANON`, or that the manifest assigns to several patients."""
    pairs = {(value, stated) for value, stated in zip(ids, stated_ids, strict=True) if value and stated}
    patient_counts = Counter(value for value, _ in pairs)
    return [
        value if value and patient_counts[value] <= 1 and not _PLACEHOLDER_ID.fullmatch(value) else None
        for value in ids
    ]


def _remove_constant_ids(ids: OptionalIds) -> OptionalIds:
    """Discard `ids` if one or two values cover most of the images."""
    is_constant = len(set(ids) - {None}) < _MIN_DISTINCT_IDS and ids.count(None) < len(ids) / 2
    return [None] * len(ids) if is_constant else ids


def _find_volumes(scans: list[ImageScan], config: Config) -> tuple[OptionalIds, list[str]]:
    """Return the series of each image that is a slice of a volume, and a note if there are any."""
    positions = defaultdict(set)
    for scan in scans:
        if scan.identifiers and scan.identifiers.series_uid and scan.identifiers.slice_position:
            positions[scan.identifiers.series_uid].add(scan.identifiers.slice_position)
    volumes = {series for series, values in positions.items() if len(values) >= _MIN_VOLUME_SLICES}
    series_ids = [
        scan.identifiers.series_uid if scan.identifiers and scan.identifiers.series_uid in volumes else None
        for scan in scans
    ]
    if not volumes:
        return series_ids, []
    summary = f"{len(scans) - series_ids.count(None):,} images are slices of {len(volumes):,} DICOM series (volumes)."
    has_model = config.source or config.model.weights or config.model.factory
    if all(series_ids) and len(volumes) < _MIN_DISTINCT_IDS and not has_model:
        raise InputError(f"{summary} Only 2D images are supported. Provide labelled slices of at least three patients.")
    return series_ids, [f"{summary} Each slice is treated as a 2D image, and each series stays on one side of a split."]


def _create_group_names(
    records: list[ImageRecord], printable_ids: OptionalIds, keys: list[list[Hashable]]
) -> np.ndarray:
    """Name each connected component after its first image's patient or, failing that, after the image."""
    first_indices: dict[Hashable, int] = {}
    links = [(index, first_indices.setdefault(key, index)) for index, row in enumerate(keys) for key in row]
    roots = find_component_roots(len(records), *np.array(links, dtype=int).reshape(-1, 2).T).tolist()
    names: dict[int, str] = {}
    used_names: set[str] = set()
    for index, record in enumerate(records):
        if roots[index] == index:
            name = printable_ids[index]
            names[index] = name if name and name not in used_names else f"the patient of {record.name}"
            used_names.add(names[index])
    return np.array([names[root] for root in roots], dtype=object)
