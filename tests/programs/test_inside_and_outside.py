"""Everyday work gives the same output in a default sandbox as on the host."""

import subprocess

import pytest

from .conftest import PATH, require

WORK = {
    "node npm": """
        echo '{"name": "p", "version": "1.0.0", "scripts": {"test": "node t.js"}}' > package.json
        echo 'const s = require("http").createServer((_, r) => r.end("served")).listen(0, "127.0.0.1", () =>
            require("http").get(`http://127.0.0.1:${s.address().port}`, {agent: false}, r =>
                r.on("data", d => { console.log(`${d}`); s.close() })))' > t.js
        npm test --silent --no-update-notifier""",
    "java javac": """
        echo 'class A { public static void main(String[] a) throws Exception {
            System.out.println(java.security.MessageDigest.getInstance("SHA-256").digest().length); } }' > A.java
        javac A.java && java A""",
    "mvn": "mvn -B -v | grep -a -e Maven -e Java",
    "go": """
        printf 'package main\\nfunc main() { c := make(chan int); go func() { c <- 7 }(); println(<-c) }' > m.go
        go run m.go""",
    "gcc make": """
        echo 'int puts(const char *); int main(void) { return puts("ran") < 0; }' > a.c
        make -s a CC=gcc CFLAGS=-fsanitize=address,undefined && ./a""",
    "git": """
        git init -q -b main && git config user.name A && git config user.email a@example.invalid
        echo 1 > a && git add a && git commit -qm one && git clone -q . copy
        git -C copy log --format='%an %ae %s'""",
    "tar gzip awk flock script lscpu": """
        seq 9 > a && tar czf t.tgz a && tar xzOf t.tgz | sort -r | awk '{ n += $1 } END { print n }'
        flock a nice timeout 60 cat <(echo piped) && script -qec 'test -t 0' /dev/null
        lscpu | grep -c '^CPU(s)' && df > /dev/null && grep -x /bin/sh /etc/shells && cat /etc/debian_version""",
}


@pytest.mark.parametrize("programs", WORK)
def test_the_output_is_the_same(make_box, tmp_path, programs):
    require(*programs.split())
    command = ["bash", "-ec", WORK[programs]]
    # The host's own leak check may be refused too, as in a container.
    env = {"PATH": PATH, "HOME": str(tmp_path), "LANG": "C.UTF-8", "ASAN_OPTIONS": "detect_leaks=0"}
    outside = subprocess.run(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert outside.returncode == 0, outside.stderr
    assert outside.stdout + outside.stderr
    inside = make_box(timeout=120).commands.run(command)
    assert (inside.exit_code, inside.stdout, inside.stderr) == (0, outside.stdout, outside.stderr)
