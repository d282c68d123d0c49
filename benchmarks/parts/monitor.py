"""The memory and the time that `Monitor` takes for a large model."""

import statistics
import time
import warnings

from harness import fresh, report

ROUNDS, MOST_MEGABYTES, MOST_COPIES = 1000, 500, 3
# The layers of 100,000 parameters, and their precision.
ROWS = {"float32": (10, "float32"), "float64": (10, "float64")}


def _measure(layers, dtype, rounds):
    """Return the MB that a run adds, also with its summary, and the seconds of each thing done."""
    import torch

    from fedbias import DiagnosticWarning, Monitor

    warnings.simplefilter("ignore", DiagnosticWarning)
    torch.manual_seed(0)
    layer = torch.zeros(100, 1000, dtype=getattr(torch, dtype))
    model = {f"layer{number}": layer.clone() for number in range(layers)}
    monitor, before, seconds = Monitor(), fresh.peak(), {"copy": [], "update": [], "settled": []}
    calls = {
        "copy": lambda: {name: layer.clone() for name, layer in model.items()},
        "update": lambda: monitor.update(model),
        "settled": lambda: monitor.settled,
    }
    for _ in range(rounds):
        for layer in model.values():
            layer.mul_(0.9).add_(torch.rand_like(layer))
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    running, start = fresh.peak(), time.perf_counter()
    monitor.summary()
    summary = time.perf_counter() - start
    memory = (1000 * (peak - before) for peak in (running, fresh.peak()))
    return *memory, *map(statistics.mean, seconds.values()), summary


def main(options, rows):
    times = "Copy, ms", "Update, in copies", "`settled`, ms", "`summary`, s"
    report.header("A million parameters in", "Added MB", "With `summary`", *times)
    for name in rows:
        memory, most, copy, update, settled, summary = fresh.call(_measure, *ROWS[name], ROUNDS)
        megabytes = report.at_most(memory, MOST_MEGABYTES), report.figure(most)
        updating = report.figure(1e3 * copy), report.at_most(update / copy, MOST_COPIES)
        report.row(name, *megabytes, *updating, *map(report.figure, (1e3 * settled, summary)))
