"""A fitted pipeline as one torch module, made of the calls that its own prediction makes."""

import copy
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from crckit.base.head import Head
from crckit.base.pipelines import best_of, steps_of
from crckit.collaborative import rules
from crckit.collaborative.coder import Coder
from crckit.collaborative.dml import MetricLearningHead
from crckit.collaborative.head import CollaborativeHead
from crckit.training.head import TrainableHead
from extractors.features.lazy_array import ImageFeatures
from extractors.features.looks import look
from extractors.networks.backbone import Preprocessing
from extractors.networks.encoder import View
from extractors.transformers import Extractor


class Network(nn.Module):
    """Map uint8 pictures to probabilities. It is for tracing: ONNX's own steps give zeros here."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        extractor, *heads = _checked_steps(best_of(model))
        features = extractor.transform([np.zeros((8, 8, 3), np.uint8)])
        # The head knows its encoder: a tuned one, or the plain means of an old file.
        seen = heads[0]._checked_features(features)
        is_lazy = isinstance(seen, ImageFeatures)
        self.encoder = (seen if is_lazy else features).encoder
        self.view: View = heads[0].view if is_lazy else "regions"
        self.heads = list(map(without_factorising, heads))

    def forward(self, image: Tensor) -> Tensor:
        encoder, view = self.encoder, self.view
        pixels = squashed(image, encoder.backbone.preprocessing)
        values = encoder.pool(look(encoder.backbone, pixels, encoder.zoom(view)), view)
        *stacked, last = self.heads
        for head in stacked:
            values = head.embed(_as_view(values, head))
        return last._probabilities(_as_view(values, last)).float()


def squashed(image: Tensor, preprocessing: Preprocessing) -> Tensor:
    size, interpolation = preprocessing.decoded_size, preprocessing.interpolation
    if interpolation not in ("bicubic", "bilinear"):
        raise ValueError(
            f"export_onnx resizes by bicubic or bilinear filters, but the backbone's configuration "
            f"asks for {interpolation!r}."
        )
    inputs = image, torch.tensor(float(size)), torch.tensor(interpolation == "bicubic")
    shape = image.shape[0], size, size, 3
    return torch.onnx.ops.symbolic("crckit::squash", inputs, dtype=torch.float32, shape=shape)


def _as_view(values: Tensor, head: Head) -> Tensor:
    shape = head._view_shape()  # a texture may follow the regions
    return values.flatten(1).unflatten(1, (-1, *shape[1:]))


def _checked_steps(model: Any) -> list[Any]:
    steps = steps_of(model)
    kinds: list[Any] = [Extractor, *[TrainableHead] * (len(steps) - 2), Head]
    if len(steps) < 2 or not all(map(isinstance, steps, kinds, strict=True)):
        raise TypeError(
            "export_onnx needs a pipeline of an extractor and then crckit's heads, with no other "
            f"step; got {' → '.join(type(step).__name__ for step in steps)}."
        )
    for step, kind in zip(steps, kinds, strict=True):
        check_is_fitted(step)
        method = "predict_proba" if kind is Head else "transform"
        if getattr(type(step), method) is not getattr(kind, method):
            raise TypeError(
                f"{type(step).__name__} has a {method} of its own, which export_onnx cannot follow."
            )
    return steps


def without_factorising(head: Any) -> Any:
    """Give a copy of ``head`` whose robust coders iterate, since ONNX has no linear solver."""
    head = copy.copy(head)
    if isinstance(head, MetricLearningHead):
        head.classifier_ = without_factorising(head.classifier_)
    elif isinstance(head, CollaborativeHead):
        head.coders_ = [_IterativeCoder(**c.state()) if c.robust else c for c in head.coders_]
    return head


class _IterativeCoder(Coder):
    """Solve ``(C + S)u = y`` as ``u = Bz``, where ``Bᵀ(C + I)B = I`` and ``BᵀCB`` is diagonal.

    The condition is then about 1 / min(S) however stiff C is, which suits float32 runtimes too.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        spectrum, basis = torch.linalg.eigh(rules.robust_stiffness(self.solver(self.atoms.device)))
        spectrum = spectrum.clamp(min=0)
        self._basis, self._diagonal = basis * (1 + spectrum).rsqrt(), spectrum / (1 + spectrum)
        # A copy, since OpenVINO takes a square constant's transpose for the constant itself.
        self._turned = self._basis.T.clone()

    def _drivers(self, rows: Tensor) -> Tensor:
        queries = self._queries(rows).double()
        return rules.reweighted(queries, self._forces, self.robust_steps, self.robust_floor)

    def _forces(self, queries: Tensor, slack: Tensor) -> Tensor:
        inputs = queries @ self._basis, slack, self._basis, self._turned, self._diagonal
        solution = torch.onnx.ops.symbolic(
            "crckit::conjugate_gradients", inputs, dtype=queries.dtype, shape=queries.shape
        )
        return solution @ self._turned
