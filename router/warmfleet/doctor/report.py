"""Formats a diagnosis for a terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from warmfleet.doctor.diagnosis import BreakImpact, Diagnosis

_EXCERPT_CHARACTERS = 60


def format_report(diagnosis: Diagnosis, *, is_estimate: bool) -> Group:
    current = diagnosis.current
    qualifier = "about " if is_estimate else ""
    parts: list[RenderableType] = [
        f"{diagnosis.num_requests:,} requests, {qualifier}{current.prompt_tokens:,} prompt tokens.",
        f"Hit rate now: [bold]{current.hit_rate:.1%}[/], with one prefix cache that never evicts.",
    ]
    for number, impact in enumerate(diagnosis.impacts, 1):
        title = f"\n[bold yellow]{number}. {impact.prefix_break.cause.title}"
        parts += title, _format_impact(impact, current.hit_rate)
    if not diagnosis.impacts:
        parts.append("\n[green]No finding:[/] nothing here breaks a prefix that could be shared.")
    elif len(diagnosis.impacts) > 1:
        hit_rate = diagnosis.after_all_fixes.hit_rate
        parts.append(f"\nHit rate after every fix: [bold green]{hit_rate:.1%}")
    return Group(*parts)


def _format_impact(impact: BreakImpact, current_hit_rate: float) -> Table:
    rates = f"{current_hit_rate:.1%} now, {impact.after_fix.hit_rate:.1%} after this fix"
    rows = {
        "Location": impact.prefix_break.location,
        "Text": _format_excerpt(impact.prefix_break.excerpt),
        "Lost": f"{impact.lost_tokens:,} tokens",
        "Hit rate": rates + (" alone; its full gain needs the others" if impact.is_masked else ""),
        "Fix": impact.prefix_break.cause.advice,
    }
    table = Table.grid(padding=(0, 0, 0, 3), pad_edge=True)
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            table.add_row(label, Text(value))
    return table


def _format_excerpt(excerpt: str) -> str:
    """Uses `repr`, so that control characters in a prompt cannot reach the terminal."""
    ellipsis = "..." if len(excerpt) > _EXCERPT_CHARACTERS else ""
    return excerpt and repr(excerpt[:_EXCERPT_CHARACTERS]) + ellipsis
