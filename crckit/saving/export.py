"""Write a model as one ONNX file, from pixels to probabilities."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
lazy from onnx_ir.passes import common as passes
lazy from onnxscript import ir, optimizer

import crckit
from crckit.saving.export_network import Network
from extractors.runtime.files import replacing, writable_path
from extractors.runtime.progress import progress_bar
from extractors.runtime.settings import standard_torch
lazy from crckit.saving.export_operators import FUNCTIONS, OPSET

MAX_BYTES = 2 * 10**9  # protobuf stops at 2³¹, and the graph needs some of them
_FREE_AXES = {0: "n", 1: "height", 2: "width"}


@standard_torch()
def export_onnx(model: Any, path: str | PathLike[str]) -> None:
    """Write a fitted pipeline as one ONNX file, which replaces ``path`` only once it is complete.

    The input ``"image"`` is uint8 RGB of shape (n, height, width, 3), with all three sizes free.
    The output ``"probabilities"`` is float32 of shape (n, n_classes), and the metadata's
    ``"classes"`` names its columns as a JSON list.

    Parameters
    ----------
    model : pipeline or search
        An extractor and then one or more heads. A search exports its best estimator.
    path : str or path

    Raises
    ------
    ImportError
        Without the ``onnx`` extra.
    TypeError
        If the model holds another kind of step, or code that torch cannot trace.
    ValueError
        If its weights pass 2 GB, the most that one ONNX file holds.
    """
    if isinstance(model, str | PathLike):
        raise TypeError("The model comes first: export_onnx(model, path).")
    if not all(map(find_spec, ["onnx", "onnxscript"])):
        raise ImportError('Exporting needs an extra: pip install "crckit[onnx]"')
    file, network = writable_path(path), Network(model)
    _check_size(network.parameters())
    head, example = network.heads[-1], torch.zeros(2, 5, 7, 3, dtype=torch.uint8)
    graph = to_onnx(network, example, _FREE_AXES, getattr(head, "verbose", "auto"))
    graph.producer_name, graph.producer_version = "crckit", crckit.__version__
    graph.metadata_props["classes"] = json.dumps(head.classes_.tolist(), default=str)
    with replacing(file) as partial:
        ir.save(graph, partial, format="protobuf")


def to_onnx(
    network: nn.Module, example: Tensor, free_axes: dict[int, str], verbose: Any = False
) -> ir.Model:
    """Trace ``network`` into standard operators, with nothing of this machine in them."""
    with torch.no_grad(), progress_bar(verbose, 4, "Exporting", "stage") as bar:
        network(example)  # solvers factorise on first use, which must not be traced
        bar.update()
        axes = {axis: torch.export.Dim(name) for axis, name in free_axes.items()}
        with _explaining_failure():
            traced = torch.export.export(network, (example,), dynamic_shapes=(axes,))
        _check_size([*traced.state_dict.values(), *traced.constants.values()])
        bar.update()
        with _explaining_failure():
            program = torch.onnx.export(
                traced,
                input_names=["image"],
                output_names=["probabilities"],
                dynamic_shapes=(free_axes,),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        assert program is not None
        bar.update()
        _finish(program.model)
        bar.update()
    return program.model


def _finish(graph: ir.Model) -> None:
    for source in FUNCTIONS:
        function = ir.serde.deserialize_function(source.to_function_proto())
        graph.functions[function.identifier()] = function
    passes.InlinePass()(graph)
    # Not onnxscript's whole optimiser: it takes x + 1e-9 for x, and saliency needs its floor.
    optimizer.fold_constants(graph, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # each node's stack trace, with its paths
    )(graph)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # torch's tracers raise errors of many types, and pages long
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise TypeError(
            "torch cannot turn this model into ONNX. Its backbone and heads must use torch's own "
            "operations, with no branch on a tensor's values or on the batch's size. "
            f"({type(cause).__name__}: {reason})"
        ) from error


def _check_size(weights: Iterable[Tensor]) -> None:
    if (n_bytes := sum(values.nbytes for values in weights)) > MAX_BYTES:
        raise ValueError(
            f"The model needs at least {n_bytes / 1e9:.1f} GB, but one ONNX file holds "
            f"{MAX_BYTES / 1e9:.1f} GB. Use a smaller backbone, or a head that does not keep "
            "its training features, such as LinearHeadClassifier."
        )
