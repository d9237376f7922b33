PROBE_OUTPUT = paths.probe("{device}", "{key}")


rule probe:
    input:
        ancient(wiring.needs(PROBE_OUTPUT)),
    output:
        PROBE_OUTPUT,
    log:
        layout.log_of(PROBE_OUTPUT),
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
        "{params.command} 2>&1 | tee -i {log:q}"
