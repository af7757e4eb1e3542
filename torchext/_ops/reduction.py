"""The `reduction` argument of losses."""

REDUCTIONS = ("none", "sum", "mean")


def choice(value: str, options: tuple[str, ...], name: str) -> int:
    """The position of an option, which is how native operators take it."""
    if value not in options:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, options))}, got {value!r}")
    return options.index(value)
