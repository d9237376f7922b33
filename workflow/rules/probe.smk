rule probe:
    input:
        image=ancient(wiring.software),
    output:
        paths.probe("{device}", "{key}"),
    log:
        layout.log_of(paths.probe("{device}", "{key}")),
    container:
        wiring.image
    threads: wiring.threads("device")
    resources:
        **wiring.resources("device", whole=False),
    params:
        command=wiring.script("probe", "{device}"),
    message:
        "Probing {wildcards.device}"
    shell:
        "{params.command} 2>&1 | tee {log:q}"
