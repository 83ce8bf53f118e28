"""Runs the kit's page in headless Chromium on a GPU, and collects what the page reports."""

import argparse
import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

Report = dict[str, Any]

HERE = Path(__file__).resolve().parent
TOOLS = HERE / "tools"
PROBE_S = 20
FLAGS = """
    --headless --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync
    --no-proxy-server --enable-logging=stderr --disable-gpu-watchdog --disable-background-timer-throttling
    --disable-renderer-backgrounding --enable-gpu --ignore-gpu-blocklist --disable-vulkan-surface --enable-unsafe-webgpu
    --enable-webgpu-developer-features --enable-dawn-features=vulkan_enable_f16_on_nvidia
"""
# On Linux, WebGPU gets a GPU only if the compositor is on Vulkan too. The last set is for --allow-cpu.
FLAG_SETS = [
    "--use-angle=vulkan --enable-features=Vulkan",
    "--use-angle=vulkan --use-vulkan=native --enable-features=Vulkan,VulkanFromANGLE,DefaultANGLEVulkan",
    "--use-angle=vulkan --enable-skia-graphite --skia-graphite-dawn-backend=vulkan --enable-features=SkiaGraphite",
    "--use-angle=vulkan --enable-features=Vulkan,ForceEnableWebGpuInterop --disable-gpu-compositing --no-zygote",
    "--use-angle=gl-egl --use-vulkan=native --enable-features=Vulkan",
    "--use-angle=swiftshader",
]


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folders: dict[str, Path]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders = folders
        self.reports: dict[str, Report] = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def begin(self, status: int, length: int, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        isolated = {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}
        for name, value in (
            isolated | {"Content-Length": str(length), "Cache-Control": "no-store"} | (headers or {})
        ).items():
            self.send_header(name, value)
        self.end_headers()

    def do_POST(self) -> None:
        """`/report/ID` adds fields to a report, and `/save/NUMBER` writes a file of that name to the work folder."""
        body = self.rfile.read(int(self.headers["Content-Length"]))
        kind, _, name = self.path[1:].partition("/")
        if kind == "report" and name in self.server.reports:
            self.server.reports[name].update(json.loads(body))
        elif kind == "save" and name.isdigit():
            (self.server.folders["work"] / name).write_bytes(body)
        else:
            return self.begin(404, 0)
        self.begin(204, 0)

    def do_GET(self) -> None:
        first, _, rest = urlsplit(self.path).path[1:].partition("/")
        if not first:
            page = b'<!doctype html><link rel="icon" href="data:,"><script type="module" src="/kit/page.js"></script>'
            self.begin(200, len(page), {"Content-Type": "text/html"})
            self.wfile.write(page)
            return
        folder = self.server.folders.get(first)
        if not folder or ".." in rest or rest.startswith("/") or not (path := folder / rest).is_file():
            return self.begin(404, 0)
        kind = {".js": "text/javascript", ".wasm": "application/wasm"}.get(path.suffix, "application/octet-stream")
        size = path.stat().st_size
        start, end, headers = 0, size, {"Content-Type": kind, "ETag": f'"{size}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self.begin(206 if wanted else 200, end - start, headers)
        if self.command == "GET":
            with path.open("rb") as file:
                self.connection.sendfile(file, start, end - start)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


def unpack() -> None:
    """Makes TOOLS from the kit's pieces, unless an earlier run has."""
    if TOOLS.is_dir():
        return
    archive = b""
    for line in (HERE / "tools.sha256").read_text().splitlines():
        digest, name = line.split()
        piece = (HERE / name).read_bytes()
        if hashlib.sha256(piece).hexdigest() != digest:
            raise OSError(f"{HERE / name} is not the piece that setup.sh made")
        archive += piece
    tools = Path(tempfile.mkdtemp(dir=HERE))
    with tarfile.open(fileobj=io.BytesIO(archive)) as outer:
        outer.extractall(tools, filter="data")
    (tools / "usr/lib/chromium").mkdir(parents=True)
    with subprocess.Popen(["dpkg", "-x", tools / "chromium.deb", tools]) as dpkg:
        with tarfile.open(tools / "tools.tar.xz") as inner:
            inner.extractall(tools, filter="data")
        if dpkg.wait():
            raise OSError("dpkg cannot unpack Chromium")
    tools.rename(TOOLS)


class Browser:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args, self.work, self.flags = args, work, ""
        self.deadline = time.monotonic() + args.budget
        self.log = args.out / "browser.log"
        self.log.write_text("")
        unpack()
        libraries = filter(None, [str(TOOLS / "lib"), os.environ.get("LD_LIBRARY_PATH")])
        self.environment = os.environ | {
            "LD_LIBRARY_PATH": ":".join(libraries),
            "FONTCONFIG_FILE": str(TOOLS / "fonts/fonts.conf"),
            "VK_LOADER_DEBUG": "error,warn",
        }
        folders = {"kit": HERE, "package": args.package, "wllama": TOOLS / "wllama", "work": work}
        self.server = Server(folders)

    def vulkan_devices(self) -> str:
        """What the driver offers to a program that is not a browser."""
        command = [str(TOOLS / "vulkaninfo"), "--summary"]
        try:
            done = subprocess.run(
                command, env=self.environment, capture_output=True, text=True, timeout=PROBE_S, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        with self.log.open("a") as log:
            log.write(f"==== vulkaninfo\n{done.stdout}{done.stderr}")
        return ", ".join(re.findall(r"deviceName\s*= (.*)", done.stdout)) or f"NONE\n{done.stderr[-1000:]}"

    def run(self, title: str, step: Report, seconds: float) -> Report:
        """Opens page.js on a new profile, and gives all that it reports."""
        report: Report = {"stage": "starting the browser"}
        started = time.monotonic()
        end = min(started + seconds, self.deadline)
        home = tempfile.mkdtemp(dir=self.work)
        self.server.reports[Path(home).name] = report
        query = quote(json.dumps(step | {"id": Path(home).name}))
        command = [str(TOOLS / "usr/lib/chromium/chromium-headless-shell"), f"--user-data-dir={home}/profile"]
        command += f"{FLAGS} {self.flags} {self.args.flags}".split() + ["--no-sandbox"] * (os.geteuid() == 0)
        command.append(f"http://127.0.0.1:{self.server.server_port}/?step={query}")
        with Path(home, "log").open("w") as log:
            environment = self.environment | {"HOME": home, "XDG_CACHE_HOME": home}
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
        try:
            while report["stage"] != "done" and "error" not in report:
                time.sleep(0.05)
                if process.poll() is not None:
                    report["error"] = f"the browser ended with status {process.returncode}"
                elif time.monotonic() > end:
                    report["error"] = f"out of time after {end - started:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            output = Path(home, "log").read_text(errors="replace")
            shutil.rmtree(home, ignore_errors=True)
        with self.log.open("a") as log:
            log.write(f"==== {title}: {' '.join(command)}\n{output}")
        return report | {"step_s": round(time.monotonic() - started, 1), "complaints": complaints(output)}


def complaints(output: str) -> list[str]:
    """The first and last few, once each, and the last line."""
    lines = [re.sub(r"^\[[\d:/.]+|, source: .*", "", line)[:200] for line in output.splitlines() if "dbus" not in line]
    found = list(dict.fromkeys([line for line in lines if re.search("(?i)error|fatal|fail|lost", line)] + lines[-1:]))
    return found[:4] + found[4:][-3:]


def explain(report: Report) -> None:
    if "error" in report:
        print(f"    FAILED at {report['stage']}: {report['error'][:500]}")
    for line in report.get("complaints", []):
        print(f"    | {line}")


def find_gpu(browser: Browser, probes: list[Report]) -> Report | None:
    for number in browser.args.flag_sets:
        browser.flags = FLAG_SETS[number]
        probe = browser.run(f"flag set {number}", {"task": "probe"}, PROBE_S) | {"flags": browser.flags}
        probes.append(probe)
        print(f"flag set {number}: {probe.get('name', 'no adapter')}")
        if "error" not in probe and not probe["software"]:
            return probe
        explain(probe)
    return next((probe for probe in probes if "error" not in probe and browser.args.allow_cpu), None)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--package", type=Path, required=True, help="web/package, built")
    add("--out", type=Path, required=True, help="the folder for results.json and browser.log")
    add("--scratch", default="/dev/shm", help="room for a checkpoint and the browser's copy (default: %(default)s)")
    add("--budget", type=float, default=220, help="seconds for everything (default: %(default)s)")
    add("--flag-sets", type=int, nargs="+", choices=range(len(FLAG_SETS)), default=range(len(FLAG_SETS)))
    add("--flags", default="", help="more for Chromium, as --flags='--a --b'")
    add("--allow-cpu", action="store_true", help="go on without a GPU")


def main(parser: argparse.ArgumentParser, work: Callable[[Browser, list[Report]], bool]) -> int:
    """Finds the flags that give Chromium a GPU, has `work` add its rows to results.json, and gives the exit status."""
    add_options(parser)
    args = parser.parse_args()
    if not (args.package / "src/bindings_bg.wasm").is_file():
        parser.error(f"{args.package} has no src/bindings_bg.wasm: run scripts/web --build")
    args.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that the browser ends and the files go
    results: Report = {"command": sys.argv[1:], "probes": [], "rows": []}
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        try:
            browser = Browser(args, Path(folder))
            gpu = find_gpu(browser, results["probes"])
            if not gpu:
                print(f"FAILED: no flag set gave a GPU; see browser.log. Vulkan devices: {browser.vulkan_devices()}")
                return 1
            features = [name for name in ["shader-f16", "subgroups"] if name in gpu["features"]]
            print(f"{gpu['name']}, with {features}; a read-back takes {gpu['read_back_ms']:.2f} ms")
            browser.flags = gpu["flags"]
            return int(not work(browser, results["rows"]))
        finally:
            (args.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
