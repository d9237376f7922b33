rule prune:
    log:
        paths.root / "logs" / "prune.log",
    localrule: True
    params:
        command=wiring.script("prune", on_host=True),
    message:
        "Deleting the results that the study no longer names"
    run:
        shell("{params.command} 2>&1 | tee -i {log:q}")
