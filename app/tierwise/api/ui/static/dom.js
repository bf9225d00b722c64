// Creates elements and patches the DOM to match them. Strings are never parsed as markup.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "circle", "text"]);
const HANDLERS = [
  "onclick",
  "onchange",
  "onsubmit",
  "onkeydown",
  "onblur",
  "onpointermove",
  "onpointerdown",
  "onpointerleave",
];

/** `h("p.note", {title}, "text")`. Attributes are optional; false and null children are skipped. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (!isPresent(value)) continue;
    if (HANDLERS.includes(name)) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(isPresent));
  return node;
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

/** Changes only what differs, so that focus, selection and scrolling survive a live update. */
export function patchChildren(parent, newNodes) {
  newNodes.forEach((node, index) => {
    const oldNode = parent.childNodes[index];
    if (!oldNode) parent.append(node);
    else if (oldNode.nodeName !== node.nodeName || oldNode.dataset?.key !== node.dataset?.key)
      oldNode.replaceWith(node);
    else if (node.nodeType === Node.ELEMENT_NODE) patchElement(oldNode, node);
    else if (oldNode.data !== node.data) oldNode.data = node.data;
  });
  while (parent.childNodes.length > newNodes.length) parent.lastChild.remove();
}

function patchElement(oldNode, node) {
  for (const name of oldNode.getAttributeNames()) {
    if (name !== "open" && !node.hasAttribute(name)) oldNode.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (oldNode.getAttribute(name) === value) continue;
    // The content security policy allows styles through the CSSOM only.
    if (name === "style") oldNode.style.cssText = value;
    else oldNode.setAttribute(name, value);
  }
  for (const name of HANDLERS) oldNode[name] = node[name];
  patchChildren(oldNode, [...node.childNodes]);
  if (node.nodeName === "SELECT") oldNode.value = oldNode.querySelector("[selected]")?.value;
}

// Deferred, since removing a focused element fires its handlers in the middle of a patch.
export const scheduleRender = () => queueMicrotask(() => dispatchEvent(new Event("render")));
