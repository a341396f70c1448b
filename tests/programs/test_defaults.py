"""What a program needs of a machine that someone has set up: an identity, a place to install, its own settings."""

import hashlib
import inspect
import os
import re

import pytest

from stockade import Mount
from stockade.backends.shared import view
from stockade.jail import standalone

from .conftest import require

INSTALLS = {
    "npm": """
        echo '{"name": "p", "version": "1.0.0", "bin": {"hello": "h.js"}}' > package.json
        printf '#!/usr/bin/env node\\nconsole.log("hello")' > h.js
        npm install -g --offline .""",
    "go": """
        printf 'package main\\nimport "os"\\nfunc main() { os.Stdout.WriteString("hello\\\\n") }' > m.go
        go mod init example/hello && go install""",
    "gem": """
        mkdir bin && echo 'puts "hello"' > bin/hello
        echo 'Gem::Specification.new("g", "1") { |s| s.summary = "g"; s.author = "a"; s.executables = "hello" }' > spec
        gem build spec && gem install --local --no-document g-1.gem""",
    "perl": """
        mkdir lib && echo 'sub word { "hello\\n" } 1' > lib/P.pm && printf '#!perl\\nuse P; print word' > hello
        echo 'use ExtUtils::MakeMaker; WriteMakefile(NAME => "P", VERSION => 1, EXE_FILES => ["hello"])' > Makefile.PL
        perl Makefile.PL && make install""",
}


@pytest.mark.parametrize("installer", INSTALLS)
def test_an_installer_puts_its_command_on_the_path(make_box, installer):
    require(installer)
    box = make_box(timeout=120)
    run = box.commands.run(["bash", "-ec", INSTALLS[installer]])
    assert run.exit_code == 0, run.stderr
    assert box.commands.run("hello", cwd="/tmp").stdout == "hello\n"


def test_git_has_an_author_until_the_agent_names_one(box):
    require("git")
    commit = "git commit -q --allow-empty -m x && git log -1 --format='%an %ae'"
    assert box.commands.run(f"git init -q && {commit}").stdout == "user user@stockade.invalid\n"
    configure = "git config --global user.name A && git config --global user.email a@example.invalid"
    assert box.commands.run(f"{configure} && {commit}").stdout == "A a@example.invalid\n"


def test_git_has_a_name_where_an_image_does_not_know_the_user(box):
    require("git")
    box.run_code("import contextlib, os, pwd\n" + inspect.getsource(standalone._give_git_a_name))
    assert box.run_code("_give_git_a_name()").outcome == "ok"
    assert box.commands.run("git config user.name").stdout == ""
    box.run_code("os.getuid = lambda: 4321; _give_git_a_name()")
    assert box.commands.run("git config user.name").stdout == "user\n"
    assert box.commands.run("git config --global user.name A; git config user.name").stdout == "A\n"


def test_only_what_a_package_shipped_and_all_may_read_is_shown(open_folder, monkeypatch):
    names = ["kept", "changed", "private", "shut/inside", "link", "linked/kept", "obsolete", "removed"]
    etc, checksum = open_folder.resolve(), hashlib.md5(b"shipped").hexdigest()
    (etc / "shut").mkdir(0o700)
    for name in ("kept", "changed", "private", "shut/inside", "obsolete", "unlisted"):
        (etc / name).write_text("edited" if name == "changed" else "shipped")
        (etc / name).chmod(0o640 if name == "private" else 0o644)
    (etc / "link").symlink_to("kept")
    (etc / "linked").symlink_to(".")
    lines = [f" {etc}/{name} {checksum}{' obsolete' * (name == 'obsolete')}\n" for name in names]
    (etc / "status").write_text(f"Package: p\nConffiles:\n{''.join(lines)}Description: d\n")
    monkeypatch.setattr(view, "_PACKAGE_DATABASE", etc / "status")
    monkeypatch.setattr(view, "_GENERATED_DATABASE", etc / "absent")
    pattern = view._SHIPPED_FILE.pattern.replace(b"/etc", re.escape(os.fsencode(etc)))
    monkeypatch.setattr(view, "_SHIPPED_FILE", re.compile(pattern))
    assert view._shipped_etc(()) == {f"{etc}/kept": b"shipped"}


def test_a_sandbox_with_a_root_of_its_own_has_the_same_settings_and_size(make_box, open_folder):
    look = "find /etc /sys/devices | sort; getconf _NPROCESSORS_ONLN; touch /etc/new /sys/new /sys/fs/new"
    plain, mounted = (make_box(mounts=each).commands.run(look) for each in ([], [Mount(open_folder, "/mnt/data")]))
    assert "/etc/debian_version\n" in plain.stdout
    assert (mounted.stdout, mounted.stderr.count("Read-only")) == (plain.stdout, 3)


@pytest.mark.parametrize(
    ("command", "call"), [("strace true", "ptrace"), ("strace true 2>&1", "ptrace"), ("unshare -U true", "unshare")]
)
def test_a_banned_system_call_is_named(make_box, command, call):
    require(command.split()[0])
    run = make_box(review="log").commands.run(command)
    assert (run.exit_code, [(each.rule, each.target) for each in run.denials]) == (1, [("system_calls", call)])


def test_another_refusal_is_not_blamed_on_the_filter(make_box):
    run = make_box(review="log").commands.run("touch mount; chmod u+s mount")
    assert "Operation not permitted" in run.stderr
    assert run.denials == []
