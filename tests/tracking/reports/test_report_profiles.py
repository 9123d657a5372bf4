from tests.tracking.analysis.test_profile_violations import create_records


def test_report_excludes_models_that_violate_the_targets_profile(open_report, record_factory):
    sweep, trials = create_records(record_factory)
    page = open_report(trials, targets=("imx500", "none"), settings=sweep.settings)
    assert page.inner_text("#pick-summary").startswith("t003")
    assert "Models excluded by this target's profile: 2." in page.inner_text("#pick-reason")
    assert page.get_by_text("violates profile").count() == 2
