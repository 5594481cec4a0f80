"""Writes the public data sets in their real directory layouts, with a few images each."""

import json

from tests.helpers import make_image, save_image, write_photos

# Eleven classes, so that the directory "10" sorts before "2".
WORDNET_IDS = [f"n{1440764 + 1000 * class_index:08}" for class_index in range(11)]


def write_jpeg(root, path, label, index):
    save_image(make_image(label, index), root / path, format="JPEG", quality=95)


def write_imagenet(directory, has_flat_val_directory=False, has_flat_test_list=False):
    """Write ImageNet, the ImageNet-LT lists, and the shifted and out-of-distribution sets."""
    image_root = directory / "imagenet"
    lines_by_split = {"train": [], "val": [], "test": []}
    for class_index, wordnet_id in enumerate(WORDNET_IDS):
        paths = [f"train/{wordnet_id}/{wordnet_id}_{index}.JPEG" for index in range(6)]
        for index, path in enumerate(paths):
            write_jpeg(image_root, path, wordnet_id, index)
        # Like most of ImageNet, the last image is in no list.
        lines_by_split["train"] += [f"{path} {class_index}\n" for path in paths[:4]]
        lines_by_split["val"].append(f"{paths[4]} {class_index}\n")

        file_name = f"ILSVRC2012_val_{99 - class_index:08}.JPEG"
        flat_path = f"val/{file_name}"
        nested_path = f"val/{wordnet_id}/{file_name}"
        write_jpeg(image_root, flat_path if has_flat_val_directory else nested_path, wordnet_id, 9)
        listed_path = flat_path if has_flat_test_list else nested_path
        lines_by_split["test"].append(f"{listed_path} {class_index}\n")
    for split, lines in lines_by_split.items():
        (directory / f"ImageNet_LT_{split}.txt").write_text("".join(lines))
    write_imagenet_shifted_sets(directory)
    write_imagenet_ood_sets(directory)
    return directory


def write_imagenet_shifted_sets(directory):
    for class_index, wordnet_id in enumerate(WORDNET_IDS):
        write_jpeg(directory, f"imagenetv2-matched-frequency-format-val/{class_index}/x.jpeg", wordnet_id, 10)
        for parent in ("imagenet-sketch", "imagenet-sketch/sketch"):  # Kaggle's version contains the tree twice
            write_jpeg(directory, f"{parent}/{wordnet_id}/sketch_0.JPEG", wordnet_id, 11)
    for wordnet_id in WORDNET_IDS[3:5]:
        write_jpeg(directory, f"imagenet-r/{wordnet_id}/art_0.jpg", wordnet_id, 12)
    (directory / "imagenet-r/README.txt").touch()


def write_imagenet_ood_sets(directory):
    for wordnet_id in WORDNET_IDS[3:5]:
        write_jpeg(directory, f"imagenet-o/{wordnet_id}/x.JPEG", f"not {wordnet_id}", 0)
    for index in range(3):
        write_jpeg(directory, f"iNaturalist/images/{index}.jpg", "plant", index)
        write_jpeg(directory, f"openimage-o/{index:016x}.jpg", "open", index)
    (directory / "openimage_o.txt").write_text(f"{0:016x}.jpg\n{2:016x}.jpg\n")
    write_dtd(directory)


def write_dtd(directory):
    write_photos(directory / "dtd/images", {"banded": 2, "bubbly": 2, "waffled": 1})
    (directory / "dtd/images/waffled/.directory").touch()
    (directory / "dtd/labels").mkdir()


def write_inaturalist(directory):
    """Write iNaturalist 2018 and DTD. Image ids are not list indices, and annotations are in reverse order."""
    for split, first_index, class_sizes in (("train", 0, {0: 22, 10: 21, 2: 3}), ("val", 100, {0: 3, 10: 3, 2: 3})):
        images = []
        annotations = []
        for category_id, image_count in class_sizes.items():
            for index in range(first_index, first_index + image_count):
                path = f"train_val2018/Aves/{category_id}/{index:032x}.jpg"
                write_jpeg(directory / "inat2018", path, str(category_id), index)
                image_id = 7 * len(images)
                images.append({"id": image_id, "file_name": path})
                annotations.append({"image_id": image_id, "category_id": category_id})
        content = {"images": images, "annotations": annotations[::-1]}
        (directory / f"inat2018/{split}2018.json").write_text(json.dumps(content))
    write_dtd(directory)
    return directory


def write_cifar(directory):
    """Write PNG copies of CIFAR-100 and CIFAR-10, and DTD."""
    for split, first_index, image_count in (("train", 0, 24), ("test", 100, 6)):
        for label in ("apple", "bear", "cloud"):
            for index in range(image_count):
                image = make_image(label, first_index + index, (32, 32))
                save_image(image, directory / f"cifar100/{split}/{label}/{index}.png")
    write_photos(directory / "cifar10/test", {"ship": 4})
    write_photos(directory / "cifar10/train", {"ship": 2}, first=10)
    write_dtd(directory)
    return directory
