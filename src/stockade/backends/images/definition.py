"""What is in an image: the packages, the scripts that set it up, and the Dockerfiles that run those scripts."""

import hashlib
import json
import shlex
from dataclasses import dataclass

from stockade.backends.shared import desktops, packages
from stockade.policy.profile_packages import IN_DEFAULT_IMAGE
from stockade.protocol.wire import GUEST_ID

DEBIAN_RELEASE = "bookworm"
BASE_IMAGE = f"debian:{DEBIAN_RELEASE}-slim"
PATH = "/usr/local/bin:/usr/bin:/bin"

# Packages live apart from the system's, so that one set can be swapped for another.
SITE_PACKAGES = "/opt/stockade/site-packages"
SCRIPT_LINKS = "/usr/local/bin"
PYTHON_FACTS = "/opt/stockade/python.json"
CONTEXT_FOLDER = "site-packages"  # where a package set is in an engine's build context

FOLDERS = {
    "/workspace": 0o755,
    "/home/user": 0o755,
    "/tmp": 0o1777,
    "/dev": 0o755,
    "/dev/shm": 0o1777,
    "/mnt": 0o755,
    "/proc": 0o755,
    "/sys": 0o755,
}
GUEST_OWNS = ("/workspace", "/home/user")
# Every builder copies these from the build host, so ours are written last.
FILES = {
    "/etc/hosts": "127.0.0.1 localhost stockade\n::1 localhost\n",
    "/etc/hostname": "stockade\n",
    "/etc/resolv.conf": "",
}
# Bytecode is not checked against its source, which is read-only and may lose its time stamp in a copy.
COMPILE = ("-I", "-S", "-m", "compileall", "-qq", "--invalidation-mode=unchecked-hash", "-x", "/tests/")

_SYSTEM_PACKAGES = (
    *("bash", "ca-certificates", "coreutils", "libstdc++6", "media-types", "netbase", "procps", "python3", "tzdata"),
    "libseccomp2",  # we do not use it, but a change to this list has every image built again
)
_DEV_PACKAGES = ("curl", "g++", "gcc", "git", "libc6-dev", "make", "python3-dev")

_LABEL = "dev.stockade.image"
_AS_GUEST = f"USER {GUEST_ID}:{GUEST_ID}"

_IS_RECENT = "import sys; sys.exit(sys.version_info < (3, 11))"
_REGISTER_PYTHON = f"""
import json, os, platform, site, sys
folder = site.getsitepackages()[0]
os.makedirs(folder, exist_ok=True)
with open(folder + "/stockade.pth", "w") as file:
    file.write("import site; site.addsitedir({SITE_PACKAGES!r})\\n")
libc, release = platform.libc_ver()
with open({PYTHON_FACTS!r}, "w") as file:
    glibc = release if libc == "glibc" else None
    json.dump(dict(version=platform.python_version(), machine=platform.machine(), glibc=glibc), file)
"""

_ADD_PYTHON = f"""
for name in python python3 ''; do
    python=$(command -v "$name") && "$python" -c '{_IS_RECENT}' && break
done
[ -n "$name" ] || {{ echo "The image has no Python 3.11 or later. Start from one that has." >&2; exit 1; }}
mkdir -p /opt/stockade/bin {SCRIPT_LINKS}
"$python" -c {shlex.quote(_REGISTER_PYTHON)}
in_venv=$("$python" -c 'import sys; print(sys.prefix != sys.base_prefix)')
for link in {SCRIPT_LINKS}/python {packages.GUEST_PYTHON}; do
    [ "$link" != "$python" ] || continue
    # A virtual environment is lost when its interpreter is reached through a link.
    if [ "$in_venv" = True ]; then
        rm -f "$link"; printf '#!/bin/sh\\nexec "%s" "$@"\\n' "$python" > "$link"; chmod 755 "$link"
    elif [ ! "$link" -ef "$python" ]; then
        ln -sf "$python" "$link"
    fi
done
"""
_ADD_USER = f"""
touch /etc/passwd /etc/group
sed -i -e '/^user:/d' -e '/^[^:]*:[^:]*:{GUEST_ID}:/d' /etc/passwd /etc/group
echo 'user:x:{GUEST_ID}:{GUEST_ID}:user:/home/user:/bin/bash' >> /etc/passwd
echo 'user:x:{GUEST_ID}:' >> /etc/group
mkdir -p {" ".join(GUEST_OWNS)} /mnt /tmp
chown {GUEST_ID}:{GUEST_ID} {" ".join(GUEST_OWNS)}
"""
_DROP_SET_ID = """
find / -xdev -type f \\( -perm -4000 -o -perm -2000 \\) -exec chmod ug-s {} +
"""
_TIDY = """
rm -rf /etc/apt/auth.conf* /etc/apt/sources.list* /etc/machine-id
rm -rf /var/cache/* /var/lib/apt/lists /var/log/* /usr/share/info /usr/share/locale /usr/share/man /tmp/*
find /usr/share/doc -type f ! -name copyright -delete
rm -f /usr/lib/python3*/EXTERNALLY-MANAGED
printf 'passwd: files\\ngroup: files\\nhosts: files dns\\n' > /etc/nsswitch.conf
python -I -m compileall -qq /usr/lib/python3.*
"""
# The font cache is checked against the font folders' time stamps, of which a copy keeps only whole seconds.
_SET_UP_DESKTOP = """
rm -rf /etc/chromium.d
mkdir -p /etc/chromium.d /etc/chromium/policies/managed
find -L /usr/share/fonts /usr/local/share/fonts -type d -exec touch -d @86400 {} + || true
fc-cache --system-only --force
""" + "".join(f"printf %s {shlex.quote(text)} > {path}\n" for path, text in desktops.FILES.items())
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
{shlex.join([packages.GUEST_PYTHON, *COMPILE, "-j0", SITE_PACKAGES])} || true
"""


@dataclass(frozen=True)
class Recipe:
    dev: bool = False
    base: str | None = None  # an image of the user's, which gets only what the guest needs
    desktop: bool = False

    @property
    def python_packages(self) -> tuple[str, ...]:
        return () if self.base else IN_DEFAULT_IMAGE

    @property
    def system_packages(self) -> tuple[str, ...]:
        return (*_SYSTEM_PACKAGES, *(_DEV_PACKAGES if self.dev else ()), *(desktops.PACKAGES if self.desktop else ()))

    def setup_script(self) -> str:
        """Runs as root inside the image, once the system packages are there."""
        common = "umask 022\n" + _ADD_PYTHON + _ADD_USER + _DROP_SET_ID + ("" if self.base else _TIDY)
        return common + (_SET_UP_DESKTOP if self.desktop else "")

    def dockerfile(self) -> str:
        # A user's image keeps its own programs, behind the Python that we found in it.
        path = f"{packages.GUEST_PYTHON.removesuffix('/python')}:$PATH:{PATH}" if self.base else PATH
        steps = [_run(self._install_script()), _run(self.setup_script())]
        return _dockerfile(self.base or BASE_IMAGE, *steps, f'ENV PATH="{path}"', "ENTRYPOINT []", 'CMD ["python"]')

    def digest(self, base_id: str = "") -> str:
        system = [DEBIAN_RELEASE, self.system_packages, self.setup_script(), FOLDERS, FILES]
        return digest_of(self.base, base_id, system, self.python_packages, packages.FOR_THE_GUEST)

    def _install_script(self) -> str:
        """Adds the system packages to a base image. mmdebstrap installs them by itself."""
        install = (
            f"command -v apt-get > /dev/null || {{ echo 'The image lacks some of: {' '.join(self._programs())}. "
            "It has no apt-get to add them with, so add them yourself (Python 3.11 or later).' >&2; exit 1; }\n"
            "export DEBIAN_FRONTEND=noninteractive\n"
            "apt-get update\n"
            f"apt-get install --yes --no-install-recommends {' '.join(self.system_packages)}\n"
            "rm -rf /var/lib/apt/lists/*\n"
        )
        if not self.base:
            return install
        checks = [f"command -v {name}" for name in self._programs() if name != "python"]
        checks.append(f"{{ python -c '{_IS_RECENT}' || python3 -c '{_IS_RECENT}'; }}")
        return f"if ! {{ {' && '.join(checks)}; }} > /dev/null 2>&1; then\n{install}fi\n"

    def _programs(self) -> tuple[str, ...]:
        for_desktop = (*desktops.PROGRAMS, "x11vnc") if self.desktop else ()
        return ("python", "bash", *(("git", "curl", "cc") if self.dev else ()), *for_desktop)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def package_set_dockerfile(base: str, image_id: str) -> str:
    steps = [_run(_DROP_PACKAGES), f"COPY {CONTEXT_FOLDER} {SITE_PACKAGES}", _run(_FINISH_PACKAGES)]
    return _dockerfile(base, *steps, f"LABEL {_LABEL}={image_id}", _AS_GUEST)


def import_settings(image_id: str) -> list[str]:
    """What the Dockerfiles set, for a root filesystem that an engine imports."""
    return [f"ENV PATH={PATH}", f"LABEL {_LABEL}={image_id}", _AS_GUEST]


def _dockerfile(base: str, *instructions: str) -> str:
    return "\n".join([f"FROM {base}", "USER 0:0", *instructions, ""])


def _run(script: str) -> str:
    return f"RUN {json.dumps(['/bin/sh', '-ec', script])}"
