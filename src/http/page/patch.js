// Brings what is on screen up to date in place, so that focus, selection and scroll positions survive a refresh.

/**
 * Makes the children of `parent` equal to `fresh`.
 * @param {Element} parent
 * @param {Node[]} fresh
 */
export function patch(parent, fresh) {
  /** @type {Map<string, Node[]>} */
  const unused = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    const alike = unused.get(identity(node)) ?? [];
    alike.push(node);
    unused.set(identity(node), alike);
  }
  const wanted = fresh.map((node) => update(unused.get(identity(node))?.pop(), node));
  for (const node of [...unused.values()].flat()) parent.removeChild(node);

  let next = parent.firstChild;
  for (const node of wanted) {
    // Moving a node drops its focus and selection, so the others move around it.
    while (next && next !== node && isInUse(node)) {
      const passed = next;
      next = next.nextSibling;
      passed.remove();
    }
    if (next === node) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Node} node */
function identity(node) {
  return node instanceof Element ? `${node.nodeName} ${node.getAttribute("data-key") ?? node.classList[0]}` : "text";
}

/** @param {Node} node */
function isInUse(node) {
  return node.contains(document.activeElement) || node.contains(getSelection()?.anchorNode ?? null);
}

/**
 * @param {Node | undefined} old
 * @param {Node} fresh
 */
function update(old, fresh) {
  if (old instanceof Element && fresh instanceof Element) {
    for (const name of old.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    if (old instanceof HTMLElement && fresh instanceof HTMLElement) old.onclick = fresh.onclick;
    patch(old, [...fresh.childNodes]);
  } else if (old && old.nodeValue !== fresh.nodeValue) {
    old.nodeValue = fresh.nodeValue;
  }
  return old ?? fresh;
}
