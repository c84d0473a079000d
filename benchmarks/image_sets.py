"""Measurements behind docs/image-formats.md."""

import io
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import locate_data
from xai_cli.config.loader import load_config
from xai_cli.datasets.images.appearance import measure_appearance
from xai_cli.datasets.images.data_check import check_data
from xai_cli.datasets.images.decoding import open_image
from xai_cli.datasets.images.fingerprints import compute_perceptual_hash, create_thumbnail
from xai_cli.datasets.images.loading import load_images
from xai_cli.experiments.marker import ARTIFACTS

MEDICAL_SETS = ("chestxray14", "tb-india", "tbx11k-lesions", "mpox")


def load_real_set(name, *overrides):
    return load_images(load_config([f"data.path={locate_data(f'images/{name}')}", *overrides]))


def encode_as_jpeg(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=50)
    return Image.open(buffer)


def measure_hashes():
    """The largest Hamming distance of an edited copy, and the smallest between two different images."""
    edits = (
        encode_as_jpeg,
        lambda image: image.resize((image.width // 2, image.height // 2)),
        lambda image: image.resize((224, 224)),
        lambda image: image.convert("L"),
    )
    for name in MEDICAL_SETS:
        images = load_real_set(name)
        hashes = images.perceptual_hashes
        copy_distances = [
            np.bitwise_count(np.frombuffer(compute_perceptual_hash(create_thumbnail(edit(image))), "u1") ^ row).sum()
            for image, row in zip(map(open_image, images.sources), hashes, strict=True)
            for edit in edits
        ]
        distances = np.bitwise_count(hashes[:, None] ^ hashes).sum(2)[np.triu_indices(len(hashes), 1)]
        yield {
            "data": name,
            "images": len(hashes),
            "copies, at most": max(copy_distances),
            "others, at least": distances.min(),
        }


def format_flagged(images):
    flagged = check_data(images).query("flagged")
    rows = [
        f"{row.label}: {row.column or row.property} {row.statistic} {row.auroc:.2f}" for row in flagged.itertuples()
    ]
    return "; ".join(rows) or "nothing"


def measure_data_check():
    """What is flagged in unchanged sets, and with an artefact on 90% of one class and 5% of the other."""
    for name in (*MEDICAL_SETS, "voc7"):
        overrides = ["data.cohorts=[view,sex]"] if name == "chestxray14" else []
        yield {"data": name, "artefact": "", "seed": "", "flagged": format_flagged(load_real_set(name, *overrides))}
    for name, marked in (("tb-india", "tb"), ("mpox", "mpox")):
        images = load_real_set(name)
        originals = list(map(open_image, images.sources))
        rates = np.where(images.labels[:, images.label_names.index(marked)] == 1, 0.9, 0.05)
        for artifact in ("text", "tint", "border"):
            for seed in range(3):
                generator = np.random.default_rng(seed)
                appearance = images.appearance.copy()
                for index in np.flatnonzero(generator.random(len(rates)) < rates):
                    image = originals[index].copy()
                    ARTIFACTS[artifact](image, generator)
                    appearance[index] = measure_appearance(create_thumbnail(image), *image.size)
                flagged = format_flagged(replace(images, appearance=appearance))
                yield {"data": name, "artefact": artifact, "seed": seed, "flagged": flagged}


def write_manifest(root, image_count):
    """Write 8 × 8 images under paths like CheXpert's, listed from above the manifest so that they need a search."""
    generator = np.random.default_rng(0)
    lines = ["Path,Sex,Edema,Fracture"]
    for index in range(image_count):
        name = f"train/patient{index // 4:06}/view{index % 4}.png"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (8, 8), dtype=np.uint8)).save(root / name)
        lines.append(f"download/{name},Female,{index % 2},{int(index % 3 == 0)}")
    (root / "train.csv").write_text("\n".join(lines))


def measure_manifest(image_counts=(20_000, 200_000)):
    """The CPU time and the growth of peak memory with which a manifest is read and checked."""
    for image_count in image_counts:
        with tempfile.TemporaryDirectory() as directory:
            write_manifest(Path(directory), image_count)
            initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            start = time.process_time()
            check_data(load_images(load_config([f"data.path={directory}"])))
            seconds = time.process_time() - start
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            yield {"images": image_count, "CPU s": seconds, "peak MB": peak // 1000, "initial MB": initial_peak // 1000}


CASES = [measure_hashes, measure_data_check, measure_manifest]
