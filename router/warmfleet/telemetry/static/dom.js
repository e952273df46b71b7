// Builds and updates DOM nodes. Strings only become text nodes, so a name is never markup.

function populateElement(element, attributes, children) {
  const { style = {}, ...others } = attributes;
  for (const [name, value] of Object.entries(others)) element.setAttribute(name, value);
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  element.append(...children.flat(Infinity).filter((child) => (child ?? false) !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Edits `parent` in place to match `children`, so that nodes keep their selection, focus and scroll position.
// A node is matched by its `data-key`, or else by its order among the siblings of its type.
export function patchChildren(parent, children) {
  const getKey = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unmatched = Map.groupBy(parent.childNodes, getKey);
  const nodes = children.map((child) => {
    const current = unmatched.get(getKey(child))?.shift();
    if (current && !current.isEqualNode(child)) patchNode(current, child);
    return current ?? child;
  });
  for (const node of [...unmatched.values()].flat()) node.remove();

  let cursor = parent.firstChild;
  for (const node of nodes) {
    // Moving a node would clear its focus and selection, so its siblings move around it.
    const isActive = () => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);
    if (node === cursor || isActive()) cursor = node.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

function patchNode(current, next) {
  if (current instanceof Text) {
    current.data = next.data;
    return;
  }
  for (const name of new Set([...current.getAttributeNames(), ...next.getAttributeNames()])) {
    if (!next.hasAttribute(name)) current.removeAttribute(name);
    else if (name === "style") current.style.cssText = next.style.cssText; // The CSP forbids setAttribute.
    else current.setAttribute(name, next.getAttribute(name));
  }
  if (current.update) current.update(next.chart); // A <time-chart> owns its children.
  else patchChildren(current, [...next.childNodes]);
}
