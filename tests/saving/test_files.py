import json
import pickle
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import crckit
from crckit import CRCClassifier, load, save
from crckit.saving import file as model_file
from tests import tiny
from tests.collaborative.formulas import classes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.crckit"


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.crckit"
    save(CRCClassifier().fit(*classes([4, 4], 5)), path)
    return path.read_bytes()


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    metadata |= change(metadata)
    metadata["checksum"] = model_file._checksum(metadata["model"])
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))


@pytest.mark.parametrize("name", tiny.HEADS)
def test_a_loaded_pipeline_is_the_saved_one(photos, photo_folder, path, name):
    model = make_pipeline(tiny.regions(), tiny.head(name, class_weight={"cardinal": 2})).fit(
        *photos
    )
    save(model, path)
    state = torch.get_rng_state()

    loaded = load(path)

    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_allclose(*(m.predict_proba(photos[0]) for m in (loaded, model)), atol=1e-6)
    for ours, theirs in zip(loaded, model, strict=True):
        assert ours.get_params() == theirs.get_params()
        assert vars(ours).keys() == vars(theirs).keys()
    assert photo_folder.name.encode() not in path.read_bytes()


def test_loading_needs_neither_the_weights_file_nor_a_download(photos, path, tmp_path):
    weights = tmp_path / "weights.pth"
    torch.save(timm.create_model("test_vit").state_dict(), weights)
    extractor = tiny.regions(backbone="test_vit", weights=weights, cache=tmp_path / "gone")
    model = make_pipeline(extractor, tiny.head("hiergat")).fit(*photos)
    save(model, path)
    expected = model.predict_proba(photos[0])
    weights.unlink()
    (tmp_path / "gone").rename(tmp_path / "moved")

    np.testing.assert_allclose(load(path).predict_proba(photos[0]), expected, atol=1e-6)
    assert not (tmp_path / "gone").exists()


def test_a_model_from_a_gpu_that_is_not_here_still_predicts(photos, path):
    model = make_pipeline(tiny.whole(), tiny.head("linear")).fit(*photos)
    expected = model.predict(photos[0])
    for step in model:
        step.set_params(device="cuda:63")
    save(model, path)

    with pytest.warns(UserWarning, match="no cuda:63"):
        unpickled = pickle.loads(pickle.dumps(model))

    assert b"cuda:63" not in path.read_bytes()
    for loaded in (unpickled, load(path)):
        np.testing.assert_array_equal(loaded.predict(photos[0]), expected)


def test_no_path_is_in_the_file_and_a_loaded_model_fits_again(photos, path, tmp_path):
    private = tmp_path / "secret"
    private.mkdir()
    torch.save(timm.create_model("test_resnet").state_dict(), private / "secret.pth")
    extractor = tiny.whole(weights=private / "secret.pth", cache=str(private))
    head = tiny.head("linear", checkpoint=private)
    model = make_pipeline(extractor, head, memory=str(private)).fit(*photos)
    save(model, path)

    assert b"secret" not in path.read_bytes()
    refitted = load(path).fit(*photos)
    np.testing.assert_allclose(*(m.predict_proba(photos[0]) for m in (refitted, model)), atol=1e-4)
    with pytest.raises(ValueError, match="weights='path/to/file' again"):
        clone(refitted).fit(*photos)


def test_a_backbone_from_a_folder_saves_without_the_folder(photos, path, tmp_path):
    folder = tmp_path / "secret"
    folder.mkdir()
    safetensors.torch.save_file(
        timm.create_model("test_resnet").state_dict(), folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"architecture": "test_resnet"}))
    extractor = tiny.regions(backbone=f"local-dir:{folder}", weights="pretrained")
    model = make_pipeline(extractor, tiny.head("hiergat")).fit(*photos)
    save(model, path)
    shutil.rmtree(folder)

    assert b"secret" not in path.read_bytes()
    np.testing.assert_allclose(
        *(m.predict_proba(photos[0]) for m in (load(path), model)), atol=1e-6
    )
    assert load(path).fit(*photos).score(*photos) > 0.9


def test_a_model_fitted_in_float32_stays_so_on_other_hardware(photos, path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    model = make_pipeline(tiny.whole(precision="auto", device="cpu"), CRCClassifier()).fit(*photos)
    save(model, path)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})

    assert load(path)[0].transform(photos[0]).runtime.precision == torch.float32


def test_later_constants_do_not_change_a_saved_model(path, monkeypatch):
    X, y = classes([9, 9, 9], 8)
    head = tiny.head("hiergat", fine_tune=False).fit(X, y)
    save(head, path)
    monkeypatch.setattr("crckit.graph.network._INPUT_LENGTH", 1.0)

    np.testing.assert_allclose(load(path).predict_proba(X), head.predict_proba(X))


@pytest.mark.parametrize("name", [*tiny.HEADS, "probe"])
def test_sizes_that_the_tensors_lack_are_refused_before_anything_is_built(path, name):
    with warnings.catch_warnings(action="ignore"):
        save(tiny.head(name).fit(*classes([4, 4], 5)), path)
    huge = '"n_features": 5', f'"n_features": {2 * 10**12}'  # no machine could allocate them
    rewrite(path, lambda metadata: {"model": metadata["model"].replace(*huge)})

    with pytest.raises(ValueError, match="declared sizes"):
        load(path)


@pytest.mark.parametrize(
    "names",
    [[7, 9], [True, False], [1.0, 2.0], ["007", "é\n=1"], np.array(["a", "b"], dtype=object)],
)
def test_labels_and_column_names_keep_their_types(path, names):
    X, y = classes([5, 5], 3)
    X, y = pd.DataFrame(X, columns=list("abc")), np.asarray(names)[y]
    save(CRCClassifier().fit(X, y), path)

    loaded = load(path).partial_fit(X[:2], y[:2])

    assert loaded.predict(X).dtype == y.dtype and set(loaded.classes_) == set(y)
    assert loaded.feature_names_in_.tolist() == list("abc")


def test_the_probe_saves_and_loads(photos, path):
    model = make_pipeline(tiny.whole(), crckit.ProbeClassifier()).fit(*photos)
    save(model, path)

    np.testing.assert_array_equal(*(m.predict_proba(photos[0]) for m in (load(path), model)))


def test_a_search_saves_its_best(path):
    X, y = classes([6, 6], 4)
    search = GridSearchCV(CRCClassifier(), {"alpha": np.array([0.1, 1])}, cv=2).fit(X, y)
    save(search, path)

    assert load(path).alpha == search.best_params_["alpha"]


def test_anything_else_is_refused_and_the_old_file_stays(photos, path):
    class Mine(CRCClassifier):
        pass

    path.write_text("earlier")
    for steps in (
        [tiny.whole(), StandardScaler(), CRCClassifier()],
        [tiny.whole(backbone=torch.nn.Conv2d(3, 4, 8)), CRCClassifier()],
        [tiny.whole(), Mine()],
    ):
        with pytest.raises(TypeError, match="joblib"):
            save(make_pipeline(*steps).fit(*photos), path)
    with pytest.raises(NotFittedError):
        save(make_pipeline(tiny.whole(), CRCClassifier()), path)
    assert path.read_text() == "earlier"


@pytest.mark.parametrize("change", [{"n_clusters": 3}, {"architecture": "paper"}])
def test_a_head_changed_since_its_fit_is_refused(path, change):
    head = tiny.head("hiergat", fine_tune=False).fit(*classes([4, 4], 5))
    with pytest.raises(ValueError, match="changed since fit"):
        save(head.set_params(**change), path)


def test_an_interrupted_write_leaves_the_old_file(path, content, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    path.write_bytes(content)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(CRCClassifier().fit(*classes([3, 3], 2)), path)

    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_damage_anywhere_is_an_error_or_harmless(tmp_path_factory, content, share, is_cut):
    path, place = tmp_path_factory.mktemp("damaged") / "model", int(share * len(content))
    changed = bytes([content[place] ^ 1]) + content[place + 1 :]
    path.write_bytes(content[:place] + (b"" if is_cut else changed))
    X, y = classes([4, 4], 5)

    try:
        found = load(path).predict_proba(X)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        np.testing.assert_allclose(found, CRCClassifier().fit(X, y).predict_proba(X))


def test_a_newer_file_asks_for_an_upgrade(path, content):
    path.write_bytes(content)
    rewrite(path, lambda metadata: {"format_version": "3"})
    with pytest.raises(ValueError, match="Upgrade crckit"):
        load(path)


def test_a_pickle_is_not_opened(path):
    path.write_bytes(pickle.dumps(CRCClassifier()))
    with pytest.raises(ValueError, match="not a crckit model"):
        load(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"crc"', '"os:system"'),
        ('"test_resnet"', '"local-dir:."'),
        ('"attributes": {}', '"attributes": {"fit": 1}'),
    ],
)
def test_a_file_can_name_only_what_is_registered(photos, path, old, new):
    save(make_pipeline(tiny.whole(), CRCClassifier()).fit(*photos), path)
    rewrite(path, lambda metadata: {"model": metadata["model"].replace(old, new)})
    with pytest.raises(ValueError, match="cannot rebuild"):
        load(path)
