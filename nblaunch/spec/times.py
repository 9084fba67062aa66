"""Writes the time of a step, or of a part of one."""


def format_seconds(seconds: float) -> str:
    """Three digits at most: `1.25 s`, `48.1 ms`, `0.02 ms`."""
    if seconds >= 99.95:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(1000 * seconds, 2):.3g} ms"
