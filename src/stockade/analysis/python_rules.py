"""What is risky in Python. Names are dotted, and "()" stands for what a call returns."""

from stockade.analysis import risks
from stockade.analysis.risks import by_name, names


def _within(owners: str, members: str) -> str:
    return " ".join(f"{owner}.{member}" for owner in owners.split() for member in members.split()) + " "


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
        risks.DELETES: _within("os", "remove unlink rmdir removedirs")
        + _within(f"pathlib.Path {PATH}", "unlink rmdir")
        + "shutil.rmtree send2trash.send2trash distutils.dir_util.remove_tree aiofiles.os.remove",
        risks.DESTROYS: "os.truncate os.ftruncate",
        risks.SPAWNS_SHELL: _SHELL_RUNNERS,
        risks.SPAWNS: _SUBPROCESS
        + _PEXPECT
        + _EXEC_LIST
        + _EXEC_VECTOR
        + _SPAWN_LIST
        + _SPAWN_VECTOR
        + "os.fork os.forkpty os.startfile pty.spawn pty.fork asyncio.create_subprocess_exec psutil.Popen",
        risks.SIGNALS: "os.kill os.killpg " + _within("psutil.Process()", "kill terminate send_signal"),
        risks.EVALUATES: _within("builtins", "eval exec compile")
        + _within("code", "interact InteractiveInterpreter InteractiveConsole")
        + "types.FunctionType types.CodeType",
        risks.IMPORTS: _within("importlib.util", "spec_from_file_location module_from_spec")
        + _within("importlib.machinery", "SourceFileLoader SourcelessFileLoader ExtensionFileLoader")
        + "imp.load_source imp.load_module pkgutil.resolve_name pydoc.locate zipimport.zipimporter",
        risks.SCRIPT_FILE: f"runpy.run_path runpy.run_module {IPYTHON}.safe_execfile",
        risks.UNPICKLES: _within("pickle marshal dill cloudpickle", "load loads Unpickler")
        + "shelve.open jsonpickle.decode yaml.unsafe_load yaml.UnsafeLoader yaml.Loader",
        # Everyday ways to load one's own models and tables.
        risks.UNPICKLES.as_note(): "pandas.read_pickle joblib.load torch.load",
        risks.CONNECTS: _within(f"requests requests.api httpx {_HTTP_CLIENTS}", f"{_HTTP_VERBS} send stream")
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
        risks.INSTALLS: "pip.main pip._internal.main ensurepip.bootstrap",
        risks.ESCALATES: _within(
            "os",
            "setuid seteuid setreuid setresuid setgid setegid setregid setresgid setgroups initgroups chroot "
            "unshare setns",
        ),
        risks.CHANGES_ACCESS: "os.chown os.lchown os.fchown shutil.chown",
        risks.NATIVE_ACCESS: _within("ctypes", "CDLL PyDLL cdll pydll pythonapi memmove memset") + "cffi.FFI",
    }
)

# Flagged on any object, since a path's type is seldom plain to see.
METHODS = by_name({risks.DELETES: "unlink rmdir rmtree", risks.REFLECTS: "__subclasses__ __globals__"})

MODULES = by_name(
    {
        risks.NATIVE_ACCESS: "ctypes _ctypes cffi pty _posixsubprocess",
        risks.RISKY_MODULE: """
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
    **dict.fromkeys(IMPORTERS, risks.IMPORTS),
    **dict.fromkeys(MODE_SETTERS, risks.CHANGES_ACCESS),
    **dict.fromkeys(SHELL_ESCAPES, risks.SPAWNS_SHELL),
    **dict.fromkeys(MAGIC_RUNNERS | CELL_RUNNERS, risks.EVALUATES),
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
