"""What the tests share. `tests/` is on the import path because it holds a conftest.py."""
