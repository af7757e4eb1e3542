"""Records torchext's public interface in tests/interface.txt: `python -m scripts.interface`.

It only adds. While anything recorded is broken it says what, and writes nothing; to break something on
purpose, delete its line. Nothing here depends on how a version of Python or PyTorch prints its objects.
"""

import argparse
import ast
import contextlib
import dataclasses
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from inspect import Parameter, Signature
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import torchext
from torchext import cli

RECORD = Path(__file__).parents[1] / "tests" / "interface.txt"

#: From a name to what is promised of it: a signature, a fixed text, or nothing but that it exists.
Interface = dict[str, str]

_HEADER = (
    "# What programs rely on. `python -m scripts.interface` adds to it; tests/test_interface.py holds it.\n"
)
# Their constructors take private arguments.
_MADE_BY_FUNCTIONS = {"Graph", "HmmSet", "Lattice", "Picture", "WordLattice"}
_MADE_BY_FUNCTIONS |= {"GraphBatch", "LatticeBatch", "WordLatticeBatch"}
_SPECIAL_METHODS = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__"}
_OTHER_NAMES = (
    "torchext.__version__",
    "torchext.cli.main",
    "torchext.nn.attention.AdditiveAttention",
    "torchext.nn.attention.LayerNorm",
)
_BASES = (ValueError, torch.nn.Module, torch.utils.data.Dataset, torch.utils.data.Sampler)
_WIDENINGS = {("takes 1", "takes ?"), ("takes 1", "takes +"), ("takes 1", "takes *"), ("takes +", "takes *")}
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class _Text(str):
    """Prints as it is, where a signature would print its repr."""

    def __repr__(self) -> str:
        return str(self)


def _literal(value: object) -> _Text:
    """A default as source text, or `...` if it has none."""
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return _Text("...")
    return _Text(repr(value))


def signature(function: Any, *, method: bool = False) -> str:
    """Names, kinds and defaults. Annotations are left out, since callers do not depend on them."""
    parameters = [
        Parameter(p.name, p.kind, default=p.empty if p.default is p.empty else _literal(p.default))
        for p in list(inspect.signature(function).parameters.values())[method:]
    ]
    return str(Signature(parameters))


def modules() -> list[ModuleType]:
    return [torchext, *filter(inspect.ismodule, (getattr(torchext, name) for name in torchext.__all__))]


def exports() -> Iterator[tuple[str, Any, str]]:
    """Each public name, its value, and the first name of that value."""
    homes: dict[int, str] = {}
    for module in modules():
        for short in module.__all__:
            if not inspect.ismodule(value := getattr(module, short)):
                name = f"{module.__name__}.{short}"
                yield name, value, homes.setdefault(id(value), name)


def constructor(cls: Any) -> str | None:
    """None for a class that users do not call."""
    if cls.__name__ in _MADE_BY_FUNCTIONS or hasattr(cls, "_fields"):
        return None
    ours = any("__init__" in vars(base) for base in _own_bases(cls))
    return signature(cls.__init__, method=True) if ours else None


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.split(".")[0] == "torchext"]


def _assigned(cls: type) -> Iterator[str]:
    """The attributes that a class's constructor sets."""
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls))
    elif "__init__" in vars(cls):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(vars(cls)["__init__"])))):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    yield name
                case ast.Call(func=ast.Attribute(attr="register_buffer"), args=[ast.Constant(str(name)), *_]):
                    yield name


def members(cls: type) -> dict[str, tuple[str, Any]]:
    """What torchext gives a class. For each name: its signature or "", and what has its docstring."""
    found: dict[str, tuple[str, Any]] = {}
    for base in reversed(_own_bases(cls)):
        found |= dict.fromkeys([*inspect.get_annotations(base), *_assigned(base)], ("", None))
        for name, value in vars(base).items():
            if isinstance(value, classmethod | staticmethod):
                found[name] = signature(getattr(cls, name)), value.__func__
            elif inspect.isfunction(value):
                found[name] = signature(value, method=True), value
            else:
                found[name] = "", value if isinstance(value, property) else None
    return {name: found[name] for name in sorted(found) if name in _SPECIAL_METHODS or name[0] != "_"}


def schemas() -> dict[str, Any]:
    """The public operators' schemas, by names such as `zero_finished` and `zero_finished.int`."""
    names = (name.partition("torchext::") for name in torch._C._dispatch_get_all_op_names())
    public = sorted(name for before, _, name in names if not before and not name.startswith("_"))
    found = {}
    for name in public:
        packet, _, overload = name.partition(".")
        found[name] = getattr(getattr(torch.ops.torchext, packet), overload or "default")._schema
    return found


def _schema_type(argument: Any) -> str:
    # To a caller, SymInt is int.
    text = str(argument.type).replace("SymInt", "int")
    while match := re.search(r"(Optional|List)\[(\w+(?:\[\]|\?)*)\]", text):
        text = text.replace(match[0], match[2] + ("?" if match[1] == "Optional" else "[]"))
    alias = argument.alias_info
    return text if alias is None else f"{text}({'|'.join(sorted(alias.before_set))}{'!' * alias.is_write})"


def _operator(schema: Any) -> str:
    parameters = [
        Parameter(
            argument.name,
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=_literal(argument.default_value) if argument.has_default_value() else Parameter.empty,
            annotation=_schema_type(argument),
        )
        for argument in schema.arguments
    ]
    return str(Signature(parameters, return_annotation=", ".join(map(_schema_type, schema.returns))))


def commands() -> Iterator[tuple[str, str, list[argparse.Action]]]:
    """Each command, its summary and its arguments."""
    for name, (module, summary) in cli.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        pkgutil.resolve_name(module).add_arguments(parser)
        yield name, summary, parser._actions


def _command(name: str, actions: list[argparse.Action]) -> Interface:
    positionals = [action for action in actions if not action.option_strings]
    needed = sum(action.nargs not in ("?", "*") for action in positionals)
    flags = sorted(
        action.option_strings[0] for action in actions if action.option_strings and action.required
    )
    found = {name: " ".join([f"needs {needed}", *flags])}
    for action in actions:
        for word in action.option_strings or [f"<{positionals.index(action) + 1}>"]:
            found[f"{name} {word}"] = f"takes {1 if action.nargs is None else action.nargs}"
            found |= {f"{name} {word} {choice}": "" for choice in action.choices or ()}
    return found


def current() -> Interface:
    found: Interface = {}
    for name in _OTHER_NAMES:
        with contextlib.suppress(AttributeError, ImportError):
            pkgutil.resolve_name(name)
            found[name] = ""
    for name, value, home in exports():
        found[name] = signature(value) if inspect.isfunction(value) else ""
        if not inspect.isclass(value):
            continue
        # A named tuple unpacks, so a new field would break its callers.
        fields = getattr(value, "_fields", None)
        found[name] = f"unpacks to {', '.join(fields)}" if fields else constructor(value) or ""
        if name == home and not fields:
            found |= {f"{name}.{member}": promise for member, (promise, _) in members(value).items()}
            found |= {f"{name} is a {base.__name__}": "" for base in _BASES if issubclass(value, base)}
    found |= {f"torch.ops.torchext.{name}": _operator(schema) for name, schema in schemas().items()}
    for name, _, actions in commands():
        found |= _command(f"$ torchext {name}", actions)
    return found


def _parse(text: str) -> Signature:
    """A recorded signature. Its defaults become their own source text, so that 1, 1.0 and True differ."""
    names: dict[str, Any] = {}
    exec(f"def function{text}: pass", names)
    parsed = inspect.signature(names["function"])
    parameters = (
        p if p.default is p.empty else p.replace(default=repr(p.default)) for p in parsed.parameters.values()
    )
    return parsed.replace(parameters=list(parameters))


def _parameter_break(old: Parameter, place: int, new: Signature) -> str | None:
    listed = list(new.parameters.values())
    if old.kind in _VARIADIC:
        return None if any(p.kind is old.kind for p in listed) else "is gone"
    now = new.parameters.get(old.name)
    if old.kind is Parameter.POSITIONAL_ONLY:
        now = listed[place] if place < len(listed) else None
    if now is None or now.kind in _VARIADIC:
        return "is gone"
    if old.kind in _POSITIONAL and (now.kind not in _POSITIONAL or listed.index(now) != place):
        return f"is no longer argument {place + 1}"
    if now.kind is Parameter.POSITIONAL_ONLY and old.kind is not now.kind:
        return "can no longer be named"
    if old.default is not old.empty and now.default != old.default:
        return f"no longer defaults to {old.default}"
    if now.annotation not in (old.annotation, f"{old.annotation}?"):
        return f"is {now.annotation}, and was {old.annotation}"
    return None


def signature_breaks(old_text: str, new_text: str) -> Iterator[str]:
    """Each way in which a call that suited the old signature could fail or change under the new."""
    old, new = _parse(old_text), _parse(new_text)
    for place, parameter in enumerate(old.parameters.values()):
        if problem := _parameter_break(parameter, place, new):
            yield f"{parameter.name} {problem}"
    unnamed = sum(p.kind is Parameter.POSITIONAL_ONLY for p in old.parameters.values())
    for parameter in list(new.parameters.values())[unnamed:]:
        required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
        if required and parameter.name not in old.parameters:
            yield f"{parameter.name} is new and has no default"
    if new.return_annotation != old.return_annotation:
        yield f"it returns {new.return_annotation}, and returned {old.return_annotation}"


def _keeps(old: str, new: str) -> bool:
    if old.startswith("needs"):
        (_, before, *flags), (_, now, *still) = old.split(), new.split()
        return int(now) <= int(before) and set(still) <= set(flags)
    return old in ("", new) or (old, new) in _WIDENINGS


def breaks(old: Interface, new: Interface) -> list[str]:
    found = []
    for name, promise in old.items():
        if name not in new:
            found.append(f"{name}: it is gone")
        elif promise.startswith("(") and new[name].startswith("("):
            found += [f"{name}: {problem}" for problem in signature_breaks(promise, new[name])]
        elif not _keeps(promise, new[name]):
            found.append(f"{name}: was `{promise}`, and is `{new[name]}`")
    return found


def recorded() -> Interface:
    lines = RECORD.read_text(encoding="utf-8").splitlines() if RECORD.exists() else []
    return {name: promise for name, _, promise in (line.partition(": ") for line in lines if line[0] != "#")}


def main() -> None:
    old, new = recorded(), current()
    if broken := breaks(old, new):
        raise SystemExit("\n".join(["Nothing was recorded, because these would break programs:", *broken]))
    lines = (f"{name}: {new[name]}\n" if new[name] else f"{name}\n" for name in sorted(new))
    RECORD.write_text(_HEADER + "".join(lines), encoding="utf-8")
    print(f"{len(new.keys() - old.keys())} added, {sum(new[name] != old[name] for name in old)} extended")


if __name__ == "__main__":
    main()
