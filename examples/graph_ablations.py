"""The graph paper's ablations, and then the way from its architecture to crckit's defaults."""

from typing import Any

import torch
from data import QUICK_BACKBONE, load, parse_arguments
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid
from sklearn.pipeline import Pipeline
from tables import Experiment, show
from torch.utils.flop_counter import FlopCounterMode

from crckit import HierGAT, HierGATClassifier, RegionFeatures

# GridSearchCV takes these grids too, but keeps no photo's prediction to pair.
PAPERS_TABLES: dict[str, dict[str, list[Any]]] = {
    "Clusters": {"head__n_clusters": [2, 8, 24, 48]},
    "Regions": {"extractor__regions": [32, 43, 52, 62, 74]},
    "Heads and width": {"head__n_heads": [2, 3, 4], "head__head_dim": [256, 512]},
    "Layers": {"extractor__n_layers": [1, 2, 3, 4, 5]},
    "Aggregation": {"head__aggregation": ["concat", "mean"]},
    "The graph": {"head__attention": [True, False], "head__n_clusters": [8, 1]},
}
# Each of crckit's departures, as the paper has it and as it is by default.
DEPARTURES: dict[str, tuple[Any, Any]] = {
    "head__average": (False, "auto"),
    "head__conditioning": (False, "auto"),
    "head__skip": (False, "auto"),
    "head__noise": (0, "auto"),
    "head__probe": (False, "auto"),
    "head__collaborative_share": (0, "auto"),
    "extractor__pooling": ("mean", "auto"),
    "extractor__zoom": (False, "auto"),
    "head__texture_share": (0, "auto"),
}


def cost(model: Pipeline, image: Any, n_classes: int) -> dict[str, float]:
    """Count the parameters, and the operations for one image (two for each multiply-add)."""
    features, head = model["extractor"].transform([image]), model["head"]
    names = "n_heads", "head_dim", "n_clusters", "aggregation", "attention", "probe"
    sizes = features.view_shape("regions")[1], features.layer_sizes, n_classes
    network = HierGAT(*sizes, **{name: getattr(head, name) for name in names})
    pixels = features.encoder.backbone.crop_centre(features.pixels()[0])
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network.requires_grad_(False)(features.encoder(pixels, "regions"))
    n_values = sum(p.numel() for part in (features.encoder, network) for p in part.parameters())
    return {"million parameters": n_values / 1e6, "GFLOPs": counter.get_total_flops() / 1e9}


def main() -> None:
    arguments = parse_arguments(__doc__, "legacy_xception")
    images, labels = load(arguments.data, arguments.root)
    experiment = Experiment(images, labels, arguments)
    extractor = RegionFeatures(arguments.backbone, image_size=arguments.image_size)
    head = HierGATClassifier(fine_tune=arguments.fine_tune)
    if arguments.quick:
        extractor.set_params(**QUICK_BACKBONE)
        head.set_params(max_epochs=1, head_dim=8)
    model = Pipeline([("extractor", extractor), ("head", head)])

    ladder = {"the paper's": model.set_params(**{k: v[0] for k, v in DEPARTURES.items()})}
    for name, (_, ours) in DEPARTURES.items():
        model = ladder[f"+ {name.partition('__')[2]}"] = clone(model).set_params(**{name: ours})

    alone = ladder["+ noise"]  # the members that follow would hide what the graph does
    for title, grid in list(PAPERS_TABLES.items())[:: 4 if arguments.quick else 1]:
        rows = []
        for changes in ParameterGrid(grid):
            model = clone(alone).set_params(**changes)
            costs = cost(model, images[0], len(set(labels)))
            rows.append(changes | experiment.row(model, alone) | costs)
        show(f"{title}: the graph alone, against its default shape", rows)

    models = list(ladder.values())
    steps = zip(ladder, models, [models[0], *models], strict=False)
    rows = [{"model": name} | experiment.row(model, before) for name, model, before in steps]
    show("Departures: each row against the one above", rows)


if __name__ == "__main__":
    main()
