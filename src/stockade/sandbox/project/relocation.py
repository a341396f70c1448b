"""For a copy that cannot lie at its own path: rewrites that path where installers and git have written it down."""

import os
import re
import stat
from collections.abc import Callable, Mapping

from stockade.sandbox.project.git import read_small
from stockade.sandbox.transfers import Item

_OF_GIT = re.compile(r"(?:^|/)(?:\.git|worktrees/[^/]+/(?:gitdir|commondir))$")
_INSTALLED = re.compile(
    r"(?:^|/)(?:\.?bin/[^/]+|pyvenv\.cfg|site-packages/(?:[^/]+\.(?:pth|egg-link)|_[^/]*editable[^/]*\.py))$"
)
_LARGEST = 1 << 18


def relocating(top: str, moves: Mapping[str, str], is_generated: Callable[[str], bool]) -> Callable[[Item], Item]:
    """Only git's own files and generated ones are touched, so the new paths can never come back as a change."""
    known = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, sorted(moves, reverse=True)))})(?![\w.-])")

    def moved(text: str) -> str:
        return known.sub(lambda found: moves[found[0]], text)

    def relocated(item: Item) -> Item:
        if item.content is not None:  # git's settings
            return item._replace(content=os.fsencode(moved(os.fsdecode(item.content))))
        if item.link_to:
            return item._replace(link_to=moved(item.link_to)) if is_generated(item.name) else item
        is_wanted = _OF_GIT.search(item.name) or (_INSTALLED.search(item.name) and is_generated(item.name))
        if is_wanted and stat.S_ISREG(item.info.st_mode) and item.info.st_size <= _LARGEST:
            text = read_small(f"{top}/{item.name}")
            if "\0" not in text and (new := moved(text)) != text:
                return item._replace(content=os.fsencode(new))
        return item

    return relocated
