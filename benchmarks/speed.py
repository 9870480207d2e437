"""Time crckit beside its alternatives, and print Markdown tables.

OPENBLAS_THREAD_TIMEOUT=4 python -m benchmarks.speed DATA [PART ...] [--photos N]

DATA holds train/ and test/, each with 37 or more class folders of at least 20 JPEG files. The
variable stops NumPy's and SciPy's idle threads from slowing the baselines.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import torch

from benchmarks import photos, solvers, survey
from benchmarks.timing import HEADER

PARTS: dict[str, Callable[[Path, str], None]] = {
    "solvers": solvers.run,
    "features": photos.features,
    "latency": photos.latency,
    "tuning": photos.tuning,
    "metric": photos.metric_epoch,
    "sweep": photos.sweep,
    "cache": photos.cache,
    "survey": survey.run,
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--photos", "n_photos", default=photos.N_PHOTOS, help="For the features part.")
def main(data: Path, parts: list[str], n_photos: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads\n")
    print(HEADER)
    work = PARTS | {"features": partial(photos.features, n_photos=n_photos)}
    for name in parts or PARTS:
        work[name](data, device)


if __name__ == "__main__":
    main()
