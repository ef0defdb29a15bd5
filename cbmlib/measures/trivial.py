"""What can be predicted without looking at the input."""

import numpy as np


def pattern_ids(rows: np.ndarray) -> np.ndarray:
    """One integer per distinct row."""
    return np.unique(rows.reshape(len(rows), -1), axis=0, return_inverse=True)[1].ravel()


def predict_from_concepts(known_c: np.ndarray, known_y: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The commonest known label of each row's concept vector, or of the nearest known vector."""
    patterns, pattern = np.unique(known_c, axis=0, return_inverse=True)
    votes = np.zeros((len(patterns), known_y.max() + 1), int)
    np.add.at(votes, (pattern.ravel(), known_y), 1)
    lengths = np.square(patterns).sum(1)
    nearest = [  # by squared distance, less a term per row
        (lengths - 2 * c[start : start + 256] @ patterns.T).argmin(1)
        for start in range(0, len(c), 256)
    ]
    return votes.argmax(1)[np.concatenate(nearest)]


def conditional_entropy(labels: np.ndarray, concepts: np.ndarray) -> float:
    """H(y | c) in nats, by counting: the ceiling on leakage. It runs low if vectors are rare."""
    return float(surprise_by_row(labels, concepts).mean())


def surprise_by_row(labels: np.ndarray, concepts: np.ndarray) -> np.ndarray:
    given = pattern_ids(np.asarray(concepts))
    joint = pattern_ids(np.column_stack([given, np.unique(labels, return_inverse=True)[1]]))
    return np.log(np.bincount(given)[given] / np.bincount(joint)[joint])
