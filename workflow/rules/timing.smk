TIMING_OUTPUT = paths.timed("{key}")


# The experiments' timings are no outputs, which Snakemake would delete: a later job goes on from them.
rule timing:
    input:
        ancient(wiring.before_timing),
    output:
        TIMING_OUTPUT,
    log:
        layout.log_of(TIMING_OUTPUT),
    container:
        wiring.image
    threads: max((device.settings.threads or 1 for device in study.devices.values()), default=1)
    resources:
        machine=MACHINE,
    params:
        command=wiring.script("timing"),
    message:
        "Timing the cells some more"
    shell:
        "{params.command} 2>&1 | tee -i {log:q}"
