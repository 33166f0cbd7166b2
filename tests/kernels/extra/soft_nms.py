"""Gaussian soft non-maximum suppression, returning the best detections padded with zeros to a fixed count."""
import numpy as np
KIND = "growing"
WRT = (0, 1)


def iou_with(box, others):
    xx1 = np.maximum(box[0], others[:, 0])
    yy1 = np.maximum(box[1], others[:, 1])
    xx2 = np.minimum(box[2], others[:, 2])
    yy2 = np.minimum(box[3], others[:, 3])
    inter = np.maximum(0.0, xx2 - xx1) * np.maximum(0.0, yy2 - yy1)
    areas = np.prod(others[:, 2:4] - others[:, :2], axis=1)
    return inter / ((box[2] - box[0]) * (box[3] - box[1]) + areas - inter)


def kernel(boxes, scores, max_det=100, sigma=0.5, min_score=0.2):
    output = np.zeros((len(boxes), max_det, 5))
    for b in range(len(boxes)):
        dets = np.hstack((boxes[b], scores[b][:, np.newaxis]))
        dets = dets[dets[:, 4] > min_score]
        keep = []
        while dets.shape[0] > 0 and len(keep) < max_det:
            top = np.argmax(dets[:, 4])
            keep.append(dets[top].copy())
            dets = np.delete(dets, top, axis=0)
            dets[:, 4] *= np.exp(-iou_with(keep[-1], dets) ** 2 / sigma)
            dets = dets[dets[:, 4] > min_score]
        if keep:
            output[b, :len(keep)] = np.stack(keep)
    return output


def inputs(rng, scale):
    b, n, objects, max_det = {1: (2, 8, 2, 6), 2: (3, 12, 3, 5), 3: (16, 1000, 40, 100)}[scale]
    centre = rng.uniform(0, 10, (b, objects, 2))[:, rng.integers(0, objects, n)] + 0.2 * rng.normal(size=(b, n, 2))
    half = rng.uniform(0.6, 1.2, (b, n, 2))
    return np.concatenate([centre - half, centre + half], axis=-1), rng.uniform(size=(b, n)), max_det
