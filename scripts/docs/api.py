"""The entries of docs/api.md, from the package's own signatures and docstrings."""

import argparse
import inspect
import re
import textwrap
from typing import Any

from scripts import interface

_WIDTH = 110


def _code(text: str) -> str:
    # Spaces after commas are the only places to break at.
    lines = textwrap.wrap(text.replace(" ", "\0").replace(",\0", ", "), _WIDTH, subsequent_indent="    ")
    return "\n".join(lines).replace("\0", " ")


def _docstring(value: Any) -> str:
    """Its first paragraph. `help()` has the rest."""
    text = vars(value).get("__doc__") if inspect.isclass(value) else getattr(value, "__doc__", None)
    # Named tuples and dataclasses make one up, in words that depend on the version of Python.
    made_up = inspect.isclass(value) and (text or "").startswith(f"{value.__name__}(")
    return "" if value is None or made_up else inspect.cleandoc(text or "").partition("\n\n")[0]


def _entry(name: str, value: Any) -> list[str]:
    short = name.rpartition(".")[2]
    call = interface.constructor(value) if inspect.isclass(value) else interface.signature(value)
    parts = [
        f"### `{name.removeprefix('torchext.')}`",
        f"```text\n{_code(short + call)}\n```" if call else "",
    ]
    parts.append(_docstring(value))
    if hasattr(value, "_fields"):
        parts.append(f"A named tuple of {', '.join(f'`{field}`' for field in value._fields)}.")
    elif inspect.isclass(value):
        members = {key: member for key, member in interface.members(value).items() if key != "extra_repr"}
        described, plain = [], []
        for key, (signature, member) in members.items():
            text = " ".join(_docstring(member).split())
            if signature or text:
                line = f"- `{key}{signature}`".replace(" ", "\0") + (f": {text}" if text else "")
                described.append(
                    textwrap.fill(
                        line, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
                    )
                )
            else:
                plain.append(f"`{key}`")
        parts += [
            "\n".join(described).replace("\0", " "),
            f"Attributes: {', '.join(plain)}." if plain else "",
        ]
    return [part for part in parts if part]


def _schema(schema: Any) -> str:
    # PyTorch prints 1e-20 as 9.9999999999999995e-21, and 1.0 as 1.
    text = str(schema).removeprefix("torchext::")
    return re.sub(r"(?<==)-?\d+[.e][\de+-]*", lambda number: repr(float(number[0])), text)


def _usage(action: argparse.Action) -> str:
    choices = action.choices and not action.metavar and "|".join(map(str, action.choices))
    value = str(choices or action.metavar or action.dest.upper())
    value = "" if action.nargs == 0 else value + "..." * (action.nargs in ("+", "*"))
    words = " ".join(filter(None, [*action.option_strings[-1:], value]))
    return words if not action.option_strings or action.required else f"[{words}]"


def _commands() -> str:
    parts = []
    for name, summary, actions in interface.commands():
        usage = " ".join([f"torchext {name}", *(_usage(action).replace(" ", "\0") for action in actions)])
        wrapped = textwrap.fill(usage, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
        parts.append(f"# {summary}\n" + wrapped.replace("\0", " "))
    return "```text\n" + "\n\n".join(parts) + "\n```"


def blocks() -> dict[str, str]:
    entries: dict[str, list[str]] = {module.__name__: [] for module in interface.modules()}
    aliases: dict[str, list[str]] = {name: [] for name in entries}
    for name, value, home in interface.exports():
        owner, _, short = name.rpartition(".")
        if name == home:
            entries[owner] += _entry(name, value)
        else:
            aliases[owner].append(f"`{short}`")
    sections: list[str] = []
    for module in interface.modules():
        name = module.__name__
        also = f"It also exports {', '.join(aliases[name])}." if aliases[name] else ""
        sections += filter(None, [f"## `{name}`", _docstring(module), also, *entries[name]])
    schemas = (_code(_schema(schema)) for schema in interface.schemas().values())
    return {
        "modules": "\n\n".join(sections),
        "operators": "```text\n" + "\n".join(schemas) + "\n```",
        "commands": _commands(),
    }
