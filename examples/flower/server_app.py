"""The server. The lines that fedbias needs are marked."""

from pathlib import Path

import task
import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fedbias.flower  # added

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, sites = context.run_config, len(task.SITES)
    method = fedbias.flower.Scaffold if config["scaffold"] else FedAvg  # changed, from FedAvg
    strategy = method(fraction_evaluate=0.0, min_train_nodes=sites, min_available_nodes=sites)
    strategy = fedbias.flower.Audited(strategy)  # added for the audit

    start = ArrayRecord(task.make_model().state_dict())
    result = strategy.start(grid=grid, initial_arrays=start, num_rounds=config["rounds"])

    output = Path(config["output"])
    torch.save(result.arrays.to_torch_state_dict(), output / "model.pt")
    (output / "audit.txt").write_text(str(strategy), "utf-8")  # added for the audit
