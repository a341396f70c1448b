"""The definition as Dockerfiles: one for the system, and one that puts a package set on top."""

import json
import shlex

from stockade.backends.images import definition
from stockade.backends.images.definition import SCRIPT_LINKS, SITE_PACKAGES
from stockade.backends.shared.packages import GUEST_PYTHON
from stockade.protocol.wire import GUEST_ID

LABEL = "dev.stockade.image"
CONTEXT_FOLDER = "site-packages"

_AS_GUEST = f"USER {GUEST_ID}:{GUEST_ID}"
_DROP_PACKAGES = f"""
for link in {SCRIPT_LINKS}/*; do
    case $(readlink "$link") in {SITE_PACKAGES}/*) rm "$link";; esac
done
rm -rf {SITE_PACKAGES}
"""
_FINISH_PACKAGES = f"""
umask 022
for script in {SITE_PACKAGES}/bin/*; do
    [ -e "{SCRIPT_LINKS}/${{script##*/}}" ] || ln -s "$script" {SCRIPT_LINKS}/
done
{shlex.join([GUEST_PYTHON, *definition.COMPILE, "-j0", SITE_PACKAGES])} || true
"""


def system(recipe: definition.Recipe) -> str:
    # A user's image keeps its own programs, behind the Python that we found in it.
    path = f"{GUEST_PYTHON.removesuffix('/python')}:$PATH:{definition.PATH}" if recipe.base else definition.PATH
    return _lines(
        f"FROM {recipe.base or definition.BASE_IMAGE}",
        "USER 0:0",
        _run(recipe.install_script()),
        _run(recipe.setup_script()),
        f'ENV PATH="{path}"',
        "ENTRYPOINT []",
        'CMD ["python"]',
    )


def package_set(base: str, image_id: str) -> str:
    return _lines(
        f"FROM {base}",
        "USER 0:0",
        _run(_DROP_PACKAGES),
        f"COPY {CONTEXT_FOLDER} {SITE_PACKAGES}",
        _run(_FINISH_PACKAGES),
        f"LABEL {LABEL}={image_id}",
        _AS_GUEST,
    )


def for_import(image_id: str) -> list[str]:
    """The same settings, for a root filesystem that comes from no Dockerfile."""
    return [f"ENV PATH={definition.PATH}", f"LABEL {LABEL}={image_id}", _AS_GUEST]


def _run(script: str) -> str:
    return f"RUN {json.dumps(['/bin/sh', '-ec', script])}"


def _lines(*lines: str) -> str:
    return "\n".join(lines) + "\n"
