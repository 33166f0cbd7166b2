"""Runs random loop programs on each route: `python -m tests.compiler.programs --count 10000`."""

import argparse
import faulthandler
import gc
import os
import signal
import sys
import tempfile
import warnings
from collections import Counter

from tests.compiler.cpu.harness import force_schedule
from tests.compiler.oracle import ROUTES
from tests.compiler.programs import generate, judge
from tests.compiler.programs.shrink import shrunk

PATIENCE = 60


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="programs to judge")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--routes", nargs="+", default=ROUTES, choices=[*ROUTES, "auto"])
    parser.add_argument("--framework", default="torch", choices=["torch", "tensorflow", "jax"])
    parser.add_argument("--mode", default="eager", choices=["eager", "staged", "xla", "unknown", "unknown xla"])
    parser.add_argument("--large", action="store_true", help="use sizes from 17 to 67, which is slow")
    parser.add_argument("--forced", action="store_true", help="give even tiny loops lanes, tiles and threads")
    parser.add_argument("--shrink", type=int, default=5, metavar="N", help="shrink the first N failures")
    parser.add_argument("--declined", action="store_true", help="say why a route declined a program")
    return parser.parse_args()


def time_out(*_):
    raise judge.TooSlow("it took too long")


def smallest(source, seed, large, wanted, *how):
    def still_fails(variant):
        try:
            # Shrinking can make a `while` loop endless.
            signal.setitimer(signal.ITIMER_VIRTUAL, 10 if large else 1)
            function = judge.compiled(variant)
            tried = judge.cases(function, seed, large)
        except (Exception, judge.TooSlow):
            return False
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        verdict, detail = judge.verdict(function, tried, *how)
        return verdict == wanted[0] and (verdict == judge.WRONG or detail[:20] == wanted[1][:20])

    return shrunk(source, still_fails)


def main():
    chosen, tally, judged, failures = options(), Counter(), 0, 0
    seed = chosen.first - 1
    if chosen.forced:
        force_schedule()
    while judged < chosen.count:
        seed += 1
        source = generate.program(seed)
        function = judge.compiled(source)
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        if not (tried := judge.cases(function, seed, chosen.large)):
            continue
        judged += 1
        for route in chosen.routes:
            signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
            how = (route, chosen.framework, chosen.mode)
            verdict, detail = judge.verdict(function, tried, *how)
            tally[route, verdict] += 1
            if verdict in (judge.WRONG, judge.FAILED) or (verdict == judge.DECLINED and chosen.declined):
                print(f"seed {seed}, {route}: {verdict}: {detail}", flush=True)
                failures += verdict != judge.DECLINED
                if verdict != judge.DECLINED and failures <= chosen.shrink:
                    print(smallest(source, seed, chosen.large, (verdict, detail), *how), flush=True)
        if judged % 100 == 0 or judged == chosen.count:
            counts = ", ".join(f"{route} {verdict} {count}" for (route, verdict), count in sorted(tally.items()))
            print(f"{judged} programs, to seed {seed}: {counts}", flush=True)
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
