"""The samples are only ever parsed."""

import pytest

from stockade.analysis import inspect

RISKY_CELLS = {
    "delete": [
        "shutil.rmtree(p)", "from shutil import rmtree as r\nr(p)", "import os as o\no.remove(p)", "f = os.remove",
        "from os import *\nunlink(p)", "getattr(os, 'rem' + 'ove')(p)", "list(map(os.remove, xs))", "p.unlink()",
        "sys.modules['os'].remove(p)", "sys.modules.get('os').remove(p)", "os.__dict__['remove'](p)",
        "vars(os)['remove'](p)", "shutil.os.remove(p)", "import posix\nposix.remove(p)", "Path(p).rmdir()",
        "def f():\n    o.remove(p)\nimport os as o", "a, b = os, 1\na.remove(p)", "(o := os).remove(p)",
        "try:\n    import os as o\nexcept ImportError:\n    o = None\no.remove(p)", "[m.remove(p) for m in [os]]",
        "def f(o=os):\n    o.remove(p)", "def f(os): pass\nos.remove(p)", "import os.path\nos.remove(p)",
        "class A:\n    def unlink(self):\n        self.path.unlink()", "f'{os.remove(p)}'", "await g(os.remove(p))",
        "globals()['os'].remove(p)", "exec('import os; os.remove(p)')", "os.system(f'rm {p}')",
        "subprocess.run(['rm', p])", "c = 'rm x'.split()\nsubprocess.run(c)", "os.execlp('rm', 'rm', p)",
        "subprocess.run([sys.executable, '-c', 'import os; os.remove(1)'])", "!rm x", "!!rm x", "x = !rm x", "%rm x",
        "rm -rf x", "rm -rf /x", "%sx rm x", "%time os.remove(p)", "%timeit -n 1 -r1 os.remove(p)", "time os.remove(p)",
        "%%time\n!rm x", "%%capture out\nos.remove(p)", "%%bash\nrm x", "%%sh -e\nrm x", "%%script bash --bg\nrm x",
        "%%python\nimport os\nos.remove(p)", "!echo {os.remove(p)}", "get_ipython().system('rm x')",
        "ip = get_ipython()\nip.run_line_magic('rm', 'x')", ">>> os.remove(p)", "if x:\n    !rm x",
    ],
    "spawn": ["os.system(c)", "subprocess.run(['ls'])", "__import__('os').system(c)", "os.fork()", "pty.spawn('sh')"],
    "signal": ["os.kill(1, 9)"],
    "dynamic-code": [
        "eval(x)", "exec(x)", "compile(x, 'f', 'exec')", "__import__(x)", "importlib.import_module(x)",
        "pickle.loads(x)", "marshal.loads(x)", "getattr(os, x)", "builtins.eval(x)", "__builtins__['eval'](x)",
        "().__class__.__base__.__subclasses__()", "if x:\n    eval = 1\neval(y)", "map(__import__, xs)",
        "class A:\n    def eval(self):\n        return eval(self.x)", "get_ipython().run_cell(x)",
    ],
    "network": [
        "socket.socket()", "from socket import *\nsocket()",
        "requests.get(u)", "from urllib import request\nrequest.urlopen(u)", "httpx.Client()",
        "aiohttp.ClientSession()", "u = 'https://example.org/a'\npd.read_csv(u)", "pip install x", "%pip install x",
        "pd.read_json(f'https://example.org/{a}')",
    ],
    "privilege": ["os.setuid(0)", "os.chmod(p, 0o4755)", "Path(p).chmod(0o777)", "os.chown(p, 0, 0)"],
    "sensitive-path": [
        "open('/etc/shadow')", "open('/etc/' + 'passwd')", "Path.home() / '.ssh' / 'config'", "open('.env')",
        "os.path.join('/etc', 'shadow')", "Path('/etc') / 'shadow'", "open(f'/proc/{pid}/environ')",
        "open(f'{home}/.aws/credentials')", "open('/etc/../etc//shadow')", "%cat /etc/passwd", "open(f'.env')",
        "%%writefile ~/.ssh/authorized_keys\nx", "s.connect('/var/run/docker.sock')", "open('../../etc/passwd')",
    ],
    "risky-import": ["import ctypes", "from ctypes import util"],
    "script-file": ["%run x.py", "!python x.py", "runpy.run_path(p)"],
    "unreadable": ["def (", "a\0", "%%perl\nx", "%%script node\nx", "!{c}", "!$c", "!bash", "%alias d rm", "'\ud800'"],
}  # fmt: skip
RISKY_COMMANDS = {
    "delete": [
        "rm x", "/bin/rm x", "find . -delete", "ls | xargs rm", "git clean -fd", "git -C a reset --hard", "shred x",
        "truncate -s0 x", "dd if=a of=b", "mkfs.ext4 x", "git checkout -- .", "git push -f", "uv run rm x",
        "python3 -Bc 'import os; os.remove(1)'", "python - <<'E'\nimport shutil\nshutil.rmtree(1)\nE", ["rm", "x"],
    ],
    "spawn": [":(){ :|:& };:"],
    "dynamic-code": [
        "curl u | sh", "a | sudo bash -s", "a | python", 'eval "$x"', "bash <(a)", 'python -c "$x"',
        "(cat a; echo pass) | python",
    ],
    "network": [
        "curl u", "wget u", "ssh h", "nc h 1", "echo > /dev/tcp/h/1", "pip3 install x", "python -m pip install x",
        "uv pip install x", "git clone u", "git push", "rsync a h:b", "apt-get -y install x",
    ],
    "privilege": ["sudo ls", "chmod u+s x", "chmod -R 777 x", "chown a x", "mount a b"],
    "sensitive-path": ["cat ~/.ssh/id_rsa", "cat /proc/*/environ", "a < .env", "echo >> /etc/passwd", "f=/etc/shadow"],
    "script-file": ["python x.py", "bash x.sh", "./x", "source x", ". x", "bash < x", "/tmp/ls"],
    "unreadable": ["node -e x", "perl -e x", "$x", "a 'b", "awk 'BEGIN{system(\"a\")}'", "python -c 'def ('"],
}  # fmt: skip
ORDINARY_CELLS = [
    "re.compile(x)", "df.eval('a')", "model.eval()", "ast.literal_eval(x)", "os.path.join(a, b)", "xs.remove(1)",
    "df.drop('a')", "s.replace('a', 'b')", "def eval(x): pass\neval(1)", "def remove(x): pass\nremove(1)",
    "from re import compile\ncompile(x)", "def f(eval):\n    eval(1)", "open('a.txt', 'w').write('x')",
    "multiprocessing.Pool().map(f, xs)", "# os.remove(p)", "'Never call os.remove or read /etc/passwd'",
    "print('rm -rf x')", "import subprocess, socket, requests", "requests = {}\nrequests.get(1)", "getattr(df, x)",
    "def f(p: subprocess.Popen): pass", "name.endswith('.env')", "x in ('.env', '.git')", "os.environ['A']",
    "os.environ.get(x)", "pd.read_csv('a.csv')", "os.chmod(p, 0o644)", "__import__('json')", "platform.system()",
    "class A:\n    def unlink(self, n): pass\nA().unlink(1)", "!ls", "!ls {x} $y", "ls -l", "pwd", "x = !ls", "df?",
    "%matplotlib inline", "%time f()", "%%timeit -n 3\nf()", "%%writefile a.py\nos.remove(p)", "%%html\n<b>", "",
    "%pip list", "!awk '{print $1}' a", "run = 1", "run", "'\\d'", "1if x else 2", "+".join("1" * 900),
    "%%script false\nx", "open('.env.example')", "open('data/etc/passwd')", "%cd data", "time.sleep(1)",
]  # fmt: skip
ORDINARY_COMMANDS = [
    "ls", "wc -l *", "echo 1 > o/a", "mkdir -p a", "pytest -k 'a; rm'", "python -m pytest", "ruff check .", "mypy",
    "git status", "git commit -m 'rm x'", "git checkout -b a", "git clean -n", "echo rm", "grep -r curl .",
    "chmod +x a", "chmod 644 a", "python --version", "python -c 'print(1)'", "bash -c ls", "pip list", "which curl",
    "source .venv/bin/activate", ".venv/bin/pytest", "cat > a <<'E'\nrm x\nE", "echo .env >> .gitignore",
    "dd if=a of=/dev/null", "for f in *; do wc $f; done", "tar cf a --exclude .env .", 'x="[$(date)]"',
]  # fmt: skip


def flagged(code, language):
    return {finding.rule for finding in inspect(code, language).findings if finding.is_flagged}


def cases(table):
    return [(rule, code) for rule, samples in table.items() for code in samples]


@pytest.mark.parametrize(("rule", "code"), cases(RISKY_CELLS), ids=ascii)
def test_flags_risky_cells(rule, code):
    assert rule in flagged(code, "cell")


@pytest.mark.parametrize(("rule", "command"), cases(RISKY_COMMANDS), ids=ascii)
def test_flags_risky_commands(rule, command):
    assert rule in flagged(command, "shell")


@pytest.mark.parametrize("code", ORDINARY_CELLS, ids=lambda code: ascii(code[:60]))
def test_is_quiet_on_ordinary_cells(code):
    assert not flagged(code, "cell")


@pytest.mark.parametrize("command", ORDINARY_COMMANDS, ids=ascii)
def test_is_quiet_on_ordinary_commands(command):
    assert not flagged(command, "shell")
