"""Writes bbe606a.tar.xz. Run it as `python write_bbe606a.py ARCHIVE`, with a checkout of that commit on PYTHONPATH.

The photos have everything that later releases read differently: they are not square, and they include ICC profiles,
12-bit files, near-duplicates, and bursts with DateTimeDigitized only.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

import rcl_core
from tests import helpers

ROOT_DIRECTORY = Path("/tmp/rcl-example")
SETTINGS = {
    "model.image_size": 8,
    "model.patch": 4,
    "model.width": 8,
    "model.depth": 1,
    "model.heads": 2,
    "model.head_hidden": 8,
    "model.head_out": 8,
    "model.decoder_width": 8,
    "model.decoder_depth": 1,
    "train.window": 8,
    "train.steps": 6,
    "train.precision": "fp32",
}
DISTILLATION = {"objective.prototypes": 16, "objective.local_crops": 2}
FINETUNED = {"model.weights": "finished/finetune", "preset": "vit_mini"}
RUNS = {
    **{method: {} for method in ("rcl", "mocov3", "simclr", "byol", "mae", "finetune", "bal_bce", "vit", "deit3")},
    "rcl_plus": {"stream.kind": "sudden", "stream.phases": 3, "stream.snapshots": 2},
    "dino": DISTILLATION,
    "dinov2": DISTILLATION,
    "linear": FINETUNED,
    "crt": FINETUNED,
    "lws": FINETUNED,
}


def write_photos(directory, first_index, image_count):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    curve_offset = profile.index(b"para")
    profile[curve_offset + 8 : curve_offset + 16] = bytes([0, 0, 0, 0, 0, 1, 0, 0])  # a gamma of 1
    for class_index, label in enumerate(("ant", "bee", "cat")):
        for index in range(first_index, first_index + image_count // (class_index + 1)):
            image = helpers.picture(label, index, (36, 20))
            exif = Image.Exif()
            timestamp = f"2024:0{class_index + 1}:01 10:{index // 2 % 60:02}:0{index % 2}"
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeDigitized] = timestamp
            helpers.save(image, directory / label / f"{index}.jpg", exif=exif, icc_profile=bytes(profile))
        helpers.save(image, directory / label / "resaved.jpg", quality=60, icc_profile=bytes(profile))
        samples = np.asarray(helpers.picture(label, first_index + 99).convert("L"), np.uint16) * 16
        helpers.save(Image.fromarray(samples), directory / label / "12bit.tif")


def main(archive_path):
    ROOT_DIRECTORY.mkdir()
    os.chdir(ROOT_DIRECTORY)
    write_photos(Path("photos"), 0, 24)
    write_photos(Path("test"), 100, 6)
    commands = {method: SETTINGS | {"method": method} | overrides for method, overrides in RUNS.items()}
    for method, settings in commands.items():
        rcl_core.pretrain("photos", f"finished/{method}", settings)
        helpers.stop_at(3, "photos", f"stopped/{method}", settings)
    commands["compare"] = SETTINGS | {"methods": "rcl"}
    rcl_core.compare("photos", "compare", commands["compare"])
    rcl_core.evaluate("finished/rcl", "photos", "test", "evaluate")
    for name in ("compare", "evaluate"):
        rcl_core.predict(name, "test").to_csv(f"{name}_predictions.csv", index=False)
    np.save("features.npy", rcl_core.embed("finished/rcl", "test")["features"])
    Path("commands.json").write_text(json.dumps(commands))
    for directory in (*Path().rglob("tensorboard"), *Path().glob("finished/*/checkpoints"), Path("compare/figures")):
        shutil.rmtree(directory)  # for a small archive
    for path in ("compare/report.html", "compare/work/report.ipynb"):
        Path(path).unlink()
    with tarfile.open(archive_path, "w:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
