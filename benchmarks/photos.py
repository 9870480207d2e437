"""Extraction, fine-tuning and sweeps, from JPEG files to results with set-up included."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import crckit
from benchmarks import peers
from benchmarks.timing import Run, report, timed
from crckit.base.labels import pick_evenly
from extractors.reading.decoding import preview
from extractors.runtime.devices import resolve_device, resolve_precision
from extractors.transformers import DEFAULT_BACKBONE

XCEPTION, RESNET = "legacy_xception", "resnet18.a1_in1k"
LARGE = XCEPTION, DEFAULT_BACKBONE
EPOCHS, CALLS = 4, 20
FIRST_PHOTOS = peers.GPU_BATCH_SIZE  # these pay for compiling and warming up
N_PHOTOS = 11 * FIRST_PHOTOS


def sample(folder: Path, n_classes: int, per_class: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = crckit.load_images(folder)
    targets = np.unique(labels, return_inverse=True)[1]
    rows = pick_evenly(targets, n_classes * per_class, np.flatnonzero(targets < n_classes))
    return images[rows], targets[rows]


def extractor(name: str, device: str, **parameters: Any) -> Any:
    """Each call builds its own network, as each baseline does."""
    return crckit.GlobalFeatures(peers.timm_model(name), device=device, **parameters)


def timm_baselines(device: str) -> dict[str, bool]:
    """timm as it comes and, where crckit reduces its precision, tuned to match."""
    is_reduced = resolve_precision("auto", resolve_device(device)).itemsize == 2
    return {"timm": False} | ({"timm, bfloat16, channels last": True} if is_reduced else {})


def _runtimes(name: str, device: str) -> dict[str, Callable[[], peers.Pass]]:
    dtype = resolve_precision("auto", resolve_device(device))
    eager = partial(peers.torch_runtime, name, device, dtype)
    runtimes = {"timm": eager, "torch.compile": partial(eager, compiled=True)}
    if device == "cpu":
        runtimes["OpenVINO"] = partial(peers.openvino_runtime, name, dtype)
    return {f"{title}, {dtype}".replace(", torch.", ", "): it for title, it in runtimes.items()}


def _frozen_pass(name: str, device: str) -> peers.Pass:
    fitted = extractor(name, device).fit()
    return lambda paths: fitted.transform(paths).view("whole")


def _graph_pass(name: str, device: str) -> peers.Pass:
    fitted = crckit.RegionFeatures(peers.timm_model(name), device=device, cache=None).fit()
    return lambda paths: fitted.transform(paths).with_texture().view("regions")


def _whole_and_steady(set_up: Callable[[], peers.Pass], images: np.ndarray) -> tuple[Run, float]:
    """Time a pass with its set-up, and give the images a second after the first few."""
    ready = timed(set_up)
    first, rest = (timed(partial(ready.result, part)) for part in np.split(images, [FIRST_PHOTOS]))
    whole = Run(ready.seconds + first.seconds + rest.seconds, None)
    return whole, (len(images) - FIRST_PHOTOS) / rest.seconds


def features(
    data: Path, device: str, names: tuple[str, ...] = (*LARGE, RESNET), n_photos: int = N_PHOTOS
) -> None:
    """Time one frozen pass in each runtime, and what the graph head asks for instead."""
    n_photos = FIRST_PHOTOS * max(2, n_photos // FIRST_PHOTOS)  # so that no batch is short
    images = crckit.load_images(data / "train")[0][:n_photos]
    if len(images) < n_photos:
        raise ValueError(f"{data / 'train'} has {len(images)} photos, fewer than {n_photos}.")
    for name in names:
        ours, our_rate = _whole_and_steady(partial(_frozen_pass, name, device), images)
        others = _runtimes(name, device)
        others["crckit's two looks, for the graph head"] = partial(_graph_pass, name, device)
        for baseline, set_up in others.items():
            theirs, rate = _whole_and_steady(set_up, images)
            check = f"steady {rate:.3g} and {our_rate:.3g} images/s"
            report(f"Features of {n_photos} photos, {name}", baseline, theirs, ours, check)


def latency(data: Path, device: str, names: tuple[str, ...] = LARGE) -> None:
    """Time one decoded photo to probabilities, by a model that is already loaded and warm."""
    images, targets = sample(data / "train", 4, 2)
    picture = preview(Path(images[0]), 256)
    for name in names:
        head = crckit.LinearHeadClassifier(fine_tune=False)
        model = make_pipeline(extractor(name, device, cache=None), head).fit(images, targets)
        ours = timed(partial(model.predict_proba, [picture]), CALLS)
        model[0].set_params(batch_size=1)
        alone = (
            f"{timed(partial(model.predict_proba, [picture]), CALLS).seconds:.3g} s at batch_size=1"
        )
        for baseline, tuned in timm_baselines(device).items():
            theirs = timed(partial(peers.timm_classifier(name, 4, device, tuned), picture), CALLS)
            report(f"One photo to probabilities, {name}", baseline, theirs, ours, alone)


def tuning(data: Path, device: str) -> None:
    for name, n_classes in ((RESNET, 16), (XCEPTION, 6)):
        training, testing = (sample(data / part, n_classes, 16) for part in ("train", "test"))

        def skorch(name: str = name, training: Any = training, n_classes: int = n_classes) -> Any:
            options = {"max_epochs": EPOCHS, "lr": 5e-4, "device": device}
            net = peers.skorch_net(peers.timm_model(name, n_classes), **options)
            return net.fit(peers.Photos(*training, training=True), training[1])

        def pipeline(name: str = name, training: Any = training) -> Any:
            head = crckit.LinearHeadClassifier(max_epochs=EPOCHS)
            return make_pipeline(extractor(name, device), head).fit(*training)

        theirs, ours = timed(skorch), timed(pipeline)
        check = f"{EPOCHS * len(training[0]) / ours.seconds:.0f} images/s"
        if name == RESNET:
            check += "; " + " and ".join(
                f"{run.result.score(*testing):.1%}" for run in (theirs, ours)
            )
        report(f"Fine-tuning, {name}", "skorch", theirs, ours, check)


def metric_epoch(data: Path, device: str) -> None:
    """Time one epoch, as half the difference between fits of three epochs and of one."""
    images, targets = sample(data / "train", 37, 20)
    features = crckit.GlobalFeatures(RESNET, device=device).transform(images)

    def epoch(kind: Any, share_trained: float) -> Run:
        short, long = (timed(partial(kind(max_epochs=n).fit, features, targets)) for n in (1, 3))
        return Run((long.seconds - short.seconds) / 2 / share_trained, None)

    plain = epoch(crckit.LinearHeadClassifier, 1)
    for kind in (crckit.DMLCRCClassifier, crckit.DMLProCRCClassifier):
        ours = epoch(kind, 1 - kind().validation_fraction)
        report(f"An epoch of {kind.__name__}", "the linear head", plain, ours, "for as many images")


def _search(model: Any, grid: dict[str, Any], data: tuple[np.ndarray, np.ndarray]) -> Any:
    return GridSearchCV(model, grid, cv=5, refit=False, error_score="raise").fit(*data)


def sweep(data: Path, device: str) -> None:
    photos = sample(data / "train", 5, 10)
    rates, decays = [0.001, 0.003, 0.01, 0.03], [0, 0.01, 0.1]
    shape = {"module__name": RESNET, "module__n_classes": 5}
    net = peers.skorch_net(peers.FrozenBackbone, max_epochs=3, device=device, **shape)
    theirs = timed(lambda: _search(net, {"lr": rates, "optimizer__weight_decay": decays}, photos))
    head = crckit.LinearHeadClassifier(fine_tune=False, max_epochs=3)
    model = make_pipeline(crckit.GlobalFeatures(RESNET, device=device), head)
    grid = {"learning_rate": rates, "weight_decay": decays}
    grid = {f"linearheadclassifier__{name}": values for name, values in grid.items()}
    ours = timed(lambda: _search(model, grid, photos))
    check = " and ".join(f"{run.result.best_score_:.1%}" for run in (theirs, ours))
    report("12 × 5 sweep, frozen linear head", "skorch", theirs, ours, check)


def cache(data: Path, device: str) -> None:
    photos = sample(data / "train", 12, 5)
    grid = {"crcclassifier__alpha": np.geomspace(1e-3, 10, 12)}

    def search(cache: str | None) -> Any:
        model = make_pipeline(
            crckit.RegionFeatures(cache=cache, device=device), crckit.CRCClassifier()
        )
        return _search(model, grid, photos).cv_results_["mean_test_score"]

    ours, theirs = timed(partial(search, "memory")), timed(partial(search, None))
    check = "same scores" if np.array_equal(ours.result, theirs.result) else "DIFFERENT SCORES"
    report("12 × 5 sweep, CRC", "cache=None", theirs, ours, check)
