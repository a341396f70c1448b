"""What is risky in a shell command."""

import re

from stockade.analysis import risks
from stockade.analysis.risks import Risk, by_name, names

PROGRAMS = by_name(
    {
        risks.DELETES: "rm rmdir unlink shred srm trash trash-put rimraf",
        risks.DESTROYS: "truncate mkfs mke2fs mkswap wipefs blkdiscard fdisk sfdisk parted dropdb",
        risks.CONNECTS: """
            curl wget aria2c http https lynx w3m ssh scp sftp ftp tftp lftp telnet nc ncat netcat socat nmap ping
            traceroute dig nslookup host whois aws gcloud gsutil az gh rclone kubectl sendmail
        """,
        risks.INSTALLS: "npx uvx pipx ensurepip",
        risks.ESCALATES: """
            sudo sudoedit su doas pkexec runuser setpriv capsh setcap chroot unshare nsenter pivot_root newgrp
            passwd chpasswd useradd userdel usermod adduser groupadd visudo docker podman
        """,
        risks.CHANGES_SYSTEM: """
            mount umount insmod rmmod modprobe sysctl iptables nft systemctl service crontab swapon swapoff
            reboot shutdown halt poweroff
        """,
        risks.CHANGES_ACCESS: "chown chgrp chattr setfacl",
        risks.SIGNALS: "kill pkill killall",
        risks.OTHER_LANGUAGE: """
            perl ruby node nodejs deno bun php lua luajit Rscript R julia tclsh expect pwsh fish csh tcsh osascript
        """,
    }
)

# Options that take a value and may come before a subcommand.
LEADING_OPTIONS = "-C -c --git-dir --work-tree --namespace --python --proxy --cache-dir --log --prefix --directory"

_FETCHES = "install i ci add update upgrade download create sync lock wheel fetch get"
SUBCOMMANDS = {
    "git": by_name(
        {
            risks.CONNECTS: "clone fetch pull push ls-remote send-email",
            risks.DISCARDS_WORK: "filter-branch filter-repo prune",
        }
    ),
    "openssl": {"s_client": risks.CONNECTS, "s_server": risks.CONNECTS},
    "twine": {"upload": risks.CONNECTS},
    **dict.fromkeys(
        names(
            "pip uv poetry pdm pipenv conda mamba micromamba apt apt-get apk dnf yum brew npm pnpm yarn gem cargo go"
        ),
        by_name(
            {risks.INSTALLS: _FETCHES, risks.DELETES: "uninstall remove purge", risks.CONNECTS: "publish"},
        ),
    ),
}

# Matched against the arguments, each with a space before it.
_END = r"(?= |$)"
_GIT_ARGUMENTS = {
    "clean": r"^(?!.* (?:-[a-z]{0,8}n|--dry-run))",
    "rm": r"^(?!.* (?:-n|--dry-run|--cached))",
    "reset": r" --hard",
    "checkout": rf" (?:--|\.|-f|--force){_END}",
    "switch": rf" (?:-f|--force|--discard-changes){_END}",
    "restore": r"^(?!.* (?:--staged|-S))| --worktree| -W",
    "stash": r"^ (?:drop|clear)",
    "branch": rf" -D{_END}",
    "worktree": r"^ remove",
    "reflog": r"^ (?:expire|delete)",
    "push": r" (?:-f|--force|--delete|--mirror|\+)",
}
_PATTERNS: dict[str, tuple[tuple[str, Risk], ...]] = {
    **{f"git {verb}": ((pattern, risks.DISCARDS_WORK),) for verb, pattern in _GIT_ARGUMENTS.items()},
    "git submodule": ((r" (?:update|add)", risks.CONNECTS),),
    "git remote": ((r"^ update", risks.CONNECTS),),
    "find": ((rf" -delete{_END}", risks.DELETES),),
    "dd": ((r" of=(?!/dev/(?:null|stdout|stderr))", risks.DESTROYS),),
    "cp": ((r"^(?: -\w+)* /dev/null ", risks.DESTROYS),),
    "mv": ((r" /dev/null$", risks.DELETES),),
    "tar": ((r" --remove-files", risks.DELETES),),
    "rsync": ((r" --(?:del|remove-source-files)", risks.DELETES), (r" [\w@.-]+:", risks.CONNECTS)),
    # Set-id bits, or write access for everyone.
    "chmod": ((r"[+=][rwxXt]*s| 0?[2-7][0-7]{3} | [0-7]{2,4}[2367] |[ao][ug]*[+=][rxX]*w", risks.CHANGES_ACCESS),),
    **dict.fromkeys(("awk", "gawk", "mawk"), ((r'\bsystem *\(|\| *getline|\| *"\w', risks.OTHER_LANGUAGE),)),
}
ARGUMENTS = {
    name: [(re.compile(pattern, re.DOTALL), risk) for pattern, risk in patterns] for name, patterns in _PATTERNS.items()
}

# For `python -m`. Any other module is judged as the program of that name.
MODULES = by_name(
    {
        risks.CONNECTS: "http.server smtpd ftplib telnetlib urllib.request webbrowser",
        risks.HIDDEN_CODE: "runpy pdb cProfile profile trace timeit code asyncio",
    }
)

PYTHON = re.compile(r"(?:i?python|pypy)[\d.]*")
VERSION_SUFFIX = re.compile(r"(?<=pip)[\d.]+$|(?<=mkfs)\.\w+$")
FORK_BOMB = re.compile(r"(?<![\w:])([\w:]{1,30}) ?\(\)\s{0,9}\{\s{0,9}\1 ?\| ?\1 ?&")
SOCKET_DEVICES = ("/dev/tcp/", "/dev/udp/")
ASKS_ONLY = (("--version",), ("--help",), ("-V",))
ONLY_PRINT = names("echo printf")
EXCLUDING_OPTIONS = ("--exclude", "--ignore")
# A program here is taken for what its name says; one elsewhere is a file that analysis cannot see.
INSTALLED = re.compile(r"/(?:usr/(?:local/)?)?s?bin|(?:.*/)?(?:\.?v?env|conda)/bin|(?:.*/)?node_modules/\.bin")
ACTIVATION_SCRIPT = re.compile(r"(?:.*/)?bin/activate")
