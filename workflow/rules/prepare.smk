rule prepare:
    input:
        image=ancient(wiring.software),
        download=ancient(wiring.download),
    output:
        paths.prepared("{dataset}", "{key}"),
    log:
        layout.log_of(paths.prepared("{dataset}", "{key}")),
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
        "{params.command} 2>&1 | tee {log:q}"
