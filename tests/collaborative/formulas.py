"""The published formulas, written literally in float64 NumPy."""

import numpy as np


def unit(rows):
    rows = np.asarray(rows, dtype=float)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)


def system(X, y, alpha, gamma, n_classes):
    G = X @ X.T
    blocks = G * (y[:, None] == y)
    return (1 + gamma * (n_classes - 2)) * G + gamma * blocks + alpha * np.eye(len(X))


def scores_of_codes(X, y, queries, codes, rule, n_classes):
    columns = []
    for k in range(n_classes):
        own = codes[:, y == k]
        wanted = codes @ X if rule == "probabilistic" else queries
        error = np.sum((wanted - own @ X[y == k]) ** 2, axis=1)
        divisor = np.maximum(np.sum(own**2, axis=1), 1e-30) if rule == "regularized" else 1
        columns.append(error / divisor)
    return np.column_stack(columns)


def scores(X, y, queries, alpha, rule, gamma=0.0, n_classes=None):
    """X and the queries are used as they are; y holds class numbers."""
    n_classes = n_classes or y.max() + 1
    codes = np.linalg.solve(system(X, y, alpha, gamma, n_classes), X @ queries.T).T
    return scores_of_codes(X, y, queries, codes, rule, n_classes)


def classes(sizes, n_features, seed=0, spread=1.0):
    """Shuffled rows round a positive centre for each class."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    centres = np.random.default_rng(n_features).random((len(sizes), n_features))
    return centres[y] + spread * rng.normal(size=(len(y), n_features)) / 2, y


def power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T
