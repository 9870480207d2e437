"""Every public entry at two sizes, with peak memory, to show what grows faster than its job."""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import psutil
from sklearn.pipeline import make_pipeline

import crckit
from benchmarks.photos import RESNET
from benchmarks.solvers import blobs
from crckit.base.registry import OURS, create


def memory_in_use() -> int:
    """Bytes that this process and its commands hold."""
    process = psutil.Process()
    total = process.memory_info().rss
    with suppress(psutil.NoSuchProcess):
        total += sum(child.memory_info().rss for child in process.children())
    return total


def measure(name: str, work: Callable[[], Any]) -> None:
    done, sizes = threading.Event(), [memory_in_use()]

    def watch() -> None:
        while not done.wait(0.05):
            sizes.append(memory_in_use())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    done.set()
    print(f"| {name} | {seconds:.3g} s | {(max(sizes) - sizes[0]) / 1e6:.0f} MB |", flush=True)


def on_arrays(device: str) -> None:
    for name in list(OURS["heads"])[1:]:
        head = create("heads", name).set_params(device=device)
        head.set_params(**{"fine_tune": False} if "fine_tune" in head.get_params() else {})
        for n_rows in (20_000, 2000):
            X, y, queries, _ = blobs(n_rows, 100_000, 384, 50)
            measure(f"{name}: fit {n_rows:,} × 384", partial(head.fit, X, y))
        for count in (1, 100_000):
            measure(f"{name}: predict {count:,}", partial(head.predict_proba, queries[:count]))
        if name == "crc":
            measure("crc: explain 10,000", partial(head.explain, queries[:10_000]))
            measure("crc: loo_predict", head.loo_predict)
    X, y, *_ = blobs(500_000, 0, 384, 100)
    measure("crc: fit 500,000 × 384", partial(crckit.CRCClassifier(device=device).fit, X, y))


def on_photos(images: np.ndarray, labels: np.ndarray, device: str, folder: Path) -> None:
    extractor = crckit.RegionFeatures(RESNET, device=device, cache=folder)
    measure(f"extract {len(images):,} photos", lambda: extractor.transform(images).view("whole"))
    graph = make_pipeline(extractor, crckit.HierGATClassifier(fine_tune=False))
    crc, file = make_pipeline(extractor, crckit.CRCClassifier()), folder / "model.crckit"
    tables: list[pd.DataFrame] = []
    works: dict[str, Callable[[], Any]] = {
        "hiergat: fit, cached": lambda: graph.fit(images, labels),
        "pcrc: fit, cached": lambda: crckit.PCRCClassifier().fit(
            extractor.transform(images), labels
        ),
        "crc: fit, cached": lambda: crc.fit(images, labels),
        "compare 3 heads": lambda: tables.append(
            crckit.compare(["crc", "procrc", "linear"], images, labels, extractor=extractor)
        ),
        "save": lambda: crckit.save(graph, file),
        "load": lambda: crckit.load(file),
        "SweepDisplay": lambda: crckit.SweepDisplay.from_comparison(tables[0]),
        "TrainingCurveDisplay": lambda: crckit.TrainingCurveDisplay.from_estimator(graph),
        "RegionsDisplay": lambda: crckit.RegionsDisplay.from_estimator(graph, images[0]),
        "EvidenceDisplay": lambda: crckit.EvidenceDisplay.from_estimator(graph, images[:8]),
        "ClusterDisplay": lambda: crckit.ClusterDisplay.from_estimator(graph, images, labels),
        "EmbeddingDisplay": lambda: crckit.EmbeddingDisplay.from_estimator(graph, images, labels),
        "RebuildDisplay": lambda: crckit.RebuildDisplay.from_estimator(crc, images[:4], images),
        "MistakesDisplay": lambda: crckit.MistakesDisplay.from_estimator(crc, images, labels),
    }
    for name, work in works.items():
        measure(name, work)
        plt.close("all")


def on_the_command_line(images: np.ndarray, labels: np.ndarray, folder: Path) -> None:
    table, file = folder / "photos.csv", folder / "crc.crckit"
    pd.DataFrame({"path": images, "label": labels}).to_csv(table, index=False)
    model = ["--head", "crc", "--backbone", RESNET, "--cache", folder]
    commands: dict[str, list[Any]] = {
        "crckit --help": ["--help"],
        "crckit fit, cached": ["fit", table, "-o", file, *model],
        "crckit compare, cached": ["compare", table, *model],
        "crckit predict, one photo": ["predict", file, images[0]],
        "crckit evaluate --report, cached": [
            "evaluate",
            file,
            table,
            "--report",
            folder / "r.html",
        ],
    }
    for name, arguments in commands.items():
        command = [sys.executable, "-m", "crckit", *arguments]
        measure(name, partial(subprocess.run, command, check=True, capture_output=True))


def run(data: Path, device: str) -> None:
    print("\n| Entry | Time | Rise in memory |\n|---|---|---|")
    on_arrays(device)
    parts = [crckit.load_images(data / part) for part in ("train", "test")]
    images, labels = map(np.concatenate, zip(*parts, strict=True))
    for step in (10, 1):
        with tempfile.TemporaryDirectory() as folder:
            on_photos(images[::step], labels[::step], device, Path(folder))
            on_the_command_line(images[::step], labels[::step], Path(folder))
