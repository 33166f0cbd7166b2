"""Judges random programs: `python -m tests.compiler.programs --count 20000`."""

import argparse
import faulthandler
import gc
import itertools
import os
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter

from tests.compiler.cpu.harness import force_schedule
from tests.compiler.oracle import ROUTES
from tests.compiler.programs import judge, transforms, trials
from tests.compiler.programs.shrink import shrunk
from tests.frameworks.drivers import FRAMEWORKS

PATIENCE = 60
MODES = ["eager", "staged", "xla", "unknown", "unknown xla", *transforms.MODES]


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20_000, help="programs to judge")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this much CPU time")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="only these")
    parser.add_argument("--families", nargs="+", default=trials.FAMILIES, choices=trials.FAMILIES)
    parser.add_argument("--frameworks", nargs="+", default=FRAMEWORKS, choices=FRAMEWORKS)
    parser.add_argument("--route", choices=[*ROUTES, "auto"], help="in place of the one that the seed draws")
    parser.add_argument("--mode", choices=MODES, help="in place of the one that the seed draws")
    parser.add_argument("--inputs", type=int, default=1, help="inputs for each program, with other batch sizes")
    parser.add_argument("--large", action="store_true", help="use sizes from 17 to 67, which is slow")
    parser.add_argument("--forced", action="store_true", help="give even tiny loops lanes, tiles and threads")
    parser.add_argument("--shrink", type=int, default=5, metavar="N", help="shrink the first N failures")
    parser.add_argument("--declined", action="store_true", help="say why a route declined a program")
    return parser.parse_args()


def time_out(*_):
    raise judge.TooSlow("it took too long")


def smallest(trial, chosen, wanted):
    def still_fails(variant):
        try:
            # Shrinking can make a `while` loop endless.
            signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE if chosen.large else 3)
            verdict, detail = trial.judged(variant, chosen.large, chosen.inputs) or (None, "")
        except (Exception, judge.TooSlow):
            return False
        # A wrong result keeps its kind, and an error its start.
        length = 5 if verdict == judge.WRONG else 20
        return (verdict, detail[:length]) == (wanted[0], wanted[1][:length])

    return shrunk(trial.source, still_fails)


def summary(tally, seed):
    counts = ", ".join(f"{family} {verdict} {count}" for (family, verdict), count in sorted(tally.items()))
    return f"{tally.total()} programs, to seed {seed}, in {time.process_time():.0f} s of CPU time: {counts}"


def main():
    chosen, tally, failures = options(), Counter(), 0
    if chosen.forced:
        force_schedule()
    for seed in chosen.seeds or itertools.count(chosen.first):
        if tally.total() == chosen.count or time.process_time() > chosen.seconds:
            break
        trial = trials.drawn(seed, chosen.families, chosen.frameworks)
        trial = trial._replace(route=chosen.route or trial.route, mode=chosen.mode or trial.mode)
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        if (outcome := trial.judged(None, chosen.large, chosen.inputs)) is None:
            continue
        verdict, detail = outcome
        tally[trial.family, verdict] += 1
        if tally.total() % 25 == 0:
            print(summary(tally, seed), file=sys.stderr, flush=True)
        if verdict in (judge.WRONG, judge.FAILED) or (verdict == judge.DECLINED and chosen.declined):
            print(f"{trial}: {verdict}: {detail}", flush=True)
            failures += verdict != judge.DECLINED
            if verdict != judge.DECLINED and failures <= chosen.shrink:
                print(smallest(trial, chosen, outcome), flush=True)
    print(summary(tally, seed))
    return 1 if failures else 0


if __name__ == "__main__":
    faulthandler.enable()
    # Each full collection would walk all of a framework's objects.
    gc.set_threshold(100_000, 20, 100)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGVTALRM, time_out)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["GRADMEND_CACHE_DIR"] = cache
        sys.exit(main())
