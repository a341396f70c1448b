import asyncio

import pytest

from stockade import Policy
from stockade.gate.actions import Action
from stockade.gate.screening import screen
from stockade.protocol import messages

ORDINARY = ["/root/shop", "/root/shop/app.py", "/root/shop/etc/passwd", "/home/alice/shop/app.py"]
SENSITIVE = [
    "/root",
    "/root/shop2/a",
    "/root/shop/../notes",
    "/root/shop/.env",
    "/root/shop/.ssh/a",
    "/root/shop:/root/a",
]


@pytest.mark.parametrize("path", [*ORDINARY, *SENSITIVE])
def test_a_path_is_not_sensitive_for_where_its_project_lies(path):
    for action in (
        Action.on_file(messages.Read(path, 1)),
        Action(code=f"cat {path}", language="shell"),
        Action(code=f"pytest --rootdir={path}", language="shell"),
        Action(code=f"open({path!r})", language="cell"),
        Action(code=f"%cd {path}", language="cell"),
    ):
        screened = asyncio.run(screen(action, Policy(project="/root/shop"), {}, None))
        assert any(each.rule == "sensitive-path" for each in screened.findings) == (path in SENSITIVE), action.code
