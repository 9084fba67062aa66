// The front end of live.py: shows each slot, and sends back what the user presses.
// It comes last in one module with uPlot, patch.js, charts.js and still.js.

const SLOTS = ["head", "notices", "reply", "charts", "controls", "picker", "logs", "details"];
const KERNEL_GONE = ["restarting", "autorestarting", "terminating", "dead"];

function render({ model, el }) {
  const root = add(el, "div", "nbl-view nbl-live");
  const slots = Object.fromEntries(SLOTS.map((name) => [name, add(root, "div", `nbl-${name}`)]));
  const charts = new Charts(slots.charts);
  const painters = {
    charts: (data) => charts.show(data),
    logs: followLogs(slots.logs),
    still: () => saveStill(model),
  };
  for (const name of [...SLOTS, "still"]) {
    const paint = painters[name] ?? ((html) => patch(slots[name], html));
    model.on(`change:${name}`, () => paint(model.get(name)));
    paint(model.get(name));
  }
  hideStill(el, model.get("still_id"));
  sendActions(root, model);
  const stopWatching = watchKernel(el, model);
  return () => {
    charts.remove();
    stopWatching();
  };
}

// ipywidgets gives this class to a widget that starts without a kernel. When a kernel goes later,
// anywidget's views do not get it.
function watchKernel(element, model) {
  const statuses = model.widget_manager?.kernel?.statusChanged;
  const onStatus = (_, status) => {
    if (KERNEL_GONE.includes(status)) element.classList.add("jupyter-widgets-disconnected");
  };
  statuses?.connect(onStatus);
  return () => statuses?.disconnect(onStatus);
}

// Follows the end of the logs, but holds still while the user reads further up or selects text.
function followLogs(slot) {
  let waiting = null;
  let atEnd = true;
  const flush = () => {
    const selection = getSelection();
    const selecting = !selection.isCollapsed && slot.contains(selection.anchorNode);
    const held = waiting !== null && (!atEnd || selecting);
    slot.classList.toggle("nbl-held", held);
    if (held || waiting === null) return;
    slot.innerHTML = waiting;
    waiting = null;
    slot.scrollTop = 0;
  };
  // The slot is a reversed column, so 0 is its end, even while it is not on the page.
  slot.onscroll = () => {
    atEnd = slot.scrollTop > -8;
    flush();
  };
  slot.onclick = () => setTimeout(flush);
  slot.previousSibling.addEventListener("change", () => (atEnd = true));
  slot.tabIndex = 0;
  slot.setAttribute("aria-label", "Output");
  return (html) => {
    waiting = html;
    flush();
  };
}

function sendActions(root, model) {
  const send = (control, value) => {
    control.setAttribute("aria-busy", "true");
    root.classList.add("nbl-unheard");
    const { action } = control.dataset;
    model.send({ action, value });
    // Under --wait the kernel reads no message, but an interrupt stops the job.
    if (action === "stop" && model.get("blocking")) model.widget_manager?.kernel?.interrupt();
  };
  model.on("msg:custom", (stage) => {
    root.classList.remove("nbl-unheard");
    if (stage !== "done") return;
    for (const control of root.querySelectorAll("[aria-busy]")) control.removeAttribute("aria-busy");
  });
  root.addEventListener("click", ({ target }) => {
    if (target.ariaBusy) return; // a double click must not launch two jobs
    if (target.matches("button[data-action]")) send(target, JSON.parse(target.dataset.value));
    if (target.matches("button[data-copy]")) copy(target);
  });
  root.addEventListener("change", ({ target }) => {
    if (target.matches("select")) send(target, target.value);
  });
  root.addEventListener("submit", (event) => {
    event.preventDefault();
    send(event.target, event.target.querySelector("input").value);
  });
  root.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !event.target.form) return;
    event.preventDefault();
    event.target.form.requestSubmit(); // within a notebook, Enter alone submits no form
  });
  // The notebook would take these keys for its own shortcuts.
  root.dataset.lmSuppressShortcuts = "true";
}

// By selection, since navigator.clipboard is missing on a server without HTTPS.
function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  if (document.execCommand("copy")) button.textContent = "Copied";
}

export default { render };
