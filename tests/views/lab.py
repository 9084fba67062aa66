"""A real Jupyter server on loopback, and notebooks on it in Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.support import PATIENCE, until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    "docmanager-extension/plugin": {"autosave": False},
}


@contextlib.contextmanager
def serve(root, private):
    """Serve the folder `root`, with all of Jupyter's own files in `private`."""
    for name, values in _SETTINGS.items():
        path = private / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    folders = "JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME", "JUPYTERLAB_WORKSPACES"
    env = {f"{name}_DIR": str(private / name) for name in folders}
    env |= {"JUPYTERLAB_SETTINGS_DIR": str(private / "settings"), "IPYTHONDIR": str(private)}
    env["JUPYTER_TOKEN"] = secrets.token_hex()
    (private / "JUPYTER_CONFIG_DIR").mkdir(exist_ok=True)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={root}"),
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
    ]
    log = private / "server.log"
    with log.open("w") as output, sync_playwright() as playwright:
        server = subprocess.Popen(command, env=os.environ | env, stdout=output, stderr=output)
        try:
            record = private / "JUPYTER_RUNTIME" / f"jpserver-{server.pid}.json"
            until(lambda: "is running at" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            url = json.loads(record.read_text())["url"]
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
            expect.set_options(timeout=PATIENCE * 1000)
            yield Server(browser, url, env["JUPYTER_TOKEN"], root, log)
        finally:
            server.terminate()
            server.wait()


class Server:
    def __init__(self, browser, url, token, root, log):
        self.url, self.token, self.root, self.log = url, token, root, log
        self.context = browser.new_context(viewport={"width": 1100, "height": 1400})
        self.context.set_default_timeout(PATIENCE * 1000)

    def create(self, *cells, app="lab"):
        """A new notebook with these cells, open in `lab` or `notebook`, and ready to run."""
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        path = self.root / f"{secrets.token_hex(4)}.ipynb"
        nbformat.write(notebook, path)
        return Notebook(self, path, app)


class Notebook:
    def __init__(self, server, path, app="lab"):
        self.server, self.path = server, path
        self.page = server.context.new_page()
        self.errors, self.requests = [], []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("request", lambda request: self.requests.append(request.url))
        route = f"doc/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        self.page.goto(f"{server.url}{route}/{path.name}?token={server.token}")
        self._wait_for_kernel()

    def _wait_for_kernel(self):
        self.page.wait_for_function(
            """() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel
                ?.connectionStatus === "connected" """
        )

    def command(self, name, **arguments):
        script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})"
        self.page.evaluate(script, [name, arguments])

    def start(self, index):
        self.page.evaluate(
            """index => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = index;
                window.running = jupyterapp.commands.execute("notebook:run-cell");
            }""",
            index,
        )
        return self.cell(index)

    def run(self, index):
        """Run a cell to its end, and give its outputs."""
        self.start(index)
        self.page.evaluate("window.running.then(() => {})")
        return self.cell(index)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.path, as_version=4)

    def reload(self):
        self.save()
        self.page.reload()
        self._wait_for_kernel()

    def close(self):
        """End the kernel, too."""
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.close()
