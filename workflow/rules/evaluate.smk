rule evaluate:
    input:
        image=ancient(wiring.software),
        data=ancient(wiring.data),
        check=ancient(wiring.check),
        runs=wiring.runs,
    output:
        paths.evaluation(CELL, "{scorer}", "{key}"),
    log:
        layout.log_of(paths.evaluation(CELL, "{scorer}", "{key}")),
    container:
        wiring.image
    threads: wiring.threads("scorer")
    resources:
        **wiring.resources("scorer", whole=False),
    params:
        command=wiring.script("evaluate", "{experiment}/{device}/{mode}", "{scorer}"),
    message:
        "Evaluating {wildcards.experiment} from {wildcards.device}, {wildcards.mode}, on {wildcards.scorer}"
    shell:
        "{params.command} 2>&1 | tee {log:q}"
