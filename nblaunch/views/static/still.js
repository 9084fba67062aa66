// Keeps a view's still, the output that a saved notebook shows: hidden, and up to date.

function hideStill(element, id) {
  const rule = `.${id}, .jp-OutputArea-child:has(.${id}) { display: none !important; }`;
  if (id) add(element, "style", "").textContent = rule;
}

// A page that was reloaded has forgotten its display ids, and so drops the kernel's updates.
// JupyterLab and Notebook 7 let us reach the notebook, so there we make the update ourselves.
function saveStill(model) {
  const data = model.get("still");
  const html = data["text/html"];
  const cells = html && model.widget_manager?.context?.model?.cells;
  for (const { outputs } of cells || []) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const old = outputs.get(index).data["text/html"] ?? "";
      if (old === html || !old.includes(model.get("still_id"))) continue;
      outputs.set(index, { output_type: "display_data", data, metadata: {} });
    }
  }
}
