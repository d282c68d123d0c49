"""The worked example of docs/compiler.md shows what the compiler really makes."""

import re
from pathlib import Path

from fedbias._engine.compile import graphs

PAGE = (Path(__file__).parents[2] / "docs" / "compiler.md").read_text("utf-8")
SHOWN = dict(re.findall(r"^```(\w+)\n(.*?)^```$", PAGE, re.M | re.S))


def test_the_graph_and_the_code_are_those_of_the_example():
    exec(SHOWN["python"], made := {})
    calls = [node for node in made["traced"].graph.graph.nodes if node.op == "call_function"]
    names = {node: graphs.name_of(node) for node in calls}

    def shown(argument):
        return str(argument if isinstance(argument, list) else names.get(argument, argument))

    graph = [f"{names[node]}({', '.join(map(shown, node.args))})" for node in calls]
    assert graph == SHOWN["text"].splitlines()
    code = re.sub(r".*__restrict b\d.*\n|.*__restrict c\d.*\n", "", made["code"])
    assert SHOWN["cpp"] in code.replace("}\n}\n{\n", "}\n\n")


def test_every_module_is_listed():
    modules = Path(graphs.__file__).parent.glob("[!_]*.py")
    assert [path.stem for path in modules if f"`{path.stem}`" not in PAGE] == []
