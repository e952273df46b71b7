"""Formats numbers for reports. None is an unknown value."""

UNKNOWN = "unknown"


def format_seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value >= 1:
        return f"{value:,.2f} s"
    decimals = 0 if value >= 0.1 else 1 if value >= 0.001 else 2
    return f"{value * 1000:.{decimals}f} ms"


def format_money(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.{2 if value >= 10 else 6}f}"


def format_percent(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.1%}"


def format_rate(per_second: float | None) -> str:
    if per_second is None:
        return UNKNOWN
    return f"{per_second:,.{0 if per_second >= 1000 else 1 if per_second >= 10 else 2}f}/s"


def format_count(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"
