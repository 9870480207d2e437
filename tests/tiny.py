"""Small extractors and heads, on a real timm architecture with random weights."""

import crckit
from crckit.base.registry import create

BACKBONE = {"backbone": "test_resnet", "weights": None, "image_size": 64, "precision": "float32"}
TRAINABLE = ["hiergat", "linear", "dml-crc", "dml-procrc"]
HEADS = [*TRAINABLE, "crc", "procrc", "pcrc"]


def regions(**parameters):
    return crckit.RegionFeatures(**BACKBONE | {"regions": 5, "n_layers": 2} | parameters)


def whole(**parameters):
    return crckit.GlobalFeatures(**BACKBONE | parameters)


def head(name, **parameters):
    estimator = create("heads", name)
    small = {"max_epochs": 2, "head_dim": 8, "batch_size": 8}
    small = {key: value for key, value in small.items() if key in estimator.get_params()}
    return estimator.set_params(**small | parameters)
