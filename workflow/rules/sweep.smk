SWEEP_OUTPUT = paths.sweep(CELL, "{key}")


# It needs no run, so it also answers for a cell whose training runs out of memory.
rule sweep:
    input:
        ancient(wiring.needs(SWEEP_OUTPUT, "weights", "prepare", "check", "tune")),
    output:
        SWEEP_OUTPUT,
    log:
        layout.log_of(SWEEP_OUTPUT),
    container:
        wiring.image
    threads: wiring.threads("device")
    resources:
        **wiring.resources("device"),
    params:
        command=wiring.script("sweep", "{experiment}/{device}/{mode}"),
    message:
        "Trying batch sizes for {wildcards.experiment} on {wildcards.device}, {wildcards.mode}"
    shell:
        "{params.command} 2>&1 | tee -i {log:q}"
