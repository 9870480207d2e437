"""CRC's and ProCRC's defaults against a grid search, unequal classes and doubled rows.

python -m benchmarks.robustness DATA [--backbone NAME]
"""

from pathlib import Path
from typing import Any

import click
import numpy as np
from sklearn.model_selection import GridSearchCV

import crckit
from crckit.base.labels import shuffled_ranks
from crckit.cli import options

ALPHAS = [0.001, 0.01, 0.1, 1, 10]
GRIDS = {"crc": {"alpha": ALPHAS, "rule": ["residual", "regularized"]}, "procrc": {"alpha": ALPHAS}}


@click.command(help=__doc__)
@click.argument("data", type=options.EXISTING)
@options.model_options
def main(data: Path, **settings: Any) -> None:
    extractor, heads = options.build(GRIDS, fine_tune=None, **settings)
    (images, y), (tests, truth) = (crckit.load_images(data / part) for part in ("train", "test"))
    X, queries = (extractor.transform(part).view("whole").numpy() for part in (images, tests))
    targets = np.unique(y, return_inverse=True)[1]
    # Every second class keeps a tenth of its rows.
    cut = (targets % 2 == 0) | (shuffled_ranks(targets, 0) < np.bincount(targets)[targets] / 10)

    def score(model: Any, rows: Any = slice(None)) -> str:
        return f"{model.fit(X[rows], y[rows]).score(queries, truth):.2%}"

    print(f"{data.name} {extractor.backbone} probe: 10:1 {score(crckit.ProbeClassifier(), cut)}")
    for head, (name, grid) in zip(heads, GRIDS.items(), strict=True):
        print(
            f"  {name}: default {score(head)}, searched {score(GridSearchCV(head, grid))}, "
            f"doubled {score(head, np.tile(np.arange(len(y)), 2))}, 10:1 {score(head, cut)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
