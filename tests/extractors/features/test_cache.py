import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch import nn

from crckit import CRCClassifier, PCRCClassifier, clear_cache
from extractors.features import cache
from tests import tiny

GRID = {"regionfeatures__regions": [3, 6], "pcrcclassifier__alpha": [0.01, 1.0]}


def sweep(photos, n_jobs=None, **parameters):
    model = make_pipeline(tiny.regions(**parameters), PCRCClassifier())
    search = GridSearchCV(model, GRID, cv=2, scoring="neg_log_loss", n_jobs=n_jobs)
    return search.fit(*photos).cv_results_["mean_test_score"]


def test_a_search_sees_each_image_once_and_scores_the_same(photos, counts):
    cached = sweep(photos)

    assert counts == {"decoded": 30, "encoded": 30}
    np.testing.assert_array_equal(cached, sweep(photos, cache=None))
    assert counts["encoded"] == 30 + 9 * 30


def test_a_folder_serves_other_processes_and_later_runs(photos, counts, tmp_path):
    in_workers = sweep(photos, n_jobs=2, cache=tmp_path)
    clear_cache()

    np.testing.assert_allclose(sweep(photos, cache=tmp_path), in_workers, rtol=1e-6)
    assert not counts


def test_searches_that_fine_tune_share_the_decoded_images(photos, counts):
    model = make_pipeline(tiny.regions(), tiny.head("linear", max_epochs=1))
    frozen = np.array(tiny.regions(cache=None).transform(photos[0]))
    counts.clear()

    GridSearchCV(model, {"linearheadclassifier__learning_rate": [1e-3, 1e-2]}, cv=2).fit(*photos)

    assert counts["decoded"] == 30
    np.testing.assert_array_equal(tiny.regions().transform(photos[0]), frozen)


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_changed_file_is_never_stale(photos, tmp_path, in_folder):
    extractor = tiny.whole(cache=tmp_path / "cache" if in_folder else "memory")
    for source in photos[0][[0, 15, 0]]:
        shutil.copy2(source, tmp_path / "photo.jpg")
        expected = tiny.whole(cache=None).transform([source])
        np.testing.assert_array_equal(extractor.transform([tmp_path / "photo.jpg"]), expected)


@pytest.mark.parametrize(
    "change", [{"image_size": 48}, {"random_state": 5}, {"precision": "bfloat16"}]
)
def test_changed_settings_are_never_stale(photos, change):
    np.asarray(tiny.whole().transform(photos[0]))
    expected = tiny.whole(cache=None, **change).transform(photos[0])

    np.testing.assert_array_equal(tiny.whole(**change).transform(photos[0]), expected)


def test_changed_weights_are_never_stale(photos):
    module = nn.Conv2d(3, 4, 8, stride=8, bias=False)
    before = np.array(tiny.whole(backbone=module).transform(photos[0]))
    module.weight.data *= 2

    np.testing.assert_allclose(tiny.whole(backbone=module).transform(photos[0]), 2 * before, 1e-5)


@pytest.mark.parametrize("damage", ["cut", "zeroed", "swapped"])
def test_damaged_entries_are_made_again(photos, tmp_path, damage):
    expected = np.array(tiny.regions(cache=tmp_path).transform(photos[0]))
    for folder in tmp_path.iterdir():
        another = next(folder.iterdir()).read_bytes()
        for entry in folder.iterdir():
            own = entry.read_bytes()
            zeroed = own[:-60] + bytes(40) + own[-20:]
            entry.write_bytes({"cut": own[:-3], "zeroed": zeroed, "swapped": another}[damage])

    np.testing.assert_array_equal(tiny.regions(cache=tmp_path).transform(photos[0]), expected)


def refuse(path, target):
    raise PermissionError(13, "Access is denied")


def test_a_cache_that_cannot_be_written_does_not_end_the_fit(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("pathlib.Path.replace", refuse)

    with pytest.warns(UserWarning, match="cache.*denied") as caught:
        model = make_pipeline(tiny.whole(cache=tmp_path), CRCClassifier()).fit(*photos)

    assert model.score(*photos) > 0.9 and len(caught) <= 3


def test_an_entry_that_another_process_holds_open_is_left_quietly(tmp_path, monkeypatch, recwarn):
    store = cache.FolderStore(tmp_path, 2**30)
    store.put("key", torch.ones(3))
    monkeypatch.setattr("pathlib.Path.replace", refuse)

    store.put("key", torch.ones(3))

    assert store.get("key").tolist() == [1, 1, 1] and not recwarn


def test_concurrent_writers_leave_whole_entries(tmp_path):
    def write_and_read(number):
        store = cache.FolderStore(tmp_path, 2**30)
        store.put("key", torch.full((50_000,), float(number)))
        return store.get("key").unique().numel()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {1}
    assert [file.name for file in tmp_path.iterdir()] == ["key.entry"]


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_full_store_keeps_what_it_holds(tmp_path, in_folder):
    store = cache.FolderStore(tmp_path, 13_000) if in_folder else cache.MemoryStore(13_000)
    for number in range(10):
        store.put(str(number), torch.zeros(1000))

    assert [number for number in range(10) if store.get(str(number)) is not None] == [0, 1, 2]


def test_a_search_runs_on_a_dask_cluster(photos, tmp_path):
    import joblib
    from distributed import Client, LocalCluster

    model = make_pipeline(tiny.regions(cache=tmp_path), CRCClassifier())
    search = GridSearchCV(model, {"crcclassifier__alpha": [0.01, 1]}, cv=2, scoring="neg_log_loss")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        LocalCluster(host="127.0.0.1", processes=True, **options) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        remote = search.set_params(n_jobs=-1).fit(*photos).cv_results_["mean_test_score"]
        assert any(client.run(lambda: "timm" in __import__("sys").modules).values())

    local = search.set_params(n_jobs=None).fit(*photos).cv_results_["mean_test_score"]
    np.testing.assert_allclose(remote, local, rtol=1e-6)
