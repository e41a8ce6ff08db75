"""`cs-scaling audit`."""

from cs_scaling.cli import tables
from cs_scaling.cli.output import JsonFlag, print_table


def audit(
    table: tables.TableArgument,
    column: tables.ColumnOption = None,
    where: tables.WhereOption = None,
    by: tables.ByOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a study for what makes scaling laws wrong, and say what to do. Findings leave the exit status 0."""
    from cs_scaling import laws

    groups = tables.groups(tables.read_table(table, column, where), by)
    results = tables.analyse_each(groups, by, lambda runs, _: laws.audit(runs).to_dict())
    tables.print_results(results, by, as_json, _show)


def _show(result: tables.Result) -> None:
    from cs_scaling.laws.screening import list_rows

    print(f"Finished runs: {result['n_runs']}. Findings: {len(result['findings'])}")
    for finding in result["findings"]:
        rows = f"\n  See {list_rows(finding['rows'])}." if finding["rows"] else ""
        print(f"\n{finding['check']}: {finding['message']}{rows}\n  To do: {finding['advice']}")
    print(f"\nPassed: {', '.join(result['passed']) or 'none'}")
    for check, reason in result["skipped"].items():
        print(f"Not checked: {check}, since {reason}.")
    if result["exponents"]:
        print()
        print_table(("method", "a in N* ∝ C^a"), [(name, f"{a:.3f}") for name, a in result["exponents"].items()])
