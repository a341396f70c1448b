"""A pytest plugin that gives the native backend the deadlines of an emulated machine."""


def pytest_sessionstart():
    from support.backends import VARIANTS

    VARIANTS["native"] = VARIANTS["native"]._replace(slowness=5)


def pytest_runtest_logreport(report):
    """A run is long, so a failure is shown at once."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
