"""python -m tests.soak [--cases 50] [--processes 2] [--classifier] 2> soak.log

Interrupts tiny runs at seeded random events, and compares each with an uninterrupted run.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.interruptions import EVENT_COUNTS, Interruption, diff_runs, train_with_interruptions
from tests.samples import write_color_dataset
from tests.training.helpers import CLASSIFIER_FLAGS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=50)
    parser.add_argument("--processes", type=int, default=1, dest="world_size")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--classifier", action="store_true", help="include the classifier stage")
    args = parser.parse_args()
    flags = CLASSIFIER_FLAGS if args.classifier else ()
    event_counts = EVENT_COUNTS | ({"classifier step": 20} if args.classifier else {})
    generator, identical_count = random.Random(args.seed), 0
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FUSEVQA_CACHE"] = str(Path(directory, "cache"))
        data_root = write_color_dataset(Path(directory, "data"))
        reference_dir, run_dir = Path(directory, "reference"), Path(directory, "run")
        train_with_interruptions([], data_root, reference_dir, args.world_size, flags)
        for case in range(1, args.cases + 1):
            interruptions = [
                Interruption.sample(generator, args.world_size, event_counts)
                for _ in range(generator.choice([1, 1, 2]))
            ]
            exit_codes = train_with_interruptions(
                interruptions, data_root, run_dir, args.world_size, flags
            )
            failures = diff_runs(reference_dir, run_dir)
            if not exit_codes[0]:
                failures.append("the run was never interrupted")
            identical_count += not failures
            description = ", ".join(
                f"{interruption.signal.name} in {interruption.event} (exit {exit_code})"
                for interruption, exit_code in zip(interruptions, exit_codes, strict=True)
            )
            print(f"{case}: {description}: {', '.join(failures) or 'identical'}", flush=True)
            shutil.rmtree(run_dir)
    print(f"{identical_count} of {args.cases} identical")
    sys.exit(identical_count < args.cases)


if __name__ == "__main__":
    main()
