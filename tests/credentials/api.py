"""An API on the host's loopback that gives a token back in every way that a careless server might."""

import asyncio
import base64
import gzip
import hashlib
import json
import os
import ssl
import subprocess
import threading
import zlib
from urllib.parse import quote

from aiohttp import WSMsgType, web
from gate.web import CERTIFIED, Request, authority


class Api:
    def __init__(self, names=CERTIFIED, is_tls=True, repositories=None, token=None):
        """Git is served from `repositories`, to whoever has `token` as a password."""
        self.requests, self.peers, self.pages = [], set(), {}
        self.go_on = threading.Event()
        self._repositories, self._token = repositories, token
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if is_tls else None
        if is_tls:
            authority().issue_cert(*names).configure_cert(self._context)
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._start())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.server_address = self._runner.addresses[0]
        self.port = self.server_address[1]
        self.host, self.address = f"site.test:{self.port}", f"127.0.0.1:{self.port}"
        self.url = f"http{'s' * is_tls}://{self.host}"

    def close(self):
        self.go_on.set()
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def authorizations(self):
        return [each.headers.get("authorization") for each in self.requests]

    async def _start(self):
        app = web.Application(client_max_size=1 << 28)
        app.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, auto_decompress=False)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._context).start()

    async def _serve(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.requests.append(Request(request.method, request.raw_path, headers, await request.read()))
        self.peers.add(request.transport.get_extra_info("peername"))
        if request.path in self.pages:
            return web.Response(body=self.pages[request.path], content_type="text/html")
        serve = getattr(self, f"serve_{request.path.split('/')[1]}", None)
        return await serve(request, headers.get("authorization", "")) if serve else web.Response(text="hello")

    async def serve_digest(self, request, given):
        return web.Response(text=hashlib.sha256(await request.read()).hexdigest())

    async def serve_echo(self, request, given):
        plain = base64.b64decode(given[6:]).decode() if given.startswith("Basic ") else given
        text = json.dumps([given, plain, quote(plain, safe="")])
        return web.Response(text=text, reason=f"OK {plain}", headers={"X-Seen": plain})

    async def serve_compressed(self, request, given):
        encoding = request.query["as"]
        body = {"gzip": gzip.compress, "deflate": zlib.compress}.get(encoding, bytes)(f"<{given}>".encode())
        return web.Response(body=body, headers={"Content-Encoding": encoding})

    async def serve_bomb(self, request, given):
        return web.Response(body=gzip.compress(bytes(20 << 20)), headers={"Content-Encoding": "gzip"})

    async def serve_drip(self, request, given):
        response = web.StreamResponse()
        await response.prepare(request)
        for character in f"<{given}>":
            await response.write(character.encode())
            await asyncio.sleep(0.001)
        return response

    async def serve_events(self, request, given):
        """The second event waits for the test."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: first\n\n")
        await asyncio.to_thread(self.go_on.wait, 60)
        await response.write(f"data: {given or self.authorizations[-1]}\n\n".encode())
        return response

    async def serve_socket(self, request, given):
        line = web.WebSocketResponse()
        await line.prepare(request)
        async for message in line:
            if message.type == WSMsgType.TEXT:
                await line.send_str(f"{message.data} {given}")
            else:
                await line.send_bytes(message.data + given.encode())
        return line

    async def serve_redirect(self, request, given):
        return web.Response(status=302, headers={"Location": request.query["to"]})

    async def serve_git(self, request, given):
        if base64.b64decode(given[6:]).decode().partition(":")[2] != self._token:
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self._repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent",
            "PATH_INFO": request.path.removeprefix("/git"),
            "REQUEST_METHOD": request.method,
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        done = subprocess.run(["git", "http-backend"], input=await request.read(), env=env, capture_output=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        return web.Response(body=body, headers=dict(line.split(": ", 1) for line in head.decode().split("\r\n")))
