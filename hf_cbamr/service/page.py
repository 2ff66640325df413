"""The monitor's page."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from ..evidence.guarantee import percent
from ..report.listing import write_listing
from ..report.table import Table
from .audited_rates import Mistakes
from .state import State

PAGE_FILE = "monitor.html"
_MOST_DAYS_BY_HOUR = 3
# Each chart's title, what it counts, and among what.
_CHARTS = (
    ("Flagged", "flag", "inputs"),
    ("Sent to review", "review", "inputs"),
    ("Unreadable", "unreadable", "inputs"),
    ("Wrong, of the audited rows", "wrong", "audited"),
    ("Missed, of the audited cases", "missed", "cases"),
)


def write_page(path: Path, name: str, state: State, limit: float, mistakes: Iterable[tuple[str, Mistakes]]) -> None:
    """`mistakes` are those of each audited decision, with its hour."""
    last = state.history[-1]
    write_listing(
        path,
        f"Monitor of {name}",
        [*last["alarms"], *last["notes"]],
        is_alarm=bool(last["alarms"]),
        tables=[_budget_table(state, limit), _runs_table(state)],
        charts=_charts(state, mistakes),
    )


def _budget_table(state: State, limit: float) -> Table:
    rows = []
    for title, test in state.tests.items():
        verdict = "over budget" if test.evidence >= limit else "no alarm"
        rows.append([title, percent(test.rate), f"{test.rows:,}", f"{test.errors:,}", f"{test.evidence:.3g}", verdict])
    note = f"The alarm is raised when the evidence reaches {limit:g}, and stays on unless labels are corrected."
    header = ["Rate", "Budget", "Rows", "Errors", "Evidence", "Verdict"]
    return Table("The budget, by audited labels", note, header, rows)


def _runs_table(state: State) -> Table:
    rows = []
    for run in reversed(state.history):
        result = " ".join(run["alarms"]) or "no alarm"
        rows.append([run["time"], f"{run['rows']:,}", str(run.get("unusual", "")), f"{run['audited']:,}", result])
    return Table("Runs", "Each row is counted once.", ["Time", "New inputs", "Unusual", "New labels", "Result"], rows)


def _charts(state: State, mistakes: Iterable[tuple[str, Mistakes]]) -> list[dict[str, Any]]:
    """For each rate, its points from 0 to 1 on both axes, by hour or by day."""
    hourly = defaultdict(Counter, {hour: Counter(counts) for hour, counts in state.hours.items()})
    for hour, one in mistakes:
        if hour:
            hourly[hour].update(audited=1, wrong=int(one.is_wrong), cases=int(one.is_case), missed=int(one.is_missed))
    if not hourly:
        return []
    span = datetime.fromisoformat(max(hourly)) - datetime.fromisoformat(min(hourly))
    by_day = span.days >= _MOST_DAYS_BY_HOUR
    periods: dict[datetime, Counter[str]] = defaultdict(Counter)
    for hour in sorted(hourly):
        periods[datetime.fromisoformat(hour[:10] if by_day else hour)].update(hourly[hour])
    spelling = "%Y-%m-%d" if by_day else "%Y-%m-%d %H:00"
    charts = []
    for title, counted, among in _CHARTS:
        rates = {time: counts[counted] / counts[among] for time, counts in periods.items() if counts[among]}
        if rates:
            charts.append(_chart(title, rates, min(periods), max(periods), spelling))
    return charts


def _chart(title: str, rates: dict[datetime, float], start: datetime, end: datetime, spelling: str) -> dict[str, Any]:
    top = max(*rates.values(), 0.01)
    points = []
    for time, rate in rates.items():
        position = (time - start) / (end - start) if end > start else 0.5
        points.append((position, rate / top, f"{time:{spelling}}: {percent(rate)}"))
    return {
        "title": title,
        "top": percent(top),
        "points": points,
        "start": f"{start:{spelling}}",
        "end": f"{end:{spelling}} UTC",
        "latest": percent(rates[max(rates)]),
    }
