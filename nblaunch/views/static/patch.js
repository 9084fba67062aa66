// Brings an element up to date with some HTML, and keeps what the user did to it:
// focus, scrolling, typed text, and which folds are open.

const KEPT = ["open", "aria-busy"];

function patch(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  patchChildren(element, template.content);
}

function patchChildren(parent, wanted) {
  const fresh = [...wanted.childNodes];
  const keys = new Set(fresh.map(keyOf));
  for (const old of [...parent.childNodes]) if (!keys.has(keyOf(old))) old.remove();
  fresh.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (old && keyOf(old) === keyOf(node)) patchNode(old, node);
    else parent.insertBefore(node, old ?? null);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

// A button is never reused for another action, so a click cannot land on the wrong one.
function keyOf(node) {
  const { key, action, value } = node.dataset ?? {};
  return [node.nodeName, key, action, value].join();
}

function patchNode(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
  } else if (!old.isEqualNode(node)) {
    for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
      const value = node.getAttribute(name);
      if (KEPT.includes(name) || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    patchChildren(old, node);
  }
}

function add(parent, name, className) {
  return parent.appendChild(Object.assign(document.createElement(name), { className }));
}
