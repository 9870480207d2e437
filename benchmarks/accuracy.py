"""Test accuracy of heads with their default settings.

python -m benchmarks.accuracy DATA --head probe --head hiergat [--fine-tune]

DATA holds train/ and test/, each with a folder for each class. Every row gives the difference from
the first head, with its paired standard error over the test images.
"""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline

import crckit
from benchmarks.recipe import PlainRecipe
from crckit.base.labels import pick_evenly
from crckit.cli import options


@click.command(help=__doc__)
@click.argument("data", type=options.EXISTING)
@click.option("--head", "names", multiple=True, required=True, help=options.HEAD_NAMES)
@click.option("--fine-tune/--frozen", default=False)
@click.option("--seed", "seeds", type=int, multiple=True, default=[0])
@click.option("--per-class", type=int, help="Train on this many photos of each class.")
@click.option("--plain-epochs", type=int, help="Also run the plain timm recipe for this long.")
@click.option(
    "--pace",
    "paces",
    type=float,
    multiple=True,
    default=[0.3, 1, 3],
    help="Multiples of its usual rate, to choose from on validation photos.",
)
@options.model_options
def main(
    data: Path,
    names: list[str],
    seeds: list[int],
    per_class: int,
    plain_epochs: int,
    paces: list[float],
    **settings: Any,
) -> None:
    (images, labels), test = (crckit.load_images(data / part) for part in ("train", "test"))
    if per_class:
        classes, targets = np.unique(labels, return_inverse=True)
        rows = pick_evenly(targets, per_class * len(classes))
        images, labels = images[rows], labels[rows]
    extractor, heads = options.build(names, **settings)
    reference: list[np.ndarray] = []

    def report(name: str, model: Any, test_input: Any, seconds: float) -> None:
        result = crckit.evaluate(model, test_input, test[1])
        reference.append(result.is_right.astype(float))
        gain = 100 * (reference[-1] - reference[0])
        print(
            f"{data.name} ({len(images)}) {extractor.backbone} {name}: {result.accuracy:.2%}, "
            f"{gain.mean():+.2f} ± {gain.std() / np.sqrt(len(gain)):.2f}, "
            f"calibration error {result.calibration_error:.3f}, fit {seconds:.0f} s",
            flush=True,
        )

    for name, head in zip(names, heads, strict=True):
        is_seeded = "random_state" in head.get_params()
        for seed in seeds if is_seeded else seeds[:1]:
            start = time.perf_counter()
            head.set_params(**{"random_state": seed} if is_seeded else {})
            model = make_pipeline(extractor, head).fit(images, labels)
            is_tuned = getattr(head, "fine_tuned_", False)
            label = f"{name}, {'tuned' if is_tuned else 'frozen'}, seed {seed}"
            label += f", metric share {head.metric_share_}" if "dml" in name else ""
            label += f", texture share {head.texture_share_}" if name == "hiergat" else ""
            report(label, model, test[0], time.perf_counter() - start)
            if is_tuned and name == "linear":
                crc = crckit.CRCClassifier().fit(model.transform(images), labels)
                report(f"crc on {label}", crc, model.transform(test[0]), 0)

    if plain_epochs:
        recipe = PlainRecipe(
            extractor.backbone, plain_epochs, paces[0], seeds[0], extractor.image_size
        )
        if paces[1:]:
            fifth = StratifiedShuffleSplit(1, test_size=0.2, random_state=0)
            search = GridSearchCV(recipe, {"pace": paces}, cv=fifth, refit=False)
            recipe.set_params(**search.fit(images, labels).best_params_)
        start = time.perf_counter()
        recipe.fit(images, labels)
        report(f"plain recipe, pace {recipe.pace}", recipe, test[0], time.perf_counter() - start)


if __name__ == "__main__":
    main()
