"""Run this folder's Flower app in a real federation on this machine, and show its audit.

The model, the audit and Flower's log go to ./flower_results.
"""

import argparse
import signal
import sys
from pathlib import Path

import federation
import task

RESULTS = Path("flower_results").resolve()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fedavg", action="store_true", help="train by FedAvg, not by SCAFFOLD")
    parser.add_argument("--rounds", type=int, help="by default, those of pyproject.toml")
    options = parser.parse_args()
    config = {"scaffold": not options.fedavg, "output": str(RESULTS)}
    if options.rounds is not None:
        if options.rounds < 1:
            parser.error("--rounds must be at least 1")
        config["rounds"] = options.rounds

    RESULTS.mkdir(exist_ok=True)
    audit, log = RESULTS / "audit.txt", RESULTS / "flower.log"
    audit.unlink(missing_ok=True)
    print(f"Training in Flower, which takes a few minutes; its log is {log}", flush=True)
    federation.run(len(task.SITES), config, log)
    if not audit.exists():  # `flwr run` succeeds even if the app fails
        sys.exit(f"The app failed; see {log}")
    print(audit.read_text("utf-8"))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that Flower is stopped too
    main()
