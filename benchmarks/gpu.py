"""Run the GPU tests, then time crckit on a GPU beside its alternatives, on random weights.

python -m benchmarks.gpu DATA [PART ...]

DATA holds train/, with 37 or more class folders of at least 20 JPEG files.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from sklearn.pipeline import make_pipeline

import crckit
from benchmarks import peers, photos, recipe, solvers
from benchmarks.literal import LiteralModel
from benchmarks.timing import HEADER, Run, report, timed

BACKBONES = photos.XCEPTION, "vit_small_patch14_dinov2"  # without a tag, weights are random
N_CLASSES, EPOCHS = 37, 8


def tests(data: Path) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/test_gpu.py"]
    failed = subprocess.call(command, cwd=Path(__file__).parents[1], stdout=sys.stderr)
    print(f"| The GPU tests | | | | | {'FAILED' if failed else 'passed'} |", flush=True)


def _ours(name: str, training: Any, epochs: int) -> Any:
    extractor = crckit.RegionFeatures(peers.timm_model(name))
    return make_pipeline(extractor, crckit.HierGATClassifier(max_epochs=epochs)).fit(*training)


def _plain(name: str, training: Any, compiled: bool) -> float:
    model = recipe.plain_model(name, N_CLASSES).to("cuda", memory_format=torch.channels_last)
    optimizer = recipe.plain_optimizer(model, "vit" in name)
    if compiled:
        model.compile(mode="reduce-overhead")
    with torch.backends.cudnn.flags(enabled=True, benchmark=compiled):
        return recipe.train(model, optimizer, training, EPOCHS)


def _literal(name: str, training: Any) -> float:
    model = LiteralModel(peers.timm_model(name), N_CLASSES).cuda()
    return recipe.train(model, torch.optim.AdamW(model.parameters()), training, EPOCHS, False)


def tuning(data: Path) -> None:
    """Time whole fits from JPEG files, and then the steps alone, once all set-up is paid."""
    training = photos.sample(data / "train", N_CLASSES, 20)
    n_images = EPOCHS * len(training[0])
    for name in BACKBONES:
        first, ours, longer = (timed(partial(_ours, name, training, n * EPOCHS)) for n in (1, 1, 3))
        steps = Run((longer.seconds - ours.seconds) / 2, None)
        baselines = {
            "the plain recipe": partial(_plain, name, training, compiled=False),
            "the plain recipe, compiled": partial(_plain, name, training, compiled=True),
        }
        if name == photos.XCEPTION:
            baselines["the paper, literally"] = partial(_literal, name, training)
        for title, baseline in baselines.items():
            theirs = timed(baseline)
            report(f"A whole fit, {name}", title, theirs, ours, f"first: {first.seconds:.3g} s")
            rates = f"{theirs.result:.0f} and {n_images / steps.seconds:.0f} images/s"
            report("Its steps alone", title, Run(n_images / theirs.result, None), steps, rates)


PARTS = {
    "tests": tests,
    "tuning": tuning,
    "features": partial(photos.features, device="cuda", names=BACKBONES),
    "latency": partial(photos.latency, device="cuda", names=BACKBONES),
    "solvers": partial(solvers.on_synthetic_features, device="cuda"),
}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(data: Path, parts: list[str]) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("torch sees no CUDA device.")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}\n\n{HEADER}")
    for name in parts or PARTS:
        PARTS[name](data)  # type: ignore[operator]


if __name__ == "__main__":
    main()
