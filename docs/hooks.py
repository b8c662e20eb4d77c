"""For MkDocs: replace a line `:::: module [only] [prefix ...]` by an entry for each public name.

With prefixes, names that are defined in such modules are left out, or with `only` chosen.
"""

import importlib
import inspect
import re

import griffe


def entries(line: str) -> str:
    path, *prefixes = line.split()
    module, is_chosen = importlib.import_module(path), "only" in prefixes
    found = []
    for name in sorted(module.__all__, key=str.lower):
        x = getattr(module, name)
        is_from = getattr(x, "__module__", "").startswith(tuple(prefixes))
        if callable(x) and not inspect.ismodule(x) and is_from == is_chosen:
            found.append(f"::: {path}.{name}")
    return "\n\n".join(found)


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"^:::: (.*)", lambda match: entries(match[1]), markdown, flags=re.M)


class MadeFunctions(griffe.Extension):
    """Adds the graph's functions that a call or an assignment makes, which its source hides."""

    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        if not mod.path.startswith("treefold.graph"):
            return
        for name, x in vars(importlib.import_module(mod.path)).items():
            known = mod.members.get(name)
            if inspect.isfunction(x) and (known is None or isinstance(known, griffe.Attribute)):
                parameters = griffe.Parameters(
                    *map(described, inspect.signature(x).parameters.values())
                )
                made = griffe.Function(name, parameters=parameters)
                made.docstring = griffe.Docstring(
                    x.__doc__ or "",
                    parent=made,
                    parser="google",
                    parser_options={"warn_missing_types": False},
                )
                mod.set_member(name, made)


def described(x: inspect.Parameter) -> griffe.Parameter:
    kind = griffe.ParameterKind[x.kind.name.lower()]
    return griffe.Parameter(
        x.name, kind=kind, default=None if x.default is x.empty else repr(x.default)
    )
