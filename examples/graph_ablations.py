"""The graph paper's ablations and ours, each a GridSearchCV, with the cost of every candidate."""

from typing import Any

import pandas as pd
import torch
from data import QUICK_BACKBONE, load, parse_arguments
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from torch.utils.flop_counter import FlopCounterMode

from crckit import HierGAT, HierGATClassifier, RegionFeatures

ABLATIONS: dict[str, dict[str, list[Any]]] = {
    "Clusters": {"head__n_clusters": [2, 4, 8, 16, 24, 32, 40, 48]},
    "Regions": {"extractor__regions": [32, 43, 52, 62, 74]},
    "Heads and width": {"head__n_heads": [2, 3, 4], "head__head_dim": [256, 512]},
    "Layers": {"extractor__n_layers": [1, 2, 3, 4, 5]},
    "Aggregation": {"head__aggregation": ["concat", "mean"]},
    "The graph": {"head__attention": [True, False], "head__n_clusters": [8, 1]},
    "Looks": {"extractor__zoom": [True, False], "extractor__pooling": ["salient", "mean"]},
    "Conditioning and noise": {"head__conditioning": [True, False], "head__noise": [0.04, 0]},
    "Skip and average": {"head__skip": [True, False], "head__average": [True, False]},
    "Members": {"head__probe": [True, False], "head__collaborative_share": [0.5, 0]},
}


def cost(model: Pipeline, image: Any, n_classes: int) -> dict[str, float]:
    """Count the parameters, and the operations for one image (two for each multiply-add)."""
    features, head = model["extractor"].transform([image]), model["head"]
    names = "n_heads", "head_dim", "n_clusters", "aggregation", "attention"
    sizes = features.view_shape("regions")[1], features.layer_sizes, n_classes
    network = HierGAT(*sizes, **{name: getattr(head, name) for name in names})
    pixels = features.encoder.backbone.crop_centre(features.pixels()[0])
    n_looks = 2 if features.encoder.zoom("regions") else 1
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network.requires_grad_(False)(
            features.encoder(pixels.expand(n_looks, -1, -1, -1), "regions")[:1]
        )
    n_values = sum(p.numel() for part in (features.encoder, network) for p in part.parameters())
    return {"parameters": n_values, "GFLOPs": counter.get_total_flops() / 1e9}


def main() -> None:
    arguments = parse_arguments(__doc__, "legacy_xception")
    images, labels = load(arguments.data, arguments.root)
    extractor = RegionFeatures(arguments.backbone)
    head = HierGATClassifier(fine_tune=arguments.fine_tune)
    if arguments.quick:
        extractor.set_params(**QUICK_BACKBONE)
        head.set_params(max_epochs=1, head_dim=8)
    model = Pipeline([("extractor", extractor), ("head", head)])
    n_folds = 2 if arguments.quick else 5

    for title, grid in list(ABLATIONS.items())[:: 4 if arguments.quick else 1]:
        grid = {name: values[:2] if arguments.quick else values for name, values in grid.items()}
        search = GridSearchCV(model, grid, cv=n_folds, refit=False).fit(images, labels)
        results = search.cv_results_
        candidates = [clone(model).set_params(**changes) for changes in results["params"]]
        table = pd.DataFrame(results["params"]).assign(
            accuracy=results["mean_test_score"],
            std=results["std_test_score"],
            # Frozen features come from the cache, so without --fine-tune this is the head alone.
            ms_per_image=1000 * results["mean_score_time"] * n_folds / len(labels),
        )
        costs = pd.DataFrame(cost(each, images[0], len(set(labels))) for each in candidates)
        print(f"\n{title}\n{table.join(costs).round(3).to_string(index=False)}")


if __name__ == "__main__":
    main()
