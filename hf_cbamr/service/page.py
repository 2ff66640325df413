"""The monitor's page."""

from pathlib import Path

from ..evidence.guarantee import percent
from ..evidence.listing import write_listing
from ..evidence.table import Table
from .state import State

PAGE_FILE = "monitor.html"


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
    findings = [*last["alarms"], *last["notes"]]
    write_listing(path, f"Monitor of {name}", findings, is_alarm=bool(last["alarms"]), tables=tables)
