INFERENCE_OUTPUT = paths.inference(CELL, "{key}", "{round}")


rule inference:
    input:
        ancient(wiring.needs(INFERENCE_OUTPUT, "weights", "prepare", "check")),
        earlier=wiring.before_inference,
    output:
        INFERENCE_OUTPUT,
    log:
        layout.log_of(INFERENCE_OUTPUT),
    # Round by round across cells, like training, and after it.
    priority: lambda wildcards: -1 - int(wildcards.round)
    container:
        wiring.image
    threads: wiring.threads("device")
    resources:
        **wiring.resources("device", whole=False),
    params:
        command=wiring.script("inference", "{experiment}/{device}/{mode}", "{round}"),
    message:
        "Serving {wildcards.experiment} on {wildcards.device}, {wildcards.mode}, round {wildcards.round}"
    shell:
        "{params.command} 2>&1 | tee -i {log:q}"
