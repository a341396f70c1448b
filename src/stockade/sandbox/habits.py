"""Learns which libraries a caller's sandboxes keep importing, and has them loaded ahead for the next ones."""

import asyncio
import dataclasses
import functools
import importlib.util
import logging
import re
from collections import deque
from collections.abc import Hashable, Mapping

from stockade import runtime
from stockade.backends.base import Backend, Spec
from stockade.errors import StockadeError
from stockade.protocol.well_known import LIBRARIES, TELLTALES
from stockade.sandbox.pool import Guest, Pool
from stockade.sandbox.record import Record

# A library is loaded once two of the last three sandboxes import it, and until none of the last eight has.
_ENOUGH, _RECENT, _REMEMBERED = 2, 3, 8
_MOST_HABITS = 256
# Below these, what is loaded could count against a limit that the code itself would keep.
_LEAST_MEMORY, _LEAST_FILE_SIZE = 512 << 20, 16 << 20
_LONGEST_READ = 20_000
_IMPORTS = re.compile(rf"(?:\b(?:import|from) +|, *)({'|'.join(LIBRARIES)})\b")
_PANDAS_PLOTS = re.compile(r"\.(?:plot|hist|boxplot)\b")
_logger = logging.getLogger("stockade")


class Habit:
    """Of the sandboxes with one policy and one owner."""

    def __init__(self, backend: Backend, spec: Spec) -> None:
        self._backend, self._spec = backend, spec
        self._imports: deque[set[str]] = deque(maxlen=_REMEMBERED)
        self._loaded: tuple[str, ...] = ()
        self._loading: asyncio.Task[None] | None = None
        self._has_failed = False
        named = LIBRARIES.keys() & {each.partition(".")[0] for each in spec.preload}
        self._preloaded = named.union(*(LIBRARIES[each].needs for each in named))

    async def take(self) -> Guest:
        pool = runtime.current().local(Pool)
        if self._loaded:
            try:
                return await pool.take(self._backend, dataclasses.replace(self._spec, learned=self._loaded))
            except StockadeError as error:
                self._give_up(error)
        return await pool.take(self._backend, self._spec)

    def note(self, imported: set[str] | None, code: str, env: Mapping[str, str]) -> set[str]:
        """Call it before each cell or script, with what it gave for the sandbox's last."""
        if imported is None:
            self._imports.append(imported := set())
        elif "import" not in code and ("pandas" not in imported or "matplotlib" in imported):
            return imported
        code = code[:_LONGEST_READ]
        # Such a kernel would start afresh, which is slower than a plain one.
        if TELLTALES.search(" ".join([code, *env])):
            self._imports.clear()
        for name in _IMPORTS.findall(code) if "import" in code else ():
            imported.update([name, *LIBRARIES[name].needs])
        if "pandas" in imported and _PANDAS_PLOTS.search(code):
            imported.add("matplotlib")
        # The host runs its own matplotlib for that, which a writable mount might let this guest replace.
        if (
            "matplotlib" in imported
            and self._spec.packages is None
            and not any(each.writable for each in self._spec.mounts)
        ):
            runtime.current().local(_make_font_list)
        self._adapt()
        return imported

    def _adapt(self) -> None:
        recent, ever = list(self._imports)[-_RECENT:], set().union(*self._imports)
        kept = tuple(each for each in self._loaded if each in ever)
        others = (each for each in LIBRARIES if each not in self._preloaded)
        wanted = tuple(each for each in others if each in kept or sum(each in one for one in recent) >= _ENOUGH)
        if not wanted:
            self._loaded = ()
        elif wanted != self._loaded and not (self._loading or self._has_failed):
            self._loading = runtime.current().spawn(self._load(wanted))

    async def _load(self, wanted: tuple[str, ...]) -> None:
        """No sandbox waits for it."""
        try:
            await runtime.current().local(Pool).prepare(self._backend, dataclasses.replace(self._spec, learned=wanted))
        except StockadeError as error:
            self._give_up(error)
        else:
            self._loaded = wanted
        self._loading = None
        self._adapt()

    def _give_up(self, error: StockadeError) -> None:
        _logger.info("Libraries are no longer loaded ahead for this policy: %s", error)
        self._loaded, self._has_failed = (), True


class Habits(dict[Hashable, Habit]):
    """The longest unused first."""

    def of(self, record: Record, backend: Backend, spec: Spec, env: Mapping[str, str]) -> Habit | None:
        """None where nothing is loaded ahead, as where that could change a result."""
        policy = record.policy
        if not policy.learn_preload or backend.name not in ("native", "auto") or spec.desktop:
            return None
        if spec.memory < _LEAST_MEMORY or spec.max_file_size < _LEAST_FILE_SIZE or TELLTALES.search(" ".join(env)):
            return None
        if spec.cpus > 1 and not (spec.packages is None and _can_size_thread_pools()):
            return None
        owner = record.metadata.get("api_key") if record.is_served else None
        key = backend, spec, owner, policy.modules, policy.commands, policy.allowed_domains
        habit = self[key] = self.pop(key) if key in self else Habit(backend, spec)
        if len(self) > _MOST_HABITS:
            del self[next(iter(self))]
        return habit


def _make_font_list() -> object:
    from stockade.backends.shared import fonts

    return runtime.in_thread(fonts.make)


@functools.cache
def _can_size_thread_pools() -> bool:
    return importlib.util.find_spec("threadpoolctl") is not None
