"""Run a JavaScript module in a new headless Chromium, on a site served from this machine."""

import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PACKAGES = Path(__file__).parents[2] / "tests" / "deployment" / "node_modules"
_QUIET = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]
_PAGE = """<!doctype html>
<meta charset="utf-8">
<script type="module">
  const run = async () =>
    (await import("./main.mjs")).default(await (await fetch("argument.json")).json());
  const result = await run().then((value) => ({ value }), (error) => ({ error: String(error) }));
  await fetch("result", { method: "POST", body: JSON.stringify(result) });
</script>
"""


def program() -> str:
    found = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not found:
        raise RuntimeError("Install Chromium, or name it in $CHROMIUM.")
    return found


def package(name: str) -> Path:
    if not (PACKAGES / name).is_dir():
        raise RuntimeError(f"Run `npm install --ignore-scripts` in {PACKAGES.parent}.")
    return PACKAGES / name


def transformers_js() -> dict[str, Path]:
    """Its files and its own onnxruntime's, where npm puts them when it is installed alone."""
    library = package("@huggingface/transformers")
    nested = library / "node_modules" / "onnxruntime-web"
    return {
        "node_modules/@huggingface/transformers": library,
        "node_modules/onnxruntime-web": nested if nested.is_dir() else package("onnxruntime-web"),
    }


def run_module(module: Path, argument: Any, site: Mapping[str, Path], timeout: float = 300) -> Any:
    """What the module's default export returns for `argument`. `site` has files by address."""
    results: queue.Queue[dict[str, Any]] = queue.Queue()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        root = Path(work, "site")
        for address, file in {**site, "main.mjs": module}.items():
            (root / address).parent.mkdir(parents=True, exist_ok=True)
            (root / address).symlink_to(file.resolve())
        (root / "main.html").write_text(_PAGE)
        (root / "argument.json").write_text(json.dumps(argument))
        with _serving(root, results) as host, _browsing(f"{host}/main.html", Path(work, "profile")):
            result = results.get(timeout=timeout)
    if "error" in result:
        raise RuntimeError(f"{module.name} failed in Chromium: {result['error']}")
    return result["value"]


@contextmanager
def _serving(folder: Path, results: queue.Queue[dict[str, Any]]) -> Iterator[str]:
    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".mjs": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

        def do_POST(self) -> None:
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def _browsing(address: str, profile: Path) -> Iterator[None]:
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [program(), *_QUIET, *as_root, f"--user-data-dir={profile}", address]
    with subprocess.Popen(command, process_group=0, stderr=subprocess.DEVNULL) as browser:
        try:
            yield
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
