"""Write docs/reference from the docstrings of the public names."""

import dataclasses
import inspect
import re
import textwrap
from functools import cache, cached_property
from pathlib import Path

import fedbias
from fedbias._contracts import registry

FOLDER = Path(__file__).with_name("reference")
PACKAGES = (
    *("algorithms", "objectives", "noise", "estimators"),
    *("data", "plot", "theory", "flower", "validate"),
)
VERBS = (
    "run",
    "predict",
    "expand",
    "derive",
    "debias",
    "forecast",
    "tune",
    "explain",
    "sweep",
    "trajectory",
)
# What a reader wants first. The other names follow, in the alphabet's order.
FIRST = (
    *VERBS,
    *("summarize", "richardson", "jackknife", "Monitor", "fit_intercept", "save", "load"),
    *("Result", "Debiased", "Prediction", "Expansion", "Term", "Forecast", "Tuning", "Summary"),
    "ExactLaw",
    *("Algorithm", "State", "Round", "Objective", "RowObjective", "Noise", "AdditiveNoise"),
    *("RowNoise", "Stream", "Estimator", "Window", "Context"),
)
FOR_PLUGINS = ("Stream", "State", "tally", "check")  # besides those of fedbias._contracts
CONTRACTS = (fedbias.Algorithm, fedbias.Objective, fedbias.Noise, fedbias.Estimator)
# Their examples differ little, and are left to `help`.
CALLED_ALIKE = ("algorithms.", "estimators.")
ALIASES = {"State": 'An algorithm\'s state: a dict of float64 tensors, with the entry "x".'}
TITLES = {
    "functions": "Functions",
    "results": "Results",
    "built-ins": "Built-in plugins",
    "contracts": "For plugin authors",
    "helpers": "Tables, plots, closed forms and Flower",
}
BAR = r"\|"  # within a cell
NOTICE = "<!-- Written by `make docs` from the docstrings; edit those. -->"
SECTION = re.compile(r"(Args|Attributes|Returns|Raises|Warns):\n")


def public():
    """Yield the page, the dotted name and the value of every public name."""
    for name in (*FIRST, *sorted({*fedbias.__all__} - {*FIRST, *PACKAGES, "__version__"})):
        yield page_of(name, value := getattr(fedbias, name)), name, value
    for package in PACKAGES:
        module = getattr(fedbias, package)
        page = "built-ins" if package in PACKAGES[:4] else "helpers"
        page = "contracts" if package == "validate" else page
        yield page, package, module
        yield from ((page, f"{package}.{name}", getattr(module, name)) for name in module.__all__)


def page_of(name, value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        return "errors"
    if name in FOR_PLUGINS or ("._contracts." in value.__module__ and name != "PooledFit"):
        return "contracts"
    is_setting = value.__module__.endswith(".settings")
    return "functions" if inspect.isfunction(value) or is_setting else "results"


@cache
def bases(cls):
    """Return `cls`, and those of its bases that are ours but have no entry of their own."""
    listed = [value for _, _, value in public()]
    ours = [base for base in cls.__mro__[1:] if base.__module__.startswith("fedbias.")]
    parents = [base for base in ours if base in listed]
    return [cls, *(base for base in ours if not any(issubclass(p, base) for p in parents))]


def members(cls):
    """Return the methods and properties that the entry of `cls` describes, by name."""
    found = {}
    for base in bases(cls):
        for name in vars(base):
            value = getattr(cls, name)
            fulfils = issubclass(cls, CONTRACTS) and any(hasattr(b, name) for b in cls.__bases__)
            is_member = inspect.isfunction(value) or isinstance(value, property | cached_property)
            if is_member and not name.startswith("_") and (cls in CONTRACTS or not fulfils):
                found.setdefault(name, value)
    found.pop("extra_repr", None)  # torch's own
    return found


def own_doc(value):
    """Return the docstring that was written for `value` itself, or nothing."""
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    made_up = dataclasses.is_dataclass(value) and text.startswith(f"{value.__name__}(")
    return "" if made_up else inspect.cleandoc(text or "")


def entries(section):
    """Return the (name, meaning) pairs of a section such as Args."""
    body = textwrap.dedent(section.partition("\n")[2])
    pairs = (item.split(": ", 1) for item in re.split(r"\n(?! )", body))
    return [(name, " ".join(meaning.split())) for name, meaning in pairs]


def undocumented():
    """Return the public names, members, fields and settings that no docstring describes."""
    missing = []
    for _, name, value in public():
        if name in ALIASES:
            continue
        text, needed = own_doc(value), []
        missing += [name] * (not text)
        if inspect.isclass(value):
            missing += [f"{name}.{k}" for k, v in members(value).items() if not inspect.getdoc(v)]
            text = "\n".join(map(own_doc, value.__mro__))
        if dataclasses.is_dataclass(value):
            needed = [field.name for field in dataclasses.fields(value)]
        elif name in VERBS or "\nArgs:\n" in own_doc(value):
            needed = list(inspect.signature(value).parameters)
        described = re.findall(r"^    \**(\w+): \S", text, re.M)
        missing += [f"{name}.{k}" for k in needed if not k.startswith("_") and k not in described]
    return missing


def escaped(text):
    """Keep Markdown from reading a formula's characters, outside code and bold type."""
    return re.sub(r"(`[^`]*`|\*\*)|([*<])", lambda found: found[1] or f"\\{found[2]}", text)


def literal(value):
    return repr(value).replace("'", '"')


def call(function):
    """Return the parameters as one writes them in a call, without annotations."""
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in listed])
    return str(bare).replace("'", '"').replace("(*args, **kwargs)", "()")


class Page:
    """A page under way. What it has already said of one name, it does not repeat for another."""

    def __init__(self, title):
        self.title, self.names, self.parts = title, [], []
        self.first = {}  # the entry in which each row stands
        self.earlier = {}  # the rows of the present entry that stand in others, by those

    def table(self, owner, heading, rows):
        """Return the rows that are new as a table, and note where the others stand."""
        lines = []
        for name, text in with_errors(rows):
            source = self.first.setdefault((name, text), owner)
            # A short table takes little more room than a pointer to it.
            if source == owner or (len(rows) <= 3 and heading != "Member"):
                lines.append(f"| `{name}` | {escaped(text).replace('|', BAR)} |")
            else:
                self.earlier.setdefault(source, []).append(f"`{re.split('[=(]', name)[0]}`")
        return ["\n".join([f"| {heading} | Meaning |", "|---|---|", *lines])] * bool(lines)

    def prose(self, owner, value):
        """Turn a docstring into Markdown."""
        parts, last = [], []
        for part in re.split(r"\n\n+", own_doc(value) or inspect.getdoc(value)):
            kind = (found := SECTION.match(part)) and found[1]
            if part.startswith(">>>"):
                parts += [f"```pycon\n{part}\n```"] * (not owner.startswith(CALLED_ALIKE))
            elif part.startswith(" "):
                parts.append(part)  # an indented block is one in Markdown too
            elif kind == "Args" and owner in VERBS:
                last += self.table(owner, "Setting", with_defaults(value, entries(part)))
            elif kind in ("Args", "Attributes"):
                heading = "Argument" if kind == "Args" else "Attribute"
                more = inherited_fields(value) if kind == "Attributes" else []
                parts += self.table(owner, heading, entries(part) + more)
            elif kind in ("Raises", "Warns"):
                parts += [f"{kind} `{name}`: {escaped(text)}" for name, text in entries(part)]
            else:
                parts.append(escaped(re.sub(r"\n +", " ", part)))
        return parts + last

    def add(self, name, value):
        if name.startswith("validate."):
            return  # its module's table has it
        self.names.append(name)
        self.parts.append(f"{'###' if '.' in name else '##'} {name}")
        if name in ALIASES:
            self.parts.append(ALIASES[name])
            return
        self.parts += [*opening(name, value), *self.prose(name, value)]
        if inspect.isclass(value):
            self.parts += self.table(name, "Member", summaries(members(value)))
        elif name == "validate":
            functions = {key: getattr(value, key) for key in value.__all__}
            self.parts += self.table(name, "Function", summaries(functions))
        pointers = [f"As for {link(k)}: {', '.join(v)}." for k, v in self.earlier.items()]
        self.parts += [" ".join(pointers)] * bool(pointers)
        self.earlier = {}

    def text(self):
        lines = []
        for name in self.names:
            if name in PACKAGES:
                lines.append([f"**{link(name)}**"])
            else:
                lines = lines or [[]]
                lines[-1].append(link(name))
        contents = [" · ".join(line) for line in lines]
        return "\n\n".join([f"# {self.title}", NOTICE, *contents, *self.parts]) + "\n"


def link(name):
    return f"[`{name.rpartition('.')[2]}`](#{name.replace('.', '').lower()})"


def summaries(functions):
    """Return a row for each function or property."""
    return [
        (key + (call(v) if inspect.isfunction(v) else ""), one_line(inspect.getdoc(v)))
        for key, v in functions.items()
    ]


def inherited_fields(cls):
    """Return the attributes that `cls` has from bases with no entry of their own."""
    if not dataclasses.is_dataclass(cls):
        return []
    parts = (part for base in bases(cls)[1:] for part in own_doc(base).split("\n\n"))
    return [row for part in parts if part.startswith("Attributes:") for row in entries(part)]


def with_errors(rows):
    """Let a standard error share the row of its quantity."""
    merged = []
    for name, text in rows:
        if text == "Its standard error.":
            quantity, meaning = merged.pop()
            merged.append((f"{quantity}`, `{name}", f"{meaning} With its standard error."))
        else:
            merged.append((name, text))
    return merged


def one_line(text):
    """Fit a member's docstring into a cell, without its examples."""
    kept = (part for part in text.split("\n\n") if not part.startswith(">>>"))
    text = re.sub(r"(?m)^ {4}(\w+):", r"`\1`:", "\n".join(kept))
    return " ".join(text.replace("Args:", "").split())


def with_defaults(verb, rows):
    parameters = inspect.signature(verb).parameters
    return [
        (f"{name}={literal(parameters[name].default)}" if name in parameters else name, text)
        for name, text in rows
    ]


def opening(name, value):
    """Return the lines above a docstring: how it is called, and what it is a kind of."""
    lines = []
    if inspect.isfunction(value) or (inspect.isclass(value) and is_built_by_users(value)):
        parameters = "(**settings)" if "__signature__" in vars(value) else call(value)
        lines.append(f"`fedbias.{name}{parameters}`")
    if inspect.isclass(value):
        listed = {id(each): key for _, key, each in public()}
        parents = [b for b in value.__mro__[1:] if id(b) in listed][:1]
        parents += [b for b in value.__bases__ if b.__module__ == "builtins" and b is not object]
        if parents and not ("." in name and parents[0] in CONTRACTS):  # as its package says
            lines.append(f"Extends {' and '.join(f'`{base.__name__}`' for base in parents)}.")
        if "." in name and issubclass(value, CONTRACTS):
            kind = registry.kind_of(value)
            names = (k for k in fedbias.available()[kind] if registry.lookup(kind, k) is value)
            lines += [f'By name: `"{each}"`.' for each in names]
    return [part for part in (*lines[:1], " ".join(lines[1:])) if part]


def is_built_by_users(cls):
    """Say whether users build instances of `cls`, and do not only receive them."""
    return issubclass(cls, CONTRACTS) or cls.__module__.endswith(".settings")


def errors():
    """Return the errors and warnings as one table, since each needs only a line."""
    found = [(name, cls) for page, name, cls in public() if page == "errors"]
    found.sort(key=lambda pair: (issubclass(pair[1], Warning), "Fedbias" not in pair[0]))
    rows = [
        f"| `{name}` | {', '.join(f'`{b.__name__}`' for b in cls.__bases__)} | {own_doc(cls)} |"
        for name, cls in found
    ]
    table = "\n".join(["| Class | Extends | Meaning |", "|---|---|---|", *rows])
    return f"# Errors and warnings\n\n{NOTICE}\n\n{table}\n"


def pages():
    """Return the text of each page, by its path."""
    made = {key: Page(title) for key, title in TITLES.items()}
    for page, name, value in public():
        if page in made:
            made[page].add(name, value)
    texts = {key: page.text() for key, page in made.items()} | {"errors": errors()}
    return {FOLDER / f"{key}.md": text for key, text in texts.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
