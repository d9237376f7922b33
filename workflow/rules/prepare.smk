PREPARE_OUTPUT = paths.prepared("{dataset}", "{key}")


rule prepare:
    input:
        ancient(wiring.needs(PREPARE_OUTPUT, "fetch", "size")),
    output:
        PREPARE_OUTPUT,
    log:
        layout.log_of(PREPARE_OUTPUT),
    priority: FIRST
    container:
        wiring.image
    resources:
        **wiring.resources(),
    params:
        command=wiring.script("prepare", "{dataset}"),
    message:
        "Preparing {wildcards.dataset}"
    shell:
        "{params.command} 2>&1 | tee -i {log:q}"
