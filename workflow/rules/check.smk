rule check:
    input:
        image=ancient(wiring.software),
        data=ancient(wiring.data),
    output:
        paths.check("{experiment}", "{key}"),
    log:
        layout.log_of(paths.check("{experiment}", "{key}")),
    priority: FIRST
    container:
        wiring.image
    resources:
        **wiring.resources(),
    params:
        command=wiring.script("check", "{experiment}"),
    message:
        "Checking the model of {wildcards.experiment}"
    shell:
        "{params.command} 2>&1 | tee {log:q}"
