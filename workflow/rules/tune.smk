rule tune:
    input:
        image=ancient(wiring.software),
        data=ancient(wiring.data),
        check=ancient(wiring.check),
    output:
        paths.plan(CELL),
    log:
        layout.log_of(paths.plan(CELL)),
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
        "{params.command} 2>&1 | tee {log:q}"
