import asyncio
import errno
import io
import random
import subprocess
import sys

import pytest
from support import backends
from support.agents import TOOL_NAMES, png, showing

from stockade import AsyncSandbox, InvalidArgument, MissingExtra, Mount, Policy, Sandbox, SandboxClosed
from stockade.agents import Toolbox
from stockade.agents.replies import LARGEST, as_figure, fitted, of_error
from stockade.agents.toolbox import define
from stockade.agents.tools import TOOLS
from stockade.errors import file_error


@pytest.fixture(scope="module")
def tools():
    with Sandbox(backend=backends.require("native"), review="block") as box:
        yield Toolbox(box)


def test_the_tools_share_one_sandbox(tools):
    assert [each.name for each in tools.definitions] == [*TOOL_NAMES, "share_file"]
    assert tools.call("write_file", {"path": "a/b.txt", "content": "語\n"}).text == "Wrote 4 B to a/b.txt."
    assert tools.call("run_code", '{"code": "x = open(\'a/b.txt\').read(); len(x)"}').text == "2"
    assert tools.call("run_command", {"command": "cat a/b.txt"}).text == "語"
    assert tools.call("list_files", {"path": "a", "recursive": None}).text == "a/b.txt (4 B)"
    assert not tools.call("restart", "").is_error
    assert "NameError" in tools.call("run_code", {"code": "x"}).text
    assert tools.call("read_file", {"path": "/workspace/a/b.txt"}).text == "語\n"


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("run_code", {"code": "1", "timeout": 999}, "unknown field `timeout`"),
        ("run_command", {"command": "true", "env": {"A": "b"}}, "unknown field `env`"),
        ("run_code", {}, "missing required field `code`"),
        ("run_code", {"code": 5}, "Expected `str`"),
        ("run_code", '{"code": ', "It takes: code."),
        ("run_code", "[]", "Expected `object`"),
        ("run_code", '{"code": ' + "[" * 5000, "Bad arguments"),
        ("run_code", {"code": "'\ud800'"}, "lone surrogate"),
        ("run_code", {"code": "#" * (5 << 20)}, "over its limit"),
        ("run_code", {"code": "import os; os.system('true')"}, "[refused]"),
        ("read_file", {"path": ".env"}, "sensitive-path"),
        ("write_file", {"path": ".env", "content": ""}, "sensitive-path"),
        ("run_command", {"command": "exit 7"}, "7"),
        ("read_file", {"path": "absent"}, "absent: No such file"),
        ("read_file", {"path": "a\0b"}, "NUL"),
        ("read_file", {"path": "x", "offset": -1}, ">= 0"),
        ("write_file", {"path": "/usr/x", "content": ""}, "the writable folders are"),
        ("launch", {}, "Choose from: run_code"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_models_mistake_is_a_reply_that_says_what_is_wrong(tools, name, arguments, told):
    reply = tools.call(name, arguments)
    assert reply.is_error and told in reply.text


def test_a_long_file_is_read_whole_in_pages(tools):
    text = "".join(f"{number} é\r\n" for number in range(5000))
    tools.sandbox.files.write("long.txt", text)
    first, _, note = tools.call("read_file", {"path": "long.txt"}).text.rpartition("\n")
    assert note.endswith("continue with offset=20000]")
    assert first + tools.call("read_file", {"path": "long.txt", "offset": 20000}).text == text
    assert tools.call("read_file", {"path": "long.txt", "offset": len(text)}).is_error


def test_files_that_are_not_text(tools):
    files = {"p.dat": png(), "cut.png": png()[:-3], "bin": b"a\0", "none": b"", "blank": b" \n"}
    for name, data in files.items():
        tools.sandbox.files.write(name, data)
    tools.sandbox.files.write("big", bytes(17 << 20))
    read = {name: tools.call("read_file", {"path": name}) for name in (*files, "big")}
    assert [figure.data for figure in read["p.dat"].figures] == [png()]
    assert "cannot be shown" in read["cut.png"].text and "is binary" in read["bin"].text
    assert (read["none"].text, read["blank"].text) == ("[empty file]", "[only white space]")
    assert "Over 16 MiB" in read["big"].text


def test_a_listing_is_bounded_and_no_name_forges_a_line(tools):
    tools.sandbox.commands.run(r"mkdir odd many; touch odd/$'a\nb' odd/$'\xff'; cd many; touch {1000..2999}")
    assert tools.call("list_files", {"path": "odd"}).text.splitlines() == [r"'odd/a\nb' (0 B)", r"'odd/\udcff' (0 B)"]
    *lines, note = tools.call("list_files", {"path": "many"}).text.splitlines()
    assert note == f"[{2000 - len(lines):,} more entries: list a smaller folder]" and 1000 < len(lines) < 2000


def test_images_that_an_api_would_refuse_are_left_out_and_counted(tools):
    cells = [showing(b"not an image"), showing(png(2001, 1)[:40] + png()[-12:]), *[showing(png(), "image/jpeg")] * 8]
    reply = tools.call("run_code", {"code": "\n".join(cells)})
    assert [figure.mime_type for figure in reply.figures] == ["image/png"] * 6
    assert "4 of the images left out" in reply.text


def test_an_images_type_and_size_come_from_its_bytes():
    from PIL import Image

    def jpeg(*size):
        Image.new("L", size).save(buffer := io.BytesIO(), "JPEG", progressive=True)
        return buffer.getvalue()

    assert as_figure(jpeg(2000, 2)).mime_type == "image/jpeg"
    assert as_figure(jpeg(2, 2001)) is None
    assert as_figure(jpeg(2, 2) + bytes(LARGEST)) is None
    noise = random.Random(1)
    assert not any(as_figure(b"\xff\xd8\xff\xe0" + noise.randbytes(size) + b"\xff\xd9") for size in range(200))


def sizes_in(reply):
    from PIL import Image

    return [Image.open(io.BytesIO(figure.data)).size for figure in reply.figures]


@pytest.mark.parametrize("keys", [{}, {"modules": ["matplotlib"]}, {"env": {"PYTHONHASHSEED": "1"}}], ids=str)
def test_a_large_picture_is_scaled_for_the_model_alone(make_box, keys):
    large = png(3000, 1500)
    reply = Toolbox(make_box(review="block", timeout=100, **keys)).call("run_code", {"code": showing(large)})
    assert sizes_in(reply) == [(2000, 1000)]
    assert reply.execution.results[0].png == large


async def test_a_sandbox_that_closes_before_the_scaling_costs_only_the_picture(backend):
    async with AsyncSandbox(backend=backend) as box:
        pass
    assert await fitted(box, png(3000, 1500)) is None


def test_a_large_file_is_scaled_until_it_fits(tools):
    from PIL import Image

    Image.new("RGB", (100, 4000)).save(tall := io.BytesIO(), "JPEG")
    Image.frombytes("RGB", (1100, 1100), random.Random(1).randbytes(3 * 1100**2)).save(heavy := io.BytesIO(), "PNG")
    for data, size, mime in ((tall, (50, 2000), "image/jpeg"), (heavy, (825, 825), "image/png")):
        tools.sandbox.files.write("picture", data.getvalue())
        reply = tools.call("read_file", {"path": "picture"})
        assert (sizes_in(reply), reply.figures[0].mime_type) == ([size], mime)
        assert "shown smaller" in reply.text


def test_a_picture_that_the_policy_does_not_let_us_scale_is_left_out(make_box):
    reply = Toolbox(make_box(modules=[])).call("run_code", {"code": showing(png(2001, 1))})
    assert (reply.figures, reply.is_error) == ((), False)
    assert "1 of the images left out" in reply.text


def test_descriptions_state_the_policy_and_name_no_host_path(tmp_path):
    policy = Policy(
        timeout=7,
        memory="256m",
        allowed_domains=["*.example.org"],
        modules=["pandas"],
        commands=["ruff"],
        paths=["out"],
        mounts=[Mount(tmp_path, "/mnt/in")],
        review="always",
    )
    said = {tool.name: define(tool, policy).description for tool in TOOLS}
    for fact in ("7 s", "256 MiB", "*.example.org", "pandas", "ruff", "/workspace/out", "/mnt/in", "Every call"):
        assert fact in said["run_code"]
    assert str(tmp_path) not in str(said)
    assert "no network" in define(TOOLS[0], Policy()).description
    assert "image" in said["run_code"] and "image" not in define(TOOLS[0], policy, figures=False).description


def test_a_tool_that_was_not_chosen_cannot_be_called(tools):
    assert "There is no tool" in Toolbox(tools.sandbox, ["run_code"]).call("run_command", {"command": "true"}).text
    for bad in ("run_code", [], ["run"]):
        with pytest.raises(InvalidArgument):
            Toolbox(tools.sandbox, bad)
    with pytest.raises(InvalidArgument, match="a Sandbox or an AsyncSandbox"):
        Toolbox("data_analyst")


async def test_either_class_can_be_awaited_or_blocked_on_until_it_is_closed(tools, backend):
    async with AsyncSandbox(backend=backend) as box:
        assert (await asyncio.to_thread(Toolbox(box).call, "run_code", {"code": "6 * 7"})).text == "42"
    assert (await tools.acall("run_code", {"code": "6 * 7"})).text == "42"
    with pytest.raises(SandboxClosed):
        await Toolbox(box).acall("run_code", {"code": "1"})


def test_a_file_error_names_its_path_only_if_it_has_one():
    assert of_error(file_error(errno.ENOENT, "Gone", "a.txt")).text == "[error] a.txt: Gone."
    assert of_error(file_error(errno.EAGAIN, "Too many processes")).text == "[error] Too many processes."


def test_the_plain_adapters_import_no_framework():
    code = "import sys, stockade.agents.openai, stockade.agents.anthropic; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "stockade.agents.openai" in loaded
    assert not loaded & {"openai", "anthropic", "pydantic", "mcp", "crewai", "langchain_core", "autogen_core"}


@pytest.mark.parametrize(
    ("extra", "module"),
    [
        *[("langchain", "langchain_core"), ("autogen", "autogen_core"), ("openai-agents", "agents")],
        *[
            (each, each.replace("-", "_"))
            for each in ("crewai", "deepagents", "inspect-ai", "pydantic-ai", "smolagents")
        ],
    ],
)
def test_an_adapter_without_its_framework_names_the_extra(extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    adapter = f"stockade.agents.{extra.replace('-', '_')}"
    monkeypatch.delitem(sys.modules, adapter, raising=False)
    with pytest.raises(MissingExtra, match=rf"pip install .*\[{extra}\]"):
        __import__(adapter)
