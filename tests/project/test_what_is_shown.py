"""What the guest sees of a project, and of the places that the project points at."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
import uv
from support.projects import FILES, SECRET, git, kinds, picture, repository, sh, write

from stockade import InvalidArgument, Mount, Policy, PolicyError

KEY = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n"


def finds_secret(box, *places):
    return box.commands.run(["grep", "-Rls", SECRET, *map(str, places or ["."])]).stdout.split()


def test_secrets_are_hidden_at_any_depth(open_project, project):
    secrets = ("lib/.env.local", "out/id_ed25519", "lib/deep/.npmrc", ".netrc", ".aws/credentials", "a\nb/.env")
    write(project, dict.fromkeys(secrets, SECRET) | {"tls.pem": KEY, "conf/real": SECRET})
    write(project, {"ca.pem": "-----BEGIN CERTIFICATE-----", "node_modules/p/.npmrc": "x"})
    (project / ".env.test").symlink_to("conf/real")
    box = open_project(project)
    assert finds_secret(box) == []
    sh(box, "test -e ca.pem; test -e node_modules/p/.npmrc")
    assert not box.changes()


@pytest.mark.parametrize("name", [".env", ".env.local", "lib/own.txt", "later.txt"])
def test_a_file_stays_hidden_when_the_host_replaces_or_makes_it(open_project, project, name):
    write(project, {"lib/own.txt": SECRET})
    box = open_project(project, hide=["own.txt", "later.txt"])
    write(project, {"new": SECRET})
    (project / "new").rename(project / name)
    assert box.commands.run(["cat", name]).exit_code == 1
    assert finds_secret(box) == []


def test_hide_adds_to_the_default_and_can_show_one_again(open_project, project):
    write(project, {"data/a.db": SECRET, "private/x": SECRET, ".netrc": SECRET})
    assert finds_secret(open_project(project, hide=["*.db", "./private/", "!.netrc"])) == ["./.netrc"]


def test_a_tracked_file_is_hidden_only_when_named_and_then_with_a_warning(open_project, tmp_path, caplog):
    project = repository(tmp_path / "p", FILES | {".env.example": "A=1", "notes": "n"})
    box = open_project(project, hide=["notes"])
    assert sh(box, "cat .env.example; test ! -e notes") == "A=1"
    assert "'notes' is hidden, but git tracks it, so its history still has it" in caplog.text
    assert not box.changes()


def test_a_hidden_file_is_never_overwritten_deleted_or_put_in_a_patch(open_project, project):
    write(project, {"lib/.netrc": SECRET})
    box = open_project(project)
    write(project, {"lib2/id_rsa": SECRET})
    sh(box, "rm -r lib; echo x > .netrc; mkdir lib; echo x > lib/.netrc")
    box.commands.run("mkdir -p lib2; echo x > lib2/tmp; mv lib2/tmp lib2/id_rsa")
    changes = box.changes()
    assert list(changes.left_out) == ["lib/.netrc"]
    assert SECRET not in changes.patch
    changes.apply(["lib"])
    assert (project / "lib/.netrc").read_text() == SECRET


def test_gits_config_comes_without_credentials(open_project, project):
    inner = repository(project / "vendor/inner")
    write(project, {".git/more": f"[http]\nextraheader = {SECRET}"})
    for folder in (project, inner):
        for key, value in {
            "remote.origin.url": f"https://me:{SECRET}@example.invalid/a.git",
            "remote.token.url": f"https://{SECRET}@example.invalid/b.git?key={SECRET}",
            "http.extraheader": f"Authorization: {SECRET}",
            f"url.https://{SECRET}@example.invalid/.insteadof": "x:",
            "credential.helper": f"!echo password={SECRET}",
            "include.path": "more",
            "user.name": 'Zoë "Z" \\ Q',
        }.items():
            git(folder, "config", key, value)
    box = open_project(project)
    assert finds_secret(box) == []
    assert sh(box, "git remote get-url origin; git config user.name") == 'https://example.invalid/a.git\nZoë "Z" \\ Q'


def test_nothing_that_a_repository_names_is_run_on_the_host(open_project, project, outside):
    hook = (
        write(project, {".git/hooks/reference-transaction": f"#!/bin/sh\ntouch {outside}/ran\ntrue"})
        / ".git/hooks/reference-transaction"
    )
    hook.chmod(0o755)
    for key in ("core.fsmonitor", "core.pager", "core.alternateRefsCommand", "diff.external", "gpg.program"):
        git(project, "config", key, hook)
    git(project, "config", "log.showSignature", "true")
    box = open_project(project)
    sh(box, "echo 2 > app.py; git commit -qam Second")
    changes = box.changes()
    assert "+2" in changes.patch
    changes.apply()
    changes.undo()


@pytest.mark.parametrize("pointer", ["gitdir", "link", "commondir", "worktree", "alternates", "objects"])
def test_no_pointer_opens_another_repository(open_project, tmp_path, pointer, caplog):
    other = repository(tmp_path / "other", {"private": SECRET})
    git(other, "worktree", "add", "-q", tmp_path / "its-tree")
    project = repository(tmp_path / "p")
    if pointer in ("gitdir", "link", "worktree"):
        shutil.rmtree(project / ".git")
    if pointer == "objects":
        shutil.rmtree(project / ".git/objects")
    {
        "gitdir": lambda: write(project, {".git": f"gitdir: {other}/.git"}),
        "worktree": lambda: write(project, {".git": f"gitdir: {other}/.git/worktrees/its-tree"}),
        "link": lambda: (project / ".git").symlink_to(other / ".git"),
        "commondir": lambda: write(project, {".git/commondir": f"{other}/.git"}),
        "alternates": lambda: write(project, {".git/objects/info/alternates": f"{other}/.git/objects"}),
        "objects": lambda: (project / ".git/objects").symlink_to(other / ".git/objects"),
    }[pointer]()
    before = picture(other, with_git=True)
    box = open_project(project)
    assert not box.files.exists(other / ".git/objects")
    assert f"The repository of {project}" in caplog.text
    box.commands.run("echo 2 > app.py; git commit -qam Second")
    box.changes().apply()
    assert picture(other, with_git=True) == before


@pytest.mark.parametrize("kind", ["worktree", "submodule"])
def test_git_works_where_the_repository_lies_outside(open_project, project, tmp_path, kind):
    git(project, "remote", "add", "origin", f"https://{SECRET}@example.invalid/a.git")
    if kind == "worktree":
        git(project, "worktree", "add", "-q", tree := tmp_path / "tree")
    else:
        git(project, "-c", "protocol.file.allow=always", "submodule", "add", "-q", repository(tmp_path / "sub"), "sub")
        tree = project / "sub"
    before = picture(project, with_git=True)
    box = open_project(tree)
    tip = sh(box, 'test -z "$(git status --porcelain)"; echo 2 > app.py; git commit -qam Second; git rev-parse HEAD')
    assert finds_secret(box, project) == []
    assert not box.files.exists(project / "app.py")
    changes = box.changes()
    assert picture(project, with_git=True) == before
    changes.apply()
    assert git(tree, "rev-parse", f"stockade/{changes.id}") == tip


@pytest.fixture
def other_python(tmp_path):
    """An installation that the sandbox does not see by itself, reached through a link as uv's are."""
    real, name = os.path.realpath(sys.executable), "python{}.{}".format(*sys.version_info)
    prefix = tmp_path / "pythons/3.x.1"
    write(prefix, {"notes": SECRET, f"lib/{name}/site-packages/private.py": SECRET, "bin/other": SECRET})
    shutil.copy(real, prefix / "bin" / name)
    skipped = shutil.ignore_patterns("site-packages", "test", "__pycache__", "config-*", "idlelib", "ensurepip")
    shutil.copytree(os.path.dirname(os.__file__), prefix / "lib" / name, ignore=skipped, dirs_exist_ok=True)
    (tmp_path / "pythons/3.x").symlink_to(prefix)
    return tmp_path / "pythons/3.x/bin" / name


@pytest.mark.parametrize("how", ["--symlinks", "--copies"])
def test_a_venv_is_first_on_the_path_with_its_interpreter_and_no_more(make_box, project, other_python, tmp_path, how):
    subprocess.run([other_python, "-m", "venv", "--without-pip", how, project / ".venv"], check=True)
    write(next(project.glob(".venv/lib/*/site-packages")), {"only_here.py": ""})
    (project / ".venv/pyvenv.cfg").write_text((project / ".venv/pyvenv.cfg").read_text().replace("\n", " \r\n"))
    box = make_box(project=project)
    assert sh(box, "python -c 'import only_here, sys; print(sys.prefix)'") == str(project / ".venv")
    assert sh(box, "python -c 'import os; print(os.__file__)'").startswith(str(tmp_path / "pythons"))
    assert finds_secret(box, tmp_path) == []


@pytest.mark.parametrize("trick", ["home", "interpreter", "library"])
def test_a_venv_opens_no_other_folder(make_box, project, outside, tmp_path, trick):
    fake = write(tmp_path / "fake", {"bin/python3.12": "", "lib/x": "", "os.py": ""})
    (fake / "lib/python3.12").symlink_to(write(tmp_path / "private", {"os.py": SECRET}))
    write(project, {".venv/pyvenv.cfg": f"home = {outside}\nversion = 3.12.1\n", ".venv/bin/activate": ""})
    if trick != "home":
        (project / ".venv/bin/python").symlink_to(
            outside / "canary" if trick == "interpreter" else fake / "bin/python3.12"
        )
    (project / "door").symlink_to(outside)
    assert finds_secret(make_box(project=project), tmp_path) == []


def test_a_socket_or_a_pipe_in_the_project_leads_nowhere(open_project, project, monkeypatch):
    os.mkfifo(project / "pipe")
    pipe = os.open(project / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    monkeypatch.chdir(project)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("door")
        listener.listen()
        box = open_project(project)
        assert box.run_code("import socket, os; socket.socket(socket.AF_UNIX).connect('door')").error
        assert box.run_code("os.open('pipe', os.O_WRONLY | os.O_NONBLOCK)").error
    os.close(pipe)
    own = "s = socket.socket(socket.AF_UNIX); s.bind('own'); s.listen(); socket.socket(socket.AF_UNIX).connect('own')"
    assert not box.run_code(own).error
    assert kinds(box.changes()) == {}


def test_any_folder_can_be_copy_on_write(make_box, project, tmp_path):
    data = write(tmp_path / "data", {"a": "1", "b": SECRET})
    box = make_box(project=project, mounts=[Mount(data, "/mnt/data", copy_on_write=True, hide=["b"])])
    assert sh(box, "echo 2 > /mnt/data/a; ls /mnt/data") == "a"
    assert (kinds(box.changes()), kinds(box.changes("/mnt/data"))) == ({}, {"a": "modified"})
    assert (data / "a").read_text() == "1"


def test_a_read_only_mount_can_hide(make_box, project):
    box = make_box(mounts=[Mount(project, "in", hide=["lib"])])
    assert sh(box, "ls -A in; ! touch in/x") == ".git\n.gitignore\napp.py"
    with pytest.raises(InvalidArgument, match="copy-on-write"):
        box.changes()


@pytest.mark.parametrize("writable", [False, True])
def test_masking_a_file_with_a_mount_is_refused(make_box, project, tmp_path, writable):
    mask = Mount(write(tmp_path, {"empty": ""}) / "empty", "in/.env")
    with pytest.raises(PolicyError, match=r"hide=\['/\.env'\]"):
        make_box(mounts=[Mount(project, "in", writable), mask])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"project": "~"}, "your home"),
        ({"project": "/usr/share"}, "part of the system"),
        ({"project": "/usr/src"}, "part of the system"),
        ({"project": 3}, "expected a path"),
        ({"hide": "*.db"}, "expected a list"),
        ({"hide": ["secrets\\key"]}, "would match nothing"),
        ({"hide": ["../x"]}, "would match nothing"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(PolicyError, match=message):
        Policy(**keys)


def test_a_project_that_cannot_be_opened_leaves_nothing(make_box, project, state):
    for keys, message in [
        ({"project": project / "missing"}, "^project: cannot use .* No such file"),
        ({"project": project / "app.py"}, "^project: .* not a folder"),
        ({"project": project, "preload": ["no_such_module"]}, "preload"),
        ({"project": project, "programs": ["no-such-program"]}, "not a command"),
        ({"mounts": [Mount(project, "in")], "hide": [".env"]}, "its own `hide`"),
        ({"workdir": "/usr/new"}, "workdir: cannot make"),
    ]:
        with pytest.raises(PolicyError, match=message):
            make_box(**keys)
    assert list(state.glob("changes/*")) == []


def test_a_policy_file_names_its_project_from_its_own_folder(project):
    write(
        project,
        {"p.toml": 'project = "."\nworkdir = "lib"\nmounts = [{host = "lib", guest = "l", copy_on_write = true}]'},
    )
    policy = Policy.load(project / "p.toml")
    assert (policy.project, policy.workdir, policy.mounts[0].copy_on_write) == (str(project), f"{project}/lib", True)


def test_hide_takes_a_path_as_a_shell_completes_it(make_box, project, tmp_path):
    write(project, {"lib/own.txt": SECRET, "data/a": SECRET})
    (tmp_path / "short").symlink_to(project)
    box = make_box(project=project, hide=[f"{project}/lib/own.txt", f"{tmp_path}/short/data/", f"!{project}/.env"])
    assert finds_secret(box) == ["./.env"]


def test_gits_logs_and_password_file_hold_no_credentials(open_project, project, tmp_path):
    git(tmp_path, "clone", "-q", project, ahead := tmp_path / "ahead")
    git(ahead, "commit", "-q", "--allow-empty", "-m", "Second")
    url = f"https://me:{SECRET}@example.invalid/a.git"
    git(project, "-c", f"url.{ahead}.insteadOf={url}", "pull", "-q", url, "main")
    assert SECRET in (project / ".git/logs/HEAD").read_text()
    git(write(project, {".git/logins": url}), "config", "credential.helper", "store --file=.git/logins")
    box = open_project(project)
    assert finds_secret(box) == []
    assert "pull -q https://example.invalid/a.git main" in sh(box, "git commit -q --allow-empty -m Third; git reflog")


@pytest.mark.parametrize("place", ["", "fixture/"])
def test_no_patch_has_the_config_of_a_bare_repository(open_project, tmp_path, place):
    project = repository(tmp_path / "p", {"fixture/description": "x"}) if place else write(tmp_path / "p", FILES)
    git(project, "init", "-q", "--bare", place or ".")
    git(project / place, "--git-dir", ".", "config", "http.extraheader", SECRET)
    box = open_project(project)
    sh(box, f"echo '[core] pager = x' >> {place}config")
    assert box.changes().patch == ""


def test_a_command_that_the_project_puts_on_the_path_opens_nothing(make_box, project, tmp_path, monkeypatch):
    script = write(tmp_path, {"private/deploy": f"#!/bin/sh\n# {SECRET}\n"}) / "private/deploy"
    script.chmod(0o755)
    write(project, {"package.json": "{}", "bin/keep": ""})
    for name in ("yarn", "own-tool"):
        (project / "bin" / name).symlink_to(script)
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}")
    assert finds_secret(make_box(project=project, programs=["own-tool"]), tmp_path) == []


def test_uv_is_there_and_leaves_the_environment_as_it_is(make_box, project, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    write(
        project, {"pyproject.toml": '[project]\nname = "shop"\nversion = "1"\ndependencies = ["absent"]', "uv.lock": ""}
    )
    (folder := tmp_path / "bin").mkdir()
    shutil.copy(uv.find_uv_bin(), folder)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    assert sh(make_box(project=project), "command -v uv; uv run python app.py") == f"{folder}/uv\n1"
    assert sh(make_box(project=project, env={"UV_NO_SYNC": "0"}), "echo $UV_NO_SYNC") == "0"


@pytest.mark.parametrize("package", [".", "apps/web"])
def test_vite_can_replace_its_cache(make_box, project, package):
    write(project / package, {"node_modules/.vite/deps/old.js": ""})
    code = "os.makedirs('deps', exist_ok=True); os.rename('deps', 'old')"
    cache = f"{package}/node_modules/.vite"
    sh(make_box(project=project), f'mkdir -p {cache}; cd {cache}; python -c "import os; {code}"')


def test_a_folder_can_lie_where_images_put_an_application(open_project, project, tmp_path):
    assert Policy(project="/usr/src/app").workdir == "/usr/src/app"
    box = open_project(write(tmp_path / "other", FILES), mounts=[Mount(project, "/usr/src/app", copy_on_write=True)])
    sh(box, "echo 2 > /usr/src/app/app.py")
    assert kinds(box.changes(project)) == {"app.py": "modified"}


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
def test_npm_does_not_look_for_an_update(make_box, project):
    box = make_box(project=write(project, {"package.json": "{}"}))
    assert sh(box, "npm config get update-notifier") == "false"


@pytest.mark.parametrize("name", ["config", "objects/info/alternates"])
def test_the_hosts_git_does_not_wait_on_a_pipe(make_box, project, name, caplog):
    (project / ".git" / name).unlink(missing_ok=True)
    os.mkfifo(project / ".git" / name)
    assert finds_secret(make_box(project=project), "--devices=skip", ".") == []
    assert f"{name} is not a regular file" in caplog.text
