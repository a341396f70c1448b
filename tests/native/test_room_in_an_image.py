"""Mount points in a read-only image, as gVisor, the microVMs and pods make them for a project."""

from support.host import OWN_MOUNTS, run_client

CLIENT = """
from stockade.jail import rootfs
linux.mount("tmpfs", folder, "tmpfs")
for name, mode in (("root", 0o700), ("home", 0o755)):
    os.makedirs(f"{folder}/{name}/theirs")
    os.chmod(f"{folder}/{name}", mode)
os.symlink("home", f"{folder}/link")
linux.restrict_tree(os.open(folder, os.O_PATH), linux.MS_RDONLY)
for name in ("root", "home"):
    rootfs.make_room(folder, f"/{name}/me/shop", is_folder=True)
    print(sorted(os.listdir(f"{folder}/{name}")), oct(os.stat(f"{folder}/{name}").st_mode))
try:
    rootfs.make_room(folder, "/link/shop", is_folder=True)
except OSError as error:
    print(error.strerror)
"""


def test_a_shut_folder_is_opened_without_its_content_and_a_link_is_refused(tmp_path):
    assert run_client(OWN_MOUNTS + CLIENT, tmp_path).splitlines() == [
        "['me'] 0o40755",
        "['me', 'theirs'] 0o40755",
        "nothing can be mounted at /link/shop, since the image has a link on the way",
    ]
