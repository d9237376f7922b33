CHECK_OUTPUT = paths.check("{experiment}", "{key}")


rule check:
    input:
        ancient(wiring.needs(CHECK_OUTPUT, "weights", "prepare")),
    output:
        CHECK_OUTPUT,
    log:
        layout.log_of(CHECK_OUTPUT),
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
        "{params.command} 2>&1 | tee -i {log:q}"
