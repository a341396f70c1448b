"""A served sandbox with a screen. It is imported only for a template that has one."""

from stockade.desktop.facades import AsyncDesktop, awaited
from stockade.desktop.view import bridge
from stockade.sandbox.served import ServedSandbox


class ServedDesktop(AsyncDesktop, ServedSandbox):
    serve_view = awaited(bridge.serve)
