"""Each export costs seconds, so whole pipelines are few and the heads share one graph."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnxscript import ir
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timm.models import VisionTransformer

import crckit
from crckit.cli.commands import main
from crckit.saving import export
from crckit.saving.export_network import squashed, without_factorising
from extractors.networks.backbone import Preprocessing
from extractors.reading.decoding import decode
from extractors.reading.images import as_images
from tests import tiny
from tests.collaborative.formulas import classes
from tests.saving.test_migrations import EXPECTED, FOLDER, RAMPS, inputs

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its makers
import openvino  # noqa: E402

FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32"}
LABELS = np.array(["mésange", 'a "jay", perhaps', "007"] * 6)
WITHOUT_TORCH = f"""
import sys
sys.modules.update(torch=None, crckit=None, extractors=None, onnx=None, openvino_telemetry=None)
import numpy, openvino
model = openvino.Core().compile_model("model.onnx", "CPU", {FLOAT32})
print(model({{"image": numpy.load("pictures.npy")}})["probabilities"].tolist())
"""


def pictures(n, height, width):
    """Noise, with one channel dimmed for each of three classes."""
    pixels = np.random.default_rng(n).integers(0, 256, (n, height, width, 3), dtype=np.uint8)
    pixels[np.arange(n), :, : width // 2, np.arange(n) % 3] //= 2
    return pixels


def runtime(path):
    onnx.checker.check_model(path, full_check=True)
    model = openvino.Core().compile_model(path, "CPU", FLOAT32)
    return lambda values: model(values)[0]


class Together(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, image):
        return torch.stack([function(image).float() for function in self.functions])


def run_together(functions, example, axes, folder):
    ir.save(export.to_onnx(Together(functions), torch.tensor(example), axes), folder / "all.onnx")
    return runtime(folder / "all.onnx")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The default set-up in small: a transformer's two looks, under the tuned graph head."""
    torch.manual_seed(0)
    extractor = tiny.regions(backbone=VisionTransformer(64, embed_dim=16, depth=2, num_heads=2))
    head = tiny.head("hiergat", texture_share=0.5)
    model = make_pipeline(extractor, head).fit(pictures(18, 40, 50), LABELS)
    assert model[-1].fine_tuned_ and model[-1].collaborative_share_ and extractor.layout_.zoom
    path = tmp_path_factory.mktemp("tuned") / "model.onnx"
    crckit.export_onnx(model, path)
    return model, path, runtime(path)


@pytest.fixture(scope="module")
def frozen():
    return make_pipeline(tiny.whole(), tiny.head("crc")).fit(pictures(18, 40, 50), LABELS)


@pytest.mark.parametrize("shape", [(1, 73, 73), (2, 150, 90), (5, 31, 460)])
def test_any_batch_of_any_size_gives_torchs_probabilities(tuned, shape):
    model, _, run = tuned

    found = run(pictures(*shape))

    assert found.dtype == np.float32
    np.testing.assert_allclose(found, model.predict_proba(pictures(*shape)), atol=1e-3)


def test_the_file_names_its_classes_and_nothing_of_this_machine(tuned):
    model, path, _ = tuned

    file = onnx.load(path)

    (image,), (output,) = file.graph.input, file.graph.output
    sizes = [axis.dim_param or axis.dim_value for axis in image.type.tensor_type.shape.dim]
    assert (image.name, sizes) == ("image", ["n", "height", "width", 3])
    assert (image.type.tensor_type.elem_type, output.name) == (
        onnx.TensorProto.UINT8,
        "probabilities",
    )
    metadata = {entry.key: entry.value for entry in file.metadata_props}
    assert json.loads(metadata["classes"]) == model.classes_.tolist()
    assert [opset.domain for opset in file.opset_import] == [""]
    assert list(path.parent.iterdir()) == [path]
    private = [str(Path(crckit.__file__).parent), sys.prefix, "site-packages", "stack_trace"]
    assert [text for text in private if text.encode() in path.read_bytes()] == []


def test_the_command_exports_an_old_file_that_then_runs_without_torch(tmp_path):
    arguments = ["export", str(FOLDER / "pipeline.crckit"), "-o", str(tmp_path / "model.onnx")]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    np.save(tmp_path / "pictures.npy", RAMPS)

    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path)

    np.testing.assert_allclose(json.loads(printed), EXPECTED["pipeline"], atol=1e-3)


def test_a_search_exports_its_best_stack(tmp_path):
    torch.manual_seed(0)
    extractor = tiny.whole(backbone=torch.nn.Conv2d(3, 8, 16, stride=16))
    stack = make_pipeline(extractor, tiny.head("linear"), tiny.head("crc"))
    split = [(np.arange(12), np.arange(12, 18))]
    search = GridSearchCV(stack, {"crcclassifier__alpha": [0.1]}, cv=split)
    new = pictures(4, 60, 45)
    search.fit(pictures(18, 40, 50), LABELS)

    crckit.export_onnx(search, tmp_path / "model.onnx")

    found = runtime(tmp_path / "model.onnx")(new)
    np.testing.assert_allclose(found, search.predict_proba(new), atol=1e-3)


def test_every_head_and_solver_gives_its_own_probabilities(tmp_path):
    heads = {
        name: crckit.load(FOLDER / f"{name}.crckit")
        for name in ["crc-rbf", "hiergat-paper", "pcrc-hard"]
    }
    few, many = classes([4, 3, 3], 12), classes([60, 60, 60], 12)
    heads |= {
        "probe": crckit.ProbeClassifier().fit(*few),
        "few rows": tiny.head("crc", fit_intercept=True, rule="regularized").fit(*few),
        "many rows": tiny.head("dml-crc", fine_tune=False, kernel="linear", metric_share=1).fit(
            *many
        ),
        "robust": tiny.head("dml-procrc", fine_tune=False, robust=True).fit(*few),
    }
    rows = np.vstack([inputs("crc"), few[0], many[0][::20]]).astype(np.float32)

    def traceable(head):
        head = without_factorising(head)
        return lambda rows: head._probabilities(rows.view(-1, *head._view_shape()))

    run = run_together(list(map(traceable, heads.values())), rows[:2], {0: "n"}, tmp_path)

    for (name, head), found, alone in zip(heads.items(), run(rows), run(rows[:1]), strict=True):
        np.testing.assert_allclose(found, head.predict_proba(rows), atol=1e-3, err_msg=name)
        np.testing.assert_allclose(alone, found[:1], atol=1e-4, err_msg=name)


def test_the_squash_gives_pillows_pixels(tmp_path):
    filters = ["bicubic", "bilinear"]
    functions = [lambda x, f=f: squashed(x, Preprocessing(56, interpolation=f)) for f in filters]
    run = run_together(functions, pictures(2, 5, 7), {0: "n", 1: "height", 2: "width"}, tmp_path)

    # Kept, enlarged, tall, wide, and by blocks of 2×2, 3×3, 3×5 and 7×1.
    sizes = [(64, 64), (2, 5), (20, 33), (128, 32), (100, 383)]
    for size in [*sizes, (384, 385), (600, 601), (577, 1000), (1500, 70)]:
        images = pictures(2, *size)
        expected = [[decode(image, 64, f) for image in as_images(images)] for f in filters]
        errors = abs(run(images) - expected)
        assert errors.max() <= 1 and errors.mean() < 0.002, size


def test_a_tiny_floor_is_not_optimised_away(tmp_path):
    blank = np.zeros((2, 3), np.float32)

    run = run_together([lambda rows: rows + 1e-9], blank, {0: "n"}, tmp_path)

    np.testing.assert_allclose(run(blank), 1e-9)


def test_other_models_are_refused_by_name(frozen, tmp_path):
    class Doubtful(crckit.CRCClassifier):
        def predict_proba(self, X):
            return super().predict_proba(X) ** 0.5

    scaled = make_pipeline(frozen[0], StandardScaler(), frozen[1])
    own = make_pipeline(frozen[0], Doubtful()).fit(pictures(18, 40, 50), LABELS)
    for model, kind, words in [
        (scaled, TypeError, "got GlobalFeatures → StandardScaler → CRCClassifier"),
        (frozen[1], TypeError, "needs a pipeline of an extractor"),
        (own, TypeError, "Doubtful has a predict_proba of its own"),
        (make_pipeline(frozen[0], tiny.head("crc")), NotFittedError, "not fitted"),
        (make_pipeline(tiny.whole(random_state=1), frozen[1]), ValueError, "different extractor"),
        ("model.onnx", TypeError, "The model comes first"),
    ]:
        with pytest.raises(kind, match=words):
            crckit.export_onnx(model, tmp_path / "model.onnx")

    assert list(tmp_path.iterdir()) == []


def test_code_that_depends_on_the_batch_is_refused():
    with pytest.raises(TypeError, match="no branch on a tensor's values or on the batch's size"):
        export.to_onnx(Together([lambda rows: rows / len(rows)]), torch.ones(2, 3), {0: "n"})


def test_too_large_a_backbone_or_head_is_refused(frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_BYTES", 1000)
    weights = torch.ones(3, 100)

    with pytest.raises(ValueError, match="one ONNX file holds"):
        crckit.export_onnx(frozen, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="one ONNX file holds"):
        export.to_onnx(Together([lambda rows: rows @ weights]), torch.ones(2, 3), {0: "n"})


def test_a_failed_write_keeps_the_old_file(tuned, frozen, tmp_path, monkeypatch):
    def fill_the_disk(graph, path, **_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(export, "to_onnx", lambda *_: ir.load(tuned[1]))
    monkeypatch.setattr(ir, "save", fill_the_disk)
    (tmp_path / "model.onnx").write_bytes(b"old")

    with pytest.raises(OSError, match="No space left"):
        crckit.export_onnx(frozen, tmp_path / "model.onnx")

    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("old.crckit", "is the model itself"),
        ("link.onnx", "is the model itself"),
        ("other.crckit", "must end in .onnx"),
        ("new.onnx", 'pip install "crckit[onnx]"'),
    ],
)
def test_the_command_keeps_its_input_and_names_the_extra(tmp_path, monkeypatch, output, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    shutil.copy(FOLDER / "pipeline.crckit", "old.crckit")
    Path("link.onnx").hardlink_to("old.crckit")

    result = CliRunner().invoke(main, ["export", "old.crckit", "-o", output])

    assert result.exit_code and words in result.stderr
    assert Path("old.crckit").read_bytes() == (FOLDER / "pipeline.crckit").read_bytes()
