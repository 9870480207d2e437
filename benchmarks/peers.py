"""What people would write without crckit: timm's loader, faster runtimes, and skorch."""

from collections.abc import Callable, Iterator
from typing import Any

import joblib
import numpy as np
import skorch
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
lazy import openvino

type Pass = Callable[[Any], Tensor]  # from JPEG files to vectors

BATCH_SIZE = 32
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 4, 64  # of a frozen pass; a CPU's caches favour small ones
# Any other way of starting a worker would make it import torch again.
WORKERS: dict[str, Any] = {"num_workers": joblib.cpu_count(), "multiprocessing_context": "fork"}


def timm_model(name: str, n_classes: int = 0, size: int = 224, **options: Any) -> Any:
    """A name without a tag gets random weights."""
    options |= {"img_size": size} if name.startswith("vit") else {}
    return timm.create_model(name, pretrained="." in name, num_classes=n_classes, **options)


class Photos(Dataset):
    """Files through timm's own transform. skorch's search passes ``paths`` a fold at a time."""

    def __init__(
        self, paths: Any, targets: Any = None, *, training: bool = False, size: int = 224
    ) -> None:
        self.paths = paths
        self.targets = np.zeros(len(paths), dtype=int) if targets is None else targets
        self.transform = timm.data.create_transform(
            size, is_training=training, scale=(0.6, 1), color_jitter=0, interpolation="bicubic"
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.paths[row]).convert("RGB")), self.targets[row]


def torch_runtime(name: str, device: str, dtype: torch.dtype, compiled: bool = False) -> Pass:
    """timm with its weights cast once, channels last and, if ``compiled``, frozen into the code."""
    model = timm_model(name).eval().to(device, dtype, memory_format=torch.channels_last)
    if compiled:
        torch.compiler.reset()
        model.compile(dynamic=False, options={"freezing": True})

    @torch.no_grad()
    def run(paths: Any) -> Tensor:
        batches = (x.to(device, dtype, memory_format=torch.channels_last) for x in loader(paths))
        return torch.cat([model(batch) for batch in batches]).float().cpu()

    def loader(paths: Any) -> Iterator[Tensor]:
        return _batches(paths, CPU_BATCH_SIZE if device == "cpu" else GPU_BATCH_SIZE)

    return run


def openvino_runtime(name: str, dtype: torch.dtype) -> Pass:
    """The same network, tuned for throughput, with a request in flight on each of its streams."""
    example = torch.zeros(1, 3, 224, 224)
    program = torch.export.export(timm_model(name).eval(), (example,))
    model = openvino.convert_model(program, input=[example.shape])
    precision = "bf16" if dtype == torch.bfloat16 else "f32"
    settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": precision}
    settings["INFERENCE_NUM_THREADS"] = str(torch.get_num_threads())
    queue = openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", settings))

    def run(paths: Any) -> Tensor:
        vectors: dict[int, list[np.ndarray]] = {}
        queue.set_callback(lambda request, row: vectors.update({row: [*request.results.values()]}))
        images = (image for batch in _batches(paths, CPU_BATCH_SIZE) for image in batch.split(1))
        for row, image in enumerate(images):
            queue.start_async(image.numpy(), row)
        queue.wait_all()
        return torch.from_numpy(np.concatenate([vectors[row][0] for row in sorted(vectors)]))

    return run


def _batches(paths: Any, size: int) -> Iterator[Tensor]:
    return (images for images, _ in DataLoader(Photos(paths), size, **WORKERS))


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
