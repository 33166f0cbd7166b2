"""Triplet loss on normalised embeddings, mining the nearest negative that lies beyond each positive."""
from itertools import permutations
import numpy as np
KIND = "parallel"
WRT = (0,)


def pairwise(emb):
    n = len(emb)
    D = np.zeros((n, n))
    for i in range(n):
        for j in range(i):
            D[i, j] = D[j, i] = np.linalg.norm(emb[i] - emb[j])
    return D


def pick_negative(row, d_ap, is_neg):
    farther = np.logical_and(is_neg, row > d_ap)
    if farther.any():
        return row[farther].min()
    return row[is_neg].max()  # no semi-hard one, take the easiest


def kernel(embeddings, labels, margin=0.3):
    emb = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    D = pairwise(emb)
    total, pairs = 0.0, 0
    for a, p in permutations(range(len(labels)), 2):
        if labels[a] != labels[p]:
            continue
        d_an = pick_negative(D[a], D[a, p], labels != labels[a])
        total += max(D[a, p] - d_an + margin, 0.0)
        pairs += 1
    return total / pairs if pairs else 0.0


def inputs(rng, scale):
    people, shots, dim = {1: (3, 3, 4), 2: (4, 3, 6), 3: (64, 8, 128)}[scale]
    labels = rng.permutation(np.repeat(np.arange(people), shots))
    return 0.5 * rng.normal(size=(people, dim))[labels] + rng.normal(size=(len(labels), dim)), labels
