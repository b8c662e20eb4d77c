"""Tell what a function may do from its bytecode, without running it.

Every answer errs on the safe side: code may do less than is reported here, and never more.
"""

import builtins
import dis
import random
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import dropwhile, pairwise, takewhile
from operator import attrgetter, methodcaller
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)

import numpy as np
import torch


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


FRAMEWORKS = frozenset(["numpy", "torch", "treefold", "greenlet"])
"""The packages whose own state is none of the model's."""

_BETWEEN_THREADS = "threading", "thread", "queue", "concurrent", "asyncio"
_BY_NAME = frozenset(["getattr", "hasattr", "setattr", "delattr"])
_LISTS_ATTRIBUTES = frozenset(["vars", "__dict__"])
_BY_ANY_NAME = _LISTS_ATTRIBUTES | words(
    "__getattribute__ __getstate__ __reduce__ __reduce_ex__ attrgetter methodcaller asdict astuple "
    "globals exec"
)
_TAKES_ANY_GLOBAL = words("globals __globals__ f_globals getclosurevars")
_FINDS_A_MODULE = words("import_module __import__ getmodule resolve_name locate")
_FILLS_IN = words("format format_map")
SETS_GENERATOR = words(
    "seed manual_seed manual_seed_all set_rng_state set_rng_state_all fork_rng set_state setstate "
    "set_bit_generator bit_generator"
)
_GLOBAL_GENERATORS = torch, torch.random, torch.cuda, torch.default_generator, np.random, random
_SEEDERS = {
    id(function): function
    for owner in (*_GLOBAL_GENERATORS, torch.mps, torch.xpu)
    for name in SETS_GENERATOR & set(dir(owner))
    if (function := getattr(owner, name))
}
_IMPORT, _HANDLER = dis.opmap["IMPORT_NAME"], dis.opmap["PUSH_EXC_INFO"]
_AFTER_A_CALLEE = "PUSH_NULL" if sys.version_info >= (3, 13) else ""  # before, it came ahead
_COMPARE = dis.opmap["COMPARE_OP"]
# Python's C modules that compute only from their arguments, and change nothing but those.
PURE = words(
    "builtins math cmath itertools collections functools operator re abc bisect heapq struct "
    "string contextvars weakref typing types decimal json hashlib sha2 sha256 md5 zlib binascii "
    "array sre unicodedata codecs statistics symtable opcode warnings thread sys"
)
_IN_C = BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
_MAX_NAME = 80  # a longer string is a message


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_standard(module: object) -> bool:
    """Tell whether a module's name belongs to Python's standard library."""
    return package_of(module) in sys.stdlib_module_names


def is_framework(module: object) -> bool:
    return package_of(module) in FRAMEWORKS


def is_between_threads(module: object) -> bool:
    """Tell whether a module's name is that of Python's locks, queues, events or futures."""
    return package_of(module).lstrip("_") in _BETWEEN_THREADS


@lru_cache(maxsize=4096)
def is_installed(module: str) -> bool:
    """Tell whether a module's name belongs to Python itself or to an installed package."""
    file = getattr(sys.modules.get(module), "__file__", "")
    return is_standard(module) or "-packages" in str(file)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_inner(constant)


@lru_cache(maxsize=2**14)
def names_in(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that code mentions, also in strings like "{0.size}"."""
    names: set[str] = set()
    for part in _with_inner(code):
        names.update(filter(str.isidentifier, part.co_names))  # others are a tool's additions
        for constant in part.co_consts:
            for text in constant if type(constant) in (tuple, frozenset) else [constant]:
                if type(text) is str:
                    is_name = len(text) < _MAX_NAME and " " not in text
                    used = text if is_name else " ".join(re.findall(r"\{[^{}]*", text))
                    names.update(re.findall(r"\w+", used))
    return frozenset(names)


@lru_cache(maxsize=2**14)
def _variables_in(code: CodeType) -> frozenset[str]:
    """Return the globals and built-ins that code loads, assigns or deletes."""
    steps = [step for part in _with_inner(code) for step in dis.get_instructions(part)]
    kinds = "_GLOBAL", "_GLOBALS", "LOAD_NAME", "STORE_NAME", "DELETE_NAME"
    return names_in(code).intersection(x.argval for x in steps if x.opname.endswith(kinds))


def globals_in(code: CodeType, variables: Collection[str]) -> Collection[str]:
    """Return the names of the globals that code may use, if it has these."""
    runs_text = not _variables_in(code).isdisjoint(("eval", "exec"))
    takes_any = runs_text or not _TAKES_ANY_GLOBAL.isdisjoint(names_in(code))
    return variables if takes_any else _variables_in(code)


def objects_named(
    code: CodeType, variables: Mapping[str, object], only_passed: bool = False
) -> Iterator[object]:
    """Yield the globals and built-ins that code loads, or for a module the attribute it takes.

    Inner functions are left out. With `only_passed`, so is what the code calls at once.
    """
    for (name, *attributes), is_called in _paths_in(code):
        x = variables.get(name, vars(builtins).get(name))
        while attributes and type(x) is ModuleType:
            x = vars(x).get(attributes.pop(0))
        if not (only_passed and is_called and not attributes):
            yield x
    # A module that the code imports is in a local variable, so any name may be its attribute.
    for module in () if only_passed else map(sys.modules.get, sorted(imports(code))):
        yield from map(getattr(module, "__dict__", {}).get, code.co_names)


def finds_modules(x: object) -> bool:
    """Tell whether an object gives the module that a string names, as `sys.modules` does."""
    is_function = type(x) in (FunctionType, BuiltinFunctionType)
    return x is sys.modules or (
        is_function and x.__name__ in _FINDS_A_MODULE and is_standard(x.__module__)  # type: ignore[attr-defined]
    )


def looks_up_modules(code: CodeType, variables: Mapping[str, object]) -> bool:
    """Tell whether code may find a module by a string."""
    return any(finds_modules(x) for y in _with_inner(code) for x in objects_named(y, variables))


def strings_in(code: CodeType, variables: Mapping[str, object]) -> set[str]:
    """Return the strings among some code's constants and globals, and its module's name."""
    found = [x for part in _with_inner(code) for x in part.co_consts]
    found += map(variables.get, ["__name__", *_variables_in(code)])
    return {x.partition(":")[0] for x in found if type(x) is str}


@lru_cache(maxsize=2**14)
def computes_names(code: CodeType) -> bool:
    """Tell whether code may use an attribute that it does not mention, as by `getattr`."""
    for part in _with_inner(code):
        if not _BY_ANY_NAME.isdisjoint(part.co_names) or _fills_in_unseen_template(part):
            return True
        steps = [] if _BY_NAME.isdisjoint(part.co_names) else list(dis.get_instructions(part))
        for place, step in enumerate(steps):
            if step.opname == "LOAD_GLOBAL" and step.argval in _BY_NAME:
                loads_two = type(steps[place + 1].argval) is tuple
                if loads_two or not _ends_in_a_name(steps[place + 2 : place + 14]):
                    return True
    return False


def _fills_in_unseen_template(code: CodeType) -> bool:
    """Tell whether code may call `format` on a string that is not one of its constants."""
    steps = [] if _FILLS_IN.isdisjoint(code.co_names) else dis.get_instructions(code)
    return any(
        step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        and step.argval in _FILLS_IN
        and (before.opname != "LOAD_CONST" or step.is_jump_target)
        for before, step in pairwise(steps)
    )


def takes_any_attribute(x: object) -> bool:
    """Tell whether an object in C reads attributes that no code names, as `attrgetter` does."""
    if type(x) in _IN_C:
        owner, _, name = getattr(x, "__qualname__", "").rpartition(".")
        return x is getattr or name in _BY_ANY_NAME or (owner == "str" and name in _FILLS_IN)
    return type(x) in (attrgetter, methodcaller)


@lru_cache(maxsize=2**14)
def optional_names(code: CodeType) -> frozenset[str]:
    """Return the attributes that code may ask for by `getattr` or `hasattr`, and do without."""
    parts = [x for x in _with_inner(code) if not _BY_NAME.isdisjoint(x.co_names)]
    return frozenset(
        x for part in parts for x in part.co_consts if type(x) is str and x.isidentifier()
    )


def lists_attributes(code: CodeType) -> bool:
    """Tell whether code may go through an object's `__dict__`."""
    return not _LISTS_ATTRIBUTES.isdisjoint(names_in(code))


def _ends_in_a_name(steps: Iterable[dis.Instruction]) -> bool:
    """Tell whether instructions complete a call's first argument, and then load only constants.

    The first of those must be a string, as in `getattr(x.y, "z", None)`.
    """
    rest = list(dropwhile(lambda x: x.opname == "LOAD_ATTR", steps))
    constants = list(takewhile(lambda x: x.opname in ("LOAD_CONST", "LOAD_SMALL_INT"), rest))
    if not 0 < len(constants) < len(rest) or type(constants[0].argval) is not str:
        return False
    call = rest[len(constants)]
    return call.opname in ("PRECALL", "CALL") and call.arg == 1 + len(constants)


@lru_cache(maxsize=2**14)
def catches(code: CodeType) -> bool:
    """Tell whether code may go on after an exception, by an `except` clause or `suppress`."""
    for part in _with_inner(code):
        if "suppress" in part.co_names or part.co_name == "__exit__":
            return True
        if _HANDLER in part.co_code[::2]:  # which `with` and `finally` have too
            steps = [x.opname for x in dis.get_instructions(part)]
            is_bare = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(steps)
            if is_bare or not {"CHECK_EXC_MATCH", "CHECK_EG_MATCH"}.isdisjoint(steps):
                return True
    return False


def tests_for_tensor(code: CodeType, variables: Mapping[str, object]) -> bool:
    """Tell whether code uses the built-in `type`, and names `Tensor` in any way."""
    parts, names = list(_with_inner(code)), names_in(code)
    texts = [*names, *[x for part in parts for x in part.co_consts[1:] if type(x) is str]]
    has_alias = any(variables.get(name) is torch.Tensor for name in names)
    if not (has_alias or any(x == "Tensor" or "torch.Tensor" in x for x in texts)):
        return False
    steps = [step for part in parts for step in dis.get_instructions(part)]
    return any(x.opname == "LOAD_GLOBAL" and x.argval == "type" for x in steps)


def compares(code: CodeType) -> bool:
    """Tell whether code has a comparison such as `step > 100`."""
    return any(_COMPARE in part.co_code[::2] for part in _with_inner(code))


@lru_cache(maxsize=2**14)
def imports(code: CodeType) -> frozenset[str]:
    """Return the names of the modules that the code's own `import` statements load."""
    parts = [x for x in _with_inner(code) if _IMPORT in x.co_code[::2]]
    steps = [step for part in parts for step in dis.get_instructions(part)]
    return frozenset(step.argval for step in steps if step.opcode == _IMPORT)


@lru_cache(maxsize=2**14)
def _paths_in(code: CodeType) -> Sequence[tuple[tuple[str, ...], bool]]:
    """List each global that code loads, with its attributes, and whether that is called at once.

    >>> _paths_in((lambda xs: map(dis.dis, re.sub(*xs))).__code__)
    [(('map',), True), (('dis', 'dis'), False), (('re', 'sub'), True)]
    """
    found, path, is_called = list[tuple[tuple[str, ...], bool]](), tuple[str, ...](), False
    for step in dis.get_instructions(code):
        is_for_call = " + " in step.argrepr  # as `dis` shows the flag, whose bit differs by version
        if path and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path += (step.argval,)
            is_called |= is_for_call or step.opname == "LOAD_METHOD"
        elif step.opname != "EXTENDED_ARG":
            if path:
                found.append((path, is_called or step.opname == _AFTER_A_CALLEE))
            path, is_called = (step.argval,) * (step.opname == "LOAD_GLOBAL"), is_for_call
    return list(dict.fromkeys(found))


def assigns(code: CodeType, name: str) -> bool:
    """Tell whether code assigns or deletes a variable or attribute with this name."""
    steps = [step for part in _with_inner(code) for step in dis.get_instructions(part)]
    return any(x.argval == name and x.opname.startswith(("STORE", "DELETE")) for x in steps)


def sets_a_generator(code: CodeType) -> bool:
    """Tell whether code may seed any random generator, or restore the state of one."""
    return not SETS_GENERATOR.isdisjoint(names_in(code))


def is_seeder(x: object) -> bool:
    """Tell whether `x` is a function that seeds a global generator, or restores its state."""
    return id(x) in _SEEDERS


def seeds(code: CodeType, variables: Mapping[str, object]) -> bool:
    """Tell whether code that sees `variables` may set a global generator via an attribute."""
    for part in filter(sets_a_generator, _with_inner(code)):
        if not {"torch", "numpy", "random"}.isdisjoint(map(package_of, imports(part))):
            return True
        owner: object = None
        for step in dis.get_instructions(part):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if step.argval in SETS_GENERATOR and any(owner is x for x in _GLOBAL_GENERATORS):
                    return True
                owner = vars(owner).get(step.argval) if isinstance(owner, ModuleType) else None
                if is_seeder(owner):
                    return True
            elif step.opname != "EXTENDED_ARG":
                owner = variables.get(step.argval) if type(step.argval) is str else None
    return False
