RUN = paths.run(CELL, "{repeat}")


# All that decides a run is in its fingerprint, so no input's age is a reason to train again.
rule train:
    input:
        ancient(wiring.needs(RUN / layout.RUN_RECORD, "weights", "prepare", "check", "tune")),
    output:
        [RUN / name for name in layout.RUN_OUTPUTS],
    log:
        layout.log_of(RUN / layout.RUN_RECORD),
    # Round by round across cells, so that drift favours no device.
    priority: lambda wildcards: study.repeats - int(wildcards.repeat)
    container:
        wiring.training_image
    threads: wiring.threads("device")
    resources:
        **wiring.resources("device"),
    params:
        command=wiring.training(),
    message:
        "Training {wildcards.experiment} on {wildcards.device}, {wildcards.mode}, repeat {wildcards.repeat}"
    shell:
        "{params.command} 2>&1 | tee -i {log:q}"
