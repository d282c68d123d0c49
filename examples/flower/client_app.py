"""A site. The lines that fedbias needs are marked."""

import task
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedbias.flower  # added

app = ClientApp(mods=[fedbias.flower.scaffold_mod])  # changed for SCAFFOLD, from ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model, dataset = task.make_model(), task.load_data(context.node_config["site"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loss = task.train(model, dataset, context.run_config)
    metrics = MetricRecord({"train-loss": loss, "num-examples": len(dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.query()  # added for the audit, with its function
def query(message: Message, context: Context) -> Message:
    model, dataset = task.make_model(), task.load_data(context.node_config["site"])
    decay = context.run_config["weight-decay"]
    return fedbias.flower.answer(message, model, task.criterion, dataset, weight_decay=decay)
