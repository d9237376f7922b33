"""The stage that gathers a study's records and writes its tables."""

from pathlib import Path

from devicebench.files import write_whole
from devicebench.records import Results
from devicebench.results.collect import collect, forecasts_in
from devicebench.results.comparison import comparisons
from devicebench.results.tables import as_csv, changes_table, forecasts_table, tables
from devicebench.study.layout import CHANGES_TABLE, FORECASTS_TABLE, MEASURED_TABLES, RESULTS_RECORD
from devicebench.study.model import Study
from devicebench.study.ownership import claim_report


def aggregate(study: Study) -> None:
    results = collect(study)
    results.forecasts = forecasts_in(study, results.cells)
    write_results(results, study.layout.report)


def write_results(results: Results, folder: Path) -> None:
    """Write the CSV files, and the record from which the report is made."""
    claim_report(folder)
    for name, table in zip(MEASURED_TABLES, tables(comparisons(results)), strict=True):
        write_whole(folder / name, as_csv(table))
    write_whole(folder / FORECASTS_TABLE, as_csv(forecasts_table(results.forecasts)))
    write_whole(folder / CHANGES_TABLE, as_csv(changes_table(results.forecasts)))
    results.write(folder / RESULTS_RECORD)
