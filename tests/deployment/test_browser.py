import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytestmark = pytest.mark.deployment
HERE = Path(__file__).parent
QUIET_BROWSER = [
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


@contextmanager
def serving(folder, results):
    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".mjs": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

        def do_POST(self):
            results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def browsing(address, profile):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or name it in $CHROMIUM."
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [chromium, *QUIET_BROWSER, *as_root, f"--user-data-dir={profile}", address]
    with subprocess.Popen(command, start_new_session=True) as browser:
        try:
            yield
        finally:
            os.killpg(browser.pid, signal.SIGKILL)


def test_onnxruntime_web_matches_pytorch(exports, tmp_path):
    library = HERE / "node_modules" / "onnxruntime-web" / "dist"
    assert library.is_dir(), f"Run `npm install --no-package-lock` in {HERE}."
    site = shutil.copytree(exports.folder, tmp_path / "site")
    (site / "dist").symlink_to(library)
    shutil.copy(HERE / "page.html", site)
    feed = {n: {"shape": x.shape, "values": x.ravel().tolist()} for n, x in exports.feed.items()}
    (site / "feed.json").write_text(json.dumps(feed))
    results = queue.Queue()
    with serving(site, results) as address, browsing(f"{address}/page.html", tmp_path / "profile"):
        outputs = results.get(timeout=120)
    assert "error" not in outputs, outputs["error"]
    for target in ("portable", "ort"):
        exports.check(target, outputs[target])
