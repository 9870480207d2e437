"""The state of an unfinished fit, kept on disk so that the same fit can resume."""

import inspect
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from crckit.base.inputs import Features
from crckit.training.validation import Validation
from extractors.features.lazy_array import ImageFeatures
from extractors.reading.images import digest
from extractors.runtime.files import replacing

_FORMAT = 3  # part of a checkpoint's name, so that an older one is never read
_in_use: ContextVar[list[Path]] = ContextVar("checkpoints")


@contextmanager
def keeping_checkpoints() -> Iterator[None]:
    """Delete the block's checkpoints when the outermost such block has succeeded."""
    if _in_use.get(None) is not None:
        yield
        return
    paths: list[Path] = []
    token = _in_use.set(paths)
    try:
        yield
    finally:
        _in_use.reset(token)
    for path in paths:
        path.unlink(missing_ok=True)


def _content_of(features: Features) -> Any:
    """Give what decides a fit to ``features``, whatever the photos' paths."""
    if not isinstance(features, ImageFeatures):
        return features
    tunable = [[values.numel() for values in stage] for stage in features.encoder.backbone.stages()]
    return features.encoder.fingerprint("regions"), tunable, list(map(digest, features.images))


class Checkpoint:
    """One file in ``folder``, named by the fit's ``causes``, so that no two fits collide.

    It is made inside :func:`keeping_checkpoints`.

    Attributes
    ----------
    state : dict
        What the file held at first; empty for a new fit. Entries set here are written too.
    """

    def __init__(self, folder: str | PathLike[str], title: str, causes: Any) -> None:
        name = f"{title}-{joblib.hash((_FORMAT, causes))}.checkpoint"
        self.path = Path(folder).expanduser().absolute() / name
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.state: dict[str, Any] = self._read() if self.path.exists() else {}
        _in_use.get().append(self.path)

    @classmethod
    def of(
        cls, head: Any, features: Features, targets: np.ndarray, validation: Validation | None
    ) -> Checkpoint | None:
        """Name a head's fit by everything that decides its result, if it keeps checkpoints."""
        if head.checkpoint is None:
            return None
        own = validation and (_content_of(validation.features), validation.targets)
        data = _content_of(features), targets, head.classes_, head.sample_weight_, own
        parameters = head.get_params() | dict.fromkeys(["checkpoint", "verbose", "device"])
        if inspect.isfunction(head.augment):  # a pickle of it would hold only its name
            closure = inspect.getclosurevars(head.augment).nonlocals
            parameters["augment"] = inspect.getsource(head.augment), dict(closure)
        return cls(head.checkpoint, type(head).__name__, (parameters, data))

    def write(self, **progress: Any) -> None:
        content = io.BytesIO()  # torch's own file writer hides why a write failed
        torch.save(self.state | progress, content)
        with replacing(self.path) as partial:
            partial.write_bytes(content.getbuffer())

    def _read(self) -> dict[str, Any]:
        content = io.BytesIO(self.path.read_bytes())
        try:
            if damaged := zipfile.ZipFile(content).testzip():  # torch checks no checksums
                raise zipfile.BadZipFile(damaged)
            content.seek(0)
            return torch.load(content, map_location="cpu", weights_only=True)
        except Exception as error:  # the zip reader and the unpickler raise many kinds
            raise ValueError(f"{self.path} is damaged. Delete it to train afresh.") from error
