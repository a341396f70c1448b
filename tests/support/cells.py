def value(box, code, **keys):
    """The text of a cell that must succeed."""
    run = box.run_code(code, **keys)
    assert run.outcome == "ok", str(run)
    return run.text
