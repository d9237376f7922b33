"""Write the report from the aggregated records."""

from devicebench.stage import stage

with stage(__doc__) as (study, arguments):
    from devicebench.report.write import report

    report(study.layout.report)
