"""What people would write without crckit: timm's transforms and loader, and skorch."""

from collections.abc import Callable
from typing import Any

import joblib
import numpy as np
import skorch
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 32
# Any other way of starting a worker would make it import torch again.
WORKERS: dict[str, Any] = {"num_workers": joblib.cpu_count(), "multiprocessing_context": "fork"}


def timm_model(name: str, n_classes: int = 0, **options: Any) -> Any:
    """A name without a tag gets random weights."""
    options |= {"img_size": 224} if name.startswith("vit") else {}
    return timm.create_model(name, pretrained="." in name, num_classes=n_classes, **options)


class Photos(Dataset):
    """Files through timm's own transform. skorch's search passes ``paths`` a fold at a time."""

    def __init__(self, paths: Any, targets: Any = None, *, training: bool = False) -> None:
        self.paths = paths
        self.targets = np.zeros(len(paths), dtype=int) if targets is None else targets
        self.transform = timm.data.create_transform(
            224, is_training=training, scale=(0.6, 1), color_jitter=0, interpolation="bicubic"
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.paths[row]).convert("RGB")), self.targets[row]


def timm_features(name: str, paths: Any, device: str, tuned: bool) -> Tensor:
    """A ``tuned`` loop gets crckit's precision and memory layout."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = timm_model(name).eval().to(device, memory_format=layout)
    loader = DataLoader(Photos(paths), BATCH_SIZE, **WORKERS)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=tuned):
        return (
            torch.cat([model(x.to(device, memory_format=layout)) for x, _ in loader]).float().cpu()
        )


def timm_classifier(
    name: str, n_classes: int, device: str, tuned: bool
) -> Callable[[Image.Image], Tensor]:
    """Give a function from one picture to probabilities; ``tuned`` casts the weights once."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    dtype = torch.bfloat16 if tuned else torch.float32
    model = timm_model(name, n_classes).eval().to(device, dtype, memory_format=layout)
    transform = Photos([]).transform

    @torch.inference_mode()
    def classify(picture: Image.Image) -> Tensor:
        batch = transform(picture)[None].to(device, dtype, memory_format=layout)
        return model(batch).softmax(1).cpu()

    return classify


class FrozenBackbone(nn.Module):
    def __init__(self, name: str, n_classes: int) -> None:
        super().__init__()
        self.backbone = timm_model(name)
        self.linear = nn.Linear(self.backbone.num_features, n_classes)

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            vectors = self.backbone.eval()(images)
        return self.linear(vectors)


def skorch_net(module: Any, **parameters: Any) -> skorch.NeuralNetClassifier:
    return skorch.NeuralNetClassifier(
        module,
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.AdamW,
        batch_size=BATCH_SIZE,
        iterator_train__shuffle=True,
        train_split=None,
        dataset=Photos,
        verbose=0,
        **parameters,
    )
