"""The monitor's page."""

from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path
from typing import Any

from ..evidence.guarantee import percent
from ..evidence.listing import write_listing
from ..evidence.table import Table
from .state import State

PAGE_FILE = "monitor.html"
_MOST_DAYS_BY_HOUR = 3
# Each chart's title, what it counts, and among what.
_CHARTS = (
    ("Flagged", "flag", "inputs"),
    ("Sent to review", "review", "inputs"),
    ("Unreadable", "unreadable", "inputs"),
    ("Wrong, of the audited rows", "wrong", "audited"),
)


def write_page(path: Path, name: str, state: State, limit: float) -> None:
    rates = [
        [title, percent(test.rate), f"{test.rows:,}", f"{test.errors:,}", f"{test.evidence:.3g}", verdict]
        for title, test in state.tests.items()
        for verdict in ["over budget" if test.evidence >= limit else "no alarm"]
    ]
    runs = [
        [run["time"], f"{run['rows']:,}", str(run.get("unusual", "")), f"{run['audited']:,}", result]
        for run in reversed(state.history)
        for result in [" ".join(run["alarms"]) or "no alarm"]
    ]
    note = f"The alarm is raised when the evidence reaches {limit:g}, and stays on unless labels are corrected."
    tables = [
        Table(
            "The budget, by audited labels", note, ["Rate", "Budget", "Rows", "Errors", "Evidence", "Verdict"], rates
        ),
        Table("Runs", "Each row is counted once.", ["Time", "New inputs", "Unusual", "New labels", "Result"], runs),
    ]
    last = state.history[-1]
    findings, is_alarm = [*last["alarms"], *last["notes"]], bool(last["alarms"])
    write_listing(path, f"Monitor of {name}", findings, is_alarm=is_alarm, tables=tables, charts=_charts(state))


def _charts(state: State) -> list[dict[str, Any]]:
    """For each rate, its points from 0 to 1 on both axes, by hour or by day."""
    hourly = {hour: Counter(counts) for hour, counts in state.hours.items()}
    for row in (row for row in state.labelled.values() if row.hour in hourly):
        hourly[row.hour].update(audited=1, wrong=int(any(row.flags[row.rank :]) or row.at_most < row.rank))
    if not hourly:
        return []
    by_day = (datetime.fromisoformat(max(hourly)) - datetime.fromisoformat(min(hourly))).days >= _MOST_DAYS_BY_HOUR
    periods: dict[datetime, Counter[str]] = defaultdict(Counter)
    for hour in sorted(hourly):
        periods[datetime.fromisoformat(hour[:10] if by_day else hour)] += hourly[hour]
    (start, *_), end, charts = periods, max(periods), []
    for title, counted, among in _CHARTS:
        if rates := {time: own[counted] / own[among] for time, own in periods.items() if own[among]}:
            top, spelling = max(*rates.values(), 0.01), "%Y-%m-%d" if by_day else "%Y-%m-%d %H:00"
            points = [
                (
                    (time - start) / (end - start) if end > start else 0.5,
                    rate / top,
                    f"{time:{spelling}}: {percent(rate)}",
                )
                for time, rate in rates.items()
            ]
            ends = {
                "start": f"{start:{spelling}}",
                "end": f"{end:{spelling}} UTC",
                "latest": percent(rates[max(rates)]),
            }
            charts.append({"title": title, "top": percent(top), "points": points, **ends})
    return charts
