"""Every public entry at two sizes, with peak memory, to show what grows faster than its job."""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import psutil
from sklearn.pipeline import make_pipeline

import crckit
from benchmarks.photos import RESNET
from benchmarks.solvers import blobs
from crckit.registry import OURS, create


def measure(name: str, work: Callable[[], Any]) -> None:
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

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


def on_photos(data: Path, device: str, folder: Path) -> None:
    images, labels = crckit.load_images(data / "train")
    extractor = crckit.RegionFeatures(RESNET, device=device)
    measure(f"extract {len(images)} photos", lambda: extractor.transform(images).view("whole"))
    graph = make_pipeline(extractor, crckit.HierGATClassifier(fine_tune=False))
    crc, file = make_pipeline(extractor, crckit.CRCClassifier()), folder / "model.crckit"
    works: dict[str, Callable[[], Any]] = {
        "hiergat: fit, cached": lambda: graph.fit(images, labels),
        "pcrc: fit, cached": lambda: crckit.PCRCClassifier().fit(
            extractor.transform(images), labels
        ),
        "crc: fit, cached": lambda: crc.fit(images, labels),
        "compare 3 heads": lambda: crckit.compare(
            ["crc", "procrc", "linear"], images, labels, extractor=extractor
        ),
        "save": lambda: crckit.save(graph, file),
        "load": lambda: crckit.load(file),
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
    commands = {
        "crckit --help": ["--help"],
        "crckit predict, one photo": ["predict", file, images[0]],
        "crckit evaluate --report": [
            "evaluate",
            file,
            data / "test",
            "--report",
            folder / "r.html",
        ],
    }
    for name, arguments in commands.items():
        command = [sys.executable, "-m", "crckit", *arguments]
        measure(name, partial(subprocess.run, command, check=True, capture_output=True))


def run(data: Path, device: str) -> None:
    print("\n| Entry | Time | Rise in this process's memory |\n|---|---|---|")
    on_arrays(device)
    with tempfile.TemporaryDirectory() as folder:
        on_photos(data, device, Path(folder))
