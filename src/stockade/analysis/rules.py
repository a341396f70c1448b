"""What counts as risky, as data: the risks, and the paths, Python names and programs that carry each."""

import posixpath
import re
from typing import NamedTuple

from stockade.results import Severity


class Risk(NamedTuple):
    rule: str
    severity: Severity
    effect: str  # completes a sentence about the subject

    def as_note(self) -> "Risk":
        return self._replace(severity=Severity.LOW)


def by_name(groups: dict[Risk, str]) -> dict[str, Risk]:
    return {name: risk for risk, names in groups.items() for name in names.split()}


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _within(owners: str, members: str) -> str:
    return " ".join(f"{owner}.{member}" for owner in owners.split() for member in members.split()) + " "


def is_sensitive(text: str, project: str | None = None) -> bool:
    """Text with a space in it is taken for prose. Of a path in `project`, only the part inside it counts."""
    if not 4 <= len(text) <= _LONGEST_PATH or " " in text or "\n" in text or is_url(text):
        return False
    path = posixpath.normpath(text.replace("//", "/")) if "/" in text else text
    if project and project in path:
        path = re.sub(rf"(?<![^=@:]){re.escape(project)}(?![^/:])", "/project", path)
    return bool(_SENSITIVE.search(path))


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


DELETES = Risk("delete", Severity.HIGH, "deletes files")
DESTROYS = Risk("delete", Severity.HIGH, "destroys data")
DISCARDS_WORK = Risk("delete", Severity.HIGH, "discards work that may exist nowhere else")
SPAWNS = Risk("spawn", Severity.MEDIUM, "starts a process")
SPAWNS_SHELL = Risk("spawn", Severity.HIGH, "runs a shell command")
FORK_BOMB = Risk("spawn", Severity.HIGH, "starts copies of itself without end")
SIGNALS = Risk("signal", Severity.MEDIUM, "stops other processes")
EVALUATES = Risk("dynamic-code", Severity.HIGH, "runs code that is built at run time")
IMPORTS = Risk("dynamic-code", Severity.MEDIUM, "imports a module at run time")
UNPICKLES = Risk("dynamic-code", Severity.MEDIUM, "loads data that can run code")
REFLECTS = Risk("dynamic-code", Severity.MEDIUM, "reaches functions by a name that is only known at run time")
RUNS_INPUT = Risk("dynamic-code", Severity.HIGH, "runs whatever is sent to its input")
CONNECTS = Risk("network", Severity.MEDIUM, "uses the network")
INSTALLS = Risk("network", Severity.MEDIUM, "downloads packages")
ESCALATES = Risk("privilege", Severity.HIGH, "changes privileges")
CHANGES_SYSTEM = Risk("privilege", Severity.HIGH, "changes the system's configuration")
CHANGES_ACCESS = Risk("privilege", Severity.MEDIUM, "changes who may use a file")
SENSITIVE = Risk("sensitive-path", Severity.HIGH, "may hold secrets or control the system")
NATIVE_ACCESS = Risk("risky-import", Severity.MEDIUM, "gives raw access to memory, terminals or system calls")
RISKY_MODULE = Risk("risky-import", Severity.LOW, "can start processes, open connections or run code")
SCRIPT_FILE = Risk("script-file", Severity.MEDIUM, "is run from a file that analysis cannot see")
UNKNOWN_PROGRAM = Risk("unreadable", Severity.MEDIUM, "is only known at run time; write the command out in full")
OTHER_LANGUAGE = Risk("unreadable", Severity.MEDIUM, "runs a language that analysis cannot read; use Python or bash")
HIDDEN_CODE = Risk("unreadable", Severity.MEDIUM, "runs code that is not written out here")


# Paths that hold secrets or control the system, and URLs.

_SYSTEM_PATHS = (
    r"/etc/(?:g?shadow|passwd|sudoers|ssh|ssl/private|cron|ld\.so\.preload|sha\w*[*?])",
    r"/proc/[^/]+/(?:environ|mem|root)\b",
    r"/proc/(?:kcore|sysrq-trigger|sys/kernel/core_pattern)",
    r"(?:/var)?/run/secrets",
    r"/dev/(?:k?mem|[shv]d[a-z]\d*|nvme\d\w*)$",
    r"/root(?:/|$)",
)
_NAMES_ANYWHERE = (
    r"\.(?:ssh|aws|azure|gnupg|kube|netrc|pgpass|pypirc|npmrc|git-credentials|vault-token|bash_history)",
    r"\.env(?:\.(?!example|sample|template|dist)[\w.*]+|\*)?$",
    r"\.docker/config\.json|\.config/(?:gcloud|gh)",
    r"id_(?:rsa|dsa|ecdsa|ed25519)",
    r"(?:docker|containerd|podman)\.sock",
)
_SENSITIVE = re.compile(
    rf"(?:^|[=@:}}]|\.\.)(?:{'|'.join(_SYSTEM_PATHS)})|(?:^|[/=@:])(?:{'|'.join(_NAMES_ANYWHERE)})(?:/|$)"
)
_URL = re.compile(r"(?:https?|s?ftps?|s3a?|gc?s|az|abfss?|hdfs|hf|wss?|git|ssh|rsync)://", re.IGNORECASE)
_LONGEST_PATH = 1024


# Python. Names are dotted, and "()" stands for what a call returns.

PATH = "pathlib.Path()"
IPYTHON = "IPython.get_ipython()"

_HTTP_VERBS = "get post put patch delete head options request"
_HTTP_CLIENTS = """
    requests.Session() requests.session() httpx.Client() httpx.AsyncClient() aiohttp.ClientSession()
    urllib3.PoolManager()
"""
_SHELL_RUNNERS = "os.system os.popen subprocess.getoutput subprocess.getstatusoutput asyncio.create_subprocess_shell"
_SUBPROCESS = _within("subprocess", "run call check_call check_output Popen")
_PEXPECT = _within("pexpect", "run spawn")
_EXEC_LIST = _within("os", "execl execle execlp execlpe")
_EXEC_VECTOR = _within("os", "execv execve execvp execvpe posix_spawn posix_spawnp")
_SPAWN_LIST = _within("os", "spawnl spawnle spawnlp spawnlpe")
_SPAWN_VECTOR = _within("os", "spawnv spawnve spawnvp spawnvpe")

# Flagged wherever they are mentioned, since a function that is passed on gets called.
FUNCTIONS = by_name(
    {
        DELETES: _within("os", "remove unlink rmdir removedirs")
        + _within(f"pathlib.Path {PATH}", "unlink rmdir")
        + "shutil.rmtree send2trash.send2trash distutils.dir_util.remove_tree aiofiles.os.remove",
        DESTROYS: "os.truncate os.ftruncate",
        SPAWNS_SHELL: _SHELL_RUNNERS,
        SPAWNS: _SUBPROCESS
        + _PEXPECT
        + _EXEC_LIST
        + _EXEC_VECTOR
        + _SPAWN_LIST
        + _SPAWN_VECTOR
        + "os.fork os.forkpty os.startfile pty.spawn pty.fork asyncio.create_subprocess_exec psutil.Popen",
        SIGNALS: "os.kill os.killpg " + _within("psutil.Process()", "kill terminate send_signal"),
        EVALUATES: _within("builtins", "eval exec compile")
        + _within("code", "interact InteractiveInterpreter InteractiveConsole")
        + "types.FunctionType types.CodeType",
        IMPORTS: _within("importlib.util", "spec_from_file_location module_from_spec")
        + _within("importlib.machinery", "SourceFileLoader SourcelessFileLoader ExtensionFileLoader")
        + "imp.load_source imp.load_module pkgutil.resolve_name pydoc.locate zipimport.zipimporter",
        SCRIPT_FILE: f"runpy.run_path runpy.run_module {IPYTHON}.safe_execfile",
        UNPICKLES: _within("pickle marshal dill cloudpickle", "load loads Unpickler")
        + "shelve.open jsonpickle.decode yaml.unsafe_load yaml.UnsafeLoader yaml.Loader",
        # Everyday ways to load one's own models and tables.
        UNPICKLES.as_note(): "pandas.read_pickle joblib.load torch.load",
        CONNECTS: _within(f"requests requests.api httpx {_HTTP_CLIENTS}", f"{_HTTP_VERBS} send stream")
        + _HTTP_CLIENTS.replace("()", "")
        + _within("socket", "socket create_connection create_server getaddrinfo gethostbyname gethostbyaddr")
        + _within("socket.socket()", "connect connect_ex bind sendto")
        + _within("urllib.request", "urlopen urlretrieve build_opener")
        + _within("http.client", "HTTPConnection HTTPSConnection")
        + _within("http.server", "HTTPServer ThreadingHTTPServer")
        + _within("socketserver", "TCPServer UDPServer ThreadingTCPServer")
        + _within("asyncio", "open_connection start_server open_unix_connection")
        + _within("sklearn.datasets", "fetch_openml fetch_california_housing fetch_20newsgroups")
        + """
            aiohttp.request urllib3.request ftplib.FTP ftplib.FTP_TLS smtplib.SMTP smtplib.SMTP_SSL imaplib.IMAP4
            imaplib.IMAP4_SSL poplib.POP3 poplib.POP3_SSL telnetlib.Telnet xmlrpc.client.ServerProxy webbrowser.open
            ssl.get_server_certificate paramiko.SSHClient paramiko.Transport websockets.connect pycurl.Curl
            websocket.create_connection boto3.client boto3.resource wget.download
        """,
        INSTALLS: "pip.main pip._internal.main ensurepip.bootstrap",
        ESCALATES: _within(
            "os",
            "setuid seteuid setreuid setresuid setgid setegid setregid setresgid setgroups initgroups chroot "
            "unshare setns",
        ),
        CHANGES_ACCESS: "os.chown os.lchown os.fchown shutil.chown",
        NATIVE_ACCESS: _within("ctypes", "CDLL PyDLL cdll pydll pythonapi memmove memset") + "cffi.FFI",
    }
)

# Flagged on any object, since a path's type is seldom plain to see.
METHODS = by_name({DELETES: "unlink rmdir rmtree", REFLECTS: "__subclasses__ __globals__"})

MODULES = by_name(
    {
        NATIVE_ACCESS: "ctypes _ctypes cffi pty _posixsubprocess",
        RISKY_MODULE: """
            subprocess socket requests httpx aiohttp urllib3 urllib.request http.client ftplib smtplib telnetlib
            paramiko pexpect pickle marshal dill runpy
        """,
    }
)
# Reaching into one of these by a computed name could reach anything.
POWERFUL_MODULES = names("os shutil sys builtins importlib pathlib") | MODULES.keys()

# For calls whose arguments decide: the risk when one is passed on instead of called.
IMPORTERS = names("builtins.__import__ importlib.__import__ importlib.import_module")
MODE_SETTERS = {"os.chmod": 1, "os.lchmod": 1, "os.fchmod": 1, f"{PATH}.chmod": 0, f"{PATH}.lchmod": 0}
SHELL_ESCAPES = names(_within(IPYTHON, "system getoutput system_raw system_piped"))
MAGIC_RUNNERS = names(_within(IPYTHON, "run_line_magic run_cell_magic magic"))
CELL_RUNNERS = names(_within(IPYTHON, "run_cell run_cell_async ex ev"))
WHEN_PASSED_ON = {
    **dict.fromkeys(IMPORTERS, IMPORTS),
    **dict.fromkeys(MODE_SETTERS, CHANGES_ACCESS),
    **dict.fromkeys(SHELL_ESCAPES, SPAWNS_SHELL),
    **dict.fromkeys(MAGIC_RUNNERS | CELL_RUNNERS, EVALUATES),
}
RISKY_MODE_BITS = 0o6002  # set-id, or writable by everyone

# Where a call's command is.
TAKES_SHELL_TEXT = names(_SHELL_RUNNERS + " " + _PEXPECT)
TAKES_ARGUMENT_LIST = names(_SUBPROCESS + "pty.spawn psutil.Popen")
TAKES_SPREAD_ARGUMENTS = names("asyncio.create_subprocess_exec")
PROGRAM_POSITION = {
    **dict.fromkeys(names(_EXEC_LIST + _EXEC_VECTOR), 0),
    **dict.fromkeys(names(_SPAWN_LIST + _SPAWN_VECTOR), 1),
}

EVALUATORS = names("builtins.eval builtins.exec")
PATH_BUILDERS = names("os.path.join pathlib.Path pathlib.PurePath")
KEEP_THEIR_TEXT = names("builtins.str os.fspath os.path.expanduser os.path.abspath os.path.realpath shlex.quote")
GIVE_PATHS = names(
    "pathlib.Path pathlib.Path.home pathlib.Path.cwd "
    + _within(PATH, "resolve absolute expanduser joinpath with_name with_suffix glob rglob iterdir")
)
NAMESPACES = names("sys.modules builtins.globals() builtins.locals() builtins.vars()")
# Given a URL, these fetch it.
URL_READER_PREFIXES = ("read_", "scan_", "open_dataset", "loadtxt", "genfromtxt", "imread", "ExcelFile")
# A path that is given to these is only talked about.
ONLY_MENTION = names("print startswith endswith removesuffix ignore_patterns")

SYNONYMS = {
    "posix": "os",
    "nt": "os",
    "posixpath": "os.path",
    "_socket": "socket",
    "_pickle": "pickle",
    "__builtins__": "builtins",
    "__builtin__": "builtins",
    "pathlib.PosixPath": "pathlib.Path",
    "asyncio.subprocess": "asyncio",
    "requests.sessions": "requests",
    "IPython.core.getipython": "IPython",
    "IPython.InteractiveShell.instance()": IPYTHON,
    "builtins.get_ipython": "IPython.get_ipython",
    f"{PATH}.parent": PATH,
}
BUILTINS = names("eval exec compile __import__ getattr vars globals locals str get_ipython")
# The standard library's modules import these, which makes `shutil.os` another name for `os`.
REEXPORTED = names("os sys shutil subprocess socket builtins")

_KNOWN = (*FUNCTIONS, *WHEN_PASSED_ON, *PATH_BUILDERS, *KEEP_THEIR_TEXT, *GIVE_PATHS, *NAMESPACES, *POWERFUL_MODULES)
_ALSO_FOLLOWED = ("sys.executable", "shlex.split", "builtins.getattr", *SYNONYMS)
# Every name from which a rule can be reached.
FOLLOWED = frozenset(
    prefix
    for name in (*_KNOWN, *_ALSO_FOLLOWED)
    for parts in [name.split(".")]
    for count in range(1, len(parts) + 1)
    for prefix in (".".join(parts[:count]), ".".join(parts[:count]).removesuffix("()"))
)


# Shell commands.

PROGRAMS = by_name(
    {
        DELETES: "rm rmdir unlink shred srm trash trash-put rimraf",
        DESTROYS: "truncate mkfs mke2fs mkswap wipefs blkdiscard fdisk sfdisk parted dropdb",
        CONNECTS: """
            curl wget aria2c http https lynx w3m ssh scp sftp ftp tftp lftp telnet nc ncat netcat socat nmap ping
            traceroute dig nslookup host whois aws gcloud gsutil az gh rclone kubectl sendmail
        """,
        INSTALLS: "npx uvx pipx ensurepip",
        ESCALATES: """
            sudo sudoedit su doas pkexec runuser setpriv capsh setcap chroot unshare nsenter pivot_root newgrp
            passwd chpasswd useradd userdel usermod adduser groupadd visudo docker podman
        """,
        CHANGES_SYSTEM: """
            mount umount insmod rmmod modprobe sysctl iptables nft systemctl service crontab swapon swapoff
            reboot shutdown halt poweroff
        """,
        CHANGES_ACCESS: "chown chgrp chattr setfacl",
        SIGNALS: "kill pkill killall",
        OTHER_LANGUAGE: """
            perl ruby node nodejs deno bun php lua luajit Rscript R julia tclsh expect pwsh fish csh tcsh osascript
        """,
    }
)

# Options that take a value and may come before a subcommand.
LEADING_OPTIONS = "-C -c --git-dir --work-tree --namespace --python --proxy --cache-dir --log --prefix --directory"

_PACKAGERS = "pip uv poetry pdm pipenv conda mamba micromamba apt apt-get apk dnf yum brew npm pnpm yarn gem cargo go"
_FETCHES = "install i ci add update upgrade download create sync lock wheel fetch get"
_PACKAGER_VERBS = by_name({INSTALLS: _FETCHES, DELETES: "uninstall remove purge", CONNECTS: "publish"})
_GIT_TRANSFERS = "clone fetch pull push ls-remote send-email"
SUBCOMMANDS = {
    "git": by_name({CONNECTS: _GIT_TRANSFERS, DISCARDS_WORK: "filter-branch filter-repo prune"}),
    "openssl": {"s_client": CONNECTS, "s_server": CONNECTS},
    "twine": {"upload": CONNECTS},
    **dict.fromkeys(names(_PACKAGERS), _PACKAGER_VERBS),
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
    **{f"git {verb}": ((pattern, DISCARDS_WORK),) for verb, pattern in _GIT_ARGUMENTS.items()},
    "git submodule": ((r" (?:update|add)", CONNECTS),),
    "git remote": ((r"^ update", CONNECTS),),
    "find": ((rf" -delete{_END}", DELETES),),
    "dd": ((r" of=(?!/dev/(?:null|stdout|stderr))", DESTROYS),),
    "cp": ((r"^(?: -\w+)* /dev/null ", DESTROYS),),
    "mv": ((r" /dev/null$", DELETES),),
    "tar": ((r" --remove-files", DELETES),),
    "rsync": ((r" --(?:del|remove-source-files)", DELETES), (r" [\w@.-]+:", CONNECTS)),
    # Set-id bits, or write access for everyone.
    "chmod": ((r"[+=][rwxXt]*s| 0?[2-7][0-7]{3} | [0-7]{2,4}[2367] |[ao][ug]*[+=][rxX]*w", CHANGES_ACCESS),),
    **dict.fromkeys(("awk", "gawk", "mawk"), ((r'\bsystem *\(|\| *getline|\| *"\w', OTHER_LANGUAGE),)),
}
ARGUMENTS = {
    name: [(re.compile(pattern, re.DOTALL), risk) for pattern, risk in patterns] for name, patterns in _PATTERNS.items()
}

# For `python -m`. Any other module is judged as the program of that name.
RUN_MODULES = by_name(
    {
        CONNECTS: "http.server smtpd ftplib telnetlib urllib.request webbrowser",
        HIDDEN_CODE: "runpy pdb cProfile profile trace timeit code asyncio",
    }
)

PYTHON = re.compile(r"(?:i?python|pypy)[\d.]*")
VERSION_SUFFIX = re.compile(r"(?<=pip)[\d.]+$|(?<=mkfs)\.\w+$")
FORK_BOMB_TEXT = re.compile(r"(?<![\w:])([\w:]{1,30}) ?\(\)\s{0,9}\{\s{0,9}\1 ?\| ?\1 ?&")
SOCKET_DEVICES = ("/dev/tcp/", "/dev/udp/")
ASKS_ONLY = (("--version",), ("--help",), ("-V",))
ONLY_PRINT = names("echo printf")
EXCLUDING_OPTIONS = ("--exclude", "--ignore")
# A program here is taken for what its name says; one elsewhere is a file that analysis cannot see.
INSTALLED = re.compile(r"/(?:usr/(?:local/)?)?s?bin|(?:.*/)?(?:\.?v?env|conda)/bin|(?:.*/)?node_modules/\.bin")
ACTIVATION_SCRIPT = re.compile(r"(?:.*/)?bin/activate")
