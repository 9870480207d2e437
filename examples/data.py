"""The examples' arguments and data: a folder, or one of the papers' benchmarks by name."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets

from crckit import load_images

BENCHMARKS = ("aircraft", "caltech256", "cifar100", "cub", "flowers102", "pets")
# Small enough for a test: a few seconds, and no download.
QUICK_BACKBONE: dict[str, Any] = {"backbone": "test_resnet", "weights": None, "image_size": 64}


def parse_arguments(description: str, backbone: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", help=f"a folder of classes, or one of {', '.join(BENCHMARKS)}")
    parser.add_argument("--backbone", default=backbone, help="a timm name (%(default)s)")
    parser.add_argument("--fine-tune", action="store_true", help="as the paper does; slow on a CPU")
    parser.add_argument("--image-size", type=int, default=224, help="in pixels (%(default)s)")
    parser.add_argument("--folds", type=int, default=5, help="of cross-validation (%(default)s)")
    parser.add_argument("--seeds", type=int, default=2, help="repeats of it (%(default)s)")
    parser.add_argument("--root", type=Path, default=Path("data"), help="for downloads")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    if parser.parse_args().quick:
        parser.set_defaults(folds=2, seeds=1)
    return parser.parse_args()


def load(data: str, root: Path) -> tuple[Any, Any]:
    """Give a folder's images and labels, or a benchmark's training part."""
    if data not in BENCHMARKS or Path(data).exists():
        return load_images(data)
    if data == "cub":  # torchvision has no loader for it
        return load_images(root / "CUB_200_2011" / "images")
    if data == "caltech256":
        return load_images(
            Path(datasets.Caltech256(root, download=True).root, "256_ObjectCategories")
        )
    if data == "cifar100":
        cifar = datasets.CIFAR100(root, download=True)
        return cifar.data, np.array(cifar.classes)[cifar.targets]
    if data == "pets":
        pets = datasets.OxfordIIITPet(root, download=True)
        return pets._images, pets._labels  # torchvision has no public list of the files
    if data == "aircraft":
        parts = [datasets.FGVCAircraft(root, "trainval", download=True)]
    else:
        parts = [datasets.Flowers102(root, split, download=True) for split in ("train", "val")]
    images = [image for part in parts for image in part._image_files]
    return images, [label for part in parts for label in part._labels]
