"""Feed-forward audio compressor with a soft knee, linked channels and separate attack and release times."""
import math
from dataclasses import dataclass
import numpy as np
KIND = "sequential"
WRT = (0, 1)


@dataclass
class Compressor:
    threshold: float
    ratio: float
    knee: float
    attack: float
    release: float
    reduction: float = 0.0

    def static_curve(self, level):
        over = level - self.threshold
        if 2 * over < -self.knee:
            return level
        elif 2 * abs(over) <= self.knee:
            return level + (1 / self.ratio - 1) * (over + self.knee / 2) ** 2 / (2 * self.knee)
        return self.threshold + over / self.ratio

    def __call__(self, frame):
        level = 20 * math.log10(max(np.abs(frame).max(), 1e-5))
        wanted = level - self.static_curve(level)
        alpha = self.attack if wanted > self.reduction else self.release
        self.reduction = alpha * self.reduction + (1 - alpha) * wanted
        return frame * 10 ** (-self.reduction / 20)


def kernel(audio, knobs, sr=44100):
    threshold, ratio, knee, attack_ms, release_ms, makeup = knobs
    pole = lambda ms: math.exp(-1000.0 / (sr * ms))
    comp = Compressor(threshold, ratio, knee, attack=pole(attack_ms), release=pole(release_ms))
    out = np.empty_like(audio)
    for n in range(audio.shape[-1]):
        out[:, n] = comp(audio[:, n])
    return out * np.power(10.0, makeup / 20)


def inputs(rng, scale):
    channels, n, sr = {1: (2, 24, 1000), 2: (1, 40, 2000), 3: (2, 88200, 44100)}[scale]
    swell = 0.05 + 0.4 * np.sin(np.linspace(0, 7, n)) ** 2
    knobs = np.array([-18.0, 4.0, 8.0, 3.0, 40.0, 2.0]) * rng.uniform(0.9, 1.1, 6)
    return swell * rng.normal(size=(channels, n)), knobs, sr
