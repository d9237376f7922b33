WEIGHTS_OUTPUT = paths.fetched_weights("{experiment}", "{key}")


# On the submitting host, where the network is, but inside the container, where the packages are.
rule weights:
    input:
        ancient(wiring.needs(WEIGHTS_OUTPUT)),
    output:
        WEIGHTS_OUTPUT,
    log:
        layout.log_of(WEIGHTS_OUTPUT),
    priority: FIRST
    localrule: True
    container:
        wiring.image
    resources:
        machine=1,
    params:
        command=wiring.script("weights", "{experiment}", online=True),
    message:
        "Fetching the weights of {wildcards.experiment}"
    shell:
        "{params.command} 2>&1 | tee -i {log:q}"
