"""The metric paper's five-fold table: three collaborative baselines, and the learned metric."""

from data import QUICK_BACKBONE, load, parse_arguments

import crckit


def main() -> None:
    arguments = parse_arguments(__doc__, "vgg19")
    images, labels = load(arguments.data, arguments.root)
    # Every layout offers the whole-image vector, which all but PCRC read: 4,096 values in VGG-19.
    extractor = crckit.RegionFeatures(arguments.backbone)
    if arguments.quick:
        extractor.set_params(regions=5, **QUICK_BACKBONE)
    table = crckit.compare(
        ["crc", "pcrc", "procrc", "dml-crc", "dml-procrc"],
        images,
        labels,
        extractor=extractor,
        cv=2 if arguments.quick else 5,
        fine_tune=arguments.fine_tune,
    )
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
