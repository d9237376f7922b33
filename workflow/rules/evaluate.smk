EVALUATE_OUTPUT = paths.evaluation(CELL, "{scorer}", "{key}")


rule evaluate:
    input:
        ancient(wiring.needs(EVALUATE_OUTPUT, "weights", "prepare", "check")),
        runs=wiring.runs,
    output:
        EVALUATE_OUTPUT,
    log:
        layout.log_of(EVALUATE_OUTPUT),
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
        "{params.command} 2>&1 | tee -i {log:q}"
