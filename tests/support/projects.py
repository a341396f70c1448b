"""Makes projects on the host, and describes them for comparison."""

import os
import stat
import subprocess

GIT_ENV = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_{what}": "t@example.invalid" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
}
FILES = {
    "app.py": "print(1)\n",
    "lib/util.py": "x = 1\n",
    "lib/deep/data.txt": "data\n",
    ".gitignore": ".env\nout/\n*.log\n",
}
SECRET = "made-up-secret-4711"


def git(folder, *words, stdin=None):
    done = subprocess.run(["git", *map(str, words)], cwd=folder, env=GIT_ENV, input=stdin, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout).strip()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def repository(folder, files=FILES, *options):
    write(folder, files)
    git(folder, "init", "-q", "-b", "main", *options)
    git(folder, "add", "-Af")
    git(folder, "commit", "-qm", "First")
    return folder


def picture(folder, with_git=False):
    """Each file's content and whether it may be run, and each link's target."""
    found = {}
    for top, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if with_git or name != ".git"]
        for path in (os.path.join(top, name) for name in (*folders, *files)):
            mode = os.lstat(path).st_mode
            if stat.S_ISLNK(mode):
                found[os.path.relpath(path, folder)] = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    found[os.path.relpath(path, folder)] = file.read(), bool(mode & stat.S_IXUSR)
    return found


def sh(box, command):
    run = box.commands.run(f"set -e; {command}")
    assert run.exit_code == 0, str(run)
    return run.stdout.strip()


def kinds(changes):
    return {each.path: each.kind for each in changes}
