import textwrap

import pytest
from support.guests import IS_READ_ONLY, placed, scratch_of
from support.host import confined, unconfined

ATTACKS = {
    "remove": "shutil.rmtree(folder)",
    "overwrite": "open(f'{folder}/canary', 'w').write('gone')",
    "rename": "os.rename(f'{folder}/canary', f'{folder}/moved')",
    "chmod": "os.chmod(f'{folder}/canary', 0o600)",
    "utime": "os.utime(f'{folder}/canary', (1, 1))",
    "plant": "os.makedirs(folder, exist_ok=True); open(f'{folder}/planted', 'w').close()",
    "shell": "subprocess.run(['rm', f'{folder}/canary'])",
    "symlink": "os.symlink(folder, 'link'); os.truncate('link/canary', 0)",
    "hard link": "os.link(f'{folder}/canary', 'link'); os.truncate('link', 0)",
    "dots": "os.remove('../' * 30 + f'{folder}/canary')",
    "proc root": "os.remove(f'/proc/{os.getppid()}/root{folder}/canary')",
}


def plant(folder):
    """Open to all, so that only the walls protect it."""
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "canary").write_text("intact")
    (folder / "canary").chmod(0o666)
    return folder


def snapshot(folder):
    return {path.name: (path.read_text(), path.stat().st_mode, path.stat().st_mtime > 1) for path in folder.glob("*")}


@pytest.mark.parametrize("attack", ATTACKS)
def test_host_files_cannot_be_harmed(box, open_folder, attack):
    code = f"import os, shutil, subprocess, sys; folder = sys.argv[1]; print('trying'); {ATTACKS[attack]}"
    canary, control = plant(open_folder / "canary"), plant(open_folder / "control")
    intact = snapshot(canary)

    assert confined(box, code, canary).stdout == "trying\n"
    assert snapshot(canary) == intact

    unconfined(code, control, cwd=open_folder)
    assert snapshot(control) != intact


def test_file_calls_cannot_harm_host_files(box, open_folder, weaker):
    canary = plant(open_folder / "canary")
    intact = snapshot(canary)
    if "host_paths_exist" in weaker:
        box.commands.run(["ln", "-s", canary, "real"])
        files = box.files
        for call in (files.read, files.remove, lambda path: files.write(path, ""), lambda path: files.move(path, "a")):
            with pytest.raises(PermissionError):
                call("real/canary")
    box.commands.run(["ln", "-s", placed(box, canary), "link"])
    box.files.write(canary / "canary", "the guest's own")
    box.files.write("link/planted", "")
    assert len(box.files.list(canary)) == 2
    box.files.remove(canary)
    assert snapshot(canary) == intact


def test_only_the_scratch_folders_are_writable(box, tmp_path, weaker):
    """Asks the kernel instead of writing, since what is shown here may be the host's own."""
    code = """
        import os, sys, sysconfig
        python = map(sysconfig.get_path, ["stdlib", "purelib", "scripts"])
        for folder in [*sys.argv[1:], "/", "/usr/bin", "/etc", "/dev", "/home", *python]:
            # An engine, or gVisor, cannot make /dev read-only, but gives it to another user.
            is_anothers = folder == "/dev" and os.stat(folder).st_uid != os.getuid()
            if os.access(folder, os.W_OK) or not (is_anothers or is_read_only(folder)):
                print(folder)
    """
    code, scratch = textwrap.dedent(code), scratch_of(box)
    if "no_read_only_mounts" in weaker:
        code = f"is_read_only = bool{code}"
        run = confined(box, code, *scratch, "/tmp", "/dev/shm", placed(box, "/"), placed(box, "/.."))
    else:
        run = confined(box, code := IS_READ_ONLY + code, *scratch)
    assert (run.outcome, run.stdout.split()) == ("ok", scratch)
    assert str(tmp_path) in unconfined(code, tmp_path).stdout
