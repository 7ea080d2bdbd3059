"""The report of `make cuda`, in Markdown."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from benchmarks.cuda.journal import Entry
from benchmarks.measure import Timing
from benchmarks.report import markdown_table, timing_table

OUTCOMES = ("passed", "skipped", "failed", "hung", "aborted", "cut off", "not run")
DETAIL_LENGTH = 6000


def format_overview(machine: str, runs: Mapping[str, Sequence[Entry]]) -> str:
    """Return the counts of each outcome, and the timings."""
    counts = {name: Counter(entry.outcome for entry in entries) for name, entries in runs.items()}
    rows = [(name, *(str(count[outcome]) for outcome in OUTCOMES)) for name, count in counts.items()]
    parts = ["# make cuda", machine, markdown_table(("run", *OUTCOMES), rows)]
    if timings := [Timing(*entry.timing) for entries in runs.values() for entry in entries if entry.timing]:
        parts += ["## Speed", markdown_table(*timing_table("work", timings))]
    return "\n\n".join(parts)


def format_report(machine: str, runs: Mapping[str, Sequence[Entry]]) -> str:
    """Return the overview, and then each test that did not pass, with its traceback or its reason."""
    parts = [format_overview(machine, runs)]
    everything = [(name, entry) for name, entries in runs.items() for entry in entries]
    for outcome in (*OUTCOMES[2:], "skipped"):
        tests_by_detail = defaultdict(list)
        for name, entry in everything:
            if entry.outcome == outcome:
                tests_by_detail[entry.detail].append(f"- {name}: `{entry.test}`")
        if tests_by_detail:
            parts.append(f"## {outcome.capitalize()}")
        for detail, tests in tests_by_detail.items():
            parts += ["\n".join(tests), *([f"```text\n{_shortened(detail)}\n```"] if detail else [])]
    return "\n\n".join(parts) + "\n"


def _shortened(text: str) -> str:
    half = DETAIL_LENGTH // 2
    return text.strip() if len(text) <= DETAIL_LENGTH else f"{text[:half]}\n[...]\n{text[-half:]}"
