CELLS = b'''
def double(x):
    y = x * 2

    return y
numbers = [
1, 2,
]
if not numbers:
    print("never")
else:
    print("""two

lines""")
!echo from a command
%%bash
echo from a magic

1 / 0
if broken syntax:
    print("never")
double(sum(numbers))
exit(3)
print("never")
'''


def test_piped_cells_share_their_variables(cli):
    done = cli("shell", stdin=CELLS)
    assert done.stdout == b"two\n\nlines\nfrom a command\nfrom a magic\n6\n"
    assert b"ZeroDivisionError" in done.stderr
    assert b"SyntaxError" in done.stderr
    assert done.returncode == 3


def test_it_outlives_a_crash_and_keeps_each_files_latest_version(cli, tmp_path):
    cells = b"""
!echo first > note
display({'image/png': b'picture'}, raw=True)
import os; os.abort()
!echo second > note
"""
    done = cli("shell", "--output", "out", stdin=cells)
    assert done.returncode == 0
    assert b"The kernel restarted" in done.stderr
    saved = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert saved == {"note": "second\n", "figure-1.png": "picture"}


def test_on_a_terminal_ctrl_c_keeps_the_session_and_ctrl_d_leaves(cli):
    terminal = cli.on_terminal("shell")
    terminal.expect("In [1]:")
    terminal.type("for n in (6, 7):\r")
    terminal.expect("...:")
    terminal.type("kept = n * 1111\r\r")
    terminal.expect("In [2]:")
    terminal.type("import time; print('asleep'.upper()); time.sleep(25)\r")
    terminal.expect("ASLEEP")
    terminal.type("\x03")
    terminal.expect("Interrupted")
    terminal.expect("In [3]:")
    terminal.type("kept\r")
    terminal.expect("7777")
    terminal.expect("In [4]:")
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0
