"""Made-up packages, and an index that lists them."""

import io
import tarfile
import zipfile


def wheel(name):
    """The module `name`, with `ANSWER`, and a program of that name which prints it."""
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": "ANSWER = 42\ndef main():\n    print(ANSWER)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-1.0-py3-none-any.whl", buffer.getvalue()


def source_only(name, marker):
    """Any attempt to build it makes the file `marker`."""
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": f"open({str(marker)!r}, 'w').close()\n",
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{name}-1.0/{path}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return f"{name}-1.0.tar.gz", buffer.getvalue()


def index_pages(*distributions):
    pages = {}
    for filename, content in distributions:
        folder = f"/simple/{filename.partition('-')[0].replace('_', '-')}/"
        pages[folder] = f'<!DOCTYPE html><html><body><a href="{filename}">{filename}</a></body></html>'.encode()
        pages[folder + filename] = content
    return pages


def write_index(folder, *distributions):
    """Returns its URL."""
    for path, content in index_pages(*distributions).items():
        file = folder / (path[1:] + "index.html" * path.endswith("/"))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    return (folder / "simple").as_uri()
