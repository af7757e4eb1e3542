"""Says once what an argument means, for all the functions that take it."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def explained(*sources: Mapping[str, str] | Callable[..., Any], **own: str) -> Callable[[Function], Function]:
    """Adds an `Args:` section to a docstring.

    An argument's meaning is its `own`, or else from the last source that has it: a mapping, or a function's
    own such section.
    """
    meanings: dict[str, str] = {}
    for source in (*sources, own):
        meanings.update(_ENTRY.findall(inspect.getdoc(source) or "") if callable(source) else source)

    def explain(function: Function) -> Function:
        if function.__doc__ is not None:  # python -OO drops them
            names = (name for name in inspect.signature(function).parameters if name != "self")
            entries = (f"{name}: {' '.join(meanings[name].split())}" for name in names)
            lines = (
                textwrap.fill(x, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for x in entries
            )
            function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__), "", "Args:", *lines])
        return function

    return explain
