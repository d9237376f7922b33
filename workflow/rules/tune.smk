TUNE_OUTPUT = paths.plan(CELL)


rule tune:
    input:
        ancient(wiring.needs(TUNE_OUTPUT, "weights", "prepare", "check")),
    output:
        TUNE_OUTPUT,
    log:
        layout.log_of(TUNE_OUTPUT),
    priority: study.repeats + 1
    container:
        wiring.image
    threads: wiring.threads("device")
    resources:
        **wiring.resources("device", whole=False),
    params:
        command=wiring.script("tune", "{experiment}/{device}/{mode}"),
    message:
        "Tuning {wildcards.experiment} on {wildcards.device}, {wildcards.mode}"
    shell:
        "{params.command} 2>&1 | tee -i {log:q}"
