"""scikit-learn estimators for telling apart look-alike classes in photographs."""

# Names load on first use, so that `crckit --help` does not wait for torch.
import extractors
lazy from crckit.base.head import Head
lazy from crckit.collaborative.crc import CRCClassifier
lazy from crckit.collaborative.dml import DMLCRCClassifier, DMLProCRCClassifier, MetricLearningHead
lazy from crckit.collaborative.head import CollaborativeHead
lazy from crckit.collaborative.layer import CollaborativeLayer
lazy from crckit.collaborative.pcrc import PCRCClassifier
lazy from crckit.collaborative.procrc import ProCRCClassifier
lazy from crckit.evaluation.audit import audit
lazy from crckit.evaluation.baseline import ProbeClassifier
lazy from crckit.evaluation.comparison import compare
lazy from crckit.evaluation.report import write_report
lazy from crckit.evaluation.scores import evaluate
lazy from crckit.evaluation.sets import predict_sets
lazy from crckit.graph.classifier import HierGATClassifier
lazy from crckit.graph.network import HierGAT
lazy from crckit.linear import LinearHeadClassifier
lazy from crckit.plots.curves import SweepDisplay, TrainingCurveDisplay
lazy from crckit.plots.graph import ClusterDisplay, EmbeddingDisplay
lazy from crckit.plots.photos import MistakesDisplay, RebuildDisplay
lazy from crckit.plots.regions import EvidenceDisplay, RegionsDisplay
lazy from crckit.saving.export import export_onnx
lazy from crckit.saving.file import load, save
lazy from crckit.training.head import TrainableHead
lazy from crckit.training.objective import Objective
lazy from extractors.features.cache import clear_cache
lazy from extractors.features.lazy_array import ImageFeatures
lazy from extractors.reading.datasets import load_images
lazy from extractors.transformers import (
    Extractor,
    GlobalFeatures,
    RegionFeatures,
    VGG19Features,
    XceptionRegions,
)

if getattr(extractors, "BELONGS_TO", None) != "crckit":
    raise ImportError(
        f"{extractors.__file__ or extractors.__path__} hides the `extractors` package that is "
        "part of crckit. Rename or uninstall it."
    )

__version__ = "0.1.0.dev0"
__all__ = [name for name in globals() if not name.startswith("_") and name != "extractors"]
