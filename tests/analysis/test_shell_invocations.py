import contextlib
import random
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.effort import at_most_lines

from stockade.shell import ShellSyntaxError, invocations


def programs(command):
    return [each.program for each in invocations(command)]


# `marker` stands for a program that must not go unseen.
RUNS_MARKER = [
    "ok; marker", "ok\nmarker", "ok & marker", "ok && marker", "! ok || marker", "ok | marker", "ok |& marker",
    "ok $(marker)", "ok `marker`", 'ok "$(marker)"', 'ok "`marker`"', "ok `ok \\`marker\\``", "ok <(marker)",
    "ok ${x:-$(marker)}", "ok \"${x:-'$(marker)'}\"", "ok $((1 + $(marker) 1))", "ok $[1 + $(marker) 1]",
    "(( $(marker) 1 ))", "x=$(marker)", "x=(a $(marker))", "x=1 marker", "x[1]=2; marker", ">/dev/null marker",
    "ok <<< $(marker)", "ok <<E\n$(marker)\nE", "ok <<E\n'`marker`'\nE", "ok <<E\nx\nE\nmarker",
    "ok <<-E\n\tx\n\tE\nmarker", "ok <<EF\nE\\\nF\nmarker", "ok <<'E'\nx\\\nE\nmarker", "ok <<A <<B\nA\nB\nmarker",
    "ok <<E; marker\nE", "ok $(ok <<E\n)\nE\nmarker)", "ok a#b; marker", "ok # \\\nmarker", "ok $#; marker",
    "ok '\\'; marker", "ok $'\\''; marker", 'ok "\\\\"; marker', "'mar'ker", "mar\\ker", "mar\\\nker",
    "$'\\x6darker'", "$'marker\\0x'", "(marker)", "{ marker; }", "if ok; then marker; fi",
    "if ! ok; then :; elif ! ok; then :; else marker; fi", "for x in a; do marker; done",
    "for ((i=0;i<1;i++)); do marker; done", "for x in $(marker); do :; done", "while marker; do break; done",
    "case a in b|a) marker;; esac", "case a in (a) ok;& b) marker; esac", "ok $(case a in a) marker;; esac)",
    "f() { marker; }; f", "function f { marker; }; f", "[[ a < b && -n $(marker) ]]", "[[ a =~ (a|b) ]] && marker",
    "time marker", "time -p { marker; }", "sh -c marker", "bash -ec 'ok; marker'", "bash -o pipefail -c marker",
    "bash -c -- marker", "eval 'ok;' marker", "trap marker EXIT", "env -u X A=1 marker", "env -S 'marker a'",
    "timeout -s KILL 5 marker", "timeout --sig KILL 5 marker", "nice -n 5 nohup marker", "nice -5 marker",
    "echo a | xargs -n 1 marker", "echo a | xargs -I{} marker {}", "find . -maxdepth 0 -exec ok {} + -exec marker \\;",
    "command marker", "exec -a x marker", "builtin eval marker", "stdbuf -oL marker", "bash <<E\nmarker\nE",
    "sh <<< marker", "echo marker | sh", "cat <<E | sh\nmarker\nE",
]  # fmt: skip
ONLY_MENTIONS_MARKER = [
    'ok -k "a; marker"', "ok '$(marker)'", "ok \\; marker", "ok # ; marker", 'ok "\\$(marker)"', "ok \\\n marker",
    "ok <<'E'\n$(marker)\nE", "ok <<E\nmarker\nE", "ok <<\\E\n`marker`\nE", "ok 2>&1 marker", "ok < marker",
    "x=marker", "x=(marker)", "for marker in marker; do ok; done", "case marker in marker) ok;; esac",
    "[[ a && marker ]]", "command -v marker", "ok ${x:-; marker}", "ok $((marker))", "sh -c ok marker",
]  # fmt: skip


@pytest.fixture
def bash_runs_marker(tmp_path):
    if not (bash := shutil.which("bash")):
        pytest.skip("needs bash")
    seen = tmp_path / "seen"
    for name, body in (("ok", ":"), ("marker", f": > '{seen}'")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(command):
        seen.unlink(missing_ok=True)
        env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        # Reading the output to its end also waits for background jobs.
        subprocess.run([bash, "-c", command], cwd=tmp_path, env=env, input=b"", capture_output=True, timeout=20)
        return seen.exists()

    return run


@pytest.mark.parametrize("command", RUNS_MARKER + ONLY_MENTIONS_MARKER)
def test_sees_what_bash_runs(command, bash_runs_marker):
    assert ("marker" in programs(command)) == (command in RUNS_MARKER) == bash_runs_marker(command)


def test_no_mutation_hides_a_program_from_the_reader(bash_runs_marker):
    generator = random.Random(0)
    # No loops and no `>`, so that whatever comes of a mutation ends and writes nothing.
    seeds = [
        each for each in RUNS_MARKER + ONLY_MENTIONS_MARKER if not any(s in each for s in ("do ", ">", "f;", " f"))
    ]
    pieces = [*"'\"\\`#$(){};&| \n", "\\\n", "$(", "${x:-", "<<E", "\nE\n", " marker ", "$'"]
    for _ in range(1500):
        command = generator.choice(seeds)
        for _ in range(generator.randint(1, 3)):
            at = generator.randint(0, len(command))
            command = command[:at] + generator.choice(pieces) + command[at:]
        with contextlib.suppress(ShellSyntaxError):
            if set(programs(command)) <= {"ok", "", "test"}:
                assert not bash_runs_marker(command), command


@pytest.mark.parametrize(
    "command",
    [
        "$x", '"$x" a', "$(ok)", "r*", "./r[m]", "{a,b}", "a$x", 'sh -c "ok $x"', "eval $x", "timeout $t ok",
        "xargs env", "xargs -I% % a", "find . -exec {} ;", "ok ${x@P}", "x='a[$(b)]'; ok $((x))",
        "(cat a; echo ok) | sh", "ok | { cat; echo ok; } | sh", "for x in a; do cat $x; cat <<< ok; done | sh",
    ],
)  # fmt: skip
def test_a_name_known_only_at_run_time_is_none(command):
    assert None in programs(command)


@pytest.mark.parametrize(
    "command",
    [
        "a 'b", 'a "b', "a `b", "a $(b", "a ${b", "a $((1", "a $((b) )", "a )", "a &&", "| a", "a >", "a;;", "fi",
        "if a; then b", "{ a }", "a\0b", 'a "$\\\n(b)"', "a <<$x\n", "a $(b <<E\nE)", "a[ #]=1; b", "a ${ b; }",
        "(" * 100 + "a", "a " + "$(" * 1000, "eval " * 100 + "a", "nice " * 100 + "a", "a " + "${x:-" * 1000,
    ],
)  # fmt: skip
def test_refuses_what_it_is_unsure_of(command):
    with pytest.raises(ShellSyntaxError):
        invocations(command)


def test_fields():
    found = invocations("A=1 B+=2 a 'b c' \"$d\" > e\n\nC=3\n> f\nenv D=4 [ x ]\n[[ x ]]")
    assert [(each.line, each.program, each.arguments, each.assignments) for each in found] == [
        (1, "a", ("b c", "$d"), ("A", "B")),
        (3, "", (), ("C",)),
        (4, "", (), ()),
        (5, "env", ("D=4", "[", "x", "]"), ()),
        (5, "[", ("x", "]"), ("D",)),
        (6, "test", ("x",), ()),
    ]


def test_an_argument_list_has_no_shell():
    assert programs(["a", ";", "$(b)"]) == ["a"]
    assert programs(["sudo", "-u", "x", "busybox", "sh", "-c", "a; b"]) == ["sudo", "busybox", "sh", "a", "b"]
    assert programs([]) == programs("") == programs("# a") == []


def test_an_error_has_its_line():
    with pytest.raises(ShellSyntaxError) as caught:
        invocations("a\nb\nc )")
    assert caught.value.line == 3


@pytest.mark.parametrize(
    "piece", ["a;", "a|", "a ", "1", "a[", "x='a[' ", "{", "'a'", "eval ", "! ", "a <<E\nE\n", "-a"]
)
def test_long_input_is_read_in_linear_time(piece):
    with at_most_lines(250 * 4000), contextlib.suppress(ShellSyntaxError):
        invocations("env " + piece * (4000 // len(piece)))
    # Lines do not count a pattern's backtracking. At this size, a quadratic one would run past pytest's timeout.
    with contextlib.suppress(ShellSyntaxError):
        invocations("env " + piece * (400_000 // len(piece)))


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"'\"\\`#$(){}[];&|<>=- \n", "a", "if ", "case ", "env ", "sh -c ", "for ", "$'\\"])))
def test_raises_nothing_else(pieces):
    with contextlib.suppress(ShellSyntaxError):
        invocations("".join(pieces))
