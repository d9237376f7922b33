from devicebench.study.stages import STAGES, Subject
from support import tiny


def test_timings_wait_for_no_check_of_a_model_that_is_only_forecast(project):
    study = project.write(tiny(name="trained"), tiny(name="too-large", devices=[]), forecast="h100").study()
    assert STAGES["check"].records_behind(study, Subject()) == [study.check("trained")]
