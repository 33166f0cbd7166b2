"""Heart rate and beat-to-beat variability of pulse waveforms, from peaks refined by parabolic interpolation."""
import numpy as np
KIND = "growing"
WRT = (0,)


def find_beats(wave, min_gap):
    height = np.median(wave)
    beats, amps = [], []
    for i in range(1, len(wave) - 1):
        before, mid, after = wave[i - 1:i + 2]
        if mid > height and before < mid > after:
            shift = 0.5 * (before - after) / (before - 2 * mid + after)
            if beats and i + shift - beats[-1] < min_gap:
                if mid <= amps[-1]:
                    continue
                # same beat, taller peak
                beats.pop()
                amps.pop()
            beats.append(i + shift)
            amps.append(mid - 0.25 * (before - after) * shift)
    return np.asarray(beats), amps


def kernel(ppg, fs):
    features = list()
    for wave in ppg:
        beats, amps = find_beats(wave, 0.5 * fs)
        if len(beats) < 3:
            features.append([0., 0., 0.])
            continue
        rr = np.diff(beats) / fs
        rmssd = np.sqrt(np.mean(np.diff(rr) ** 2))
        features.append([60 / rr.mean(), rmssd, sum(amps) / len(amps)])
    return np.array(features)


def inputs(rng, scale):
    b, n, fs = {1: (2, 36, 8), 2: (1, 64, 12), 3: (64, 3750, 125)}[scale]
    phase = np.cumsum(rng.uniform(0.7, 1.5, (b, n)), axis=1) / fs
    return np.sin(2 * np.pi * phase) + 0.1 * rng.normal(size=(b, n)), fs
