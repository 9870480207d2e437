"""The metric paper's table: three collaborative baselines, and the learned metric."""

from data import QUICK_BACKBONE, load, parse_arguments
from sklearn.pipeline import make_pipeline
from tables import Experiment, show

import crckit


def main() -> None:
    arguments = parse_arguments(__doc__, "vgg19")
    experiment = Experiment(*load(arguments.data, arguments.root), arguments)
    # All but PCRC read the whole-image vector, which has 4,096 values in VGG-19.
    extractor = crckit.RegionFeatures(
        arguments.backbone, image_size=arguments.image_size, pooling="mean", zoom=False
    )
    if arguments.quick:
        extractor.set_params(regions=5, **QUICK_BACKBONE)
    heads = {
        "CRC": crckit.CRCClassifier(),
        "PCRC": crckit.PCRCClassifier(),
        "ProCRC": crckit.ProCRCClassifier(),
        "DML-CRC, the paper's metric": crckit.DMLCRCClassifier(
            fine_tune=False, metric="residual", metric_share=1.0, kernel="linear"
        ),
        "DML-CRC, no kernel": crckit.DMLCRCClassifier(fine_tune=False, kernel="linear"),
        "DML-CRC": crckit.DMLCRCClassifier(fine_tune=False),
        "DML-ProCRC": crckit.DMLProCRCClassifier(fine_tune=False),
    }
    if arguments.fine_tune:
        heads |= {
            "DML-CRC, tuned": crckit.DMLCRCClassifier(),
            "DML-ProCRC, tuned": crckit.DMLProCRCClassifier(),
            "A linear head, tuned": crckit.LinearHeadClassifier(),
        }
    models = {name: make_pipeline(extractor, head) for name, head in heads.items()}
    rows = [{"head": name} | experiment.row(model, models["CRC"]) for name, model in models.items()]
    show("Each head against CRC", rows)


if __name__ == "__main__":
    main()
