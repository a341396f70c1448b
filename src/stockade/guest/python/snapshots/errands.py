"""Carries out the supervisor's orders to save this kernel, or to become a saved one."""

import contextlib
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

from stockade.guest import children
from stockade.guest.interpreters import LoadOrder, SaveOrder, Setup
from stockade.guest.python import streams
from stockade.guest.python.kernel import Kernel
from stockade.guest.python.reporter import Reporter
from stockade.guest.python.snapshots import renewal
from stockade.linux import descriptors
from stockade.protocol import wire
from stockade.protocol.messages import Carried, as_lost


class Errands:
    def __init__(self, kernel: Kernel, reporter: Reporter, set_up: Callable[[Setup], None]) -> None:
        """`set_up` applies a sandbox's settings."""
        self._kernel = kernel
        self._reporter = reporter
        self._set_up = set_up

    def carry_out(self, order: SaveOrder | LoadOrder, given: list[int], setup: Setup | None) -> Carried:
        streams.flush()
        try:
            if isinstance(order, LoadOrder):
                return self._load(order, given)
            assert setup
            return self._save_image(order, given[0]) if order.layer else self._save_variables(order, given[0], setup)
        except BaseException as error:
            problem = (
                error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
            )
            return Carried([], problem=problem[:1000])

    def _save_image(self, order: SaveOrder, file: int) -> Carried:
        from stockade.guest.python.snapshots import image_unsafe

        had_children, pid = renewal.has_children(), os.getpid()
        image_unsafe.keep_only(order.known)
        try:
            saved = image_unsafe.save(file, str(order.layer), self._reporter.identities)
        except image_unsafe.TooSmall as error:
            return Carried([], needs=error.args[0])
        finally:
            if os.getpid() == pid:  # a restored process never had it
                os.close(file)
        if isinstance(saved, dict):
            return self._wake(saved, had_children)
        return Carried(as_lost(saved.lost), saved.size, layers=saved.layers, pid=pid)

    def _wake(self, news: dict[str, Any], had_children: bool) -> Carried:
        """The first Python to run in a restored process. Other threads wait for the GIL."""
        if had_children:
            renewal.bury_children()
        if news["reseeds"]:
            random.seed()
            renewal.reseed()
        self._reporter.adopt({role: tuple(each) for role, each in news["identities"].items()})
        with contextlib.suppress(OSError, TypeError):
            os.chdir(news["cwd"])
        self._set_up(wire.from_plain(Setup, news["setup"]))
        return Carried(as_lost(news["lost"]))

    def _save_variables(self, order: SaveOrder, pipe: int, setup: Setup) -> Carried:
        from stockade.guest.python.snapshots import variables

        with open(pipe, "wb") as output, self._interruptible():
            return Carried(as_lost(variables.save(output, self._kernel.own_names, setup.env, order.library)))

    def _load(self, order: LoadOrder, given: list[int]) -> Carried:
        children.set_tag(order.tag)
        if order.layers:
            from stockade.guest.python.snapshots import image_unsafe

            layers = [(name, file, start, size) for (name, start, size), file in zip(order.layers, given, strict=True)]
            news = {
                "setup": wire.to_plain(order.setup),
                "reseeds": order.reseeds,
                "identities": self._reporter.identities,
            }
            try:
                image_unsafe.restore(layers, self._reporter.roles, news)
            finally:
                descriptors.close_all(given)
        from stockade.guest.python.snapshots import variables

        self._set_up(order.setup)
        with open(given[0], "rb") as source, self._interruptible():
            missing, lost = variables.load(source, order.library)
        self._kernel.take_over(missing)
        return Carried(as_lost(lost))

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        self._reporter.interruptible = True
        try:
            yield
        finally:
            self._reporter.interruptible = False
