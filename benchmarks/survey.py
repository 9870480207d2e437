"""Commands and functions at a usual size and ten times it, to show what grows too fast.

OMP_NUM_THREADS=1 python -m benchmarks.survey DATA [--only PATTERN]

The photos are small crops of those in DATA/train, and the network is tiny, so that crckit's own
work shows. Each entry has a new process, whose imports are not counted.
"""

import gc
import io
import multiprocessing
import pkgutil
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import chdir, redirect_stderr
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil
from PIL import Image

import crckit
from benchmarks.solvers import blobs
from crckit.base.registry import OURS, create
from crckit.cli import commands, options
from extractors.reading.decoding import preview

type Work = Callable[[], Any]

N_PHOTOS, N_FILES, N_ROWS = 300, 3000, 2000  # the usual sizes
SIDE = 96
NETWORK = f"--backbone test_resnet --weights none --image-size {SIDE} --device DEVICE"
COMMANDS = {  # in order, since the first two write the models that later entries read
    "fit --head crc": f"fit train -o crc.crckit --head crc {NETWORK}",
    "fit --frozen --epochs 1": f"fit train -o graph.crckit --frozen --epochs 1 {NETWORK}",
    "audit": f"audit train -o out.csv --report out.html {NETWORK}",
    "compare": f"compare train -o out.csv --head crc --head procrc {NETWORK}",
    "predict": "predict crc.crckit test -o out.csv --coverage 0.9 --device DEVICE",
    "evaluate": "evaluate crc.crckit test -o out.csv --report out.html --device DEVICE",
    "add": "add crc.crckit test -o out.crckit --device DEVICE",
    "info": "info crc.crckit -o out.csv",
    "export": "export crc.crckit -o out.onnx",
}
LOADERS = {"a folder": "files", "a table": "paths.csv", "a table of ids": "ids.csv"}
CONTAINERS: dict[str, Callable[[np.ndarray], Any]] = {
    "paths": pd.Series,
    "PIL images": lambda paths: [Image.open(path).copy() for path in paths],
    "an array": lambda paths: np.stack([np.asarray(Image.open(path)) for path in paths]),
}
USES: dict[str, Callable[[Any, np.ndarray, np.ndarray], Any]] = {
    "predict_proba": lambda head, X, y: head.predict_proba(X),
    "score_samples": lambda head, X, y: head.score_samples(X),
    "predict_sets": lambda head, X, y: crckit.predict_sets(head, X),
    "evaluate": lambda head, X, y: _all_scores(crckit.evaluate(head, X, y)),
    "explain": lambda head, X, y: head.explain(X),
    "partial_fit": lambda head, X, y: head.partial_fit(X, y),
    "audit": lambda head, X, y: crckit.audit(X, y),
}


def _all_scores(result: Any) -> tuple:
    return result.scores(), result.intervals(), result.per_class(), result.most_confused()


def lay_out(data: Path, folder: Path) -> None:
    """Write train/ and test/, and a folder of empty files with two tables that list them."""
    paths, labels = crckit.load_images(data / "train")
    scale, rng = int(folder.name), np.random.default_rng(0)
    shrunk = cache(lambda row: preview(Path(paths[row]), 2 * SIDE))
    for number, row in enumerate(rng.integers(len(paths), size=2 * scale * N_PHOTOS)):
        file = folder / ("train", "test")[number % 2] / labels[row] / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        left, top = rng.uniform(0, 0.5, 2)
        box = np.multiply([left, top, left + 0.5, top + 0.5], shrunk(row).size * 2)
        shrunk(row).resize((SIDE, SIDE), box=tuple(box)).save(file)
    files = [Path("files", f"class {n // 100}", f"photo{n}.jpg") for n in range(scale * N_FILES)]
    for file in files:
        (folder / file.parent).mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    table.to_csv(folder / "paths.csv")
    table.assign(path=[file.stem for file in files]).to_csv(folder / "ids.csv")


def command(name: str, scale: int, device: str) -> Work:
    arguments = COMMANDS[name].replace("DEVICE", device).split()

    def work() -> None:
        if commands.main(arguments, standalone_mode=False):
            raise RuntimeError(f"crckit {' '.join(arguments)} failed.")

    return work


def loader(name: str, scale: int, device: str) -> Work:
    return partial(crckit.load_images, LOADERS[name])


def container(name: str, scale: int, device: str) -> Work:
    images = CONTAINERS[name](crckit.load_images("test")[0])
    return partial(crckit.load("crc.crckit")[0].transform, images)


def display(name: str, scale: int, device: str) -> Work:
    arguments = crckit.load("graph.crckit"), *crckit.load_images("test")
    return partial(getattr(crckit, name).from_estimator, *arguments)


def fit(name: str, scale: int, device: str) -> Work:
    X, y, *_ = blobs(scale * N_ROWS, 0, 384, 50)
    return partial(create("heads", name).set_params(device=device).fit, X, y)


def use(name: str, scale: int, device: str) -> Work:
    X, y, *new = blobs(N_ROWS, scale * N_ROWS, 384, 50)
    return partial(USES[name], crckit.CRCClassifier(device=device).fit(X, y), *new)


PARTS: list[tuple[str, Callable[[str, int, str], Work], Any]] = [
    (f"`crckit {{}}`, {N_PHOTOS} photos", command, COMMANDS),
    (f"`load_images` from {{}}, {N_FILES:,} files", loader, LOADERS),
    (f"`transform` from {{}}, {N_PHOTOS} photos", container, CONTAINERS),
    (f"`{{}}`, {N_PHOTOS} photos", display, ["ClusterDisplay", "MistakesDisplay"]),
    (f"{{}}: `fit`, {N_ROWS:,} rows", fit, OURS["heads"]),
    (f"`{{}}`, {N_ROWS:,} rows", use, USES),
]


def measure(prepare: Callable, name: str, folder: Path, device: str) -> str:
    """Give one entry's CPU time and its greatest rise in memory."""
    with chdir(folder), redirect_stderr(io.StringIO()):
        work, process = prepare(name, int(folder.name), device), psutil.Process()
        gc.freeze()  # or a collection would copy the pages that are shared with the parent
        sizes, start = [process.memory_info().rss], time.process_time()
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(work)
            while wait([job], timeout=0.01).not_done:
                sizes.append(process.memory_info().rss)
        job.result()
    return f"{time.process_time() - start:.2f} s, {(max(sizes) - sizes[0]) / 1e6:.0f} MB"


def run(data: Path, device: str, only: str = "") -> None:
    context = multiprocessing.get_context("forkserver")
    modules = pkgutil.walk_packages(crckit.__path__, "crckit.")
    context.set_forkserver_preload(["timm", *(module.name for module in modules)])
    fresh = ProcessPoolExecutor(1, context, max_tasks_per_child=1)
    print("\n| Entry | Usual size | Ten times it |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, fresh as pool:
        folders = [Path(scratch, str(scale)) for scale in (1, 10)]
        for folder in folders:
            lay_out(data, folder)
        for title, prepare, names in PARTS:
            for name in (name for name in names if re.search(only, title.format(name))):
                cells = pool.map(partial(measure, prepare, name, device=device), folders)
                print(f"| {title.format(name)} | {' | '.join(cells)} |", flush=True)


@click.command(help=__doc__)
@click.argument("data", type=options.EXISTING)
@click.option("--only", default="", help="Entries on photos need those of `crckit fit` too.")
def main(data: Path, only: str) -> None:
    run(data, "cpu", only)


if __name__ == "__main__":
    main()
